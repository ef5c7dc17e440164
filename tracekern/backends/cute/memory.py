"""Global memory, for generated CuTe kernels: vector loads and stores, and a split kernel's board."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from operator import and_
from typing import Any

import cutlass
from cutlass import Int8, Int16, Int32, Int64, Vector, cute
from cutlass._mlir import ir
from cutlass.cutlass_dsl import if_generate

from tracekern.backends.cute.ops import constant, select
from tracekern.backends.cute.tile import Scalar, Tile, dims_of, gathered, spread, thread_bits, thread_id
from tracekern.lower.program import READY
from tracekern.schedule.plan import Dim


def _vectors(value: Tile | Scalar, dims: Sequence[Dim], vector: int) -> Iterator[Any]:
    return iter(spread(value, dims).reshape(-1, vector))


def _words(dtype: Any, vector: int) -> tuple[Any, int]:
    """The type and the count of the registers in which a vector travels."""
    size = dtype.width * vector // 8
    return (Int32, size // 4) if size >= 4 else (Int16 if size == 2 else Int8, 1)


def _eviction(last: bool) -> dict[str, str]:
    return {"cop": "cs"} if last else {}


def load(pointer: Any, offsets: Any, mask: Any = None, vector: int = 1, last: bool = False) -> Tile | Scalar:
    """A masked lane reads the buffer's first vector instead: with no branch, all loads are in flight together."""
    dims, dtype, scalars = dims_of(offsets), pointer.dtype, []
    word, count = _words(dtype, vector)
    for (offset, *_), (is_wanted, *_) in zip(_vectors(offsets, dims, vector), _vectors(mask, dims, vector)):
        address = pointer + (offset if mask is None else select(is_wanted, offset, constant(0, type(offset))))
        if count == 1:
            words = Vector.from_elements((cute.arch.load(address, word, **_eviction(last)),), word)
        else:
            words = Vector(cute.arch.load(address, ir.VectorType.get([count], word.mlir_type), **_eviction(last)))
        scalars += map(dtype, words.bitcast(dtype).to_elements())
    return gathered(dims, scalars)


def _is_owner(dims: Sequence[Dim]) -> Scalar:
    """Threads that differ only along other dims hold the same values, and the first of them writes."""
    return thread_id() & ~sum(map(thread_bits, dims)) == 0


def store(pointer: Any, offsets: Any, values: Any, mask: Any = None, vector: int = 1, last: bool = False) -> None:
    dims = dims_of(offsets)
    word, count = _words(pointer.dtype, vector)
    is_owner = _is_owner(dims)
    for (offset, *_), scalars, (is_wanted, *_) in zip(
        *(_vectors(each, dims, vector) for each in (offsets, values, mask))
    ):
        words = Vector.from_elements(tuple(scalars), pointer.dtype).bitcast(word)
        write = partial(cute.arch.store, pointer + offset, words if count > 1 else word(words[0]), **_eviction(last))
        if_generate(is_owner if mask is None else is_owner & is_wanted, write)


def flip_vectors(value: Tile, vector: int) -> Tile:
    return gathered(value.dims, value.registers.reshape(-1, vector)[:, ::-1].flat)


def publish(board: Any, offsets: Any, words: Any) -> None:
    dims = dims_of(offsets)

    def write() -> None:
        for offset, word in zip(spread(offsets, dims).flat, spread(words, dims).flat):
            cute.arch.store(board + offset, word, sem="relaxed", scope="gpu")

    if_generate(_is_owner(dims), write)


def _poll(slots: Sequence[tuple[Any, Scalar]]) -> tuple[Scalar, ...]:
    return tuple(
        if_generate(
            is_wanted,
            partial(cute.arch.load, address, Int64, sem="relaxed", scope="gpu"),
            partial(constant, READY, Int64),
            return_types=[Int64],
        )
        for address, is_wanted in slots
    )


@cute.jit
def _spin(poll: cutlass.Constexpr) -> tuple[Scalar, ...]:
    words = poll()
    while reduce(and_, words) < READY:
        words = poll()
    return words


def wait(board: Any, offsets: Sequence[Tile], wanted: Tile) -> list[Tile]:
    """Polls all the words at once, so that the waits overlap."""
    dims = dims_of(*offsets)
    slots = [
        (board + offset, is_wanted)
        for field in offsets
        for offset, is_wanted in zip(spread(field, dims).flat, spread(wanted, dims).flat)
    ]
    words, share = _spin(partial(_poll, slots)), len(slots) // len(offsets)
    return [gathered(dims, words[first : first + share]) for first in range(0, len(words), share)]
