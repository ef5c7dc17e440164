"""Checks and times tracekern beside its peers: `python -m benchmarks --help`."""
