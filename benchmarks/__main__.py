"""Checks each workload against float64, then times it on tracekern's backends and on their peers."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import util

from benchmarks import session, tables
from benchmarks.measure import Job
from benchmarks.results import PEERS, TUNED
from benchmarks.workloads import HEADLINE, WORKLOADS, Named


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    peers = [peer for peer in PEERS if peer != "jax" or util.find_spec("jax")]
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), help=f"headline, or of {' '.join(WORKLOADS)}")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=peers, help="default: those installed")
    parser.add_argument("--tuned", action="store_true", help="also run with autotune=True, and print the winners")
    options = session.parse(parser, argv)
    options.names = [each for name in options.names for each in (HEADLINE if name == "headline" else [name])]
    if unknown := [name for name in options.names if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]}: choose from {', '.join(WORKLOADS)}")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options = parse_arguments(argv)
    peers = {name: WORKLOADS[name].peers(options.device) for name in options.names}
    jobs = [
        Job(Named(name), (contestant,), options.device, options.scale)
        for name in sorted(peers, key=lambda name: len(peers[name]))  # those compile the slowest
        for contestant in (*options.backends, *(peer for peer in options.peers if peer in peers[name]))
    ]
    if options.tuned:  # last, since the others' first calls would disturb the tuner's timing
        jobs += [replace(job, contestants=(each + TUNED,)) for job in jobs if (each := job.contestants[0]) not in PEERS]
    results = session.run(jobs, options, options.names)
    print("Microseconds per call, then floor / time and the speed-up over the fastest measured peer.\n")
    print(tables.times(results))
    if options.peers:
        print(f"\n{tables.means(results)}")
    if not options.tuned:
        print(f"\n{tables.costs(results)}")
    if options.tuned:
        print(f"\n{tables.tuning(results)}\n\n{tables.winners(results)}")
    return int(results.has_failures)


if __name__ == "__main__":
    sys.exit(main())
