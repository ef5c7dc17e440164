"""Indexing by tiles: `x[tile]`, `load` and `scatter_add`. Beside a tile, everything means what it does in PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tracekern.errors import ArgumentError, BadIndexError, TraceError
from tracekern.tensors import as_tensor, fits, shown
from tracekern.tiles.primitives import TAKE, Targets
from tracekern.tiles.tile import Int, Tile

_WHOLE = slice(None)


def load(x: Tensor, index: Any, *, mask: Tensor | None = None, other: Any = 0) -> Tensor:
    """`x[index]`, with `other` wherever `mask` is false. There, an index tensor may be out of range."""
    if not isinstance(x, Tensor):
        raise ArgumentError(f"x must be a tensor, not a {type(x).__name__}")
    entries = _entries(index, x.shape, x.device)
    if mask is None:
        return _read(x, entries)
    _check_mask(mask)
    _, common, rank = _layout(entries)
    if mask.ndim <= rank:
        # An index is checked if any of the positions that it fills is wanted.
        wanted = mask[(None,) * (rank - mask.ndim)]
        for dim in reversed(range(rank)):
            if dim not in common:
                wanted = wanted.select(dim, 0) if wanted.shape[dim] == 1 else wanted.any(dim)
        entries = [
            torch.where(wanted if entry.ndim or not common else wanted.any(), entry, 0)
            if isinstance(entry, Tensor)
            else entry
            for entry in entries
        ]
    values = _read(x, entries)
    other = as_tensor(other, x.device, x.dtype)
    return torch.where(fitted(mask, values.shape, "the mask"), values, fitted(other, values.shape, "`other`"))


@dataclass(frozen=True, eq=False)
class ScatterAdd:
    index: Any
    values: Tensor
    mask: Tensor | None

    def operands(self, shape: Sequence[Int]) -> tuple[Targets, list[Tensor]]:
        """For an output of `shape`: the scatter's dims, then its values, mask and indices, all in one shape."""
        device = self.values.device
        entries = _entries(self.index, shape, device)
        targets, common, rank = _layout(entries)
        sizes: list[Int] = [1] * rank
        sizes[common.start : common.stop] = torch.broadcast_shapes(*(x.shape for x in entries if isinstance(x, Tensor)))
        dims, indices = [], []
        for size, (entry, target) in zip(shape, (pair for pair in zip(entries, targets) if pair[0] is not None)):
            if isinstance(entry, slice) and entry == _WHOLE:
                dims.append(target - rank)
                sizes[target] = size
                continue
            if target is None:
                index, end = as_tensor(entry, device, torch.int64), common.stop
                # One that is too low stays so, or it would be counted from the end again.
                index = torch.where((index < 0) & (index >= -size), index + size, index)
            else:
                index = entry.index if isinstance(entry, Tile) else torch.arange(size, device=device)[entry]
                sizes[target], end = index.shape[0], target + 1
            dims.append(None)
            indices.append(index[(..., *[None] * (rank - end))])
        mask = as_tensor(True if self.mask is None else self.mask, device, torch.bool)
        operands = [fitted(self.values, sizes, "scatter_add's values"), fitted(mask, sizes, "the mask")]
        return tuple(dims), [*operands, *(index.expand(sizes) for index in indices)]


def scatter_add(index: Any, values: Tensor, *, mask: Tensor | None = None) -> ScatterAdd:
    """For `tile_map`'s body to return: `out[index] += values` where `mask` holds. Repeated indices all count."""
    if not isinstance(values, Tensor):
        raise ArgumentError(f"values must be a tensor, not a {type(values).__name__}; it comes after the index")
    if mask is not None:
        _check_mask(mask)
    return ScatterAdd(index, values, mask)


def put_arguments(base: Tensor, dims: Targets, operands: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], Tensor]:
    """The indices and values with which `index_put` does a scatter."""
    values, mask, *indices = operands
    if base.numel() == 0 and not mask.any():
        values, mask, *indices = (x[None][:0] for x in operands)  # there is no position 0 to add nothing to
    remaining = (torch.where(mask, index, 0) for index in indices)
    places = [
        next(remaining) if dim is None else torch.arange(size, device=base.device)[(..., *[None] * (-dim - 1))]
        for size, dim in zip(base.shape, dims)
    ]
    return tuple(places), torch.where(mask, values, 0)


class TileIndexing(TorchFunctionMode):
    """Active in a body. torch itself would read a scalar index tensor, such as `tile.begin`, on the host."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            x, index = args[:2]
            entries = index if isinstance(index, tuple) else (index,)
            if func is Tensor.__getitem__ and any(isinstance(each, Tile) or _is_position(each) for each in entries):
                return load(x, index)
            if any(isinstance(each, Tile) for each in entries):
                raise TraceError("a body cannot assign to `x[tile]`: return the block, or a `scatter_add`")
        return func(*args, **(kwargs or {}))


def fitted(x: Tensor, shape: Sequence[Int], what: str) -> Tensor:
    if not fits(x.shape, shape):
        raise ArgumentError(f"cannot broadcast {what}, of shape {shown(x.shape)}, to {shown(shape)}")
    return x.expand(shape)


def _check_mask(mask: Any) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise ArgumentError(f"mask must be a bool tensor, not {getattr(mask, 'dtype', type(mask).__name__)}")


def has_position(index: Any) -> bool:
    return any(map(_is_position, index if isinstance(index, tuple) else (index,)))


def _is_position(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.ndim == 0 and entry.dtype in (torch.int32, torch.int64)


def _entries(index: Any, shape: Sequence[Int], device: torch.device) -> list[Any]:
    """An entry for each dim of `shape`, with a None for each new dim."""
    entries = [
        torch.tensor(entry, device=device) if isinstance(entry, list) else entry
        for entry in (index if isinstance(index, tuple) else (index,))
    ]
    for entry in entries:
        is_basic = entry is None or entry is ... or type(entry) in (int, torch.SymInt, slice, Tile)
        if not (is_basic or getattr(entry, "dtype", None) in (torch.int32, torch.int64)):
            raise ArgumentError(
                f"an index holds tiles, ints, slices and int32 or int64 tensors, not "
                f"{getattr(entry, 'dtype', type(entry).__name__)}; to select by a condition, pass `mask`"
            )
    ellipses = [position for position, entry in enumerate(entries) if entry is ...]
    missing = len(shape) - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or len(ellipses) > 1:
        raise ArgumentError(f"too many indices for a tensor of shape {shown(shape)}")
    at = ellipses[0] if ellipses else len(entries)
    entries[at : at + 1] = [_WHOLE] * missing
    for size, entry in zip(shape, (entry for entry in entries if entry is not None)):
        if isinstance(entry, Tile) and size < entry._span.extent:
            raise BadIndexError(
                f"these tiles cover {int(entry._span.extent)} positions, but index a dim of size {int(size)}: "
                "use `tile.index` with a mask"
            )
    return entries


def _layout(entries: Sequence[Any]) -> tuple[list[Any], range, int]:
    """The dim of `x[entries]` that each entry has to itself, if any; the dims that tensors share; and the rank."""
    kept = [i for i, entry in enumerate(entries) if not (isinstance(entry, int | torch.SymInt) or _is_position(entry))]
    tensors = [position for position, i in enumerate(kept) if isinstance(entries[i], Tensor)]
    # The tensors' dims stay in place where they are adjacent, and otherwise come first.
    first = tensors[0] if tensors and tensors[-1] - tensors[0] < len(tensors) else 0
    common = range(first, first + max((entries[kept[position]].ndim for position in tensors), default=0))
    rank = len(kept) - len(tensors) + len(common)
    own = (dim for dim in range(rank) if dim not in common)
    targets = [next(own) if i in kept and not isinstance(x, Tensor) else None for i, x in enumerate(entries)]
    return targets, common, rank


def _read(x: Tensor, entries: Sequence[Any]) -> Tensor:
    rest: list[Any] = []
    for entry in entries:
        dim = sum(each is not None for each in rest)
        if isinstance(entry, Tile):
            span = entry._span
            x = x.narrow(dim, span.start, span.size).clone() if span.is_one_tile else TAKE(x, dim, entry._index)
            rest.append(_WHOLE)
        elif _is_position(entry):
            x = x[(*[_WHOLE] * dim, entry[None])].squeeze(dim)
        else:
            rest.append(entry)
    while rest and rest[-1] is _WHOLE:
        rest.pop()
    return x[tuple(rest)] if rest else x
