"""The default schedule: a pure function of the kernel, its size buckets and the device's limits."""

from dataclasses import replace
from itertools import count
from math import prod
from typing import Literal

from tracekern.errors import UnsupportedError
from tracekern.facts import Facts, next_power_of_two, product
from tracekern.fuse import chunks, combines
from tracekern.fuse.index import Axis
from tracekern.fuse.kernel import Kernel, Node
from tracekern.fuse.limits import longest
from tracekern.schedule import shapes
from tracekern.schedule.guides import guiding_loads
from tracekern.schedule.layout import NARROW, lay_out
from tracekern.schedule.options import Kind, Schedule
from tracekern.schedule.passes import passes
from tracekern.schedule.plan import REGISTERS, VECTOR_BYTES, WARP, Limits, Plan
from tracekern.schedule.products import matrix_products
from tracekern.schedule.shapes import Shape
from tracekern.schedule.traffic import Traffic

LARGEST_TILE = 1 << 17
SECTOR_BYTES = 32


def schedule(kernel: Kernel, facts: Facts, limits: Limits, options: Schedule) -> Plan:
    is_small = options == Schedule() and facts.at_least(shapes.SMALL, product(axis.size for axis in kernel.axes))
    plan = _Scheduler(kernel, facts.without_divisors() if is_small else facts, limits, options, is_small).plan()
    registers = options.registers or plan.registers
    registers = registers and min(registers, REGISTERS // plan.threads)
    scatters = any(store.indices[0].lookups for store in kernel.stores)
    gathers = any(node.indices[0].lookups for node in kernel.accesses if not node.is_store)
    return replace(plan, is_small=is_small, registers=registers, streams=scatters and not gathers)


class _Scheduler:
    def __init__(self, kernel: Kernel, facts: Facts, limits: Limits, options: Schedule, is_small: bool) -> None:
        self.kernel, self.facts, self.limits, self.options = kernel, facts, limits, options
        self.traffic = Traffic(kernel, facts)
        self.order = self.traffic.fastest_first
        self.parallel = [axis for axis in self.order if axis not in kernel.fold_axes]
        self.held = {axis: self._bucket(axis) for axis in kernel.fold_axes}
        if is_small and len(self.held) == 1:  # powers of four, so that new lengths seldom compile
            self.held = {axis: length << (length.bit_length() - 1) % 2 for axis, length in self.held.items()}
        self.has_trees = any(fold.op == "scan" and self._needs_tree(fold) for fold in kernel.folds)
        leaf_bytes = (sum(leaf.dtype.itemsize for leaf in fold.operands) for fold in kernel.folds)
        # Leaves are made and used up a few at a time, where loads are all in flight at once.
        self.element_bytes = max(1, self.traffic.loaded_bytes, max(leaf_bytes, default=0) // 2)
        ordered = (
            fold.detail.combine for fold in kernel.folds if fold.op == "scan" or not fold.detail.combine.commutative
        )
        self.cost = sum(map(combines.cost, ordered))
        self.is_bulky = self.cost >= combines.BULKY_COST

    def _bucket(self, axis: Axis) -> int:
        return self.facts.bucket(axis.size)

    def _capacity(self, shape: Shape) -> int:
        return (self.options.warps or shape.warps) * WARP * shape.per_thread(self.element_bytes)

    def _vector(self) -> int:
        """How many neighbours along the fastest axis a thread holds."""
        if self.traffic.is_scalar:
            return 1
        is_scanned = any(fold.op == "scan" and fold.detail.axis is self.order[0] for fold in self.kernel.folds)
        return max(
            VECTOR_BYTES // max(self.traffic.itemsizes),
            (shapes.TREE_RUN if self.has_trees else shapes.SHORTEST_RUN) * is_scanned,
        )

    def _fills(self, width: int, times: float = 1) -> bool:
        """Whether tiles of this width make about `times` blocks for each multiprocessor."""
        blocks = int(0.9 * times * self.limits.multiprocessors)
        return self.facts.at_least(product(axis.size for axis in self.parallel), blocks * width)

    def _spread(self, width: int) -> dict[Axis, int]:
        """Shares `width` among the parallel axes, fastest first, leaving some for every contiguous one."""
        extents: dict[Axis, int] = {}
        for axis in self.parallel:
            waiting = [each for each in self.traffic.contiguous if each in self.parallel and each not in extents]
            share = 1 << (width.bit_length() // 2) if len(waiting) > 1 else width
            room = prod(self._bucket(each) for each in waiting[1:])
            extents[axis] = min(self._bucket(axis), max(share, width // room))
            width //= extents[axis]
        return extents

    def plan(self) -> Plan:
        if self.limits.has_dot and (self.kernel.has_loops or prod(self.held.values()) <= 128):
            products, sides = matrix_products(self.kernel)
            if products:
                extents = {axis: self._bucket(axis) if axis in sides else 1 for axis in self.parallel}
                plan = self._laid_out("persistent", None, extents | self.held, shapes.MATRIX, shapes.MATRIX.warps)
                return replace(plan, products=products)
        if not self.kernel.folds:
            extents = self._spread(self.options.width or self._capacity(shapes.POINTWISE))
            return self._laid_out("pointwise", None, extents, shapes.POINTWISE)
        walked = longest(self.kernel.fold_axes, self.facts)
        if self.options.kind is None and self.options.tile is None and self._suits_single_steps(walked):
            extents = self._spread(self.options.width or WARP) | {walked: 1}
            return self._laid_out("looped", walked, extents, shapes.BULKY, warps=1, vector=1)
        if self.options.kind is None and self._suits_lanes_of_their_own(walked):
            self.order = [*self.parallel, walked]
            width = self.options.width or shapes.OWN_LANES.warps * WARP * self._vector()
            return replace(
                self._tiled("looped", walked, shapes.OWN_LANES, width), prefetch=self.options.prefetch is not False
            )
        if self.has_trees and self.options.kind is None and not self.is_bulky and not self.kernel.has_loops:
            return self._as_trees(walked)
        kind = "persistent" if self.kernel.has_loops else self.options.kind or self._kind(walked)
        if kind == "split":
            return self._split(walked)
        return self._persistent(walked) if kind == "persistent" else self._looped(walked)

    # What kind of work this is

    def _whole(self, walked: Axis) -> int:
        """The elements across the other folded axes."""
        return prod(self.held.values()) // self.held[walked]

    def _width(self, walked: Axis, columns: int) -> int:
        """Up to `columns` neighbours along a parallel axis that is the fastest, or whole sectors of a lesser one."""
        neighbours = prod(self._bucket(axis) for axis in self.traffic.contiguous if axis in self.parallel)
        wanted = columns if self.order[0] in self.parallel else SECTOR_BYTES // min(self.traffic.itemsizes)
        return self.options.width or min(1 if self.is_bulky else neighbours, wanted, max(1, 256 // self._whole(walked)))

    def _serial_shape(self, walked: Axis) -> Shape | None:
        """A shape of one warp, if arithmetic is the limit and there are rows enough to keep the GPU busy that way."""
        if self.is_bulky or self.order[0] is not walked:
            return None
        if self.traffic.expansion >= 4 and 1 < self._whole(walked) <= 128 and self._fills(1, times=2):
            return shapes.EXPANDING
        is_costly = self.cost >= shapes.COSTLY_COST and self._whole(walked) == 1
        return shapes.COSTLY_COMBINE if is_costly and self._fills(1, times=8) else None

    def _suits_single_steps(self, walked: Axis) -> bool:
        """Whether each lane should fold alone, an element at a time, so that the kernel has one copy of the combine."""
        if not self.is_bulky or self._whole(walked) > 1 or self.kernel.has_loops:
            return False
        rows = product(axis.size for axis in self.parallel)
        return self.held[walked] <= chunks.LONGEST_SERIAL or self.facts.at_least(rows, chunks.ENOUGH_ROWS)

    def _suits_lanes_of_their_own(self, walked: Axis) -> bool:
        """Whether each lane should fold alone: there are many narrow sequences, and much to do for each row."""
        fastest = self.order[0]
        if fastest is walked or self._whole(walked) > 1 or self.kernel.has_loops or self.is_bulky:
            return False
        row_work = sum(walked in node.axes and fastest not in node.axes for node in self.kernel.nodes)
        is_single_pass = len(passes(self.kernel, walked, scans_are_immediate=True)) == 1
        return row_work >= shapes.COSTLY_COST and is_single_pass and self._bucket(fastest) >= 8 and self._fills(2048)

    def _kind(self, walked: Axis) -> Kind:
        length, whole = self.held[walked], self._whole(walked)
        if self.options.tile is not None and length <= self.options.tile:
            return "persistent"
        if self.is_bulky and self.options.tile is None:
            tiles = length * whole * self._width(walked, shapes.COLUMNS) // self._capacity(shapes.BULKY)
            return "persistent" if tiles <= 1 else "looped" if tiles <= 16 or self._fills(1, times=4) else "split"
        sweeps = passes(self.kernel, walked, scans_are_immediate=True)
        has_scans = any(fold.op == "scan" for fold in self.kernel.folds)
        # Holding the axis saves a second read, which is worth a narrower tile.
        elements = length * whole * self._width(walked, shapes.SPLIT_COLUMNS if len(sweeps) == 1 else 8)
        largest = shapes.LONGEST_SINGLE_PASS if len(sweeps) == 1 and has_scans else shapes.LONGEST_PERSISTENT
        if largest is shapes.LONGEST_SINGLE_PASS and self.traffic.is_scalar and self.order[0] is walked:
            largest = shapes.LONGEST_SCALAR_SINGLE_PASS
        serial = self._serial_shape(walked) if len(sweeps) == 1 else None
        if self.options.tile is None and elements <= self._capacity(serial or largest):
            return "persistent"
        if serial or elements <= shapes.MOST_STEPS_BEFORE_SPLIT * self._capacity(shapes.LOOPED_FEW_ROWS):
            is_reread = len(sweeps) > 1 and self._fills(1)
        else:
            # Splitting costs a lone reduction next to nothing.
            if not self._fills(
                self._width(walked, shapes.COLUMNS // 2), times=1 if has_scans or len(sweeps) > 1 else 4
            ):
                return "split"
            is_reread = len(sweeps) > 1
        # Split passes follow each other closely enough to find a row still in the cache.
        fits_cache = self.order[0] is walked and elements * self.element_bytes <= shapes.LONGEST_CACHED_ROW
        return "split" if is_reread and fits_cache and whole == 1 else "looped"

    def _as_trees(self, walked: Axis) -> Plan:
        """Each round of a tree repeats the steps between threads, so a thread gets one long run, and few warps."""
        length, whole, width = self.held[walked], self._whole(walked), self._width(walked, shapes.COLUMNS)
        is_along_rows = self.order[0] is walked
        if is_along_rows and whole > 1:
            shape, width = shapes.TREE_EXPANDING, self.options.width or 1
        elif is_along_rows:
            shape = shapes.TREE_SCALAR_ROWS if self.traffic.is_scalar else shapes.TREE_ROWS
        elif self._fills(min(width, WARP), times=16):
            shape, width = shapes.TREE_ONE_WARP, min(width, WARP)
        else:
            shape = shapes.TREE_COLUMNS
            width = width if self._fills(width) else self._width(walked, shapes.COLUMNS // 2)
        steps = length * whole * width // self._capacity(shape)
        if length <= (self.options.tile or 0) or (steps <= shapes.MOST_TREE_STEPS_HELD and not self.options.tile):
            extents = self.held | self._spread(max(width, self._capacity(shape) // (length * whole)))
            return self._laid_out("persistent", walked, extents, shape)
        if steps > shapes.MOST_STEPS_BEFORE_SPLIT and not self._fills(width, times=4 if is_along_rows else 1):
            return self._split(walked, shape)
        vector = min(self._vector(), width // WARP) or None if shape is shapes.TREE_COLUMNS else None
        return replace(self._tiled("looped", walked, shape, width, vector), prefetch=self.options.prefetch is not False)

    # The three kinds

    def _persistent(self, walked: Axis) -> Plan:
        held, shape = prod(self.held.values()), shapes.BULKY if self.is_bulky else shapes.PERSISTENT
        room = max(1, self._capacity(shapes.LONGEST_PERSISTENT) // held)
        width = max(min(self._width(walked, shapes.SPLIT_COLUMNS), room), self._capacity(shape) // held)
        return self._laid_out("persistent", walked, self.held | self._spread(self.options.width or width), shape)

    def _tiled(self, kind: Kind, walked: Axis, shape: Shape, width: int, vector: int | None = None) -> Plan:
        shape, vector = (shapes.BULKY, None) if self.is_bulky else (shape, vector)
        extents = self._spread(width)
        room = self._capacity(shape) // (self._whole(walked) * prod(extents.values()))
        tile = self.options.tile or min(self.held[walked], max(2, room))
        return self._laid_out(kind, walked, extents | self.held | {walked: tile}, shape, vector=vector)

    def _looped(self, walked: Axis) -> Plan:
        width, vector, shape = self._width(walked, shapes.COLUMNS), None, self._serial_shape(walked)
        if shape is shapes.EXPANDING:
            width = self.options.width or next((n for n in (shapes.SHARING_ROWS, 2) if self._fills(n, times=8)), 1)
        elif shape is shapes.COSTLY_COMBINE:
            vector = shape.elements
        elif self.order[0] in self.parallel:
            is_light = shapes.LOOPED_COLUMNS.per_thread(self.element_bytes) == shapes.LOOPED_COLUMNS.elements
            shape = shapes.LOOPED_COLUMNS if is_light else shapes.LOOPED_HEAVY_COLUMNS
            width = width if self._fills(width) else self._width(walked, shapes.COLUMNS // 2)
            vector = (
                min(self._vector(), width // WARP) or None
            )  # a warp lies across the columns, and each lane folds serially
        elif self.order[0] is not walked and self._whole(walked) <= shapes.COLUMNS:
            shape = shapes.LOOPED_FOLDED_COLUMNS
        else:
            shape = shapes.LOOPED if self._fills(width, times=4) else shapes.LOOPED_FEW_ROWS
        prefetch = not self.is_bulky if self.options.prefetch is None else self.options.prefetch
        return replace(self._tiled("looped", walked, shape, width, vector), prefetch=prefetch)

    def _split(self, walked: Axis, tree_shape: Shape | None = None) -> Plan:
        # Lone scans keep their tile in registers while they wait for its prefix. The rest read it again later.
        holds = len(passes(self.kernel, walked, scans_are_immediate=True)) == 1 and not self.is_bulky
        held_bytes = sum(
            leaf.dtype.itemsize for fold in self.kernel.folds if fold.op == "scan" for leaf in fold.operands
        )
        width, vector = self._width(walked, shapes.SPLIT_COLUMNS), None
        is_line = width * self._whole(walked) == 1
        shape = shapes.SPLIT if not holds else shapes.SPLIT_HOLDING if is_line else shapes.SPLIT_HOLDING_COLUMNS
        if holds and held_bytes * shape.elements > shape.bytes:
            shape, width = shapes.SPLIT_HOLDING_HEAVY, self._width(walked, shapes.SPLIT_COLUMNS // 2)
            vector = None if is_line else min(self._vector(), shapes.SHORTEST_RUN)
        if width * self._whole(walked) <= NARROW and self.traffic.is_scalar:
            shape = shapes.SPLIT_HOLDING_HEAVY if holds else shapes.SCALAR_SPLIT
        elif is_line and self.cost >= shapes.COSTLY_COST:
            vector = shapes.COSTLY_RUN
        plan = self._tiled("split", walked, tree_shape or shape, width, vector)
        columns = width * self._whole(walked)
        radix = self.options.radix or (4 if self.is_bulky or columns > shapes.COLUMNS else 32 if is_line else 16)
        # A count of up to all the tiles has to fit the levels' digits.
        levels = next(levels for levels in count(1) if radix**levels > self.held[walked] // plan.dims[walked].extent)
        gaps = max(1, len(passes(self.kernel, walked, scans_are_immediate=False)) - 1)
        tile_bytes = prod(dim.extent for dim in plan.dims.values()) * max(2, self.traffic.loaded_bytes)
        lead = 0 if holds else shapes.LEAD_BYTES // (gaps * tile_bytes)
        tiles = prod(max(1, self._bucket(axis) // dim.extent) for axis, dim in plan.dims.items())
        lead = min(lead, tiles) if self.options.lead is None else self.options.lead
        least_polled = plan.threads if self.limits.copies_small_values else 1
        return replace(plan, radix=radix, levels=levels, lead=lead, least_polled=least_polled)

    def _laid_out(
        self,
        kind: Kind | Literal["pointwise"],
        walked: Axis | None,
        extents: dict[Axis, int],
        shape: Shape,
        warps: int | None = None,
        vector: int | None = None,
    ) -> Plan:
        elements = prod(extents.values())
        if warps is None and elements > LARGEST_TILE:
            raise UnsupportedError(f"a {kind} kernel would need a tile of {elements} elements; {LARGEST_TILE} fit")
        if warps is None:
            warps = elements // (WARP * shape.per_thread(self.element_bytes))
            # A full block leaves each thread only 64 registers.
            warps = min(warps, 32 if elements > self._capacity(shapes.LONGEST_PERSISTENT) // 2 else 16)
        warps = max(1, min(self.options.warps or warps, elements // WARP))
        vector = self.options.vector or vector or self._vector()
        vector = min(vector, next_power_of_two(elements // (warps * WARP)))
        is_stepwise = kind == "looped" and walked is not None and extents[walked] == 1
        folded = [axis for axis in self.held if axis is not walked or not is_stepwise]
        dims = lay_out(
            self.order, extents, folded, walked, warps, vector, self.limits.outer_dims_ascend, self.has_trees
        )
        trees = frozenset(
            fold
            for fold in self.kernel.folds
            if fold.op == "scan" and (fold.detail.axis not in folded or self._needs_tree(fold))
        )
        guides = guiding_loads(self.kernel, dims) if trees else frozenset[Node]()
        return Plan(kind, dims, walked, prod(dim.warps for dim in dims.values()), trees=trees, guides=guides)

    def _needs_tree(self, scan: Node) -> bool:
        """The backends' own scans go forwards, and give only the state after each position."""
        is_read_behind = max(self.kernel.used_results(scan)) >= len(scan.operands)
        return scan.detail.reverse or is_read_behind
