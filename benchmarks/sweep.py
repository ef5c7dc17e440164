"""Looks for cliffs: checks and times seeded random cases. Times are the GPU's, without the call's overhead."""

import argparse
import statistics
import sys
from collections.abc import Sequence

from benchmarks import session
from benchmarks.cases import draw_case
from benchmarks.measure import Job
from benchmarks.results import Results, Row
from benchmarks.tables import cell, microseconds, shown, table

LARGE_BYTES = 64e6
ALLOWED_RATIO, ALLOWED_MICROSECONDS = 1.1, 4  # over torch's op; a call may cost half as much again as its 8 us


def _large(results: Results) -> list[Row]:
    return [row for row in results.rows if (row.floor_bytes or 0) > LARGE_BYTES * results.scale]


def _torch_time(row: Row) -> float | None:
    """Even where its half-precision accumulator made it wrong."""
    return row.measurements["torch"].microseconds if "torch" in row.measurements else None


def _trails_torch(row: Row, backend: str) -> bool:
    ours, theirs = row.time(backend), _torch_time(row)
    return bool(ours and theirs and ours > ALLOWED_RATIO * theirs + ALLOWED_MICROSECONDS)


def summary(results: Results) -> str:
    compared = [row for row in results.rows if _torch_time(row)]

    def column(backend: str) -> list[str]:
        shares = [share for row in _large(results) if (share := row.share(backend, results.copy_bytes_per_microsecond))]
        return [
            f"{sum(row.time(backend) is not None for row in results.rows)} of {len(results.rows)}",
            *(shown(pick(shares) if shares else None, "{:.0%}") for pick in (statistics.median, min)),
            f"{sum(share < 0.6 for share in shares)} of {len(shares)}",
            f"{sum(_trails_torch(row, backend) for row in compared)} of {len(compared)}",
        ]

    titles = [
        "cases with a right result",
        "median share of the copy rate, if memory-bound and above 64 MB",
        "worst share of those",
        "those under 60%",
        "over 10% slower than torch's op",
    ]
    return table(["", *results.backends], zip(titles, *map(column, results.backends)))


def _cases(results: Results, rows: Sequence[Row]) -> str:
    rate = results.copy_bytes_per_microsecond

    def line(row: Row) -> list[str]:
        return [row.name, *(cell(row, each, rate, False) for each in results.backends), microseconds(_torch_time(row))]

    return table(["case", *results.backends, "torch"], map(line, rows))


def _worst_rows(results: Results, count: int) -> list[Row]:
    """The large cases with the lowest share of the copy rate on any backend. Failures come first."""

    def lowest(row: Row) -> float:
        return min(row.share(each, results.copy_bytes_per_microsecond) or 0 for each in results.backends)

    large = _large(results)
    rows = [row for row in results.rows if row in large or not all(map(row.time, results.backends))]
    return sorted(rows, key=lowest)[:count]


def worst(results: Results, count: int) -> str:
    return _cases(results, _worst_rows(results, count))


def behind_torch(results: Results) -> str:
    rows = [row for row in results.rows if any(_trails_torch(row, each) for each in results.backends)]
    return (
        f"Over 10% slower than torch's op:\n\n{_cases(results, rows)}"
        if rows
        else "No case is over 10% slower than torch's op."
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--count", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of the cases to run")
    parser.add_argument("--worst", type=int, default=25, help="how many cases to list")
    options = session.parse(parser, argv)
    cases = [draw_case(options.seed, index, options.scale) for index in options.only or range(options.count)]
    jobs = [
        Job(case, (*options.backends, *["torch"] * case.suits_torch), options.device, hides_host=True) for case in cases
    ]
    results = session.run(jobs, options)
    print(f"{summary(results)}\n\nMicroseconds, and the share of the copy rate.\n\n{worst(results, options.worst)}\n")
    for row in _worst_rows(results, options.worst):
        plans = dict.fromkeys(each.plans for each in row.measurements.values() if each.plans)
        print(row.name.partition(" ")[0], "; or ".join(plans).replace("\n", " + "))
    print(f"\n{behind_torch(results)}\n\nTo run case #N again: {parser.prog} --seed {options.seed} --only N")
    return int(results.has_failures)


if __name__ == "__main__":
    sys.exit(main())
