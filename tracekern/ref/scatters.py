"""torch's scatters that set, made to give the same result every time when indices repeat."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_aten = torch.ops.aten


def _last_values(base: torch.Tensor, read: Callable[[torch.Tensor], torch.Tensor], new: torch.Tensor) -> torch.Tensor:
    """For each write, the value of the last write to the same place. `read(base)` is what the writes replace.

    Writing these again settles the race, and leaves the first write's errors, layout and gradients as they are.
    """
    places = read(torch.arange(base.numel(), device=base.device).view(base.shape))
    flat, order = places.flatten(), torch.arange(places.numel(), device=base.device)
    last = flat.new_empty(base.numel()).scatter_reduce_(0, flat, order, "amax", include_self=False)
    return new.detach().to(base.device).expand((1,) * new.ndim + places.shape).flatten()[last[places]]


def _scatter(x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    result = x.scatter(dim, index, source)
    if index.numel() > 1:
        used = source[tuple(map(slice, index.shape))]
        result.detach().scatter_(dim, index, _last_values(x, lambda x: x.gather(dim, index), used))
    return result


def _index_copy(x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    result = x.index_copy(dim, index, source)
    if index.numel() > 1:
        result.detach().index_copy_(dim, index, _last_values(x, lambda x: x.index_select(dim, index), source))
    return result


def _index_put(x: torch.Tensor, indices: Sequence[Any], new: torch.Tensor, accumulate: bool = False) -> torch.Tensor:
    result = _aten.index_put(x, indices, new, accumulate)
    may_repeat = any(index is not None and index.dtype != torch.bool and index.numel() > 1 for index in indices)
    if may_repeat and new.numel() > 1 and not accumulate:
        _aten.index_put_(result.detach(), indices, _last_values(x, lambda x: _aten.index(x, indices), new))
    return result


LAST_WRITE_WINS: dict[Any, Callable[..., torch.Tensor]] = {
    _aten.scatter.src: _scatter,
    _aten.index_copy.default: _index_copy,
    _aten.index_put.default: _index_put,
}
