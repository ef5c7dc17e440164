"""Times warm back-to-back calls, in microseconds per call."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

Call = Callable[[], Any]
_BATCH_SECONDS = 0.005
_SLOW_SECONDS = 0.02


def wait_for_torch(_: object = None) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _batch_seconds(call: Call, calls: int, wait: Callable[[Any], Any]) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        call()
    wait(call())
    return time.perf_counter() - start


def _batching(call: Call, wait: Callable[[Any], Any], batch_seconds: float) -> tuple[int, int]:
    """How many batches to time, and how many calls each has."""
    wait_for_torch()
    seconds = min(_batch_seconds(call, 1, wait) for _ in range(2))
    return (3 if seconds > _SLOW_SECONDS else 7), max(1, round(batch_seconds / seconds))


def device_time(call: Call) -> float:
    """The median over batches, by CUDA events on the current stream."""
    batches, calls = _batching(call, wait_for_torch, _BATCH_SECONDS)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(batches + 1)]
    for event in events:  # the batch before the first event fills the queue
        for _ in range(calls):
            call()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) * 1e3 / calls


def wall_time(call: Call, wait: Callable[[Any], Any] = wait_for_torch) -> float:
    """The median over batches, by the host's clock. They are long, so that `wait(result)` at the end adds little."""
    batches, calls = _batching(call, wait, 4 * _BATCH_SECONDS)
    return statistics.median(_batch_seconds(call, calls, wait) for _ in range(batches)) * 1e6 / calls


def torch_time(call: Call, device: torch.device | str) -> float:
    return device_time(call) if torch.device(device).type == "cuda" else wall_time(call)


def copy_rate(device: torch.device | str = "cuda", scale: float = 1.0) -> float:
    """Bytes read and written per microsecond by a large copy."""
    source = torch.randn(max(1, round(2**28 * scale)), device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / torch_time(lambda: target.copy_(source), device)
