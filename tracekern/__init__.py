"""Compiles PyTorch functions with any associative scan to fused Triton or CuTe DSL kernels."""

from tracekern import testing
from tracekern.errors import ArgumentError, BackendError, BadIndexError, TraceError, TracekernError, UnsupportedError
from tracekern.jitted import jit, make_graph
from tracekern.scans import associative_scan, cumprod, cumsum, reduce
from tracekern.schedule.options import Schedule
from tracekern.segments import segment_reduce
from tracekern.tiles.api import tile_loop, tile_map
from tracekern.tiles.indexing import load, scatter_add
from tracekern.tiles.tile import Tile

__all__ = [
    "ArgumentError",
    "BackendError",
    "BadIndexError",
    "Schedule",
    "Tile",
    "TraceError",
    "TracekernError",
    "UnsupportedError",
    "associative_scan",
    "cumprod",
    "cumsum",
    "jit",
    "load",
    "make_graph",
    "reduce",
    "scatter_add",
    "segment_reduce",
    "testing",
    "tile_loop",
    "tile_map",
]
