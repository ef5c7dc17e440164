"""Memory, for generated CuTe kernels: vector loads and stores, changes of layout, and a split kernel's board."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import and_
from typing import Any

import cutlass
import numpy as np
from cutlass import Int8, Int16, Int32, Int64, Vector, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm
from cutlass.cutlass_dsl import if_generate

from tracekern.backends.cute.ops import arange, constant, select
from tracekern.backends.cute.tile import Scalar, Tile, dims_of, gathered, gathered_along, spread, thread_bits, thread_id
from tracekern.lower.program import READY
from tracekern.schedule.plan import VECTOR_BYTES, WARP, Dim


def _vectors(value: Tile | Scalar, dims: Sequence[Dim], vector: int, along: Dim | None) -> Iterator[Any]:
    registers = spread(value, dims)
    return iter((np.moveaxis(registers, dims.index(along), -1) if along else registers).reshape(-1, vector))


def _words(dtype: Any, vector: int) -> tuple[Any, int]:
    """The type and the count of the registers in which a vector travels."""
    size = dtype.width * vector // 8
    return (Int32, size // 4) if size >= 4 else (Int16 if size == 2 else Int8, 1)


def _eviction(last: bool) -> dict[str, str]:
    return {"cop": "cs"} if last else {}


class _Loaded(Tile):
    """Stays in the words that it came in until it is used: unpacking a prefetched tile would wait for its loads."""

    def __init__(self, dims: tuple[Dim, ...], along: Dim, dtype: Any, words: Sequence[Scalar]) -> None:
        self.dims, self._along, self._dtype, self.words = dims, along, dtype, words

    @property
    def registers(self) -> np.ndarray:  # type: ignore[override]
        return gathered_along(self.dims, self._along, _unpacked(self.words, self._dtype)).registers

    def __extract_mlir_values__(self) -> list[Any]:
        return [word.ir_value() for word in self.words]

    def __new_from_mlir_values__(self, values: Sequence[Any]) -> Tile:
        return _Loaded(self.dims, self._along, self._dtype, list(map(type(self.words[0]), values)))


def _unpacked(words: Sequence[Scalar], dtype: Any) -> Iterator[Scalar]:
    word = type(words[0])
    for first in range(0, len(words), step := max(1, dtype.width // word.width)):
        yield from map(
            dtype, Vector.from_elements(tuple(words[first : first + step]), word).bitcast(dtype).to_elements()
        )


def load(
    pointer: Any, offsets: Any, mask: Any = None, vector: int = 1, along: Dim | None = None, last: bool = False
) -> Tile | Scalar:
    """A masked lane reads the buffer's first vector instead: with no branch, all loads are in flight together."""
    dims, words = dims_of(offsets), []
    word, count = _words(pointer.dtype, vector)
    for (offset, *_), (is_wanted, *_) in zip(
        _vectors(offsets, dims, vector, along), _vectors(mask, dims, vector, along)
    ):
        address = pointer + (offset if mask is None else select(is_wanted, offset, constant(0, type(offset))))
        if count == 1:
            words.append(cute.arch.load(address, word, **_eviction(last)))
        else:
            loaded = cute.arch.load(address, ir.VectorType.get([count], word.mlir_type), **_eviction(last))
            words += map(word, Vector(loaded).to_elements())
    return _Loaded(dims, along or dims[-1], pointer.dtype, words) if dims else next(_unpacked(words, pointer.dtype))


def zeros_like(loaded: Tile | Scalar) -> Tile | Scalar:
    if not isinstance(loaded, _Loaded):
        return constant(0, type(loaded))
    return loaded.__new_from_mlir_values__([constant(0, type(word)).ir_value() for word in loaded.words])


def _is_owner(dims: Sequence[Dim]) -> Scalar:
    """Threads that differ only along other dims hold the same values, and the first of them writes."""
    # Where ptxas up to 13.3 knows that `x == 0`, it takes `~x & y` for `x & y`, and an address may hold the inverted
    # thread id. From the lane it learns nothing about that id.
    thread = cute.arch.lane_idx() | thread_id() & -WARP
    return thread & ~sum(map(thread_bits, dims)) == 0


def _traded(parts: Sequence[tuple[Scalar, ...]], trades: Sequence[tuple[int, int]]) -> list[tuple[Scalar, ...]]:
    """Moves (mask, offset, words) among a warp's lanes, as `coalescing` has planned."""
    word = type(parts[0][2])
    wide = [(select(wanted, at, constant(-1, type(at))), *map(Int32, words)) for wanted, at, *words in parts]
    for bit, distance in trades:
        is_high = thread_id() & distance != 0
        for low in (n for n in range(len(wide)) if not n & bit):
            pairs = [*zip(wide[low], wide[low + bit])]
            got = [cute.arch.shuffle_sync_bfly(select(is_high, *pair), distance) for pair in pairs]
            wide[low] = tuple(select(is_high, new, pair[0]) for new, pair in zip(got, pairs))
            wide[low + bit] = tuple(select(is_high, pair[1], new) for new, pair in zip(got, pairs))
    return [(at >= 0, at, *map(word, words)) for at, *words in wide]


def store(
    pointer: Any,
    offsets: Any,
    values: Any,
    mask: Any = None,
    vector: int = 1,
    along: Dim | None = None,
    trades: Sequence[tuple[int, int]] = (),
    last: bool = False,
) -> None:
    dims = dims_of(offsets)
    word, count = _words(pointer.dtype, vector)
    is_owner, parts = _is_owner(dims), []
    for (offset, *_), scalars, (is_wanted, *_) in zip(
        *(_vectors(each, dims, vector, along) for each in (offsets, values, mask))
    ):
        words = Vector.from_elements(tuple(scalars), pointer.dtype).bitcast(word)
        parts.append((is_owner if mask is None else is_owner & is_wanted, offset, *map(word, words.to_elements())))
    for is_wanted, offset, *each in _traded(parts, trades) if trades else parts:
        data = Vector.from_elements(tuple(each), word) if count > 1 else each[0]
        if_generate(is_wanted, partial(cute.arch.store, pointer + offset, data, **_eviction(last)))


def relaid(value: Tile, dims: tuple[Dim, ...]) -> Tile:
    """The same positions in another layout, by way of shared memory."""
    dtype = type(value.registers.flat[0])
    buffer = cute.recast_ptr(cute.arch.get_dyn_smem(Int8, VECTOR_BYTES), dtype=dtype)

    def places(dims: Sequence[Dim]) -> dict[str, Any]:
        offsets: Any = 0
        for dim in dims:
            offsets = offsets * dim.extent + arange(dim)
        return {"offsets": offsets, "vector": min(dims[-1].run, 8 * VECTOR_BYTES // dtype.width)}

    store(buffer, values=value, **places(value.dims))
    cute.arch.sync_threads()
    loaded = load(buffer, **places(dims))
    cute.arch.sync_threads()
    return Tile(dims, loaded.registers)


def _update(atomic: Callable[..., Any], pointer: Any, offsets: Any, values: Any, mask: Any) -> None:
    dims = dims_of(offsets)
    is_owner = _is_owner(dims)

    def write(offset: Scalar, value: Scalar) -> None:
        atomic(pointer + offset, value, sem="relaxed", scope="gpu")

    for offset, value, is_wanted in zip(*(spread(each, dims).flat for each in (offsets, values, mask))):
        if_generate(is_owner & is_wanted, partial(write, offset, value))


add_at, max_at = partial(_update, cute.arch.atomic_add), partial(_update, cute.arch.atomic_max)
publish = partial(_update, cute.arch.atomic_exch)


def flip_vectors(value: Tile, vector: int) -> Tile:
    return gathered(value.dims, value.registers.reshape(-1, vector)[:, ::-1].flat)


# Predicated by hand: behind branches, each load would wait for the one before it.
_POLL = f"{{ .reg .pred p; setp.lt.u64 p, $0, {READY}; @p ld.relaxed.gpu.global.b64 $0, [$1]; }}"


def _poll(addresses: Sequence[Any], words: Sequence[Scalar]) -> tuple[Scalar, ...]:
    """Reads again the words that are not ready."""
    operands = ([address.toint().ir_value(), word.ir_value()] for address, word in zip(addresses, words))
    return tuple(
        Int64(llvm.inline_asm(Int64.mlir_type, each, _POLL, "=l,l,0", has_side_effects=True)) for each in operands
    )


@cute.jit
def _spin(poll: cutlass.Constexpr, words: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
    while cute.arch.vote_any_sync(reduce(and_, words) < READY):  # the warp stays together, for the shuffles to come
        words = poll(words)
    return words


def wait(board: Any, offsets: Sequence[Tile], wanted: Tile) -> list[Tile]:
    """Polls all the words at once, so that the waits overlap."""
    dims = dims_of(*offsets)
    addresses = [board + offset for field in offsets for offset in spread(field, dims).flat]
    blanks = [select(is_wanted, constant(0, Int64), constant(READY, Int64)) for is_wanted in spread(wanted, dims).flat]
    words, share = _spin(partial(_poll, addresses), tuple(blanks * len(offsets))), len(blanks)
    return [gathered(dims, words[first : first + share]) for first in range(0, len(words), share)]
