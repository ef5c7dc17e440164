"""Scans and reductions within one tile, with its padding and with the prefix that comes before it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch

from tracekern.fuse import combines
from tracekern.fuse.kernel import Kernel, Node
from tracekern.graph import Combine
from tracekern.lower.builder import Builder, joined, named, without
from tracekern.lower.program import Let, Value
from tracekern.schedule.plan import Dim

# A program defines one function for each combine, so a derived one has to be the same object each time.
_guarded = lru_cache(maxsize=64)(combines.guarded)
swapped = lru_cache(maxsize=64)(combines.swapped)


@dataclass(frozen=True)
class Prefix:
    """The fold of all earlier tiles: those of its leaves that matter, valid where it `exists`."""

    leaves: Mapping[int, Value]
    exists: Value


def carried_leaves(kernel: Kernel, fold: Node) -> list[int]:
    used = (node.detail for node in kernel.nodes if node.op == "leaf" and node.operands[0] is fold)
    return combines.carried_leaves(fold.detail.combine, used)


def _without_padding(
    b: Builder, combine: Combine, leaves: Sequence[Value], present: Value
) -> tuple[Combine, Sequence[Value]]:
    if present.constant:
        return combine, leaves
    if combine.identity is not None:
        return combine, [b.op("where", present, leaf, neutral) for leaf, neutral in zip(leaves, combine.identity)]
    return _guarded(combine), [*leaves, b.cast(present, torch.int32)]


def reduce(b: Builder, combine: Combine, leaves: Sequence[Value], dim: Dim, present: Value) -> list[Value]:
    """Folds the leaves that are `present` along `dim`, in order."""
    count = len(leaves)
    combine, leaves = _without_padding(b, combine, leaves, present)
    dims = joined([dim, *(each for leaf in leaves for each in leaf.dims)])
    totals = tuple(Value(leaf.dtype, without(dims, dim), "total") for leaf in leaves)
    operands = tuple(b.broadcast(leaf, dims) for leaf in leaves)
    b.body.append(Let("reduce", operands, totals, {"combine": b.function(combine), "dim": dim}))
    return list(totals[:count])


@dataclass(frozen=True)
class Leaves:
    """A fold's operands over one tile."""

    builder: Builder
    fold: Node
    values: list[Value]
    dims: tuple[Dim, ...]
    dim: Dim
    present: Value

    def total(self) -> list[Value]:
        b, how = self.builder, self.fold.detail
        # Only the last tile has padding, and a forward scan never uses that tile's total.
        present = b.constant(True, torch.bool) if self.fold.op == "scan" and not how.reverse else self.present
        return reduce(b, swapped(how.combine) if how.reverse else how.combine, self.values, self.dim, present)

    def scan(self, prefix: Prefix | None = None) -> tuple[list[Value], list[Value]]:
        """The scan's results, and the inclusive prefix at the tile's end."""
        b, how, count = self.builder, self.fold.detail, len(self.values)
        combine, leaves = how.combine, list(self.values)
        is_first = b.op("eq", b.arange(self.dim), self.dim.extent - 1 if how.reverse else 0)
        if prefix is not None:
            # The prefix joins the first element alone, which costs the other elements nothing.
            joined_leaves = b.apply(combine, [prefix.leaves.get(n, leaf) for n, leaf in enumerate(leaves)], leaves)
            joins = named(b.op("and", is_first, prefix.exists), "joins")
            leaves = [b.op("where", joins, joined_leaves[n], leaf) if n in prefix.leaves else leaf
                      for n, leaf in enumerate(leaves)]  # fmt: skip
        operands: Sequence[Value] = leaves
        if how.reverse:
            combine, operands = _without_padding(b, combine, leaves, self.present)
        operands = tuple(b.broadcast(leaf, self.dims) for leaf in operands)
        scanned = [Value(leaf.dtype, self.dims, "scanned") for leaf in operands]
        totals = [Value(leaf.dtype, without(self.dims, self.dim), "total") for leaf in operands]
        attributes = {"combine": b.function(combine), "dim": self.dim, "reverse": how.reverse}
        b.body.append(Let("scan", operands, (*scanned, *totals), attributes))
        if how.exclusive:
            for n, leaf in enumerate(scanned[:count]):
                scanned[n] = b.emit("shift", [leaf], Value(leaf.dtype, self.dims), dim=self.dim, reverse=how.reverse)
                if prefix is not None and n in prefix.leaves:
                    scanned[n] = b.op("where", is_first, prefix.leaves[n], scanned[n])
        return scanned[:count], totals[:count]
