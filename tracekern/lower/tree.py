"""Folds a tile's dim as a binary tree: pairs meet on the way up, and their prefixes come back down.

The low levels halve each thread's own run. At the high ones, threads swap their totals and both sides combine them.
Every position learns the state before it as well as after it, and either direction costs the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tracekern.graph import Combine
from tracekern.lower.builder import Builder, joined, named, without
from tracekern.lower.program import Let, Value
from tracekern.schedule.plan import Dim

Element = Sequence[Value]  # one value for each leaf


@dataclass(frozen=True)
class _Level:
    earlier: Element  # of each pair
    dim: Dim  # along which the pairs lie
    span: int  # how many of its positions stand for one pair
    is_later: Value | None = None  # which side of its pair a position is on, where both hold it


def top_of(dim: Dim) -> Dim:
    """One position for each run."""
    return replace(dim, run=1)


class Tree:
    def __init__(self, b: Builder, combine: Combine, leaves: Element, dim: Dim, reverse: bool = False) -> None:
        self._b, self._combine, self._reverse = b, combine, reverse
        self._levels: list[_Level] = []
        b.comment("Combine neighbours, then pairs of pairs, up to the tile's total.")
        while dim.run > 1:
            half = replace(dim, run=dim.run // 2)
            earlier, later = self._ordered(*zip(*(self._unzip(leaf, dim, half) for leaf in leaves)))
            leaves, dim = self._apply(earlier, later, "pair"), half
            self._levels.append(_Level(earlier, dim, 1))
        self.run_totals = leaves
        for distance in (1 << bit for bit in range(dim.extent.bit_length() - 1)):
            is_later = named(b.op("eq" if reverse else "ne", b.op("and", b.arange(dim), distance), 0), "is_later")
            others = _leafwise(b, "exchange", leaves, dim, "other", distance=distance)
            earlier, later = b.select(is_later, others, leaves), b.select(is_later, leaves, others)
            leaves = self._apply(*((leaves, others) if combine.commutative else (earlier, later)), "pair")
            self._levels.append(_Level(earlier, dim, 2 * distance, is_later))
        self._top, self.totals = dim, leaves  # the same at every position along the top dim

    def _ordered(self, low: Element, high: Element) -> tuple[Element, Element]:
        return (high, low) if self._reverse else (low, high)

    def _apply(self, left: Element, right: Element, name: str) -> list[Value]:
        return [named(value, name) for value in self._b.apply(self._combine, left, right)]

    def _unzip(self, x: Value, dim: Dim, half: Dim) -> tuple[Value, Value]:
        if dim not in x.dims:
            return x, x
        even, odd = (Value(x.dtype, joined([half, *without(x.dims, dim)]), name) for name in ("even", "odd"))
        self._b.body.append(Let("unzip", (x,), (even, odd), {"dim": dim}))
        return even, odd

    def _zip(self, earlier: Element, later: Element, half: Dim, name: str) -> list[Value]:
        b, dim, zipped = self._b, replace(half, run=2 * half.run), []
        for pair in zip(*self._ordered(earlier, later)):
            dims = joined([half, *pair[0].dims, *pair[1].dims])
            result = Value(pair[0].dtype, joined([dim, *without(dims, half)]), name)
            zipped.append(b.emit("zip", [b.broadcast(each, dims) for each in pair], result, dim=dim))
        return zipped

    def total(self) -> list[Value]:
        return uniform(self._b, self.totals, self._top)

    def scan(self, prefix: Element, is_missing: Value) -> tuple[Element, Element, Element]:
        """The states after each position, before each, and after the whole tile, which still spans the top dim."""
        b = self._b

        def joining(before: Element, earlier: Element, is_first: Value, name: str) -> list[Value]:
            return [named(x, name) for x in b.select(is_first, earlier, b.apply(self._combine, before, earlier))]

        b.comment("Hand each pair the state before it. The state in its middle goes to both halves.")
        before, end = prefix, joining(prefix, self.totals, is_missing, "end")
        after: Element = end
        for level in reversed(self._levels):
            pair = b.op("and", b.arange(level.dim), -level.span) if level.span > 1 else b.arange(level.dim)
            is_first = b.all([is_missing, b.op("eq", pair, (level.dim.extent - level.span) * self._reverse)])
            middle = joining(before, level.earlier, named(is_first, "is_first"), "middle")
            if level.is_later is None:
                before, after = (
                    self._zip(before, middle, level.dim, "before"),
                    self._zip(middle, after, level.dim, "after"),
                )
            else:
                before, after = b.select(level.is_later, middle, before), b.select(level.is_later, after, middle)
        return after, before, end


def uniform(b: Builder, values: Element, dim: Dim) -> list[Value]:
    """Drops a dim along which the values are all the same."""
    return _leafwise(b, "uniform", values, dim, "total")


def _leafwise(b: Builder, op: str, values: Element, dim: Dim, name: str, **attributes: int) -> list[Value]:
    """Values over the same dims go together, to share their barriers. One that lacks `dim` stays as it is."""
    results: dict[Value, Value] = {}
    for dims in dict.fromkeys(value.dims for value in values if dim in value.dims):
        kept = without(dims, dim) if op == "uniform" else dims
        group = {value: Value(value.dtype, kept, name) for value in values if value.dims == dims}
        b.body.append(Let(op, tuple(group), tuple(group.values()), {"dim": dim, **attributes}))
        results |= group
    return [results.get(value, value) for value in values]
