"""Where a tile's elements are: positions, index arithmetic and masks, each computed once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import torch

from tracekern.fuse.index import Axis, Index, Lookup, Quotient, Term
from tracekern.fuse.kernel import Node, Repeat
from tracekern.lower.builder import Builder, joined, named
from tracekern.lower.program import Value
from tracekern.schedule.plan import Dim


class Positions:
    """`numbers` says which tile this is along each axis; an axis without one is held whole.

    A tile within a loop has the one around the loop as its `outer`, and leaves it all that doesn't move.
    """

    def __init__(
        self, builder: Builder, numbers: Mapping[Axis, Value], outer: Self | None = None, is_last_use: bool = False
    ) -> None:
        self.builder, self.numbers, self.outer, self.is_last_use = builder, numbers, outer, is_last_use
        self.dims, self._all_numbers = builder.plan.dims, {**(outer.numbers if outer else {}), **numbers}
        self.values: dict[Node, Value] = outer.values.copy() if outer else {}
        self.results: dict[Node, Sequence[Value]] = outer.results.copy() if outer else {}  # of folds
        self.loops: frozenset[Repeat] = frozenset()  # the user's loops that this is inside
        self._body = builder.body
        self._starts: dict[Axis, Value] = {}
        self._terms: dict[Term, Value] = {}
        self._inside: dict[Axis, Value] = {}

    def __contains__(self, node: object) -> bool:
        return node in self.values or node in self.results

    def dims_of(self, axes: Iterable[Axis]) -> tuple[Dim, ...]:
        return joined(self.dims[axis] for axis in axes if self.dims[axis].place is not None)

    def _owner(self, axes: Iterable[Axis]) -> Self:
        return self.outer if self.outer and self.numbers.keys().isdisjoint(axes) else self

    def _start(self, axis: Axis) -> Value:
        b, owner, dim = self.builder, self._owner([axis]), self.dims[axis]
        if axis not in owner._starts:
            with b.into(owner._body):
                owner._starts[axis] = b.op("mul", owner.numbers.get(axis, 0), dim.extent)
        return owner._starts[axis]

    def _term(self, term: Term) -> Value:
        b, owner = self.builder, self._owner(Index.of(term).axes)
        if term not in owner._terms:
            with b.into(owner._body):
                if isinstance(term, Axis):
                    value = named(b.op("add", self._start(term), b.arange(self.dims[term])), self.dims[term].name)
                elif isinstance(term, Lookup):
                    value = b.cast(self.values[term.node], b.index_dtype)
                else:
                    op = "quot" if isinstance(term, Quotient) else "rem"
                    value = b.op(op, owner.index(term.index, "flat"), b.size(term.divisor, "divisor"))
            owner._terms[term] = value
        return owner._terms[term]

    def index(self, index: Index, name: str, total: Value | None = None) -> Value:
        b = self.builder
        parts = [(self._term(term), step) for term, step in index.terms.items()]
        value = b.size(index.offset, f"{name}_offset")
        # Scalars first, so that only the last additions are per element.
        for term, step in sorted(parts, key=lambda part: len(part[0].dims)):
            op, step = ("sub", -step) if step.could_extract_minus_sign() else ("add", step)
            value = b.op(op, value, b.op("mul", term, b.size(step, f"{name}_stride")))
        return value if total is None else b.op("add", value, total)

    def _holds(self, conditions: Iterable[Index]) -> list[Value]:
        """Compares ascending positions with a bound: Triton sees that such a mask is constant over a vector."""
        b, values = self.builder, []
        for condition in conditions:
            moving = condition - condition.offset
            if all(step.could_extract_minus_sign() for step in moving.terms.values()):
                values.append(b.op("lt", self.index(-moving, "bound"), b.size(condition.offset + 1, "end")))
            else:
                values.append(b.op("ge", self.index(moving, "bound"), b.size(-condition.offset, "begin")))
        return values

    def inside(self, axis: Axis) -> Value:
        """Which positions along the axis are data and not padding."""
        b, owner, dim = self.builder, self._owner([axis]), self.dims[axis]
        if axis not in owner._inside:
            with b.into(owner._body):
                owner._inside[axis] = (
                    b.constant(True, torch.bool)
                    if b.facts.divides(dim.extent, axis.size)
                    else named(
                        b.op("lt", self._term(axis), b.size(axis.size, f"{dim.name}_size")), f"{dim.name}_inside"
                    )
                )
        return owner._inside[axis]

    def count(self, axis: Axis) -> Value:
        """How many of the tile's positions along the axis are data."""
        b, dim = self.builder, self.dims[axis]
        remaining = b.op("sub", b.size(axis.size, f"{dim.name}_size"), self._start(axis))
        return named(b.op("minimum", remaining, dim.extent), "count")

    def _mask(self, node: Node, conditions: Iterable[Index]) -> Value:
        padding = [self.inside(axis) for axis in self.dims if axis in node.axes]
        return self.builder.all(
            [*padding, *self._holds(conditions), *(self.values[mask] for mask in node.operands[1:])]
        )
