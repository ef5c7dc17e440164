"""Folds a tile's dim as a binary tree: pairs meet on the way up, and their prefixes come back down.

The low levels halve each thread's own run. Above them the runs' totals meet, in one of three ways. Every position
learns the state before it as well as after it, and either direction costs the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tracekern.fuse import combines
from tracekern.graph import Combine
from tracekern.lower.builder import Builder, joined, named, without
from tracekern.lower.program import Let, Value
from tracekern.schedule.plan import Dim

type Element = Sequence[Value]  # one value for each leaf
type States = tuple[Element, Element, Element]  # after each position, before each, and after the whole tile

MOST_LOCATED_LEAVES = 4


def top_of(dim: Dim) -> Dim:
    """One position for each run."""
    return replace(dim, run=1)


def unzip(b: Builder, x: Value, dim: Dim, half: Dim) -> tuple[Value, Value]:
    if dim not in x.dims:
        return x, x
    even, odd = (Value(x.dtype, joined([half, *without(x.dims, dim)]), name) for name in ("even", "odd"))
    b.body.append(Let("unzip", (x,), (even, odd), {"dim": dim}))
    return even, odd


@dataclass(frozen=True)
class Steps:
    """What the levels of a tree are made of. With a `count`, they pass over the padding that follows so many."""

    b: Builder
    combine: Combine
    extent: int  # of the tile
    reverse: bool = False
    count: Value | None = None

    def ordered(self, low: Element, high: Element) -> tuple[Element, Element]:
        return (high, low) if self.reverse else (low, high)

    def preceded(self, before: Element, element: Element, is_first: Value, name: str) -> list[Value]:
        both = self.b.apply(self.combine, before, element)
        return [named(value, name) for value in self.b.select(is_first, element, both)]

    def _group(self, dim: Dim, span: int) -> Value:
        return self.b.op("and", self.b.arange(dim), -span) if span > 1 else self.b.arange(dim)

    def has_data(self, dim: Dim, span: int, halves: int) -> Value:
        """Whether there is data so many `halves` of a group into each group of `span` positions."""
        b, scale = self.b, self.extent // dim.extent
        if self.count is None:
            return b.all([])
        position = b.op("add", b.op("mul", self._group(dim, span), scale), halves * span * scale // 2)
        return named(b.op("lt", position, self.count), "has_data")

    def is_first(self, dim: Dim, span: int = 1) -> Value:
        """Which groups of `span` positions have no data before them, in the scan's direction."""
        if self.reverse and self.count is not None:
            return self.b.negated(self.has_data(dim, span, 2))
        return self.b.op("eq", self._group(dim, span), (dim.extent - span) * self.reverse)

    def flagged(self, totals: Element, dim: Dim, runs: Value) -> tuple[Combine, Element]:
        """The combine and the leaves for a backend's scan over the totals of `runs`, which knows no padding."""
        if self.count is None:
            return self.combine, totals
        has_data = self.b.op("lt", self.b.op("mul", runs, self.extent // dim.extent), self.count)
        combine = combines.guarded(self.combine, "in front" if self.reverse else "behind")
        return combine, [*totals, self.b.cast(has_data, torch.int32)]

    def total(self, earlier: Element, later: Element, dim: Dim, span: int = 1) -> list[Value]:
        """Of each group of `span` positions, from its halves."""
        low = later if self.reverse else earlier
        totals = self.b.select(self.has_data(dim, span, 1), self.b.apply(self.combine, earlier, later), low)
        return [named(value, "pair") for value in totals]


class Runs:
    """The levels within each thread's run."""

    def __init__(self, steps: Steps, leaves: Element, dim: Dim) -> None:
        self._steps, self._levels = steps, list[tuple[Dim, Element]]()
        if dim.run > 1:
            steps.b.comment("Combine each thread's neighbours, then pairs of pairs.")
        while dim.run > 1:
            half = replace(dim, run=dim.run // 2)
            earlier, later = steps.ordered(*zip(*(unzip(steps.b, leaf, dim, half) for leaf in leaves)))
            leaves, dim = steps.total(earlier, later, half), half
            self._levels.append((dim, earlier))
        self.totals = leaves

    def _zip(self, earlier: Element, later: Element, half: Dim, name: str) -> list[Value]:
        b, dim, zipped = self._steps.b, replace(half, run=2 * half.run), []
        for pair in zip(*self._steps.ordered(earlier, later)):
            dims = joined([half, *pair[0].dims, *pair[1].dims])
            result = Value(pair[0].dtype, joined([dim, *without(dims, half)]), name)
            zipped.append(b.emit("zip", [b.broadcast(each, dims) for each in pair], result, dim=dim))
        return zipped

    def states(self, after: Element, before: Element, is_missing: Value) -> tuple[Element, Element]:
        """From the states after and before each run, those after and before each position."""
        steps = self._steps
        for dim, earlier in reversed(self._levels):
            is_first = named(steps.b.all([is_missing, steps.is_first(dim)]), "is_first")
            middle = steps.preceded(before, earlier, is_first, "middle")
            after, before = self._zip(middle, after, dim, "after"), self._zip(before, middle, dim, "before")
        return after, before


class Butterfly:
    """Threads swap their totals at each level, and both sides combine them."""

    def __init__(self, steps: Steps, leaves: Element, dim: Dim) -> None:
        self._steps, self._dim, self._levels = steps, dim, list[tuple[int, Value, Element]]()
        b = steps.b
        for distance in (1 << bit for bit in range(dim.extent.bit_length() - 1)):
            is_later = named(b.op("eq" if steps.reverse else "ne", b.op("and", b.arange(dim), distance), 0), "is_later")
            others = leafwise(b, "exchange", leaves, dim, "other", distance=distance)
            earlier, later = b.select(is_later, others, leaves), b.select(is_later, leaves, others)
            halves = (leaves, others) if steps.combine.commutative and steps.count is None else (earlier, later)
            leaves = steps.total(*halves, dim, 2 * distance)
            self._levels.append((2 * distance, is_later, earlier))
        self._totals = leaves

    def total(self) -> Element:
        return leafwise(self._steps.b, "uniform", self._totals, self._dim, "total")

    def located_total(self) -> tuple[Element, Value]:
        return self.total(), self._steps.b.all([])

    def states(self, prefix: Element, is_missing: Value) -> States:
        steps, b = self._steps, self._steps.b
        before, end = prefix, steps.preceded(prefix, self._totals, is_missing, "end")
        after = end
        for span, is_later, earlier in reversed(self._levels):
            is_first = named(b.all([is_missing, steps.is_first(self._dim, span)]), "is_first")
            middle = steps.preceded(before, earlier, is_first, "middle")
            after, before = b.select(is_later, after, middle), b.select(is_later, middle, before)
        return after, before, end


class Prefixed:
    """The backend gives each run its prefix, in either direction. Nothing has to be kept for the way down."""

    def __init__(self, steps: Steps, leaves: Element, dim: Dim) -> None:
        self._steps, self._dim, self._leaves = steps, dim, leaves
        combine, operands = steps.flagged(leaves, dim, steps.b.arange(dim))
        results = scan(steps.b, combine, operands, dim, "prefixes", reverse=steps.reverse)
        self._prefixes, self._totals = (each[: len(leaves)] for each in results)

    def total(self) -> Element:
        return self._totals

    def located_total(self) -> tuple[Element, Value]:
        return self._totals, self._steps.b.all([])

    def states(self, prefix: Element, is_missing: Value) -> States:
        steps, b, is_first = self._steps, self._steps.b, named(self._steps.is_first(self._dim), "is_first")
        before = self._prefixes
        if not is_missing.constant:
            before = b.select(is_first, prefix, steps.preceded(prefix, before, is_missing, "before"))
        after = steps.preceded(before, self._leaves, b.all([is_missing, is_first]), "after")
        return after, before, steps.preceded(prefix, self._totals, is_missing, "end")


class Scanned:
    """The totals go through the backend's own scan, which goes forwards and crosses all the warps in one step."""

    def __init__(self, steps: Steps, leaves: Element, dim: Dim) -> None:
        self._steps, self._dim, b = steps, dim, steps.b
        runs = b.op("sub", dim.extent - 1, b.arange(dim)) if steps.reverse else b.arange(dim)
        combine, operands = steps.flagged(self._moved(leaves, "flipped"), dim, runs)
        self._scanned, self._totals = (each[: len(leaves)] for each in scan(b, combine, operands, dim))

    def _moved(self, values: Element, name: str, step: int = 0) -> Element:
        if not (self._steps.reverse or step):
            return values
        return leafwise(self._steps.b, "move", values, self._dim, name, flip=self._steps.reverse, step=step)

    def total(self) -> Element:
        return self._totals

    def located_total(self) -> tuple[Element, Value]:
        b = self._steps.b
        if len(self._totals) > MOST_LOCATED_LEAVES:  # each takes registers for an address
            return self._totals, b.all([])
        return self._scanned, named(b.op("eq", b.arange(self._dim), self._dim.extent - 1), "is_last")

    def states(self, prefix: Element, is_missing: Value) -> States:
        steps = self._steps
        after = steps.preceded(prefix, self._scanned, is_missing, "after")
        before = steps.b.select(steps.is_first(self._dim), prefix, self._moved(after, "before", step=1))
        return self._moved(after, "after"), before, steps.preceded(prefix, self._totals, is_missing, "end")


def scan(
    b: Builder, combine: Combine, leaves: Element, dim: Dim, op: str = "scan", **attributes: Any
) -> tuple[list[Value], list[Value]]:
    """The backend's own scan, and its totals."""
    dims = joined([dim, *(each for leaf in leaves for each in leaf.dims)])
    operands = tuple(b.broadcast(leaf, dims) for leaf in leaves)
    scanned = [Value(leaf.dtype, dims, "scanned") for leaf in operands]
    totals = [Value(leaf.dtype, without(dims, dim), "total") for leaf in operands]
    b.body.append(Let(op, operands, (*scanned, *totals), {"combine": b.function(combine), "dim": dim, **attributes}))
    return scanned, totals


def leafwise(b: Builder, op: str, values: Element, dim: Dim, name: str, **attributes: Any) -> list[Value]:
    """Values over the same dims go together, to share their barriers. One that lacks `dim` stays as it is."""
    results: dict[Value, Value] = {}
    for dims in dict.fromkeys(value.dims for value in values if dim in value.dims):
        kept = without(dims, dim) if op == "uniform" else dims
        group = {value: Value(value.dtype, kept, name) for value in values if value.dims == dims}
        b.body.append(Let(op, tuple(group), tuple(group.values()), {"dim": dim, **attributes}))
        results |= group
    return [results.get(value, value) for value in values]
