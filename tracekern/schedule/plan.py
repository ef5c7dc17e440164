"""A plan: how a kernel's axes are cut into tiles, and a tile is spread over a block's threads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch

from tracekern.fuse.index import Axis
from tracekern.fuse.kernel import Node
from tracekern.schedule.options import Kind

WARP = 32
VECTOR_BYTES, SECTOR_BYTES, LINE_BYTES = 16, 32, 128
REGISTERS, MOST_REGISTERS = 1 << 16, 255  # of a multiprocessor, and for one thread

type Top = Literal["butterfly", "prefixed", "scanned"]  # how a tree's steps between threads go


@dataclass(frozen=True)
class Limits:
    """What a plan may know of the device and the backend."""

    multiprocessors: int = 132
    has_dot: bool = False
    has_prefixes: bool = False  # a scan in either direction that gives the state before each position
    copies_small_values: bool = False  # across threads, and then tests only one copy in a loop's condition
    is_slow_across_warps: bool = False  # except in its own scan
    scans_only_whole_tiles: bool = False  # its scan reads the wrong lane where lanes hold copies of the operand
    rearranges: bool = False  # a tile by itself, to suit an access that lies another way in memory
    outer_dims_ascend: bool = False  # after a tile's last dim, threads go to its first rather than its last but one


@dataclass(frozen=True)
class Dim:
    """A tile's side. Position `((warp * rounds + round) * lanes + lane) * run + i` belongs to that warp and lane."""

    name: str
    place: int | None = None  # among the tile's dims; None where a block has just one position
    run: int = 1
    lanes: int = 1
    rounds: int = 1
    warps: int = 1
    lane_stride: int = 1  # in thread ids
    warp_stride: int = WARP

    @property
    def threads(self) -> int:
        return self.lanes * self.warps

    @property
    def runs(self) -> int:
        return self.rounds * self.threads

    @property
    def extent(self) -> int:
        return self.run * self.runs


@dataclass(frozen=True)
class Compact:
    """A second layout of the tile, without one of its axes, and the nodes that are computed in it."""

    dims: Mapping[Axis, Dim]
    nodes: frozenset[Node] = frozenset()


@dataclass(frozen=True)
class Plan:
    kind: Kind | Literal["pointwise"]
    dims: Mapping[Axis, Dim]  # in memory order, slowest first
    walked: Axis | None  # the folded axis that may be longer than a tile
    warps: int
    prefetch: bool = False
    registers: int | None = None  # the most for a thread
    is_small: bool = False  # a launch takes longer than its work, so one kernel serves all remainders
    streams: bool = False  # its loads and plain stores are the first to leave the cache
    fences_loads: bool = False  # all of a tile's loads start before any is used
    radix: int = 0
    levels: int = 0
    lead: int = 0
    least_polled: int = 1  # words in one poll of a board
    products: Mapping[Node, torch.dtype] = field(default_factory=dict)  # sums that matrix units do, and on what dtype
    trees: Mapping[Node, Top] = field(default_factory=dict)  # folds that don't go through the backend's own scan
    shares: Mapping[Node, Axis] = field(default_factory=dict)  # stores of totals that lanes share out along an axis
    compact: Compact = Compact({})
    guides: frozenset[Node] = frozenset()  # loads that are repeated over the whole tile

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def rank(self) -> int:
        return sum(dim.place is not None for dim in self.dims.values())

    def __str__(self) -> str:
        tile = " x ".join(f"{dim.name}={dim.extent}" for dim in self.dims.values()) or "one element"
        along = f" along {self.dims[self.walked].name}" if self.walked else ""
        parts = [f"{self.kind}{along}", f"tile {tile}", f"{self.warps} warp{'s' * (self.warps > 1)}"]
        if self.prefetch:
            parts.append("prefetching")
        if self.registers:
            parts.append(f"{self.registers} registers")
        if self.kind == "split":
            parts.append(f"radix {self.radix}, {self.levels} levels, lead {self.lead}")
        return ", ".join(parts)
