"""Rules for torch's scatters. All but the sums of floats give the same bits in whatever order the writes land."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tracekern.errors import BadIndexError
from tracekern.translate.builder import merged
from tracekern.translate.combines import extreme, position_dtype
from tracekern.translate.indexing import at_least_1d, from_start, placed_indices
from tracekern.translate.pointwise import floor_divide
from tracekern.translate.rules import EVEN_WHEN_EMPTY, Site, rule
from tracekern.translate.sizes import Int, broadcast_shapes, is_empty, replaced, same
from tracekern.translate.value import Value
from tracekern.translate.views import wrap


@dataclass(frozen=True)
class Places:
    """Where values go: dim i of the base follows their dim `dims[i]`, or the next index where that is None.

    The indices have the values' rank, and size 1 along the dims that they don't vary with.
    """

    indices: Sequence[Value]
    dims: Sequence[int | None]
    message: str

    @property
    def shape(self) -> tuple[Int, ...]:
        return broadcast_shapes([index.shape for index in self.indices])

    def scatter(self, base: Value, values: Value, mode: str) -> Value:
        return base.builder.scatter(base, values, self.indices, self.dims, mode=mode, message=self.message)

    def tally(self, base: Value, empty: int, values: Value, mode: str) -> Value:
        """Scatters facts about the indices alone, so once for a whole row of `base` where they address rows."""
        shape = [1 if dim is not None and same(self.shape[dim], 1) else n for n, dim in zip(base.shape, self.dims)]
        return self.scatter(base.builder.full(shape, empty, values.dtype), values, mode)

    def counts(self, base: Value) -> Value:
        return self.tally(base, 0, base.builder.full((), 1, position_dtype(math.prod(self.shape))), "add")


def _set(places: Places, base: Value, values: Value) -> Value:
    """Each place takes the last of its values, as in a loop: the writes race only to leave the highest position."""
    builder, racing = base.builder, [dim for dim in range(values.ndim) if dim not in places.dims]
    if not racing:
        return places.scatter(base, values, "set")
    values, count = merged(values, racing), math.prod(values.shape[dim] for dim in racing)
    positions = builder.iota([count], 0, position_dtype(count)).reshape([places.shape[dim] for dim in racing])
    winners = places.tally(base, -1, positions.broadcast(places.shape, racing), "max")
    followed = sorted([racing[0], *(dim for dim in places.dims if dim is not None)])
    dims = [None if dim == racing[0] else places.dims.index(dim) for dim in followed]
    return (winners >= 0).select(builder.gather(values, [winners.maximum(0)], dims, base.shape), base)


def _word(x: Value) -> Value:
    """`x` in a dtype that has atomic ops."""
    return x.widen() if x.dtype.is_floating_point or x.dtype == torch.int64 else x.to(torch.int32)


def _sum(places: Places, base: Value, values: Value) -> Value:
    return places.scatter(_word(base), _word(values), "add")


def _extreme(sign: int, places: Places, base: Value, values: Value) -> Value:
    """The maximum, or with a negative sign the minimum, as the highest of integer keys. A NaN has the highest."""
    dtype = _word(base).dtype
    key_dtype = torch.int64 if dtype.itemsize == 8 else torch.int32
    highest = extreme(key_dtype, 1)

    # Each of these is its own inverse.
    def ordered(bits: Value) -> Value:
        return (bits < 0).select(bits ^ highest, bits) if dtype.is_floating_point else bits

    def signed(key: Value) -> Value:
        return key if sign > 0 else ~key

    def key(x: Value) -> Value:
        return x.isnan().select(highest, signed(ordered(_word(x).bitcast(key_dtype))))

    return ordered(signed(places.scatter(key(base), key(values), "max"))).bitcast(dtype)


_REDUCTIONS: dict[str, Callable[[Places, Value, Value], Value]] = {
    "sum": _sum,
    "mean": _sum,
    "amax": partial(_extreme, 1),
    "amin": partial(_extreme, -1),
}


def _update(site: Site, base: Value, values: Value, places: Places, how: str, include_self: bool = True) -> Value:
    """`values` have the full shape of the writes, and `how` is "set" or a reduction that `scatter_reduce` takes."""
    if is_empty(values.shape):
        return base.reshape(site.shape)
    if is_empty(base.shape):
        raise BadIndexError("an index into a dim of size 0 is out of range", site.builder.location)
    values = values.to(base.dtype)
    if how == "set":
        return _set(places, base, values).reshape(site.shape)
    rounds = how in ("sum", "mean") and base.dtype.is_floating_point
    if how not in _REDUCTIONS or (rounds and torch.are_deterministic_algorithms_enabled()):
        return NotImplemented
    identity = {"amax": extreme(base.dtype, -1), "amin": extreme(base.dtype, 1)}.get(how, 0)
    start = base if include_self else site.builder.full(base.shape, identity, base.dtype)
    result = _REDUCTIONS[how](places, start, values)
    if how == "mean":
        counts = places.counts(base) + 1 if include_self else places.counts(base).maximum(1)
        result = result / counts if rounds else floor_divide(_word(result.to(base.dtype)), counts.to(result.dtype))
    if not include_self:
        result = (places.counts(base) > 0).select(result.to(base.dtype), base)
    return result.reshape(site.shape)


def _places(site: Site, indices: Sequence[Value], dims: Sequence[int | None]) -> Places:
    return Places(indices, dims, f"an index of `{site.op.overloadpacket.__name__}` is out of range")


@rule("scatter_reduce")
def _scatter_reduce(
    site: Site, x: Value, dim: int, index: Value, source: Any, reduce: str, include_self: bool = True
) -> Value:
    x, index, builder = at_least_1d(x), at_least_1d(index), site.builder
    if is_empty(index.shape):
        return x.reshape(site.shape)
    dim, values = wrap(dim, x.ndim), builder.value(source, x.dtype)
    for each in range(values.ndim):
        values = values.slice(each, 0, index.shape[each])
    # The index may cover only a corner of `x`.
    dims = [each if each != dim and index.shape[each] == x.shape[each] else None for each in range(x.ndim)]
    indices = [index if each == dim else builder.iota(index.shape, each) for each, to in enumerate(dims) if to is None]
    return _update(site, x, values.expand(index.shape), _places(site, indices, dims), reduce, include_self)


@rule("scatter")
def _scatter(site: Site, x: Value, dim: int, index: Value, source: Any, reduce: str | None = None) -> Value:
    return _scatter_reduce(site, x, dim, index, source, {None: "set", "add": "sum", "multiply": "prod"}[reduce])


_scatter_add = rule("scatter_add")(partial(_scatter_reduce, reduce="sum"))


@rule("index_reduce")
def _index_reduce(
    site: Site, x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    x, index, dim = at_least_1d(x), at_least_1d(index), wrap(dim, x.ndim)
    indices = [index.reshape(replaced([1] * x.ndim, dim, *index.shape))]
    values = source.expand(replaced(x.shape, dim, *index.shape))
    return _update(site, x, values, _places(site, indices, replaced(range(x.ndim), dim, None)), reduce, include_self)


@rule("index_add")
def _index_add(site: Site, x: Value, dim: int, index: Value, source: Value, alpha: Any = 1) -> Value:
    return _index_reduce(site, x, dim, index, source * alpha, "sum")


_index_copy = rule("index_copy")(partial(_index_reduce, reduce="set"))


@rule("index_fill")
def _index_fill(site: Site, x: Value, dim: int, index: Value, fill: Any) -> Value:
    index = from_start(index, at_least_1d(x).shape[dim])
    return _index_reduce(site, x, dim, index, site.builder.value(fill, x.dtype), "set")


@rule("index_put", "_unsafe_index_put")
def _index_put(site: Site, x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool = False) -> Value:
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        return _put_under_mask(x, indices, new, accumulate)
    placed, dims, shape = placed_indices(x, indices)
    values = new.reshape(new.shape[max(new.ndim - len(shape), 0) :]).expand(shape)
    return _update(site, x, values, _places(site, placed, dims), "sum" if accumulate else "set")


def _put_under_mask(x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool) -> Value:
    """`x[mask] = number` is a select. PyTorch runs every other write under a mask."""
    *whole, mask = indices
    if mask is None or mask.dtype != torch.bool or any(index is not None for index in whole) or new.ndim:
        return NotImplemented
    mask = mask.broadcast(x.shape, range(len(whole), len(whole) + mask.ndim))
    return mask.select((x + new if accumulate else new).to(x.dtype), x)


EVEN_WHEN_EMPTY.update([_scatter, _scatter_add, _scatter_reduce])
EVEN_WHEN_EMPTY.update([_index_add, _index_copy, _index_fill, _index_put, _index_reduce])
