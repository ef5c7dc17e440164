"""Measures bandwidth against the length of a scan, and how time and memory grow with ten times the length."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from benchmarks import session
from benchmarks.cases import Case, Layout
from benchmarks.measure import Job
from benchmarks.results import Results
from benchmarks.tables import cell, shown, table
from benchmarks.workloads import WORKLOADS, Workload

TOTAL_BITS = 26  # of the elements in each leaf, whatever the length
LENGTHS = [1 << bits for bits in range(2, TOTAL_BITS + 1, 2)]
LEAVES = {"cumsum": 1, "recurrence": 2}
GROWTH = 10
SCANNED_DIMS = {
    **{"cumsum_1d": 0, "cumsum_tall": 0, "segment_sum": 0, "ema_rows": 2, "mingru": 1, "selective_scan": 2},
    **{"ema_rows_grad": 2, "mingru_grad": 1, "selective_scan_grad": 2},
}


def of_length(op: str, length: int, scale: float) -> Case:
    shape = (max(1, round(scale * (1 << TOTAL_BITS)) // length), length)
    return Case(op, shape, 1, torch.float32, (Layout((0, 1)),) * LEAVES[op])


@dataclass(frozen=True)
class Lengthened:
    name: str
    times: int

    def __str__(self) -> str:
        return f"{self.name} x{self.times}"

    def workload(self) -> Workload:
        """Unchecked: at ten times the size, the float64 answer does not fit a GPU."""
        workload, dim = WORKLOADS[self.name], SCANNED_DIMS[self.name]
        shape = tuple(size * self.times if each == dim else size for each, size in enumerate(workload.shape))
        return replace(workload, shape=shape, answer=None)


def bandwidths(results: Results, op: str) -> dict[str, dict[int, float]]:
    """For each contestant, the share of the copy rate at each length."""
    rows = {row.name: row for row in results.rows}
    found = {length: row for length in LENGTHS if (row := rows.get(str(of_length(op, length, results.scale))))}
    rate = results.copy_bytes_per_microsecond
    lines = {
        each: {length: share for length, row in found.items() if (share := row.share(each, rate))}
        for each in results.contestants
    }
    return {each: line for each, line in lines.items() if line}


def growth(results: Results) -> str:
    rows = {row.name: row for row in results.rows}

    def ratios(name: str, backend: str) -> str:
        small, large = (rows.get(str(Lengthened(name, times))) for times in (1, GROWTH))
        if not (small and large and small.time(backend) and large.time(backend)):
            return "failed" if small and large else ""
        before, after = small.measurements[backend], large.measurements[backend]
        memory = shown(before.peak_bytes and after.peak_bytes / before.peak_bytes, ", {:.1f}x")
        return f"{after.microseconds / before.microseconds:.1f}x{memory}"

    lines = ([name, *(ratios(name, each) for each in results.backends)] for name in SCANNED_DIMS)
    return table([f"time, and peak memory, at {GROWTH} times the length", *results.backends], lines)


def main(argv: Sequence[str] | None = None) -> int:
    options = session.parse(argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__), argv)
    backends, device, scale = tuple(options.backends), options.device, options.scale
    jobs = [Job(Lengthened(name, n), backends, device, scale) for name in reversed(SCANNED_DIMS) for n in (1, GROWTH)]
    cases = [of_length(op, length, scale) for op in LEAVES for length in LENGTHS if length <= scale * LENGTHS[-1]]
    jobs += [Job(case, (*backends, *["torch"] * (case.op == "cumsum")), device) for case in cases]
    results = session.run(jobs, options)
    rate, contestants = results.copy_bytes_per_microsecond, results.contestants
    lines = ([row.name, *(cell(row, each, rate, False) for each in contestants)] for row in results.rows)
    print(f"{table(['case', *contestants], lines)}\n\n{growth(results)}")
    return int(results.has_failures)


if __name__ == "__main__":
    sys.exit(main())
