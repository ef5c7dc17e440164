"""What all measuring commands share: their options, and the run from jobs to results."""

import argparse
import math
import os
import re
import shlex
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

import tracekern as tk
from benchmarks import STARTED, timing, workers
from benchmarks.measure import Job
from benchmarks.results import PEERS, Results, describe_machine

_ENDING_SECONDS = 3  # that workers and this process take to end


# Under this, torch looks for a GPU without starting CUDA, so that workers can still be forked. It slows tracing.
_without_starting_cuda = mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1")


@_without_starting_cuda
def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    parser.add_argument("--backends", nargs="*", help="default: triton and cute on CUDA, otherwise eager")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of elements")
    parser.add_argument("--workers", type=int, default=workers.default_count(), help="processes; 0 for this one")
    parser.add_argument("--patience", type=float, default=90, help="seconds after which a worker's job has failed")
    parser.add_argument("--seconds", type=float, default=math.inf, help="leave out what does not fit in this wall time")
    options = parser.parse_args(argv)
    arguments = re.sub(r"--json[ =]('[^']*'|\S+)", "", shlex.join(sys.argv[1:] if argv is None else argv))
    options.command = " ".join([parser.prog, *arguments.split()])
    on_cuda = torch.device(options.device).type == "cuda"
    if on_cuda and not torch.cuda.is_available():
        parser.error("there is no CUDA device: try --device cpu --scale 1e-4")
    if options.backends is None:
        options.backends = ["triton", "cute"] if on_cuda else ["eager"]
    return options


@_without_starting_cuda
def _import_compilers(backends: Sequence[str]) -> None:
    """Once here rather than in every worker. Lowering imports what tracing needs, and does not start CUDA."""
    for name in {"triton", "cute"}.intersection(backends):
        with suppress(tk.BackendError):  # the measurement reports it
            tk.jit(lambda x: x.exp().cumsum(0), backend=name).lower(torch.ones(2))


def run(jobs: Sequence[Job], options: argparse.Namespace, names: Sequence[str] | None = None) -> Results:
    """Rows are in the order of `names`, or else of the jobs."""
    order, deadline = list(names or (str(job.recipe) for job in jobs)), STARTED + options.seconds - _ENDING_SECONDS
    if options.workers:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers already fill the cores
        _import_compilers(options.backends)
    start = time.monotonic()
    with workers.Crew(min(options.workers, len(jobs)), options.patience, deadline) as crew:
        crew.compile(jobs)
        compiled = time.monotonic()
        rate = timing.copy_rate(options.device, options.scale)
        results = Results(describe_machine(options.device), rate, options.command, options.scale, [])
        print(f"{results.origin}")
        print(f"Imported for {start - STARTED:.0f} s, and compiled for {compiled - start:.0f} s.", flush=True)
        for job, measurements in crew.measure():
            for contestant, measurement in measurements.items():
                seconds = crew.compile_seconds.get(job)
                results.row(str(job.recipe)).measurements[contestant] = replace(measurement, compile_seconds=seconds)
                if measurement.failure and not (contestant in PEERS and measurement.microseconds):
                    print(f"{job.recipe} on {contestant}: {measurement.failure}", file=sys.stderr, flush=True)
            results.rows.sort(key=lambda row: order.index(row.name))
            results.save(options.json)  # a run that is cut short leaves its results
    print(f"Measured {len(results.rows)} of {len(set(order))} rows in {time.monotonic() - compiled:.0f} s.\n")
    return results
