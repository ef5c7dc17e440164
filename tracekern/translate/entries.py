"""Takes single entries out of small dims, and puts them back. An entry of a stack is the piece that went in."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tracekern.graph import Literal
from tracekern.graph.ops import OPS
from tracekern.torch_internals import expression
from tracekern.translate.sizes import Int, same
from tracekern.translate.value import Value

_DEEPEST = 100  # Python's stack bounds how far back an entry is followed


def static(*sizes: Int) -> bool:
    return all(expression(size).is_Integer for size in sizes)


def entries(x: Value, rank: int) -> list[Value]:
    """The entries of the dims after the first `rank`, in row-major order."""
    return [entry(x, dict(enumerate(index, rank))) for index in np.ndindex(*map(int, x.shape[rank:]))]


def stacked(values: Sequence[Value], element: Sequence[int]) -> Value:
    """The inverse of `entries`, for values of one shape."""
    if not element:
        return values[0]
    step = len(values) // element[0]
    pieces = [stacked(values[start : start + step], element[1:]) for start in range(0, len(values), step)]
    rank = values[0].ndim
    return values[0].builder.concat([x.unsqueeze(rank) for x in pieces], rank)


def entry(x: Value, fixed: Mapping[int, int], depth: int = 0) -> Value:
    """`x` at the `fixed` index of some dims, which it loses."""
    if not fixed:
        return x
    kept = [dim for dim in range(x.ndim) if dim not in fixed]
    if isinstance(x.atom, Literal):
        return Value(x.builder, x.atom, tuple(x.shape[dim] for dim in kept))
    known, key = x.builder.known_entries, (x.atom, *sorted(fixed.items()))
    if key not in known:
        found = _from_operands(x, fixed, kept, depth + 1) if depth < _DEEPEST else None
        if found is None:
            found = x
            for dim in sorted(fixed, reverse=True):
                found = found.at(dim, fixed[dim])
        known[key] = found
    return known[key]


def _from_operands(x: Value, fixed: Mapping[int, int], kept: list[int], depth: int) -> Value | None:
    builder, shape = x.builder, [x.shape[dim] for dim in kept]
    primitive, operands, params = builder.origin(x)
    dim: Any = params.get("dim")
    if primitive in OPS:
        return builder.pointwise(primitive, [entry(each, fixed, depth) for each in operands], x.dtype)
    if primitive == "iota":
        return builder.full((), fixed[0], x.dtype)
    if primitive == "broadcast" and isinstance(operands[0].atom, Literal):
        return Value(builder, operands[0].atom, tuple(shape))
    if primitive == "broadcast":
        source = entry(operands[0], {i: fixed[d] for i, d in enumerate(params["dims"]) if d in fixed}, depth)
        return source.broadcast(shape, [kept.index(d) for d in params["dims"] if d in kept])
    if primitive == "reshape" and (before := _before_reshape(operands[0].shape, x.shape, fixed)) is not None:
        return entry(operands[0], before, depth).reshape(shape)
    if primitive == "slice" and dim in kept:
        return entry(operands[0], fixed, depth).slice(kept.index(dim), params["start"], x.shape[dim], params["step"])
    if primitive == "slice" and static(index := params["start"] + params["step"] * fixed[dim]):
        return entry(operands[0], {**fixed, dim: int(index)}, depth)
    if primitive == "concat" and dim in kept:
        return builder.concat([entry(piece, fixed, depth) for piece in operands], kept.index(dim))
    if primitive == "concat" and static(*(piece.shape[dim] for piece in operands)):
        index = fixed[dim]
        for piece in operands:
            if index < (size := int(piece.shape[dim])):
                return entry(piece, {**fixed, dim: index}, depth)
            index -= size
    return None


def _before_reshape(source: Sequence[Int], shape: Sequence[Int], fixed: Mapping[int, int]) -> dict[int, int] | None:
    """The same entries in the source, if the reshape only adds and drops ones, or regroups the fixed last dims."""
    old, new = ([dim for dim, size in enumerate(each) if not same(size, 1)] for each in (source, shape))
    if len(old) == len(new) and all(same(source[a], shape[b]) for a, b in zip(old, new)):
        ones = {dim: 0 for dim in range(len(source)) if dim not in old}
        return ones | {a: fixed[b] for a, b in zip(old, new) if b in fixed}
    last = shape[min(fixed) :]
    if len(last) == len(fixed) and static(*last):
        offset = np.ravel_multi_index([fixed[dim] for dim in sorted(fixed)], [*map(int, last)])
        for first in range(len(source)):
            if static(*source[first:]) and same(math.prod(source[first:]), math.prod(last)):
                return dict(enumerate(map(int, np.unravel_index(offset, [*map(int, source[first:])])), first))
    return None
