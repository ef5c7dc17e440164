"""Compiles PyTorch functions with any associative scan to fused Triton or CuTe DSL kernels."""

from tracekern import testing
from tracekern.errors import ArgumentError, BackendError, BadIndexError, TraceError, TracekernError, UnsupportedError
from tracekern.jitted import jit, make_graph
from tracekern.scans import associative_scan, cumprod, cumsum, reduce
from tracekern.schedule.options import Schedule
from tracekern.segments import segment_reduce

__all__ = [
    "ArgumentError",
    "BackendError",
    "BadIndexError",
    "Schedule",
    "TraceError",
    "TracekernError",
    "UnsupportedError",
    "associative_scan",
    "cumprod",
    "cumsum",
    "jit",
    "make_graph",
    "reduce",
    "segment_reduce",
    "testing",
]
