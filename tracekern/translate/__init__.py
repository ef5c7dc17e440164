"""Translates a functional ATen fx graph to a Graph."""

from tracekern.translate import (  # noqa: F401
    complex_rules,
    cumulative,
    factories,
    indexing,
    pointwise,
    reductions,
    scans,
    scatters,
    segments,
    views,
)
from tracekern.translate.interpreter import interpret, translate

__all__ = ["interpret", "translate"]
