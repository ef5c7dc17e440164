"""The looped schedule: one block walks the axis, and carries each fold from tile to tile."""

from collections.abc import Callable, Container
from math import prod

from tracekern.fuse.index import Axis
from tracekern.fuse.kernel import Kernel, Node, walk
from tracekern.graph import Size
from tracekern.lower import folds
from tracekern.lower.builder import Builder, Loop, named
from tracekern.lower.grid import Grid, tile_count, tiles_along
from tracekern.lower.program import Pointer, Value
from tracekern.lower.tile import Tile
from tracekern.schedule.passes import Pass, passes


def lower_looped(b: Builder, kernel: Kernel, axis: Axis, block: Value) -> Size:
    grid = Grid(b, (each for each in b.plan.dims if each is not axis))
    outer = Tile(b, grid.numbers(block))
    walker = _Walker(b, kernel, axis, outer, block, grid.size)
    for current in walker.passes:
        walker.walk(current)
    for store in kernel.stores:
        if axis not in store.axes:
            outer.store(store)
    return grid.size


class _Walker:
    def __init__(self, b: Builder, kernel: Kernel, axis: Axis, outer: Tile, block: Value, blocks: Size) -> None:
        self.b, self.kernel, self.axis, self.outer, self.block = b, kernel, axis, outer, block
        self.passes = passes(kernel, axis, scans_are_immediate=True)
        # A pass that needs a scan of the other direction restarts it, tile by tile, from saved prefixes.
        self.saved: dict[Node, dict[int, Pointer]] = {}
        reduced: set[Node] = set()
        for current in self.passes:
            for scan in self._scans(current, reduced):
                if scan.detail.reverse != current.reverse and scan not in self.saved:
                    count = blocks * tile_count(b, axis) * prod(dim.extent for dim in outer.dims_of(scan.axes - {axis}))
                    self.saved[scan] = {
                        leaf: b.scratch_pointer("prefixes", scan.operands[leaf].dtype, count, zeroed=False)
                        for leaf in kernel.carried_leaves(scan)
                    }
            reduced.update(fold for fold in current.folds if fold.op == "reduce")

    def _scans(self, current: Pass, known: Container[Node]) -> list[Node]:
        needed = walk(current.folds + current.stores, known)
        return [node for node in needed if node.op == "scan" and node.crosses_tiles(self.axis)]

    def walk(self, current: Pass) -> None:
        b, tiles = self.b, tiles_along(self.b, self.axis)
        scans = self._scans(current, self.outer)
        if any(scan.detail.reverse != current.reverse for scan in scans):
            b.effect("barrier")
        with b.loop() as loop:
            step = loop.variable(b.constant(0), "step")
            loop.run_while(lambda: b.op("lt", step, tiles))

            def tile_at(step: Value) -> Tile:
                number = b.op("sub", b.op("sub", tiles, 1), step) if current.reverse else step
                return Tile(b, {self.axis: number}, self.outer)

            tile = tile_at(step)
            if b.plan.prefetch:
                self._prefetch(
                    loop, current, tile, tile_at, b.op("minimum", b.op("add", step, 1), b.op("sub", tiles, 1))
                )
            tile.load_ahead(walk(current.folds + current.stores, self.outer))
            has_prefix = named(b.op("gt", step, 0), "has_prefix")
            for scan in scans:
                if scan.detail.reverse == current.reverse:
                    self._carry_scan(loop, tile, scan, has_prefix, save=scan in current.folds)
                else:
                    self._restart_scan(tile, scan, b.op("lt", step, b.op("sub", tiles, 1)))
            finishers = {
                fold: self._accumulate(loop, tile, fold, has_prefix, current.reverse)
                for fold in current.folds
                if fold.op == "reduce"
            }
            for store in current.stores:
                tile.store(store)
            loop.update(step, b.op("add", step, 1))
        for fold, finish in finishers.items():
            self.outer.results[fold] = finish()

    def _prefetch(self, loop: Loop, current: Pass, tile: Tile, tile_at: Callable[[Value], Tile], ahead: Value) -> None:
        b, following = self.b, tile_at(ahead)
        with b.into(loop.outer):
            first = tile_at(b.constant(0))
        for node in tile.independent_loads(walk(current.folds + current.stores, self.outer)):
            # Beside a second layout there are no registers for the loads that rows share, which hit the cache anyway.
            if self.axis in node.axes and not (b.plan.compact.nodes and node in b.plan.guides):
                with b.into(loop.outer):
                    fetched = first.home_of(node).fetch(node)
                variable = loop.variable(fetched, node.detail.name)
                loop.update(variable, following.home_of(node).fetch(node))
                home = tile.home_of(node)
                home.values[node] = home.unpack(node, variable)

    def _saved_at(self, tile: Tile, scan: Node) -> Value:
        """Where the prefix before this tile is saved."""
        b, dims = self.b, tile.dims_of(scan.axes - {self.axis})
        slot = b.op("add", b.op("mul", self.block, tiles_along(b, self.axis)), tile.numbers[self.axis])
        return b.op("add", b.op("mul", slot, prod(dim.extent for dim in dims)), b.element_number(dims))

    def _carry_scan(self, loop: Loop, tile: Tile, scan: Node, has_prefix: Value, save: bool) -> None:
        b, leaves = self.b, tile.leaves(scan)
        carries = {
            leaf: loop.variable(b.constant(0, scan.operands[leaf].dtype), "carry", leaves.prefix_dims)
            for leaf in self.kernel.carried_leaves(scan)
        }
        tile.results[scan], totals = leaves.scan_from(folds.Prefix(carries, has_prefix))
        for leaf, carry in carries.items():
            loop.update(carry, totals[leaf])
        if save and scan in self.saved:
            offsets = b.broadcast(self._saved_at(tile, scan), leaves.prefix_dims)
            # A tree's prefix is repeated along the axis.
            is_first = b.all(b.op("eq", b.arange(dim), 0) for dim in offsets.dims if dim.place == leaves.dim.place)
            for pointer, carry in zip(self.saved[scan].values(), carries.values()):
                b.effect("store", offsets, is_first, carry, pointer=pointer, vector=1, last=False)

    def _restart_scan(self, tile: Tile, scan: Node, has_prefix: Value) -> None:
        at, mask = self._saved_at(tile, scan), self.b.all([])
        prefix = {
            leaf: self.b.emit(
                "load", [at, mask], Value(pointer.value.dtype, at.dims, "prefix"), pointer=pointer, vector=1, last=False
            )
            for leaf, pointer in self.saved[scan].items()
        }
        tile.results[scan], _ = tile.leaves(scan).scan_from(folds.Prefix(prefix, has_prefix))

    def _accumulate(
        self, loop: Loop, tile: Tile, fold: Node, has_prefix: Value, backwards: bool
    ) -> Callable[[], list[Value]]:
        """Adds this tile to a reduction. Returns what finishes the reduction after the loop."""
        b, combine, leaves = self.b, fold.detail.combine, tile.leaves(fold)
        if combine.commutative and combine.identity is not None:
            # Each position keeps a total of its own, so that threads meet only once. Short of registers, each run.
            if any(each.op == "scan" for each in self.kernel.folds) or leaves.dim.place != b.plan.rank - 1:
                leaves = leaves.by_runs()
            partials = [
                loop.variable(b.constant(neutral, leaf.dtype), "partial", leaves.dims)
                for neutral, leaf in zip(combine.identity, leaves.values)
            ]
            for partial, value in zip(
                partials, b.select(leaves.present, b.apply(combine, partials, leaves.values), partials)
            ):
                loop.update(partial, value)
            return lambda: folds.reduce(b, combine, partials, leaves.dim, b.all([]))
        totals = leaves.total()
        carries = [loop.variable(b.constant(0, total.dtype), "carry", total.dims) for total in totals]
        first, second = (carries, totals) if fold.detail.reverse == backwards else (totals, carries)
        for carry, value in zip(carries, b.select(has_prefix, b.apply(combine, first, second), totals)):
            loop.update(carry, value)
        return lambda: carries
