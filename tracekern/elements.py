"""Elements that are vectors or matrices: which dims form one, and how a combine is mapped over the others."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tracekern.errors import ArgumentError


def element_shape(leaf: Any, ndim: Any) -> tuple[int, ...]:
    """Its sizes are static, since the combine is unrolled over them."""
    if not isinstance(ndim, int) or isinstance(ndim, bool) or ndim < 0:
        raise ArgumentError(f"element_ndim must hold ints that are not negative, but holds {ndim!r}")
    shape = leaf.shape if isinstance(leaf, torch.Tensor) else ()
    if ndim > len(shape):
        raise ArgumentError(
            f"element_ndim is {ndim} for a leaf of rank {len(shape)}: give each leaf its own, as in element_ndim=(2, 1)"
        )
    return tuple(map(int, shape[len(shape) - ndim :]))


def select(mask: torch.Tensor, if_true: torch.Tensor, if_false: torch.Tensor) -> torch.Tensor:
    """`torch.where` for a mask that has every dim of `if_false` but those of its elements."""
    missing = if_false.ndim - mask.ndim
    return torch.where(mask[(..., *[None] * missing)] if missing > 0 else mask, if_true, if_false)


def at_position(like: torch.Tensor, shape: Sequence[int], dim: int, last: bool) -> torch.Tensor:
    """A mask, of `shape`'s rank, that holds at the lowest or the highest index along `dim`."""
    mask = torch.arange(shape[dim], device=like.device) == (shape[dim] - 1 if last else 0)
    return mask[(None,) * dim + (slice(None),) + (None,) * (len(shape) - dim - 1)]


def mapped(function: Callable[..., Sequence[torch.Tensor]], rank: int, left: Any, right: Any) -> list[torch.Tensor]:
    """`function(left, right)` for each position in the first `rank` dims, which all leaves share."""
    batch = right[0].shape[:rank]
    count = math.prod(batch)
    if count == 0:
        return list(right)
    sides = ([x.reshape(count, *x.shape[rank:]) for x in side] for side in (left, right))
    return [x.reshape(*batch, *x.shape[1:]) for x in torch.vmap(function)(*sides)]
