"""Checks each workload against float64, then times it on tracekern's backends and on their peers."""

import argparse
import sys
from collections.abc import Sequence
from importlib import util

from benchmarks import session, tables
from benchmarks.measure import Job
from benchmarks.results import PEERS
from benchmarks.workloads import HEADLINE, WORKLOADS, Named


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    peers = [peer for peer in PEERS if peer != "jax" or util.find_spec("jax")]
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), help=f"headline, or of {' '.join(WORKLOADS)}")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=peers, help="default: those installed")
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
    results = session.run(jobs, options, options.names)
    print("Microseconds per call, then floor / time and the speed-up over the fastest measured peer.\n")
    print(f"{tables.times(results)}\n\n{tables.means(results)}\n\n{tables.costs(results)}")
    return int(results.has_failures)


if __name__ == "__main__":
    sys.exit(main())
