"""Rules for indexing by integer tensors. Negative indices count from the end only where they do in PyTorch."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tracekern.errors import BadIndexError
from tracekern.translate.rules import Site, rule
from tracekern.translate.sizes import Int, broadcast_shapes, replaced
from tracekern.translate.value import Value
from tracekern.translate.views import wrap


def at_least_1d(x: Value) -> Value:
    return x if x.ndim else x.unsqueeze(0)


def _gather(site: Site, x: Value, indices: Sequence[Value], dims: Sequence[int | None], shape: Any) -> Value:
    if any(size == 0 for size, dim in zip(x.shape, dims) if dim is None):
        raise BadIndexError("an index into a dim of size 0 is out of range", site.builder.location)
    return site.builder.gather(x, indices, dims, shape)


@rule("gather")
def _gather_along(site: Site, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    x, index = at_least_1d(x), at_least_1d(index)
    return _gather(site, x, [index], replaced(range(x.ndim), wrap(dim, x.ndim), None), index.shape).reshape(site.shape)


@rule("index_select")
def _index_select(site: Site, x: Value, dim: int, index: Value) -> Value:
    x, index, dim = at_least_1d(x), at_least_1d(index), wrap(dim, x.ndim)
    shape = replaced(x.shape, dim, *index.shape)
    dims = replaced(range(x.ndim), dim, None)
    return _gather(site, x, [index.broadcast(shape, [dim])], dims, shape).reshape(site.shape)


@rule("embedding")
def _embedding(site: Site, table: Value, index: Value, *gradient_options: Any) -> Value:
    return _gather(site, table, [index.broadcast(site.shape, range(index.ndim))], [None, index.ndim], site.shape)


def from_start(index: Value, size: Int) -> Value:
    index = index.to(torch.int64)
    return (index < 0).select(index + size, index)


def placed_indices(x: Value, indices: Sequence[Value | None]) -> tuple[list[Value], list[int | None], list[Int]]:
    """The indices, dims and shape of the gather that is `x[indices]`. The indices have its rank."""
    given = {dim: from_start(index, x.shape[dim]) for dim, index in enumerate(indices) if index is not None}
    common = broadcast_shapes([index.shape for index in given.values()])
    # The indices' dims replace the indexed dims where those are adjacent, and otherwise come first.
    first = min(given) if max(given) - min(given) < len(given) else 0
    kept = [size for dim, size in enumerate(x.shape) if dim not in given]
    shape, end = [*kept[:first], *common, *kept[first:]], first + len(common)
    others = (dim for dim in range(len(shape)) if not first <= dim < end)
    placed = [i.reshape((1,) * (end - i.ndim) + i.shape + (1,) * (len(shape) - end)) for i in given.values()]
    return placed, [None if dim in given else next(others) for dim in range(x.ndim)], shape


@rule("index.Tensor")
def _index(site: Site, x: Value, indices: Sequence[Value | None]) -> Value:
    placed, dims, _ = placed_indices(x, indices)
    return _gather(site, x, placed, dims, site.shape)


@rule("take")
def _take(site: Site, x: Value, index: Value) -> Value:
    return _index(site, x.reshape([math.prod(x.shape)]), [index])
