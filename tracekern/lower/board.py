"""The board on which the blocks of a split kernel share tile totals.

Totals meet in a tree of fixed radix, so the bracketing never depends on timing. Each 32 bits of a total travel in
a 64-bit word with their own ready flag, so no fence is needed. Every word is written once.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import torch

from tracekern.facts import next_power_of_two
from tracekern.fuse.combines import swapped
from tracekern.fuse.kernel import Node
from tracekern.graph import Size
from tracekern.lower import folds
from tracekern.lower.builder import Builder, joined, named
from tracekern.lower.grid import tile_count, tiles_along
from tracekern.lower.program import READY, Let, Value
from tracekern.schedule.plan import LINE_BYTES, VECTOR_BYTES, Dim


class Board:
    """One fold's trees: one for each row of tiles along its axis. `columns` are the dims of a total.

    Tiles are numbered in the order of their blocks, which may be one that `descends` the axis.
    """

    def __init__(self, b: Builder, fold: Node, columns: tuple[Dim, ...], rows: Size, descends: bool) -> None:
        self.b, self.columns, plan, axis = b, columns, b.plan, fold.detail.axis
        self.dtypes = [leaf.dtype for leaf in fold.operands]
        self.tiles = tiles_along(b, axis)
        # A scan against that order counts its tiles from the last. Such a reduction only swaps its operands.
        self.is_mirrored = fold.op == "scan" and fold.detail.reverse != descends
        is_swapped = fold.op == "reduce" and fold.detail.reverse != descends
        self.combine = swapped(fold.detail.combine) if is_swapped else fold.detail.combine
        self.width = prod(dim.extent for dim in columns)
        self.fields = sum(dtype.itemsize // 4 for dtype in self.dtypes)
        # Neighbouring entries keep each field side by side, so that a poll touches few lines.
        self.group = max(1, LINE_BYTES // (8 * self.width)) if self.fields > 1 else 1
        words = (rows * 2 * tile_count(b, axis) + self.group) * self.fields * self.width
        self.pointer = b.scratch_pointer("board", torch.int64, words, zeroed=True)
        self.pointer.alignment = min(VECTOR_BYTES, 8 * (columns[-1].run if columns else 2))  # the tile's own vectors
        along = plan.dims[axis]
        slots = max(next_power_of_two(plan.levels * plan.radix), along.threads, plan.least_polled // self.width)
        self.slots = replace(along, name="slot", run=slots // along.threads, rounds=1)

    def _rank(self, tile: Value) -> Value:
        return self.b.op("sub", self.b.op("sub", self.tiles, 1), tile) if self.is_mirrored else tile

    def _offsets(self, row: Value, level: Value, node: Value) -> list[Value]:
        """Each level has half the room of the one below it, which is enough for any radix."""
        b = self.b
        room = b.op("mul", self.tiles, 2)
        before = b.constant(0) if level.constant == 0 else b.op("sub", room, b.op("shr", room, level))
        entry = b.op("add", b.op("add", b.op("mul", row, room), before), node)
        place = b.op("mul", entry, self.fields)
        if self.group > 1:
            place = b.op("sub", place, b.op("mul", b.op("and", named(entry, "entry"), self.group - 1), self.fields - 1))
        first = named(b.op("add", b.op("mul", place, self.width), b.element_number(self.columns)), "at")
        return [b.op("add", first, field * self.group * self.width) for field in range(self.fields)]

    def _publish(self, row: Value, level: Value, node: Value, totals: Sequence[Value], mask: Value) -> None:
        b, fields, dims = self.b, [], joined([*self.columns, *mask.dims])
        for total in totals:
            bits = b.broadcast(total, dims)
            if total.dtype.is_floating_point:
                bits = b.op("bitcast", bits, dtype=torch.int32 if total.dtype.itemsize == 4 else torch.int64)
            bits = b.cast(bits, torch.int64)
            fields += [bits] if total.dtype.itemsize == 4 else [bits, b.op("shr", bits, 32)]
        for offset, field in zip(self._offsets(row, level, node), fields):
            word = b.op("or", b.op("and", field, READY - 1), READY)
            b.effect("publish", b.broadcast(offset, dims), mask, word, pointer=self.pointer)

    def _fold(self, row: Value, level: Value, node: Value, wanted: Value) -> list[Value]:
        """Waits for the `wanted` slots' nodes, and folds them in slot order."""
        b = self.b
        words = [Value(torch.int64, joined([self.slots, *self.columns]), "word") for _ in range(self.fields)]
        b.body.append(Let("wait", (wanted, *self._offsets(row, level, node)), tuple(words), {"pointer": self.pointer}))
        leaves, fields = [], iter(words)
        for dtype in self.dtypes:
            if dtype.itemsize == 4:
                bits = b.cast(next(fields), torch.int32)
            else:
                bits = b.op("or", b.op("and", next(fields), READY - 1), b.op("shl", next(fields), 32))
            leaves.append(b.op("bitcast", bits, dtype=dtype) if dtype.is_floating_point else bits)
        return folds.reduce(b, self.combine, leaves, self.slots, wanted)

    def announce(self, row: Value, tile: Value, totals: Sequence[Value], mask: Value) -> None:
        """Publishes a tile's total. Of the tiles under a node, the one with the highest id publishes the node's."""
        b, radix, rank = self.b, self.b.plan.radix, self._rank(tile)
        self._publish(row, b.constant(0), rank, totals, mask)
        with b.loop() as loop:
            level, node = loop.variable(b.constant(0), "level"), loop.variable(rank, "node")
            if self.is_mirrored:
                nodes = loop.variable(self.tiles, "nodes")
                loop.update(nodes, b.op("quot", nodes, radix))
                loop.run_while(
                    lambda: b.all(
                        [b.op("eq", b.op("rem", node, radix), 0), b.op("le", b.op("add", node, radix), nodes)]
                    )
                )
            else:
                loop.run_while(lambda: b.op("eq", b.op("rem", node, radix), radix - 1))
            parent, above = named(b.op("quot", node, radix), "parent"), b.op("add", level, 1)
            slot = b.arange(self.slots)
            children = b.op("add", b.op("mul", parent, radix), slot)
            folded = self._fold(row, level, children, named(b.op("lt", slot, radix), "wanted"))
            self._publish(row, above, parent, folded, b.all([]))
            loop.update(level, above)
            loop.update(node, parent)

    def _first(self, row: Value, count: Value) -> list[Value]:
        """The fold of the first `count` tiles: each digit of `count` says how many nodes of its level it takes."""
        b, radix, slot = self.b, self.b.plan.radix, self.b.arange(self.slots)
        bits = radix.bit_length() - 1
        level = b.op("minimum", b.op("quot", b.op("sub", self.slots.extent - 1, slot), radix), b.plan.levels)
        nodes = named(b.op("shr", count, b.op("minimum", b.op("mul", named(level, "level"), bits), 31)), "nodes")
        digit, child = named(b.op("and", nodes, radix - 1), "digit"), b.op("rem", slot, radix)
        wanted = named(b.op("lt", child, digit), "wanted")
        return self._fold(row, level, b.op("add", b.op("sub", nodes, digit), child), wanted)

    def prefix(self, row: Value, tile: Value, leaves: Sequence[int]) -> folds.Prefix:
        rank = self._rank(tile)
        values = self._first(row, rank)
        return folds.Prefix({leaf: values[leaf] for leaf in leaves}, self.b.op("gt", rank, 0))

    def total(self, row: Value) -> list[Value]:
        return self._first(row, self.tiles)
