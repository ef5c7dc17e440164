"""Rules for indexing by integer tensors. Negative indices count from the end only where they do in PyTorch."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tracekern.errors import BadIndexError
from tracekern.translate.rules import Site, rule
from tracekern.translate.sizes import replaced
from tracekern.translate.value import Value
from tracekern.translate.views import wrap


def _at_least_1d(x: Value) -> Value:
    return x if x.ndim else x.unsqueeze(0)


def _gather(site: Site, x: Value, indices: Sequence[Value], dims: Sequence[int | None], shape: Any) -> Value:
    if any(size == 0 for size, dim in zip(x.shape, dims) if dim is None):
        raise BadIndexError("an index into a dim of size 0 is out of range", site.builder.location)
    return site.builder.gather(x, indices, dims, shape)


@rule("gather")
def _gather_along(site: Site, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    x, index = _at_least_1d(x), _at_least_1d(index)
    return _gather(site, x, [index], replaced(range(x.ndim), wrap(dim, x.ndim), None), index.shape).reshape(site.shape)


@rule("index_select")
def _index_select(site: Site, x: Value, dim: int, index: Value) -> Value:
    x, index, dim = _at_least_1d(x), _at_least_1d(index), wrap(dim, x.ndim)
    shape = replaced(x.shape, dim, *index.shape)
    dims = replaced(range(x.ndim), dim, None)
    return _gather(site, x, [index.broadcast(shape, [dim])], dims, shape).reshape(site.shape)


@rule("embedding")
def _embedding(site: Site, table: Value, index: Value, *gradient_options: Any) -> Value:
    return _gather(site, table, [index.broadcast(site.shape, range(index.ndim))], [None, index.ndim], site.shape)


@rule("index.Tensor")
def _index(site: Site, x: Value, indices: Sequence[Value | None]) -> Value:
    given = {dim: index.to(torch.int64) for dim, index in enumerate(indices) if index is not None}
    rank = max(index.ndim for index in given.values())
    # The indices' dims replace the indexed dims where those are adjacent, and otherwise come first.
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = (dim for dim in range(len(site.shape)) if not first <= dim < first + rank)
    dims = [None if dim in given else next(others) for dim in range(x.ndim)]
    wrapped = [(index < 0).select(index + x.shape[dim], index) for dim, index in given.items()]
    placed = [index.broadcast(site.shape, range(first + rank - index.ndim, first + rank)) for index in wrapped]
    return _gather(site, x, placed, dims, site.shape)


@rule("take")
def _take(site: Site, x: Value, index: Value) -> Value:
    return _index(site, x.reshape([math.prod(x.shape)]), [index])


@rule("index_put")
def _put_under_mask(
    site: Site, x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool = False
) -> Value:
    """`x[mask] = number` is a select. Every other write by index is a scatter, which PyTorch runs."""
    *whole, mask = indices
    if mask is None or mask.dtype != torch.bool or any(index is not None for index in whole) or new.ndim:
        return NotImplemented
    mask = mask.broadcast(x.shape, range(len(whole), len(whole) + mask.ndim))
    return mask.select((x + new if accumulate else new).to(x.dtype), x)
