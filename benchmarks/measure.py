"""Runs one workload on our backends and on their peers, which together are the contestants."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch._higher_order_ops import associative_scan

import tracekern as tk
from benchmarks import exact, timing
from benchmarks.workloads import WORKLOADS, Inputs

PEERS = ("torch", "torch.compile", "jax")
_CACHED_ON_DISK = ("torch.compile", "jax", "triton")
_SETTLING_SECONDS = 0.3  # just after memory goes back to the driver, kernels measure about 15% slower


@dataclass(frozen=True)
class Measurement:
    microseconds: float | None = None
    error: float | None = None  # as a share of the bound
    repeats: bool | None = None  # bit for bit
    first_call_seconds: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Row:
    name: str
    floor_bytes: int | None
    measurements: dict[str, Measurement]


def _torch_scan(combine: Callable[..., Any], xs: Inputs, dim: int, reverse: bool = False) -> Any:
    return associative_scan(combine, xs, dim, reverse, "pointwise" if xs[0].is_cuda else "generic")


@cache
def function(name: str, contestant: str) -> Callable[..., Any]:
    workload = WORKLOADS[name]
    if contestant == "torch":
        return workload.in_torch or workload.fn
    if contestant == "torch.compile":
        fn = partial(function(name, "torch"), scan=_torch_scan) if workload.custom_scan else function(name, "torch")
        torch.compiler.reset()  # workloads share code objects, whose recompilations torch limits
        return torch.compile(fn, dynamic=False, fullgraph=True)
    if contestant == "jax":
        from benchmarks.jax_workloads import FUNCTIONS, jax

        return jax.jit(FUNCTIONS[name])
    return tk.jit(workload.fn, backend=contestant)


def _bind(name: str, contestant: str, inputs: Inputs) -> tuple[timing.Call, Callable[[], float]]:
    """A call that returns torch tensors, and a timer of the bare call."""
    fn = function(name, contestant)
    if contestant == "jax":  # it has its own stream, which torch's events do not see
        import jax

        timing.wait_for_torch()
        call = partial(fn, *map(jax.dlpack.from_dlpack, inputs))
        wait = jax.block_until_ready
        return lambda: jax.tree.map(torch.from_dlpack, wait(call())), partial(timing.wall_time, call, wait)
    call = partial(fn, *inputs)
    if WORKLOADS[name].host_bound:
        return call, partial(timing.wall_time, call)
    return call, partial(timing.torch_time, call, inputs[0].device)


def measure(name: str, contestant: str, inputs: Inputs, answer: exact.Result) -> tuple[Measurement, int | None]:
    """Checks and times one contestant. Also returns the bytes that it had to move."""
    workload = WORKLOADS[name]
    try:
        run, timer = _bind(name, contestant, inputs)
        start = time.perf_counter()
        result = run()
        timing.wait_for_torch()
        seconds = time.perf_counter() - start
        error = exact.error(result, answer, workload.tolerance)
        repeats = exact.same_bits(result, run())
        failure = None
        if error > 1:
            failure = f"wrong: the error is {error:.3g} times its bound"
        elif not repeats and contestant not in PEERS:
            failure = "wrong: a second call gave other bits"
        return Measurement(timer(), error, repeats, seconds, failure), workload.floor_bytes(inputs, result)
    except Exception as exception:
        reason = " ".join(str(exception).split())[:400]
        return Measurement(failure=f"{type(exception).__name__}: {reason}"), None


def contestants_for(name: str, contestants: Sequence[str]) -> list[str]:
    return [each for each in contestants if each not in PEERS or each in WORKLOADS[name].peers]


def measure_row(name: str, contestants: Sequence[str], device: str = "cuda", scale: float = 1.0) -> Row:
    workload = WORKLOADS[name]
    inputs = workload.make_inputs(device, scale)
    answer = workload.answer(*inputs)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # JAX cannot use what torch keeps
        time.sleep(_SETTLING_SECONDS)
    results = {each: measure(name, each, inputs, answer) for each in contestants_for(name, contestants)}
    floor_bytes = min((size for _, size in results.values() if size), default=None)
    return Row(name, None if workload.host_bound else floor_bytes, {each: m for each, (m, _) in results.items()})


def _start_worker() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # gives memory back at once
    torch.set_num_threads(1)


def _call_once(name: str, contestant: str, device: str, scale: float) -> None:
    with suppress(Exception):  # the measurement meets the same failure, and reports it
        _bind(name, contestant, WORKLOADS[name].make_inputs(device, scale))[0]()
    torch.cuda.empty_cache()


def precompile(names: Sequence[str], contestants: Sequence[str], device: str, scale: float, workers: int) -> None:
    """Fills the compilers' disk caches from worker processes, while this one compiles whatever has no such cache."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, _start_worker) as pool:
        for name in sorted(names, key=lambda name: len(WORKLOADS[name].peers)):  # custom scans compile the slowest
            for contestant in contestants_for(name, contestants):
                if contestant in _CACHED_ON_DISK:
                    pool.submit(_call_once, name, contestant, device, scale)
        for name in names:
            for contestant in contestants_for(name, contestants):
                if contestant not in _CACHED_ON_DISK:
                    _call_once(name, contestant, device, scale)
