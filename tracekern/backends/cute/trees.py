"""The steps of a scan that goes as a tree, for generated CuTe kernels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracekern.backends.cute.folds import Line
from tracekern.backends.cute.tile import Scalar, Tile
from tracekern.schedule.plan import Dim


def _with_dim(dims: tuple[Dim, ...], new: Dim) -> tuple[Dim, ...]:
    return tuple(new if dim.place == new.place else dim for dim in dims)


def deinterleave(value: Tile, dim: Dim) -> list[Tile]:
    """The even and the odd positions."""
    dims, place = _with_dim(value.dims, replace(dim, run=dim.run // 2)), value.dims.index(dim)
    return [Tile(dims, value.registers.take(range(first, dim.rounds * dim.run, 2), place)) for first in range(2)]


def interleave(even: Tile, odd: Tile, dim: Dim) -> Tile:
    dims = _with_dim(even.dims, dim)
    pairs = np.stack([even.registers, odd.registers], dims.index(dim) + 1)
    return Tile(dims, pairs.reshape([each.rounds * each.run for each in dims]))


def exchange(leaves: Sequence[Tile], dim: Dim, distance: int, threads: int = 0) -> list[Tile]:
    """The values at `position ^ distance`, along a dim of runs of one. Positions nearer than that hold the same."""
    line = Line(dim, threads)
    columns, rounds, warps = line.columns(leaves), distance // dim.lanes, distance // (dim.lanes * dim.rounds)
    if warps:
        columns = [
            other * dim.rounds for other in line.exchange([column[0] for column in columns], [line.warp ^ warps])
        ]
    elif rounds:
        columns = [[column[n ^ rounds] for n in range(dim.rounds)] for column in columns]
    else:
        columns = [[line.across(element, distance) for element in column] for column in columns]
    return line.tiles(columns, leaves[0].dims)


def uniform(leaves: Sequence[Tile], dim: Dim) -> list[Tile | Scalar]:
    """Drops a dim along which nothing varies."""
    line = Line(dim, 0)
    return line.totals([column[0] for column in line.columns(leaves)], leaves[0].dims)
