"""Turns a block's shape into a plan's tile, wherever the user's `Schedule` leaves that open."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from math import prod
from typing import Literal

from tracekern.errors import UnsupportedError
from tracekern.facts import next_power_of_two
from tracekern.fuse.index import Axis
from tracekern.fuse.kernel import Node
from tracekern.schedule import shapes
from tracekern.schedule.guides import guiding_loads
from tracekern.schedule.layout import lay_out
from tracekern.schedule.options import Kind, Schedule
from tracekern.schedule.passes import passes
from tracekern.schedule.plan import SECTOR_BYTES, VECTOR_BYTES, WARP, Plan, Top
from tracekern.schedule.shapes import Shape
from tracekern.schedule.work import Work, leaf_bytes

LARGEST_TILE = 1 << 17
# A `Schedule` that asks for more than these would take minutes to compile, and then spill or not load.
LARGEST_FOLD_BYTES, MOST_PER_THREAD = 4 * LARGEST_TILE, 256


def _is_narrow(fold: Node, plan: Plan) -> bool:
    return any(dim.place is not None and axis not in fold.span for axis, dim in plan.dims.items())


class Tiler:
    def __init__(self, work: Work, options: Schedule) -> None:
        self.work, self.options = work, options

    def capacity(self, shape: Shape) -> int:
        return (self.options.warps or shape.warps) * WARP * shape.per_thread(self.work.element_bytes)

    def run(self) -> int:
        """How many neighbours along the fastest axis a thread holds. An ordered or a short fold wants several."""
        work = self.work
        vector = 1 if work.traffic.is_scalar else VECTOR_BYTES // max(work.traffic.itemsizes)
        is_ordered = any(fold.detail.axis is work.order[0] for fold in work.ordered)
        is_short = any(work.held.get(axis) in shapes.SHORT_ROWS for axis in work.order[:1])
        return max(vector, (shapes.TREE_RUN if work.has_trees else shapes.SHORTEST_RUN) * (is_ordered or is_short))

    def width(self, columns: int) -> int:
        """Up to `columns` neighbours along a parallel axis that is the fastest, or a few sectors of a lesser one."""
        work = self.work
        wanted = columns if work.is_down_columns else SECTOR_BYTES // min(work.traffic.itemsizes)
        wanted = shapes.CROSSWISE_COLUMNS if work.is_crosswise else wanted
        wanted = 1 if work.is_transposing and work.neighbours <= 2 else wanted  # the cache serves the other one
        return self.options.width or min(1 if work.is_bulky else work.neighbours, wanted, max(1, 256 // work.whole))

    def spread(self, width: int) -> dict[Axis, int]:
        """Shares `width` among the parallel axes, fastest first, leaving some for each that a tile should have."""
        work, extents, width = self.work, dict[Axis, int](), self.options.width or width
        for axis in work.parallel:
            waiting = [each for each in work.traffic.shared if each in work.parallel and each not in extents]
            share = 1 << (width.bit_length() // 2) if len(waiting) > 1 else width
            room = prod(work.bucket(each) for each in waiting[1:])
            extents[axis] = min(work.bucket(axis), max(share, width // room))
            width //= extents[axis]
        return extents

    def persistent(self, shape: Shape, width: int) -> Plan:
        """The tile is at least `width` wide."""
        width = max(width, self.capacity(shape) // prod(self.work.held.values()))
        plan = self.laid_out("persistent", self.work.walked, self.work.held | self.spread(width), shape)
        return replace(plan, fences_loads=self.work.has_trees)

    def looped(self, shape: Shape, width: int, vector: int | None = None, order: Sequence[Axis] = ()) -> Plan:
        prefetch = not self.work.is_bulky if self.options.prefetch is None else self.options.prefetch
        plan = self._tiled("looped", shape, width, vector, order)
        has_barriers = any(plan.dims[axis].warps > 1 for axis in self.work.held)
        return replace(plan, prefetch=prefetch, fences_loads=prefetch and not has_barriers)

    def split(self, shape: Shape, width: int, vector: int | None, holds: bool, radix: int | None = None) -> Plan:
        """A block that `holds` keeps its tile while it waits for the prefix. Any other reads it again later."""
        work, plan, columns = self.work, self._tiled("split", shape, width, vector), width * self.work.whole
        radix = radix or (4 if work.is_bulky or columns > shapes.COLUMNS else 32 if columns == 1 else 16)
        while radix > 4 and self.polled_words(plan, radix) > shapes.MOST_POLLED_WORDS * plan.threads:
            radix //= 2
        radix = self.options.radix or radix
        levels = self._levels(plan, radix)
        gaps = max(1, len(passes(work.kernel, work.walked, scans_are_immediate=False)) - 1)
        tile_bytes = prod(dim.extent for dim in plan.dims.values()) * max(2, work.traffic.loaded_bytes)
        tiles = prod(max(1, work.bucket(axis) // dim.extent) for axis, dim in plan.dims.items())
        lead = 0 if holds else min(tiles, shapes.LEAD_BYTES // (gaps * tile_bytes))
        lead = lead if self.options.lead is None else self.options.lead
        least_polled = plan.threads if work.limits.copies_small_values else 1
        plan = replace(plan, radix=radix, levels=levels, lead=lead, least_polled=least_polled)
        if not holds:
            return plan
        fences_loads = bool(work.scans) or not work.traffic.is_scalar
        return replace(plan, fences_loads=fences_loads, registers=self._registers_while_waiting(plan))

    def _levels(self, plan: Plan, radix: int) -> int:
        """A count of up to all the tiles has to fit the levels' digits."""
        tiles = self.work.length // plan.dims[self.work.walked].extent
        return next(levels for levels in count(1) if radix**levels > tiles)

    def polled_words(self, plan: Plan, radix: int) -> int:
        """A block waits for a whole total in each of `radix` slots on each level, and folds them all at once."""
        walked, slots = self.work.walked, next_power_of_two(self._levels(plan, radix) * radix)
        return slots * self._fold_bytes(plan) // plan.dims[walked].extent // 4

    def _fold_bytes(self, plan: Plan) -> int:
        """Of the largest fold's leaves in a tile."""
        folds = self.work.kernel.folds
        return max((leaf_bytes(x) * prod(plan.dims[axis].extent for axis in x.span) for x in folds), default=0)

    def _check_room(self, plan: Plan) -> None:
        options, elements = self.options, prod(dim.extent for dim in plan.dims.values())
        if (options.tile or options.width) and (size := self._fold_bytes(plan)) > LARGEST_FOLD_BYTES:
            excess = f"{size} bytes to scan or reduce, and {LARGEST_FOLD_BYTES} fit: lower `tile` or `width`"
        elif options.warps and (each := elements // plan.threads) > MOST_PER_THREAD:
            excess = f"{each} for each thread, and {MOST_PER_THREAD} fit: raise `warps` or lower `tile`"
        else:
            return
        sides = " x ".join(str(dim.extent) for dim in plan.dims.values())
        raise UnsupportedError(
            f"under {options}, a {plan.kind} kernel would need a tile of {sides} elements. That is {excess}, "
            "or pin only the other kernels, with a dict by their names"
        )

    def _registers_while_waiting(self, plan: Plan) -> int | None:
        """A cap at which one more block fits to take turns at waiting, if that leaves room beside the tile's data."""
        work = self.work
        words = prod(dim.extent for dim in plan.dims.values()) // plan.threads * work.traffic.loaded_words
        if plan.warps == 8 and words <= 64 and [len(fold.operands) for fold in work.kernel.folds] == [1]:
            return shapes.TWO_LARGE_BLOCKS
        if plan.rank != 1 or plan.warps != 4 or work.has_trees:
            return None
        has_many_leaves = any(len(scan.operands) > 2 for scan in work.scans)
        return shapes.THREE_BLOCKS if (plan.trees and words <= 128) or (has_many_leaves and words <= 96) else None

    def _tiled(self, kind: Kind, shape: Shape, width: int, vector: int | None, order: Sequence[Axis] = ()) -> Plan:
        work, extents = self.work, self.spread(width)
        shape, vector = (shapes.BULKY, None) if work.is_bulky else (shape, vector)
        room = self.capacity(shape) // (work.whole * prod(extents.values()))
        extents |= work.held | {work.walked: self.options.tile or min(work.length, max(2, room))}
        return self.laid_out(kind, work.walked, extents, shape, vector=vector, order=order)

    def laid_out(
        self,
        kind: Kind | Literal["pointwise"],
        walked: Axis | None,
        extents: dict[Axis, int],
        shape: Shape,
        warps: int | None = None,
        vector: int | None = None,
        order: Sequence[Axis] = (),
    ) -> Plan:
        work, elements = self.work, prod(extents.values())
        if warps is None and elements > LARGEST_TILE:
            raise UnsupportedError(
                f"a {kind} kernel would need a tile of {elements} elements; {LARGEST_TILE} fit: "
                "pin a smaller tile or another kind, or use smaller blocks"
            )
        if warps is None:
            warps = elements // (WARP * shape.per_thread(work.element_bytes))
            # A full block leaves each thread only 64 registers.
            warps = min(warps, 32 if elements > self.capacity(shapes.LONGEST_PERSISTENT) // 2 else 16)
        warps = max(1, min(self.options.warps or warps, elements // WARP))
        vector = min(self.options.vector or vector or self.run(), next_power_of_two(elements // (warps * WARP)))
        is_stepwise = kind == "looped" and walked is not None and extents[walked] == 1
        folded = [axis for axis in work.held if axis is not walked or not is_stepwise]
        order, outer_run = order or work.order, None
        # Long runs would put each lane in a cache line of its own.
        if next((extents[axis] for axis in order if extents[axis] > 1), 1) <= shapes.NARROW and not work.has_trees:
            outer_run = shapes.NARROW
        if walked and work.is_crosswise and extents[across := work.parallel[0]] <= shapes.CROSSWISE_COLUMNS:
            order, vector, outer_run = list(dict.fromkeys([across, walked, *order])), 1, 2
        in_runs = {*work.traffic.contiguous, *(fold.detail.axis for fold in work.ordered)}
        in_runs |= {walked} if walked and kind == "looped" else set()
        ascends = work.limits.outer_dims_ascend
        dims = lay_out(order, extents, folded, in_runs, walked, warps, vector, ascends, outer_run)
        plan = Plan(kind, dims, walked, prod(dim.warps for dim in dims.values()))
        self._check_room(plan)
        trees = {fold: self._top(fold, plan) for fold in work.ordered if self._is_tree(fold, plan)}
        return replace(plan, trees=trees, guides=guiding_loads(work.kernel, dims)) if trees else plan

    def _top(self, fold: Node, plan: Plan) -> Top:
        work, dim = self.work, plan.dims[fold.detail.axis]
        if work.limits.has_prefixes and dim.lanes >= shapes.FEWEST_PREFIXED:
            return "prefixed"
        # Along an outer dim, the backend's scan pays only if nothing has to be mirrored or carried.
        suits = dim.place == plan.rank - 1 or (plan.kind == "persistent" and not work.has_reverse_scans)
        is_scanned = work.limits.is_slow_across_warps and dim.warps > 1 and suits and not _is_narrow(fold, plan)
        return "scanned" if is_scanned else "butterfly"

    def _is_tree(self, fold: Node, plan: Plan) -> bool:
        work, dim = self.work, plan.dims[fold.detail.axis]
        if _is_narrow(fold, plan) and work.limits.scans_only_whole_tiles:
            return True
        if fold.op == "reduce":
            return False
        # A tree has less left to do once a late prefix comes, and the thread that has the total can publish it.
        is_late = plan.kind == "split" and plan.rank == 1 and dim.run > 1 and len(fold.operands) > 1
        return dim.place is None or work.needs_tree(fold) or (is_late and work.limits.is_slow_across_warps)
