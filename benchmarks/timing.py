"""Times warm back-to-back calls, in microseconds per call, and measures their memory."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from tracekern.tuning import stopwatch

Call = Callable[[], Any]
BATCH_SECONDS = 0.005
_SLOW_SECONDS = 0.02  # a call this long is timed by the host's clock, and only twice
_SETTLING_SECONDS = 0.3


def wait_for_torch(_: object = None) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def release_memory() -> None:
    with suppress(RuntimeError):  # a kernel has faulted
        torch.cuda.empty_cache()


def settle() -> None:
    """Kernels measure about 15% slower just after memory goes back to the driver."""
    if torch.cuda.is_available():
        time.sleep(_SETTLING_SECONDS)


def seconds_of(call: Call, calls: int = 1, wait: Callable[[Any], Any] = wait_for_torch) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        call()
    wait(call())
    return time.perf_counter() - start


def _estimate(call: Call, wait: Callable[[Any], Any]) -> float:
    wait_for_torch()
    return min(seconds_of(call, 1, wait) for _ in range(2))


def device_time(call: Call, hides_host: bool = False) -> float:
    """The median over batches, by CUDA events on the current stream."""
    if (seconds := _estimate(call, wait_for_torch)) > _SLOW_SECONDS:
        return seconds * 1e6
    if hides_host:
        return stopwatch.device_microseconds(call)
    return stopwatch.batch_microseconds(call, max(1, round(BATCH_SECONDS / seconds)), 7)


def wall_time(call: Call, wait: Callable[[Any], Any] = wait_for_torch, batches: int = 7) -> float:
    """The median over batches, by the host's clock. They are long, so that `wait(result)` at the end adds little."""
    if (seconds := _estimate(call, wait)) > _SLOW_SECONDS:
        return seconds * 1e6
    calls = max(1, round(4 * BATCH_SECONDS / seconds))
    return statistics.median(seconds_of(call, calls, wait) for _ in range(batches)) * 1e6 / calls


def torch_time(call: Call, device: torch.device | str, hides_host: bool = False) -> float:
    return device_time(call, hides_host) if torch.device(device).type == "cuda" else wall_time(call)


def peak_bytes(call: Call, device: torch.device | str) -> int | None:
    """The most that torch held during a call, beyond what it held before. Results count. None on a CPU."""
    if torch.device(device).type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def copy_rate(device: torch.device | str = "cuda", scale: float = 1.0) -> float:
    """Bytes read and written per microsecond by a large copy."""
    source = torch.randn(max(1, round(2**28 * scale)), device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / torch_time(lambda: target.copy_(source), device)
