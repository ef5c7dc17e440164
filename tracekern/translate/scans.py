"""The rule for scans and reductions with a user's combine."""

from collections.abc import Sequence
from typing import Any

import torch

from tracekern.graph import Combine, Literal, Var
from tracekern.trace.primitives import FOLD, FOLDS
from tracekern.translate.builder import Builder
from tracekern.translate.combines import monoid
from tracekern.translate.interpreter import interpret
from tracekern.translate.rules import Site, rule
from tracekern.translate.simplify import live_equations
from tracekern.translate.sizes import SYMBOLIC, expression, replaced
from tracekern.translate.value import Value


class _CombineBuilder(Builder):
    """Closes a combine: each value from outside becomes one more leaf, which is the same all along the axis."""

    def __init__(self, outer: Builder) -> None:
        super().__init__(outer.device, scalar=True)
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


@rule(FOLD)
def _fold(site: Site, leaves: list[Value], captured: list[Value], numbers: list[Any], key: int) -> list[Value]:
    fold, builder, shape = FOLDS[key], site.builder, leaves[0].shape
    if fold.identity is not None:
        named = monoid(fold.name, leaves[0].dtype)
        return builder.scan(leaves=leaves, dim=fold.dim, reverse=fold.reverse, exclusive=fold.exclusive, **named)
    inner = _CombineBuilder(builder)
    left, right = ([inner.variable(x.dtype) for x in leaves] for _ in range(2))
    combined = interpret(inner, fold.combine, [*left, *right, *map(inner.capture, captured), *numbers])

    slice_dims = replaced(range(len(shape)), fold.dim)
    for outside, inside in inner.captured.values():
        leaves = [*leaves, outside.broadcast(shape, slice_dims[len(slice_dims) - outside.ndim :])]
        left, right, combined = [*left, inner.variable(inside.dtype)], [*right, inside], [*combined, inside]
    inputs: Any = tuple(x.atom for x in (*left, *right))
    outputs = tuple(x.atom for x in combined)
    combine = Combine(inputs, live_equations(inner.eqns, outputs), outputs, fold.name)

    results = [builder.variable(x.dtype, site.shape) for x in leaves]
    options = {} if fold.reduces else {"reverse": fold.reverse, "exclusive": fold.exclusive}
    stored = [x.expand(shape).stored() for x in leaves]
    builder.append("reduce" if fold.reduces else "scan", stored, results, combine=combine, dim=fold.dim, **options)
    return results
