"""Translates a functional ATen fx graph to a Graph."""

from tracekern.translate import cumulative, factories, indexing, pointwise, reductions, scans, views  # noqa: F401
from tracekern.translate.interpreter import interpret, translate

__all__ = ["interpret", "translate"]
