"""Checks each workload against float64, then times it on tracekern's backends and on their peers."""

import argparse
import json
import os
import platform
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata, util
from pathlib import Path

import torch

from benchmarks import timing
from benchmarks.measure import PEERS, Row, measure_row, precompile
from benchmarks.workloads import WORKLOADS

_PACKAGES = ("torch", "triton", "nvidia-cutlass-dsl", "jax")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    peers = [peer for peer in PEERS if peer != "jax" or util.find_spec("jax")]
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--backends", nargs="*", help="default: triton and cute on CUDA, otherwise eager")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=peers, help="default: those installed")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of elements")
    parser.add_argument("--workers", type=int, help="processes that compile ahead; 0 for none")
    options = parser.parse_args(argv)
    on_cuda = torch.device(options.device).type == "cuda"
    if unknown := [name for name in options.names if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]}: choose from {', '.join(WORKLOADS)}")
    if on_cuda and not torch.cuda.is_available():
        parser.error("there is no CUDA device: try --device cpu --scale 1e-4")
    if options.backends is None:
        options.backends = ["triton", "cute"] if on_cuda else ["eager"]
    if options.workers is None:  # for a few rows, starting workers takes longer than compiling
        options.workers = min(14, (os.cpu_count() or 1) - 1) if len(options.names) > 4 else 0
    return options


def describe_machine(device: str) -> dict[str, str]:
    card = torch.cuda.get_device_name(device) if torch.device(device).type == "cuda" else platform.machine()
    found = {name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)}
    return {"device": card, **found}


def speedup(row: Row, backend: str) -> float | None:
    """Over the fastest peer that gave a right result."""
    times = {each: m.microseconds for each, m in row.measurements.items() if m.microseconds and not m.failure}
    peers = [times[peer] for peer in PEERS if peer in times]
    return min(peers) / times[backend] if peers and backend in times else None


def cell(row: Row, contestant: str, floor: float | None) -> str:
    measurement = row.measurements.get(contestant)
    if measurement is None:
        return ""
    if measurement.microseconds is None:
        return "failed"
    text = f"{measurement.microseconds:.1f}"
    if measurement.failure:
        return f"{text} wrong"
    if contestant in PEERS:
        return text
    ratio = speedup(row, contestant)
    return text + (f" {floor / measurement.microseconds:.0%}" if floor else "") + (f" {ratio:.2f}x" if ratio else "")


def mean_speedup(rows: Sequence[Row], backend: str) -> str:
    ratios = [ratio for row in rows if row.floor_bytes and (ratio := speedup(row, backend))]
    return f"{statistics.geometric_mean(ratios):.2f}x ({len(ratios)} rows)" if ratios else ""


def print_line(first: str, cells: Sequence[str]) -> None:
    print(f"| {first:18} | {cells[0]:>6} |", *(f"{text:>17} |" for text in cells[1:]), flush=True)


def print_first_calls(rows: Sequence[Row], contestants: Sequence[str]) -> None:
    print("\nSeconds for the first call. That is the whole compilation only with --workers 0 and empty caches.\n")
    print_line("workload", ["", *contestants])
    print_line("---", ["--:"] * (1 + len(contestants)))
    for row in rows:
        seconds = {each: m.first_call_seconds for each, m in row.measurements.items()}
        print_line(row.name, ["", *(f"{seconds[each]:.1f}" if seconds.get(each) else "" for each in contestants)])


def main(argv: Sequence[str] | None = None) -> int:
    options = parse_arguments(argv)
    contestants = [*options.backends, *options.peers]
    start = time.perf_counter()
    if options.workers:
        precompile(options.names, contestants, options.device, options.scale, options.workers)
    compiled = time.perf_counter()

    machine, rate = describe_machine(options.device), timing.copy_rate(options.device, options.scale)
    print(", ".join(f"{key} {value}" for key, value in machine.items()) + f"; copy {rate / 1e6:.3g} TB/s")
    print("Microseconds per call, then floor / time and the speed-up over the fastest peer.\n")
    print_line("workload", ["floor", *contestants])
    print_line("---", ["--:"] * (1 + len(contestants)))
    rows = []
    for name in options.names:
        rows.append(row := measure_row(name, contestants, options.device, options.scale))
        floor = row.floor_bytes / rate if row.floor_bytes else None
        print_line(name, [f"{floor:.1f}" if floor else "", *(cell(row, each, floor) for each in contestants)])
        for contestant, measurement in row.measurements.items():
            if measurement.failure:
                print(f"{name} on {contestant}: {measurement.failure}", file=sys.stderr, flush=True)
        if options.json:  # after every row, so that a run that is cut short leaves its results
            record = {"machine": machine, "scale": options.scale, "copy_bytes_per_microsecond": rate}
            options.json.write_text(json.dumps({**record, "rows": list(map(asdict, rows))}, indent=1))
    if options.peers:
        means = [mean_speedup(rows, backend) for backend in options.backends]
        print_line("geometric mean", ["", *means, *[""] * len(options.peers)])
    print_first_calls(rows, contestants)
    print(f"\nCompiled ahead for {compiled - start:.0f} s, measured for {time.perf_counter() - compiled:.0f} s.")
    return int(any(row.measurements[backend].failure for row in rows for backend in options.backends))


if __name__ == "__main__":
    sys.exit(main())
