"""A tile, as a body sees it, and a run of tiles, as the host does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

type Int = Any  # int or torch.SymInt


@dataclass(frozen=True, eq=False)
class Span:
    """Neighbouring tiles of a dim of size `extent`. Only the first span of a dim can hold more than one."""

    start: Int
    size: Int
    block: int
    extent: Int

    @property
    def is_one_tile(self) -> bool:
        return bool(self.size <= self.block)

    def tiles(self) -> list[Span]:
        """An empty span has one empty tile, which gives the results their shapes."""
        starts = range(0, max(self.size, 1), self.block)
        return [Span(start, min(self.block, self.size - start), self.block, self.extent) for start in starts]

    def full_tiles_and_edge(self) -> list[Span]:
        if self.is_one_tile or (edge := self.size % self.block) == 0:
            return [self]
        end = self.size // self.block * self.block
        return [Span(0, end, self.block, self.extent), Span(end, edge, self.block, self.extent)]


@dataclass(frozen=True, eq=False)
class Tile:
    """A block of positions along one dim. It indexes a tensor as a slice does, and gives a copy.

    index:      the positions, as a 1-D int64 tensor.
    begin, end: the first position and one past the last, as int64 scalar tensors.
    size:       the number of positions, which is less than `block_size` in an edge tile.
    """

    _index: torch.Tensor
    _span: Span

    @staticmethod
    def of(span: Span, device: torch.device) -> Tile:
        """The only tile of `span`."""
        return Tile(torch.arange(span.size, device=device) + span.start, span)

    @property
    def index(self) -> torch.Tensor:
        return self._index.clone()

    @property
    def begin(self) -> torch.Tensor:
        return self._index.new_full((), self._span.start) if self._span.is_one_tile else self.index[0]

    @property
    def end(self) -> torch.Tensor:
        return self.begin + self.size

    @property
    def size(self) -> int:
        return self._index.shape[0]

    @property
    def block_size(self) -> int:
        return self._span.block
