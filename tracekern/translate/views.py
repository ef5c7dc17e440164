"""Rules for views, for the scatters that functionalization makes of writes to them, and for joining tensors."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch

from tracekern.translate.builder import merged
from tracekern.translate.entries import entry, static
from tracekern.translate.rules import Site, rule
from tracekern.translate.sizes import Int, memory_order, replaced, same
from tracekern.translate.value import Value


def view_rule(*names: str) -> Callable[[Any], Any]:
    """A graph has no aliases, so a view and its copying twin are the same."""
    return rule(*names, *(f"{name}_copy" for name in names))


def wrap(dim: int, ndim: int) -> int:
    return dim % max(ndim, 1)


def _from_start(index: Int, size: Int) -> Int:
    return index + size if index < 0 else index


def _slice_start(start: Int | None, size: Int) -> Int:
    start = 0 if start is None else _from_start(start, size)
    return 0 if start < 0 else start


@view_rule("view", "squeeze")
@rule("_unsafe_view")
def _reshape(site: Site, x: Value, *args: Any, **kwargs: Any) -> Value:
    if x.dtype.itemsize != site.dtype.itemsize or (x.dtype != site.dtype and torch.bool in (x.dtype, site.dtype)):
        return NotImplemented
    return x.bitcast(site.dtype).reshape(site.shape)


@view_rule("unsqueeze")
def _unsqueeze(site: Site, x: Value, dim: int) -> Value:
    return x.unsqueeze(wrap(dim, x.ndim + 1))


@view_rule("expand")
def _expand(site: Site, x: Value, *args: Any, **kwargs: Any) -> Value:
    return x.expand(site.shape)


@view_rule("permute")
def _permute(site: Site, x: Value, dims: Sequence[int]) -> Value:
    return x.permute([wrap(dim, x.ndim) for dim in dims])


@view_rule("transpose", "t")
def _transpose(site: Site, x: Value, first: int = 0, second: int = -1) -> Value:
    first, second = wrap(first, x.ndim), wrap(second, x.ndim)
    return x.permute([{first: second, second: first}.get(dim, dim) for dim in range(x.ndim)])


@view_rule("slice")
def _slice(site: Site, x: Value, dim: int = 0, start: Int = None, end: Int = None, step: Int = 1) -> Value:
    return x.slice(wrap(dim, x.ndim), _slice_start(start, x.shape[dim]), site.shape[dim], step)


@view_rule("select")
def _select(site: Site, x: Value, dim: int, index: Int) -> Value:
    dim, index = wrap(dim, x.ndim), _from_start(index, x.shape[dim])
    return entry(x, {dim: int(index)}) if static(index, x.shape[dim]) else x.at(dim, index)


@view_rule("split", "split_with_sizes")
@rule("unsafe_split", "unsafe_split_with_sizes")
def _split(site: Site, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    sizes = [piece.shape[dim] for piece in site.result]
    return [x.slice(wrap(dim, x.ndim), start, size) for start, size in zip(accumulate(sizes, initial=0), sizes)]


@view_rule("unbind")
def _unbind(site: Site, x: Value, dim: int = 0) -> list[Value]:
    return [_select(site, x, dim, index) for index in range(len(site.result))]


@rule("flip")
def _flip(site: Site, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.ndim else ():
        x = x.flip(wrap(dim, x.ndim))
    return x


@view_rule("diagonal")
def _diagonal(site: Site, x: Value, offset: int = 0, rows: int = 0, columns: int = 1) -> Value:
    steps = site.builder.iota(site.shape, len(site.shape) - 1)
    indices = {wrap(rows, x.ndim): steps + max(-offset, 0), wrap(columns, x.ndim): steps + max(offset, 0)}
    others = [dim for dim in range(x.ndim) if dim not in indices]
    dims = [others.index(dim) if dim in others else None for dim in range(x.ndim)]
    return site.builder.gather(x, [indices[dim] for dim in sorted(indices)], dims, site.shape)


@view_rule("unfold")
def _unfold(site: Site, x: Value, dim: int, size: int, step: int) -> Value:
    if not x.ndim:
        return x
    dim = wrap(dim, x.ndim)
    index = site.builder.iota(site.shape, dim) * step + site.builder.iota(site.shape, x.ndim)
    return site.builder.gather(x, [index], replaced(range(x.ndim), dim, None), site.shape)


@view_rule("as_strided")
def _as_strided(site: Site, x: Value, shape: Sequence[Int], strides: Sequence[Int], offset: Int = None) -> Value:
    """Right where `x` fills a block of memory, and the view stays inside that block."""
    fake = site.args[0]
    order = memory_order(fake)
    last = sum((size - 1) * stride for size, stride in zip(shape, strides))
    if offset is not None and fake.untyped_storage() in site.builder.input_storages:
        raise site.unsupported("an input's place in its storage is not traced; leave out the offset and slice first")
    start = 0 if offset is None else offset - fake.storage_offset()
    dense = all(
        fake.shape[dim] == 1 or fake.stride(dim) == math.prod(fake.shape[d] for d in order[position + 1 :])
        for position, dim in enumerate(order)
    )
    if not (dense and start >= 0 and start + last < fake.numel()):
        raise site.unsupported("it reads memory outside its tensor; call `.contiguous()` first, or slice or `unfold`")
    builder = site.builder
    index = sum(
        (builder.iota(shape, dim) * stride for dim, stride in enumerate(strides)), builder.value(start, torch.int64)
    )
    return builder.gather(merged(x, order) if order else x.unsqueeze(0), [index], [None], shape)


@rule("repeat")
def _repeat(site: Site, x: Value, repeats: Sequence[Int]) -> Value:
    added = len(repeats) - x.ndim
    interleaved = [size for pair in zip(repeats[added:], x.shape) for size in pair]
    dims = [added + 2 * dim + 1 for dim in range(x.ndim)]
    return x.broadcast([*repeats[:added], *interleaved], dims).reshape(site.shape)


@rule("cat")
def _cat(site: Site, pieces: Sequence[Value], dim: int = 0) -> Value:
    ndim = len(site.shape)  # PyTorch skips an empty 1-D tensor, whatever the others' rank
    return site.builder.concat([x.to(site.dtype) for x in pieces if x.ndim == ndim], wrap(dim, ndim))


@rule("stack")
def _stack(site: Site, pieces: Sequence[Value], dim: int = 0) -> Value:
    return _cat(site, [x.unsqueeze(wrap(dim, x.ndim + 1)) for x in pieces], dim)


@rule("roll")
def _roll(site: Site, x: Value, shifts: Sequence[Int], dims: Sequence[int] = ()) -> Value:
    if not (dims and x.ndim):
        return _roll(site, x.reshape([math.prod(x.shape)]), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims):
        dim, size = wrap(dim, x.ndim), x.shape[dim]
        moved = _from_start(shift, size) if -size <= shift < size else shift % size
        x = site.builder.concat([x.slice(dim, size - moved, moved), x.slice(dim, 0, size - moved)], dim)
    return x


def _paddings(x: Value, padding: Sequence[Int]) -> list[tuple[int, Int, Int]]:
    return list(zip(reversed(range(x.ndim)), padding[::2], padding[1::2]))


@rule("constant_pad_nd")
def _pad(site: Site, x: Value, padding: Sequence[Int], fill: Any = 0) -> Value:
    for dim, before, after in _paddings(x, padding):
        cut_before, cut_after = (-amount if amount < 0 else 0 for amount in (before, after))
        left, right = (
            site.builder.value(fill, x.dtype).expand(replaced(x.shape, dim, size))
            for size in (before + cut_before, after + cut_after)
        )
        x = site.builder.concat([left, x.slice(dim, cut_before, x.shape[dim] - cut_before - cut_after), right], dim)
    return x


def _pad_from_inside(site: Site, x: Value, padding: Sequence[Int], inside: Callable[[Value, Int], Value]) -> Value:
    edges = _paddings(x, padding)[::-1]
    indices = [inside(site.builder.iota(site.shape, dim) - before, x.shape[dim] - 1) for dim, before, _ in edges]
    return site.builder.gather(x, indices, [*range(x.ndim - len(edges)), *(None for _ in edges)], site.shape)


@rule("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def _reflection_pad(site: Site, x: Value, padding: Sequence[Int]) -> Value:
    return _pad_from_inside(site, x, padding, lambda index, last: -abs(abs(index) - last) + last)


@rule("replication_pad1d", "replication_pad2d", "replication_pad3d")
def _replication_pad(site: Site, x: Value, padding: Sequence[Int]) -> Value:
    return _pad_from_inside(site, x, padding, lambda index, last: index.maximum(0).minimum(last))


@rule("slice_scatter")
def _slice_scatter(
    site: Site, x: Value, new: Value, dim: int = 0, start: Int = None, end: Int = None, step: Int = 1
) -> Value:
    builder, dim, new = site.builder, wrap(dim, x.ndim), new.to(x.dtype)
    start, count = _slice_start(start, x.shape[dim]), new.shape[dim]
    if count == 0:
        return x
    if same(step, 1):
        rest = x.slice(dim, start + count, x.shape[dim] - start - count)
        return builder.concat([x.slice(dim, 0, start), new, rest], dim)
    offset = builder.iota([x.shape[dim]]) - start
    source = offset.op("quot", step).maximum(0).minimum(count - 1)
    spread = builder.gather(new, [source.broadcast(x.shape, [dim])], replaced(range(x.ndim), dim, None), x.shape)
    return (source * step).eq(offset).broadcast(x.shape, [dim]).select(spread, x)


@rule("select_scatter")
def _select_scatter(site: Site, x: Value, new: Value, dim: int, index: Int) -> Value:
    dim = wrap(dim, x.ndim)
    chosen = site.builder.iota(x.shape, dim).eq(_from_start(index, x.shape[dim]))
    return chosen.select(new.to(x.dtype).unsqueeze(dim), x)


@rule("diagonal_scatter")
def _diagonal_scatter(site: Site, x: Value, new: Value, offset: int = 0, rows: int = 0, columns: int = 1) -> Value:
    if new.shape[-1] == 0:
        return x
    builder, rows, columns = site.builder, wrap(rows, x.ndim), wrap(columns, x.ndim)
    row, column = builder.iota(x.shape, rows), builder.iota(x.shape, columns)
    step = (row if offset >= 0 else column).minimum(new.shape[-1] - 1)
    others = [dim for dim in range(x.ndim) if dim not in (rows, columns)]
    return (column - row).eq(offset).select(builder.gather(new.to(x.dtype), [step], [*others, None], x.shape), x)


@rule("tril", "triu")
def _triangle(site: Site, x: Value, diagonal: Int = 0) -> Value:
    row, column = (site.builder.iota(x.shape[-2:], dim) for dim in range(2))
    lower = site.op.overloadpacket is torch.ops.aten.tril
    return (column <= row + diagonal if lower else column >= row + diagonal).select(x, 0)
