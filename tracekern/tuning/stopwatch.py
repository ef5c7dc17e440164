"""The GPU's time for a call, without the host's."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from tracekern.torch_internals import stall_stream

_BATCH_SECONDS = 1e-3
_MOST_CALLS = 10  # in a batch, so that all of them fit the driver's queue
_CYCLES_PER_SECOND = 3e9  # above any GPU's clock


def model_of(device: torch.device) -> str | None:
    """None where there is no GPU to time."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" and torch.cuda.is_available() else None


@contextmanager
def exclusive(device: torch.device) -> Iterator[None]:
    """Processes that tune on one GPU take turns, or each would time the others' kernels."""
    name = f"tracekern_{os.getuid()}_{torch.cuda.get_device_properties(device).uuid}.lock"
    with FileLock(Path(tempfile.gettempdir(), name)).acquire(poll_interval=0.005), torch.cuda.device(device):
        yield
        torch.cuda.synchronize()


def batch_microseconds(call: Callable[[], Any], calls: int, batches: int) -> float:
    """Per call, in the median of back-to-back batches on the current stream."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(batches + 1)]
    for event in events:  # the batch before the first event fills the queue
        for _ in range(calls):
            call()
        event.record()
    events[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) * 1e3 / calls


def device_microseconds(call: Callable[[], Any], batches: int = 5) -> float:
    """Holds the stream up until the host has queued every call."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    queued = time.perf_counter() - start
    torch.cuda.synchronize()
    calls = max(1, min(_MOST_CALLS, round(_BATCH_SECONDS / (time.perf_counter() - start))))
    stall_stream(int(min(queued, _BATCH_SECONDS) * calls * (batches + 1) * _CYCLES_PER_SECOND))
    return batch_microseconds(call, calls, batches)
