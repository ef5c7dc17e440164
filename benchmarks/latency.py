"""Measures what a call costs besides its kernels: warm, the first time, in a second process, and at new lengths."""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import tracekern as tk
from benchmarks import timing
from benchmarks.results import describe_machine
from benchmarks.tables import table
from benchmarks.workloads import WORKLOADS, ema
from tracekern import backends

COMMAND = "python -m benchmarks.latency"
FIRST_CALLS = ("cumsum_rows", "cumsum_1d", "ema_rows", "mingru", "softmax", "segment_sum", "selective_scan")
Figures = dict[str, str]


def _compilations(backend: str) -> Any:
    found = backends.get(backend)
    return mock.patch.object(found, "compile", wraps=found.compile)


def first_calls(backend: str, folder: str, title: str) -> Figures:
    os.environ["TRACEKERN_CACHE_DIR"] = folder
    warm_up = tk.jit(lambda x: x.exp().cumprod(0), backend=backend)
    loading = timing.seconds_of(partial(warm_up, torch.ones(9, device="cuda")))
    figures = {f"{title}: loading the toolchain, with one small function": f"{loading:.1f} s"}
    with _compilations(backend) as compile:
        for name in FIRST_CALLS:
            call = partial(tk.jit(WORKLOADS[name].fn, backend=backend), *WORKLOADS[name].make_inputs("cuda"))
            timing.wait_for_torch()
            figures[f"{title}: first call of {name}"] = f"{timing.seconds_of(call):.2f} s"
    return figures | {f"{title}: compilations for those": str(compile.call_count)}


def count_for_lengths(fn: Callable[..., Any], leaves: int, backend: str, lengths: Sequence[int]) -> tuple[int, int]:
    """Traces, and distinct kernels. Lowering tells both without a GPU."""
    traces = []

    def counted(*xs: torch.Tensor) -> Any:
        traces.append(None)
        return fn(*xs)

    fast = tk.jit(counted, backend=backend)
    lowered = [fast.lower(*(torch.empty(length, device="meta") for _ in range(leaves))) for length in lengths]
    return len(traces), len({kernel.source for each in lowered for kernel in each.kernels})


def spread_lengths(count: int = 1000, longest: int = 10**6) -> list[int]:
    """As many in each decade as it has room for."""
    rng, lengths = random.Random(0), {1, longest}
    while len(lengths) < count:
        lengths.add(round(longest ** rng.random()))
    return rng.sample(sorted(lengths), count)


def new_lengths(backend: str) -> Figures:
    functions = {"cumsum": (lambda x: x.cumsum(0), 1), "ema": (ema, 2)}
    counts = {name: count_for_lengths(*each, backend, spread_lengths()) for name, each in functions.items()}
    return {f"1000 lengths from 1 to 10^6 of {name}: traces, kernels": f"{a}, {b}" for name, (a, b) in counts.items()}


def warm_calls(backend: str) -> Figures:
    x, decay = torch.randn(2, 4, 256, device="cuda")
    cumsum, average = tk.jit(lambda x: torch.cumsum(x, 1), backend=backend), tk.jit(ema, backend=backend)
    calls = {"torch.cumsum": lambda: torch.cumsum(x, 1), "cumsum": lambda: cumsum(x), "ema": lambda: average(decay, x)}
    if backend == "triton":
        calls["tk.cumsum outside jit"] = lambda: tk.cumsum(x, 1)
    # In turns, so that a change in the host's clock rate touches all alike.
    rounds = [{name: timing.wall_time(call, batches=3) for name, call in calls.items()} for _ in range(5)]
    times = {name: statistics.median(each[name] for each in rounds) for name in calls}
    return {
        f"warm call of {name}": f"{time:.1f} us ({time / times['torch.cumsum']:.2f}x)" for name, time in times.items()
    }


def figures_table(figures: dict[str, Figures]) -> str:
    titles = dict.fromkeys(title for column in figures.values() for title in column)
    return table(["", *figures], ([title, *(column.get(title, "") for column in figures.values())] for title in titles))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(COMMAND, description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["triton", "cute"])
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    names, context = options.backends, multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(2 * len(names), context, max_tasks_per_child=1) as fresh,
    ):
        lengths = fresh.map(new_lengths, names)
        first = list(fresh.map(partial(first_calls, folder=folder, title="empty cache"), names))
        second = list(fresh.map(partial(first_calls, folder=folder, title="second process"), names))
        parts = list(zip(first, second, lengths))
    figures = {name: warm_calls(name) | a | b | c for name, (a, b, c) in zip(names, parts)}
    print(figures_table(figures))
    if options.json:
        options.json.write_text(json.dumps({"machine": describe_machine("cuda"), "figures": figures}, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
