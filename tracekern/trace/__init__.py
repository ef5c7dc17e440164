"""Turns a Python function into a functional ATen graph with symbolic sizes."""

from tracekern.trace.record import Trace

__all__ = ["Trace"]
