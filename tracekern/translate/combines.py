"""The combines behind torch's named scans and reductions."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from tracekern.graph import Number
from tracekern.translate.complexes import Complex, parts
from tracekern.translate.sizes import Int
from tracekern.translate.value import Value


def extreme(dtype: torch.dtype, sign: int) -> Number:
    """The highest value of `dtype` if `sign` is positive, and otherwise the lowest."""
    if dtype == torch.bool:
        return sign > 0
    if dtype.is_floating_point:
        return sign * math.inf
    return torch.iinfo(dtype).max if sign > 0 else torch.iinfo(dtype).min


def monoid(primitive: str, dtype: torch.dtype) -> dict[str, Any]:
    """The arguments of `Builder.scan` or `Builder.reduce` that fold with "add", "mul", "maximum" or "minimum"."""
    identities = {"add": 0, "mul": 1, "maximum": extreme(dtype, -1), "minimum": extreme(dtype, 1)}

    def combine(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        return [left[0].op(primitive, right[0])]

    return {"function": combine, "name": primitive, "commutative": True, "identity": (identities[primitive],)}


def complex_monoid(name: str) -> dict[str, Any]:
    """As `monoid`, for "add" or "mul" over a real and an imaginary leaf."""

    def combine(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        return parts(getattr(operator, name)(Complex(*left), Complex(*right)))

    return {"function": combine, "name": name, "commutative": True, "identity": (int(name == "mul"), 0)}


def position_dtype(size: Int) -> torch.dtype:
    return torch.int32 if size < 2**31 else torch.int64


def _chosen(candidate: Value, winner: Value) -> Value:
    """Whether `candidate` is what a maximum or minimum returned. A NaN always is."""
    return candidate.eq(winner) | candidate.isnan()


def first_extreme(primitive: str, values: Value, positions: Value) -> dict[str, Any]:
    """A maximum or minimum with its lowest position. The value ignores the positions, which can then be dropped."""

    def combine(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        (x, i), (y, j) = left, right
        winner = x.op(primitive, y)
        return [winner, (_chosen(x, winner) & ((i < j) | ~_chosen(y, winner))).select(i, j)]

    identity = (*monoid(primitive, values.dtype)["identity"], extreme(positions.dtype, 1))
    arguments = {"function": combine, "leaves": [values, positions], "name": f"arg{primitive[:3]}"}
    return {**arguments, "commutative": True, "identity": identity}


def last_extreme(comparison: str, left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
    """Keeps the leaves whose first wins `comparison`. The later side takes ties, and its NaNs always win."""
    take_right = right[0].op(comparison, left[0]) | right[0].isnan()
    return [take_right.select(new, old) for old, new in zip(left, right)]
