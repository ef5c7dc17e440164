"""Checks and times tracekern beside its peers: `python -m benchmarks --help`."""

import time

STARTED = time.monotonic()  # before torch is imported, which counts against a time limit
