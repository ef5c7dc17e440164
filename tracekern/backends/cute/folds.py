"""Scans and reductions along one dim of a tile, for generated CuTe kernels.

Each lane folds its own run serially, shuffles join the lanes, and shared memory joins the warps. Nothing here needs
an identity, and the total work is linear.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from cutlass import cute
from cutlass.cutlass_dsl import if_generate

from tracekern.backends.cute.ops import select
from tracekern.backends.cute.tile import Scalar, Tile, gathered, gathered_along, lane_of, thread_id, warp_of
from tracekern.schedule.plan import Dim

type Element = tuple[Scalar, ...]  # one scalar for each leaf
type Column = list[Element]  # what a thread holds along the dim, in order


def _pick(condition: Scalar, chosen: Element, otherwise: Element) -> Element:
    return tuple(select(condition, first, second) for first, second in zip(chosen, otherwise))


def _chunks(column: Column, size: int) -> list[Column]:
    return [column[first : first + size] for first in range(0, len(column), size)]


def _doublings(count: int) -> list[int]:
    return [1 << bit for bit in range(count.bit_length() - 1)]


@dataclass
class Line:
    """The threads along one dim."""

    dim: Dim
    threads: int
    function: Callable[..., Any] | None = None
    reverse: bool = False  # numbers them, and each one's own elements, from the other end

    def __post_init__(self) -> None:
        self.lane, self.warp, self._step = lane_of(self.dim), warp_of(self.dim), -1 if self.reverse else 1
        if self.reverse:
            self.lane, self.warp = self.lane ^ self.dim.lanes - 1, self.warp ^ self.dim.warps - 1

    def combine(self, left: Element, right: Element) -> Element:
        assert self.function is not None
        result = self.function(*left, *right)
        return result if isinstance(result, tuple) else (result,)

    def columns(self, leaves: Sequence[Tile]) -> list[Column]:
        place = leaves[0].dims.index(self.dim)
        arrays = (np.moveaxis(leaf.registers, place, -1).reshape(-1, self.dim.rounds * self.dim.run) for leaf in leaves)
        return [list(zip(*rows))[:: self._step] for rows in zip(*arrays)]

    def tiles(self, columns: Sequence[Column], dims: tuple[Dim, ...]) -> list[Tile]:
        elements = (element for column in columns for element in column[:: self._step])
        return [gathered_along(dims, self.dim, scalars) for scalars in zip(*elements)]

    def totals(self, elements: Sequence[Element], dims: tuple[Dim, ...]) -> list[Tile | Scalar]:
        return [gathered([dim for dim in dims if dim != self.dim], scalars) for scalars in zip(*elements)]

    # Across lanes

    def from_lane(self, element: Element, lane: Scalar) -> Element:
        if self.dim.lanes == 1:
            return element
        source = thread_id() ^ ((lane ^ self.lane) & self.dim.lanes - 1) * self.dim.lane_stride
        return tuple(cute.arch.shuffle_sync(scalar, source) for scalar in element)

    def across(self, element: Element, distance: int) -> Element:
        return tuple(cute.arch.shuffle_sync_bfly(scalar, distance * self.dim.lane_stride) for scalar in element)

    def scan_lanes(self, element: Element, lanes: int) -> Element:
        for step in _doublings(lanes):
            element = _pick(
                self.lane >= step, self.combine(self.from_lane(element, self.lane - step), element), element
            )
        return element

    def reduce_lanes(self, element: Element, lanes: int, commutes: bool) -> Element:
        for step in _doublings(lanes):
            other = self.across(element, step)
            if commutes:
                element = self.combine(element, other)
            else:
                is_left = self.lane & step == 0
                element = self.combine(_pick(is_left, element, other), _pick(is_left, other, element))
        return element

    # Across warps

    def exchange(self, elements: Sequence[Element], sources: Sequence[Scalar]) -> list[Column]:
        """Each warp's last lane offers an element for each column. Every thread reads those of the `sources` warps."""
        dim, slots = self.dim, self.threads // self.dim.lanes
        regions, used = [], 0
        for scalar in (scalar for element in elements for scalar in element):
            pointer = cute.recast_ptr(cute.arch.get_dyn_smem(cute.Int8, 16) + used, dtype=type(scalar))
            regions.append((cute.make_tensor(pointer, cute.make_layout(slots)), scalar))
            used += slots * scalar.width // 8

        def slot(warp: Scalar) -> Scalar:
            thread = thread_id() ^ ((warp ^ self.warp) & dim.warps - 1) * dim.warp_stride
            above = thread >> (dim.lane_stride * dim.lanes).bit_length() - 1
            return above * dim.lane_stride + (thread & dim.lane_stride - 1)

        def offer() -> None:
            own = slot(self.warp)
            for region, scalar in regions:
                region[own] = scalar

        if_generate(self.lane == dim.lanes - 1, offer)
        cute.arch.sync_threads()
        read = [_chunks([region[at] for region, _ in regions], len(elements[0])) for at in map(slot, sources)]
        cute.arch.sync_threads()
        return [[tuple(element) for element in column] for column in zip(*read)]

    def gather_warps(self, elements: Sequence[Element]) -> tuple[list[Column], int]:
        """Deals the warps' elements out to the lanes in runs. Also says how many lanes that takes."""
        lanes = min(self.dim.lanes, self.dim.warps)
        run = self.dim.warps // lanes
        return self.exchange(elements, [(self.lane & lanes - 1) * run + i for i in range(run)]), lanes

    def scan_warps(self, totals: Column, lanes: int) -> tuple[Element, Element]:
        """The fold of the earlier warps, undefined in the first, and of all."""
        scanned, run = list(accumulate(totals, self.combine)), len(totals)
        end = self.scan_lanes(scanned[-1], lanes)
        if run > 1 and lanes > 1:
            before = self.from_lane(end, self.lane - 1)
            scanned = [_pick(self.lane > 0, self.combine(before, each), each) for each in scanned]
        previous, wanted = self.warp - 1, end
        for i in range(run - 1):
            wanted = _pick(previous & run - 1 == i, scanned[i], wanted)
        return self.from_lane(wanted, previous >> run.bit_length() - 1), self.from_lane(end, lanes - 1)


def _before_runs(line: Line, columns: Sequence[Column]) -> tuple[list[list[Any]], list[Element]]:
    """From each run's total, its prefix out of the earlier lanes, rounds and warps that exist. Also the totals."""
    dim, prefixes, totals = line.dim, list[list[tuple[Element, Scalar | bool] | None]](), list[Element]()
    for runs in columns:
        prefixes.append([])
        total = None
        for run in runs:
            end = line.scan_lanes(run, dim.lanes)
            prefix = (line.from_lane(end, line.lane - 1), line.lane > 0) if dim.lanes > 1 else None
            prefixes[-1].append(prefix if total is None else _preceded(line, (total, True), prefix))
            end = line.from_lane(end, dim.lanes - 1)
            total = end if total is None else line.combine(total, end)
        assert total is not None
        totals.append(total)
    if dim.warps > 1:
        gathered_totals, lanes = line.gather_warps(totals)
        for n, column in enumerate(gathered_totals):
            before, totals[n] = line.scan_warps(column, lanes)
            prefixes[n] = [_preceded(line, (before, line.warp > 0), prefix) for prefix in prefixes[n]]
    return prefixes, totals


def prefixes(
    combine: Callable[..., Any], leaves: Sequence[Tile], dim: Dim, reverse: bool = False, threads: int = 0
) -> list[Tile | Scalar]:
    """Along a dim of runs of one: the fold of the positions before each, undefined at the first. Then the totals."""
    line = Line(dim, threads, combine, reverse)
    before, totals = _before_runs(line, columns := line.columns(leaves))
    columns = [[prefix[0] if prefix else own for prefix, own in zip(*each)] for each in zip(before, columns)]
    return [*line.tiles(columns, leaves[0].dims), *line.totals(totals, leaves[0].dims)]


def scan(combine: Callable[..., Any], leaves: Sequence[Tile], dim: Dim, threads: int = 0) -> list[Tile | Scalar]:
    """The scanned leaves, then their totals."""
    line = Line(dim, threads, combine)
    columns = [[list(accumulate(run, line.combine)) for run in _chunks(each, dim.run)] for each in line.columns(leaves)]
    prefixes, totals = _before_runs(line, [[run[-1] for run in runs] for runs in columns])
    scanned = [
        [_preceded(line, prefix, (element, True))[0] for run, prefix in zip(runs, starts) for element in run]
        for runs, starts in zip(columns, prefixes)
    ]
    return [*line.tiles(scanned, leaves[0].dims), *line.totals(totals, leaves[0].dims)]


def _preceded(line: Line, first: Any, second: Any) -> Any:
    """Combines two (element, exists) pairs. None is a pair that never exists, and True one that always does."""
    if first is None or second is None:
        return first or second
    (left, has_left), (right, has_right) = first, second
    both = line.combine(left, right)
    both = both if has_left is True else _pick(has_left, both, right)
    both = both if has_right is True else _pick(has_right, both, left)
    return both, True if has_left is True or has_right is True else has_left | has_right


def own_totals(combine: Callable[..., Any], leaves: Sequence[Tile], dim: Dim) -> list[Tile]:
    line, threads = Line(dim, 0, combine), replace(dim, run=1, rounds=1)
    totals = [[functools.reduce(line.combine, column)] for column in line.columns(leaves)]
    return Line(threads, 0).tiles(totals, tuple(threads if each == dim else each for each in leaves[0].dims))


def reduce(
    combine: Callable[..., Any], leaves: Sequence[Tile], dim: Dim, commutes: bool = False, threads: int = 0
) -> list[Tile | Scalar]:
    line = Line(dim, threads, combine)

    def fold(runs: Sequence[Column], lanes: int) -> Element:
        ends = (line.reduce_lanes(functools.reduce(line.combine, run), lanes, commutes) for run in runs)
        return functools.reduce(line.combine, ends)

    totals = [fold([column] if commutes else _chunks(column, dim.run), dim.lanes) for column in line.columns(leaves)]
    if dim.warps > 1:
        columns, lanes = line.gather_warps(totals)
        totals = [fold([column], lanes) for column in columns]
    return line.totals(totals, leaves[0].dims)
