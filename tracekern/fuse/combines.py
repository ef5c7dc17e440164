"""Combines derived from other combines."""

import typing
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

import torch

from tracekern.graph import Atom, Combine, Eqn, Literal, Var
from tracekern.graph.ops import MATH_BINARY, MATH_UNARY

BULKY_COST = 192
_COSTLY_OPS = (*MATH_UNARY, *MATH_BINARY, "div", "quot", "rem")

# A program defines one function for each combine, so a derived one has to be the same object each time.
_once = lru_cache(maxsize=128)


def cost_of(ops: Iterable[str]) -> int:
    """Roughly, in simple ops."""
    return sum(8 if op in _COSTLY_OPS else 1 for op in ops)


def cost(combine: Combine) -> int:
    return cost_of(eqn.primitive for eqn in combine.eqns)


def only_op(combine: Combine) -> str | None:
    """The primitive, if the combine does nothing but apply one to its two sides."""
    is_plain = [(set(eqn.inputs), eqn.outputs) for eqn in combine.eqns] == [(set(combine.inputs), combine.outputs)]
    return combine.eqns[0].primitive if is_plain else None


def _apply(eqns: list[Eqn], op: str, dtype: torch.dtype, *inputs: Atom) -> Var:
    eqns.append(Eqn(op, inputs, (Var(dtype),)))
    return eqns[-1].outputs[0]


def sides(combine: Combine) -> tuple[tuple[Var, ...], tuple[Var, ...]]:
    count = len(combine.outputs)
    return combine.inputs[:count], combine.inputs[count:]


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def widened(combine: Combine) -> Combine:
    """The same on leaves of 32 bits or more, which is what threads exchange."""
    eqns: list[Eqn] = []
    inputs = [Var(wide_dtype(var.dtype)) if var.dtype.itemsize < 4 else var for var in combine.inputs]
    eqns += [Eqn("cast", (wide,), (var,)) for wide, var in zip(inputs, combine.inputs) if wide is not var]
    eqns += combine.eqns
    outputs = [
        _apply(eqns, "cast", wide_dtype(out.dtype), out) if out.dtype.itemsize < 4 else out for out in combine.outputs
    ]
    return replace(combine, inputs=tuple(inputs), eqns=tuple(eqns), outputs=tuple(outputs))


@_once
def swapped(combine: Combine) -> Combine:
    """Reducing with this, forwards, is reducing with `combine` backwards."""
    left, right = sides(combine)
    return combine if combine.commutative else replace(combine, inputs=right + left, name=f"{combine.name}_swapped")


@_once
def guarded(combine: Combine, absent: typing.Literal["anywhere", "in front", "behind"] = "anywhere") -> Combine:
    """Adds a last leaf that is 0 for an absent element, which then acts as an identity.

    Where those are all at one end, only that side needs a test.
    """
    left, right = sides(combine)
    flags, eqns, outputs = (Var(torch.int32), Var(torch.int32)), list(combine.eqns), list(combine.outputs)
    for flag, other, spared in zip(flags, (right, left), ("behind", "in front")):
        if absent != spared:
            is_present = _apply(eqns, "ne", torch.bool, flag, Literal(0, torch.int32))
            outputs = [_apply(eqns, "where", x.dtype, is_present, both, x) for both, x in zip(outputs, other)]
    is_symmetric = absent == "anywhere"
    outputs.append(_apply(eqns, "or", torch.int32, *flags) if is_symmetric else flags[absent == "in front"])
    inputs = (*left, flags[0], *right, flags[1])
    return Combine(inputs, tuple(eqns), tuple(outputs), f"{combine.name}_present", combine.commutative and is_symmetric)


def picking(dtype: torch.dtype) -> Combine:
    """Over (value, flag) leaves, keeps the one value whose flag is set."""
    left, right, flags = Var(dtype), Var(dtype), (Var(torch.int32), Var(torch.int32))
    eqns: list[Eqn] = []
    value = _apply(eqns, "where", dtype, _apply(eqns, "cast", torch.bool, flags[0]), left, right)
    flag = _apply(eqns, "or", torch.int32, *flags)
    return Combine((left, flags[0], right, flags[1]), tuple(eqns), (value, flag), "pick", True, (0, 0))


def carried_leaves(combine: Combine, used: Iterable[int]) -> list[int]:
    """The leaves of a prefix that the `used` results depend on, however many steps later."""
    left, _ = sides(combine)
    leaves = set(used)
    while True:
        needed = {combine.outputs[leaf] for leaf in leaves}
        for eqn in reversed(combine.eqns):
            if eqn.outputs[0] in needed:
                needed.update(eqn.inputs)
        grown = leaves | {leaf for leaf, var in enumerate(left) if var in needed}
        if grown == leaves:
            return sorted(leaves)
        leaves = grown
