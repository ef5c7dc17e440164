"""Runs one workload on our backends and on their peers, which together are the contestants."""

import io
import logging
import time
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol

import torch
from torch._higher_order_ops import associative_scan

import tracekern as tk
from benchmarks import exact, timing
from benchmarks.results import PEERS, TUNED, Measurement, failed
from benchmarks.workloads import Inputs, Workload


class Recipe(Protocol):
    """A hashable description of a workload, which can go to another process. Its `str` names its row."""

    def workload(self) -> Workload: ...


def torch_scan(combine: Callable[..., Any], xs: Inputs, dim: int, reverse: bool = False) -> Any:
    return associative_scan(combine, xs, dim, reverse, "pointwise" if xs[0].is_cuda else "generic")


@cache
def function(recipe: Recipe, contestant: str, device: str) -> Callable[..., Any]:
    workload = recipe.workload()
    if contestant == "torch":
        fn = workload.in_torch or workload.fn
        return partial(fn, scan=torch_scan) if workload.custom_scan else fn
    if contestant == "torch.compile":
        torch.compiler.config.recompile_limit = 256  # workloads share code objects
        return torch.compile(function(recipe, "torch", device), dynamic=False, fullgraph=True)
    if contestant == "jax":
        from benchmarks.jax_workloads import FUNCTIONS, jax

        return jax.jit(FUNCTIONS[str(recipe)])
    if workload.direct and contestant == ("eager" if device == "cpu" else "triton"):
        return workload.fn
    return tk.jit(workload.fn, backend=contestant.removesuffix(TUNED), autotune=contestant.endswith(TUNED))


class _TuningLog(logging.Handler):
    """What the tuner said of each kernel: every plan's time, then the winner."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append("  " * (record.levelno == logging.DEBUG) + record.getMessage().partition("\n")[0][:300])


def _tuning_log(call: timing.Call) -> str:
    log, handler = logging.getLogger("tracekern.tuning"), _TuningLog()
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)
    try:
        with redirect_stderr(io.StringIO()):  # many workers' bars would be one blur
            call()
    finally:
        log.removeHandler(handler)
    return "\n".join(handler.lines)


@cache
def _first_call(job: "Job", contestant: str) -> str | None:
    """Makes it, and returns the plans of its kernels."""
    workload = job.recipe.workload()
    inputs = workload.make_inputs(job.device, job.scale)
    run = job.bind(contestant, inputs).run
    if contestant.endswith(TUNED):
        return _tuning_log(run)
    run()
    if contestant in (*PEERS, "eager", "ref"):
        return None
    fast, inputs = tk.jit(workload.fn, backend=contestant), inputs[:-1] if workload.gradients else inputs
    lowered = [fast.lower(*inputs), *([fast.lower_backward(*inputs)] if workload.gradients else [])]
    return "\n".join(getattr(step, "label", None) or repr(step) for each in lowered for step in each.steps)


@dataclass(frozen=True)
class Bound:
    """A contestant with its inputs."""

    run: timing.Call  # returns torch tensors
    microseconds: Callable[[], float]
    peak_bytes: Callable[[], int | None]


def _bind_jax(fn: Any, inputs: Inputs) -> Bound:
    """JAX has its own stream and allocator, which torch's events and statistics do not see."""
    import jax

    timing.wait_for_torch()
    arrays = [jax.dlpack.from_dlpack(x.detach()) for x in inputs]
    call, wait = partial(fn, *arrays), jax.block_until_ready
    timer = partial(timing.wall_time, call, wait)
    return Bound(lambda: jax.tree.map(torch.from_dlpack, wait(call())), timer, lambda: None)


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    contestants: tuple[str, ...]
    device: str = "cuda"
    scale: float = 1.0
    hides_host: bool = False  # times the GPU alone, however long the host takes over a call

    @property
    def keeps_memory(self) -> bool:
        """JAX's fast allocator gives nothing back, so only one process may use it."""
        return "jax" in self.contestants

    def compile(self) -> float:
        """Makes the first calls, and returns their seconds. `measure` meets any failure again, and reports it."""
        start = time.perf_counter()
        for contestant in self.contestants:
            with suppress(Exception):
                if contestant != "torch":
                    _first_call(self, contestant)
        return time.perf_counter() - start

    def measure(self) -> dict[str, Measurement]:
        workload, measurements = self.recipe.workload(), {}
        try:
            inputs = workload.make_inputs(self.device, self.scale)
            error_of = workload.checker(inputs)
        except Exception as exception:
            return dict.fromkeys(self.contestants, failed(exception))
        for contestant in self.contestants:
            try:
                measurements[contestant] = self._measure(contestant, inputs, error_of)
            except Exception as exception:
                measurements[contestant] = failed(exception)
        return measurements

    def bind(self, contestant: str, inputs: Inputs) -> Bound:
        fn, workload = function(self.recipe, contestant, self.device), self.recipe.workload()
        if contestant == "jax":
            return _bind_jax(fn, inputs)
        call = partial(exact.with_gradients, fn, *inputs) if workload.gradients else partial(fn, *inputs)
        timer = partial(timing.torch_time, call, "cpu" if workload.host_bound else self.device, self.hides_host)
        return Bound(call, timer, partial(timing.peak_bytes, call, self.device))

    def _measure(self, contestant: str, inputs: Inputs, error_of: Callable[..., float | None]) -> Measurement:
        workload, bound = self.recipe.workload(), self.bind(contestant, inputs)
        plans = None if contestant in PEERS else _first_call(self, contestant)
        result = bound.run()
        error, repeats, failure = error_of(result), exact.same_bits(result, bound.run()), None
        if error and error > 1:
            failure = f"wrong: the error is {error:.3g} times its bound"
        elif not repeats and contestant not in PEERS:
            failure = "wrong: a second call gave other bits"
        floor_bytes = workload.floor_bytes(inputs, result)
        del result
        return Measurement(bound.microseconds(), error, repeats, floor_bytes, bound.peak_bytes(), None, plans, failure)
