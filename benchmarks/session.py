"""What all measuring commands share: their options, and the run from jobs to results."""

import argparse
import math
import re
import shlex
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import timing, workers
from benchmarks.measure import Job
from benchmarks.results import PEERS, Results, describe_machine

_COMPILING_SHARE = 0.6  # of a time budget


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    parser.add_argument("--backends", nargs="*", help="default: triton and cute on CUDA, otherwise eager")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of elements")
    parser.add_argument("--workers", type=int, default=workers.default_count(), help="processes; 0 for this one")
    parser.add_argument("--patience", type=float, default=90, help="seconds after which a worker's job has failed")
    parser.add_argument("--seconds", type=float, default=math.inf, help="leave out what does not fit in this time")
    options = parser.parse_args(argv)
    arguments = re.sub(r"--json[ =]('[^']*'|\S+)", "", shlex.join(sys.argv[1:] if argv is None else argv))
    options.command = " ".join([parser.prog, *arguments.split()])
    on_cuda = torch.device(options.device).type == "cuda"
    if on_cuda and not torch.cuda.is_available():
        parser.error("there is no CUDA device: try --device cpu --scale 1e-4")
    if options.backends is None:
        options.backends = ["triton", "cute"] if on_cuda else ["eager"]
    return options


def run(jobs: Sequence[Job], options: argparse.Namespace, names: Sequence[str] | None = None) -> Results:
    """Rows are in the order of `names`, or else of the jobs."""
    start, order = time.monotonic(), list(names or (str(job.recipe) for job in jobs))
    with workers.Crew(min(options.workers, len(jobs)), options.patience) as crew:
        crew.compile(jobs, start + _COMPILING_SHARE * options.seconds)
        compiled = time.monotonic()
        rate = timing.copy_rate(options.device, options.scale)
        results = Results(describe_machine(options.device), rate, options.command, options.scale, [])
        print(f"{results.origin}\nCompiled for {compiled - start:.0f} s.", flush=True)
        for job, measurements in crew.measure(start + options.seconds):
            for contestant, measurement in measurements.items():
                seconds = crew.compile_seconds.get(job)
                results.row(str(job.recipe)).measurements[contestant] = replace(measurement, compile_seconds=seconds)
                if measurement.failure and not (contestant in PEERS and measurement.microseconds):
                    print(f"{job.recipe} on {contestant}: {measurement.failure}", file=sys.stderr, flush=True)
            results.rows.sort(key=lambda row: order.index(row.name))
            results.save(options.json)  # a run that is cut short leaves its results
    print(f"Measured {len(results.rows)} of {len(set(order))} rows in {time.monotonic() - compiled:.0f} s.\n")
    return results
