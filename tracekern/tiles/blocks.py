"""Chooses the blocks that the user leaves open."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tracekern.tiles.tile import Int

TILE_ELEMENTS = 4096
NARROWEST = 32  # along the last dim, where neighbouring threads read neighbouring elements
MATRIX_SIDE = 64
LOOP_BLOCK = 1024
INNER_LOOP_BLOCK = 32

_OVERRIDE: ContextVar[Callable[[Int, int], int] | None] = ContextVar("override", default=None)


@contextmanager
def overridden(override: Callable[[Int, int], int]) -> Iterator[None]:
    """Uses `override(size, block)` in place of each block that is chosen here."""
    token = _OVERRIDE.set(override)
    try:
        yield
    finally:
        _OVERRIDE.reset(token)


def _covering(size: Int, limit: int) -> int:
    """The least power of two that covers `size`, or `limit`."""
    while limit > 1 and size <= limit // 2:
        limit //= 2
    return limit


def for_map(shape: Sequence[Int], multiplies: bool) -> list[int]:
    if multiplies:
        return [1] * (len(shape) - 2) + [MATRIX_SIDE] * min(len(shape), 2)
    room, blocks = TILE_ELEMENTS // _covering(shape[-1], NARROWEST), list[int]()
    last = TILE_ELEMENTS
    for size in reversed(shape[:-1]):
        blocks.insert(0, _covering(size, room))
        room, last = room // blocks[0], last // blocks[0]
    return [*blocks, last]


def chosen(shape: Sequence[Int], given: Sequence[int | None], defaults: Callable[[], Sequence[int]]) -> list[int]:
    if None not in given:
        return list[Any](given)
    override = _OVERRIDE.get() or (lambda size, block: block)
    return [block or override(size, default) for size, block, default in zip(shape, given, defaults())]
