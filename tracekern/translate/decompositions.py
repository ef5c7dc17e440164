"""The ops that torch's own decompositions write in terms of ops that have rules."""

from typing import Any

from tracekern.torch_internals import get_decompositions
from tracekern.translate.rules import Rule, find_op

_NAMES = """
hardswish hardsigmoid
"""

DECOMPOSITIONS: dict[Any, Rule] = get_decompositions([find_op(name) for name in _NAMES.split()])
