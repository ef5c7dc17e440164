"""The rule for scans and reductions with a user's combine."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from tracekern.errors import UnsupportedError
from tracekern.graph import Combine, Literal, Var
from tracekern.torch_internals import SYMBOLIC, expression
from tracekern.trace.primitives import FOLD, FOLDS, Fold
from tracekern.translate.builder import Builder, same_constant
from tracekern.translate.calls import call_op
from tracekern.translate.combines import monoid
from tracekern.translate.complexes import Complex, Numeric, from_parts, parts
from tracekern.translate.entries import entries, entry, stacked
from tracekern.translate.interpreter import interpret
from tracekern.translate.rules import COMPLEX_RULES, Site, rule
from tracekern.translate.simplify import live_equations
from tracekern.translate.sizes import replaced, same
from tracekern.translate.twins import without_twins
from tracekern.translate.unroll import ElementCombine
from tracekern.translate.value import Value


class _CombineBuilder(Builder):
    """Closes a combine: each value from outside becomes one more leaf, which is the same all along the axis."""

    def __init__(self, outer: Builder) -> None:
        super().__init__(scalar=True)
        self.outer, self.location = outer, outer.location
        self.captured: dict[Any, tuple[Value, Value]] = {}  # the value outside, and its right operand inside

    def variable(self, dtype: torch.dtype, shape: Sequence[Any] = (), **fields: Any) -> Value:
        """A scalar, whatever shape the captured tensors gave it in the trace."""
        return Value(self, Var(dtype), tuple(shape))

    def emit(
        self, primitive: str, inputs: Sequence[Value], dtype: torch.dtype, shape: Sequence[Any], **params: Any
    ) -> Value:
        if primitive in ("broadcast", "reshape", "slice"):  # only broadcasting asks for these here
            return Value(self, inputs[0].atom, tuple(shape))
        return super().emit(primitive, inputs, dtype, shape, **params)

    def capture(self, x: Value) -> Value:
        if x.constant is not None:
            return super().full((), x.constant, x.dtype)
        key = (x.atom.value, x.dtype) if isinstance(x.atom, Literal) else x.atom
        if key not in self.captured:
            self.captured[key] = x.widen(), self.variable(x.widen().dtype)
        return self.captured[key][1].to(x.dtype)

    def full(self, shape: Sequence[Any], number: Any, dtype: torch.dtype) -> Value:
        if isinstance(number, SYMBOLIC) and not expression(number).is_number:
            return self.capture(self.outer.full((), number, dtype))
        return super().full((), number, dtype)

    def close(
        self,
        fold: Fold,
        numbers: Sequence[int],
        leaves: list[Value],
        left: list[Value],
        right: list[Value],
        combined: list[Value],
    ) -> list[Value]:
        """Adds the fold to the outer builder. Returns its results for `leaves`, which are its scalars `numbers`."""
        outer, shape, count = self.outer, leaves[0].shape, len(leaves)
        slice_dims = replaced(range(len(shape)), fold.dim)
        for outside, inside in self.captured.values():
            leaves = [*leaves, outside.broadcast(shape, slice_dims[len(slice_dims) - outside.ndim :])]
            left, right, combined = [*left, self.variable(inside.dtype)], [*right, inside], [*combined, inside]
        inputs: Any = tuple(x.atom for x in (*left, *right))
        outputs = tuple(x.atom for x in combined)
        leaves = [x.expand(shape) for x in leaves]
        combine = Combine(inputs, live_equations(self.eqns, outputs), outputs, fold.name)
        combine, firsts = without_twins(combine, [x.atom for x in leaves])

        origins = [(fold.origin, number) for number in numbers] + [None] * len(self.captured)
        kept = replaced(shape, fold.dim) if fold.reduces else shape
        results = {n: outer.variable(leaves[n].dtype, kept, origin=origins[n]) for n in sorted(set(firsts))}
        options = {} if fold.reduces else {"reverse": fold.reverse, "exclusive": fold.exclusive}
        primitive, stored = "reduce" if fold.reduces else "scan", [leaves[n].stored() for n in results]
        outer.append(primitive, stored, [*results.values()], combine=combine, dim=fold.dim, **options)
        return [results[n] for n in firsts[:count]]


@rule(FOLD)
@rule(FOLD, table=COMPLEX_RULES)
def _fold(site: Site, leaves: list[Numeric], captured: list[Numeric], numbers: list[Any], key: int) -> list[Numeric]:
    fold = FOLDS[key]
    is_plain = fold.rank is None and not any(isinstance(x, Complex) for x in (*leaves, *captured))
    if is_plain and fold.identity is not None:
        named = monoid(fold.name, leaves[0].dtype)
        return site.builder.scan(leaves=leaves, dim=fold.dim, reverse=fold.reverse, exclusive=fold.exclusive, **named)
    try:
        return (_of_scalars if fold.rank is None else _of_elements)(site.builder, fold, leaves, captured, numbers)
    except UnsupportedError as error:
        if is_plain:
            raise
        why = error.message if fold.rank is not None else "its combine uses an op that has no rule for complex numbers"
        return call_op(site, [*leaves, *captured], f"log-depth {'reduction' if fold.reduces else 'scan'}, as {why}")


def _of_scalars(builder: Builder, fold: Fold, leaves: list[Numeric], captured: Any, numbers: Any) -> list[Numeric]:
    def regrouped(values: Sequence[Value]) -> list[Numeric]:
        remaining = iter(values)
        return [from_parts([next(remaining) for _ in parts(x)]) for x in leaves]

    inner, flat = _CombineBuilder(builder), [part for x in leaves for part in parts(x)]
    left, right = ([inner.variable(x.dtype) for x in flat] for _ in range(2))
    captured = [from_parts([*map(inner.capture, parts(x))]) for x in captured]
    combined = interpret(inner, fold.combine, [*regrouped(left), *regrouped(right), *captured, *numbers])
    combined = [part for x in combined for part in parts(x)]
    return regrouped(inner.close(fold, range(len(flat)), flat, left, right, combined))


def _of_elements(builder: Builder, fold: Fold, leaves: list[Numeric], captured: Any, numbers: Any) -> list[Numeric]:
    assert fold.rank is not None
    combine = ElementCombine(builder, fold.combine, leaves, fold.rank, captured, numbers)
    flat = [x for leaf in leaves for part in parts(leaf) for x in entries(part, fold.rank)]
    shape = flat[0].shape
    flat.append(builder.full(shape, False, torch.bool))
    if fold.reduces and same(shape[fold.dim], 2):  # as for `init`: one combine needs no fold
        left, right = ([entry(x, {fold.dim: side}) for x in flat] for side in range(2))
        results = [x.expand(left[0].shape) for x in combine(builder, lambda x: x, left, right)]
    else:
        results = _without_constants(builder, fold, combine, flat)
    *results, out_of_range = results
    if out_of_range.constant is None:
        if fold.exclusive:
            out_of_range &= builder.iota(shape, fold.dim).ne(shape[fold.dim] - 1 if fold.reverse else 0)
        results = [_checked(x, out_of_range) for x in results]
    remaining = iter(results)

    def element(like: Value) -> Value:
        sizes = [*map(int, like.shape[fold.rank :])]
        return stacked([*islice(remaining, math.prod(sizes))], sizes)

    return [from_parts([*map(element, parts(leaf))]) for leaf in leaves]


def _without_constants(builder: Builder, fold: Fold, combine: ElementCombine, leaves: Sequence[Value]) -> list[Value]:
    """Assumes that each constant leaf stays so, and drops those that the combine changes, until none is changed."""
    constant = {i for i, x in enumerate(leaves) if x.constant is not None}
    while True:
        inner = _CombineBuilder(builder)
        left, right = (
            [inner.capture(x) if i in constant else inner.variable(x.dtype) for i, x in enumerate(leaves)]
            for _ in range(2)
        )
        combined = combine(inner, inner.capture, left, right)
        if not (changed := {i for i in constant if not same_constant([leaves[i], combined[i]])}):
            break
        constant -= changed
    numbers = [i for i in range(len(leaves)) if i not in constant]
    varying = ([each[i] for i in numbers] for each in (leaves, left, right, combined))
    results = iter(inner.close(fold, numbers, *varying) if numbers else ())
    shape = replaced(leaves[0].shape, fold.dim) if fold.reduces else leaves[0].shape
    return [Value(builder, x.atom, shape) if i in constant else next(results) for i, x in enumerate(leaves)]


def _checked(x: Value, out_of_range: Value) -> Value:
    """A combine cannot assert, as it also runs on padding. Its flag indexes a table of one row, which can."""
    builder, dims = x.builder, tuple(range(1, x.ndim + 1))
    table = builder.emit("broadcast", [x.stored()], x.dtype, (1, *x.shape), dims=dims)
    return builder.gather(table, [out_of_range], [None, *range(x.ndim)], x.shape)
