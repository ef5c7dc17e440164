"""Scans and reductions within one tile, with its padding and with the prefix that comes before it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from tracekern.fuse import combines
from tracekern.fuse.kernel import Node
from tracekern.graph import Combine
from tracekern.lower.builder import Builder, joined, named, without
from tracekern.lower.program import Let, Value
from tracekern.lower.tree import Butterfly, Prefixed, Runs, Scanned, Steps, scan, top_of
from tracekern.schedule.plan import Dim, Top

_TOPS: Mapping[Top, type[Butterfly | Prefixed | Scanned]] = {
    "butterfly": Butterfly,
    "prefixed": Prefixed,
    "scanned": Scanned,
}


@dataclass(frozen=True)
class Prefix:
    """The fold of all earlier tiles: those of its leaves that matter, valid where it `exists`."""

    leaves: Mapping[int, Value]
    exists: Value


def _without_padding(
    b: Builder, combine: Combine, leaves: Sequence[Value], present: Value
) -> tuple[Combine, Sequence[Value]]:
    if present.constant:
        return combine, leaves
    if combine.identity is not None:
        return combine, [b.op("where", present, leaf, neutral) for leaf, neutral in zip(leaves, combine.identity)]
    return combines.guarded(combine), [*leaves, b.cast(present, torch.int32)]


def reduce(b: Builder, combine: Combine, leaves: Sequence[Value], dim: Dim, present: Value) -> list[Value]:
    """Folds the leaves that are `present` along `dim`, in order."""
    if dim.place is None:
        return list(leaves)
    count = len(leaves)
    combine, leaves = _without_padding(b, combine, leaves, present)
    dims = joined([dim, *(each for leaf in leaves for each in leaf.dims)])
    totals = tuple(Value(leaf.dtype, without(dims, dim), "total") for leaf in leaves)
    operands = tuple(b.broadcast(leaf, dims) for leaf in leaves)
    b.body.append(Let("reduce", operands, totals, {"combine": b.function(combine), "dim": dim}))
    return list(totals[:count])


@dataclass(frozen=True)
class Leaves:
    """A fold's operands over one tile. It scans them with the backend's own scan, which goes forwards."""

    builder: Builder
    fold: Node
    values: list[Value]
    dims: tuple[Dim, ...]
    dim: Dim
    present: Value

    @property
    def prefix_dims(self) -> tuple[Dim, ...]:
        return without(self.dims, self.dim)

    def total(self) -> list[Value]:
        b, how = self.builder, self.fold.detail
        # Only the last tile has padding, and a forward scan never uses that tile's total.
        present = b.constant(True, torch.bool) if self.fold.op == "scan" else self.present
        combine = combines.swapped(how.combine) if how.reverse else how.combine
        return reduce(b, combine, self.values, self.dim, present)

    def by_runs(self) -> Leaves:
        """The totals of the threads' runs, for a combine with an identity."""
        b, top = self.builder, top_of(self.dim)
        combine, leaves = _without_padding(b, self.fold.detail.combine, self.values, self.present)
        totals = Runs(Steps(b, combine, self.dim.extent), leaves, self.dim).totals
        return Leaves(b, self.fold, list(totals), self._dims_by_runs, top, b.all([]))

    def by_threads(self) -> tuple[Combine, list[Value]]:
        """The totals of what each thread holds, for a combine that commutes, and the combine for those."""
        b = self.builder
        combine, leaves = _without_padding(b, self.fold.detail.combine, self.values, self.present)
        dims = tuple(replace(dim, run=1, rounds=1) if dim == self.dim else dim for dim in self.dims)
        operands = tuple(b.broadcast(leaf, self.dims) for leaf in leaves)
        totals = tuple(Value(leaf.dtype, dims, "own") for leaf in leaves)
        b.body.append(Let("own_totals", operands, totals, {"combine": b.function(combine), "dim": self.dim}))
        return combine, [*totals]

    @property
    def _dims_by_runs(self) -> tuple[Dim, ...]:
        return tuple(top_of(dim) if dim == self.dim else dim for dim in self.dims)

    @cached_property
    def _local(self) -> tuple[list[Value], list[Value]]:
        return self._scan(self.values)

    def _scan(self, leaves: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        b = self.builder
        return scan(b, self.fold.detail.combine, [b.broadcast(leaf, self.dims) for leaf in leaves], self.dim)

    def _after(self, prefix: Prefix, leaves: Sequence[Value], where: Value) -> list[Value]:
        b, before = self.builder, [prefix.leaves.get(n, leaf) for n, leaf in enumerate(leaves)]
        both = b.apply(self.fold.detail.combine, before, leaves)
        return b.select(where, [both[n] if n in prefix.leaves else leaf for n, leaf in enumerate(leaves)], leaves)

    def located_total(self, will_scan: bool) -> tuple[Sequence[Value], Value]:
        """Values that are the tile's total wherever a mask holds."""
        is_ordered_scan = self.fold.op == "scan" and not self.fold.detail.combine.commutative
        return self._local[1] if will_scan and is_ordered_scan else self.total(), self.builder.all([])

    def scan_ahead(self) -> object:
        """Does what needs no prefix."""
        return self._local

    def scan(self, prefix: Prefix | None = None) -> list[Value]:
        """The results, where the prefix is late: it joins every element of the tile's own scan."""
        scanned = self._local[0]
        return self._after(prefix, scanned, prefix.exists) if prefix else scanned

    def scan_from(self, prefix: Prefix) -> tuple[list[Value], Sequence[Value]]:
        """The results and the next prefix. A prefix known beforehand joins the first element alone."""
        b = self.builder
        joins = named(b.op("and", b.op("eq", b.arange(self.dim), 0), prefix.exists), "joins")
        return self._scan(self._after(prefix, self.values, joins))


@dataclass(frozen=True)
class TreeLeaves(Leaves):
    """Folds as a tree, in either direction. A scan also gives the state before each position."""

    count: Value  # of the positions that are `present`, which come first

    @property
    def prefix_dims(self) -> tuple[Dim, ...]:
        return self._dims_by_runs

    @cached_property
    def _tree(self) -> tuple[Runs, Butterfly | Prefixed | Scanned]:
        b, how, dim = self.builder, self.fold.detail, self.dim
        leaves: Sequence[Value] = self.values
        meets_padding = not self.present.constant and (how.reverse or self.fold.op == "reduce")
        if meets_padding and how.combine.identity is not None:
            leaves, meets_padding = _without_padding(b, how.combine, leaves, self.present)[1], False
        steps = Steps(b, how.combine, dim.extent, how.reverse, self.count if meets_padding else None)
        runs = Runs(steps, leaves, dim)
        return runs, _TOPS[b.plan.trees[self.fold]](steps, runs.totals, top_of(dim))

    def total(self) -> list[Value]:
        return [*self._tree[1].total()]

    def located_total(self, will_scan: bool) -> tuple[Sequence[Value], Value]:
        return self._tree[1].located_total()

    def scan_ahead(self) -> object:
        return self._tree

    def scan(self, prefix: Prefix | None = None) -> list[Value]:
        return self.scan_from(prefix or Prefix({}, self.builder.constant(False, torch.bool)))[0]

    def scan_from(self, prefix: Prefix) -> tuple[list[Value], Sequence[Value]]:
        b, (runs, top) = self.builder, self._tree
        b.comment("Hand the state before each pair down the tree. The state in its middle goes to both halves.")
        # A leaf that no result depends on can be anything.
        start = [prefix.leaves.get(n, b.constant(1, total.dtype)) for n, total in enumerate(runs.totals)]
        after, before, end = top.states(start, is_missing := b.negated(prefix.exists))
        after, before = runs.states(after, before, is_missing)
        return [*after, *before], end
