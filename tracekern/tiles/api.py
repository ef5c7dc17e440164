"""`tile_map` and `tile_loop`. Outside `jit`, each call is compiled on its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tracekern.context import SCOPE
from tracekern.errors import ArgumentError
from tracekern.graph.ops import accumulator
from tracekern.jitted import jit
from tracekern.operands import accepts, flatten_like
from tracekern.tensors import as_tensor, shown
from tracekern.tiles import blocks
from tracekern.tiles.indexing import ScatterAdd, fitted
from tracekern.tiles.tile import Int, Span
from tracekern.tiles.tracing import IN_BODY, UnevenError, Visit, on_host
from tracekern.torch_internals import pytree

_MOST_WIDENINGS = 8  # of a loop's carry, before it counts as growing without end


def tile_map(body: Callable[..., Any], shape: Any, *, block: Any = None, out_shape: Any = None) -> Any:
    """Calls `body(*tiles)` for every tile of `shape`, in parallel, and puts the results together.

    body:      returns a pytree. A leaf is a block whose leading dims are the tiles' and whose later dims are whole,
               or a `scatter_add`.
    block:     the tile's size along each dim, or one for all. With None the compiler picks, and it must not matter.
    out_shape: the shape of the zeros that each `scatter_add` adds to.
    """
    return _tile_map(body, shape, block, out_shape)


def tile_loop(body: Callable[..., Any], size: int, init: Any, *, block: int | None = None) -> Any:
    """Runs `carry = body(carry, tile)` over the tiles of `size` in order, and returns the last carry.

    init:  a pytree of tensors and numbers, which broadcast and promote to what `body` returns.
    block: the tile's size. With None the compiler picks, and it must not matter.
    """
    return _tile_loop(body, size, init, block)


@jit
def _tile_map(body: Any, shape: Any, block: Any, out_shape: Any) -> Any:
    shape = _sizes(shape, "shape")
    if not shape:
        raise ArgumentError("shape needs at least one dim")
    _check_body(body, len(shape), "a tile for each dim of shape")
    given = _blocks(block, len(shape))
    out_shape = None if out_shape is None else _sizes(out_shape, "out_shape")

    def run(multiplies: bool) -> Any:
        chosen = blocks.chosen(shape, given, lambda: blocks.for_map(shape, multiplies))
        may_choose_again = None in given and not multiplies
        return _over_spans(shape, chosen, lambda spans: _Map(body, out_shape, may_choose_again).run(spans))

    try:
        return run(multiplies=False)
    except _MultipliesError:
        return run(multiplies=True)


@jit
def _tile_loop(body: Any, size: Any, init: Any, block: Any) -> Any:
    if len(shape := _sizes(size, "size")) != 1:
        raise ArgumentError(f"a loop has one size, not {len(shape)}: nest a loop for each")
    _check_body(body, 2, "the carry and a tile")
    default = blocks.INNER_LOOP_BLOCK if IN_BODY.get() else blocks.LOOP_BLOCK
    chosen = blocks.chosen(shape, _blocks(block, 1), lambda: [default])
    return _over_spans(shape, chosen, lambda spans: _loop(body, init, spans[0]))


def _sizes(shape: Any, what: str) -> list[Int]:
    sizes = list(shape) if isinstance(shape, tuple | list) else [shape]
    for size in sizes:
        if type(size) not in (int, torch.SymInt):
            raise ArgumentError(f"{what} takes Python ints, such as `x.shape[0]`, not a {type(size).__name__}")
        if size < 0:
            raise ArgumentError(f"{what} cannot be negative, but has {int(size)}")
    return [on_host(size) for size in sizes]


def _blocks(block: Any, rank: int) -> list[int | None]:
    given = list(block) if isinstance(block, tuple | list) else [block] * rank
    if len(given) != rank:
        raise ArgumentError(f"block has {len(given)} sizes, for {rank} dims")
    if not all(each is None or (type(each) in (int, torch.SymInt) and each > 0) for each in given):
        raise ArgumentError(f"block takes positive ints or None, not {block!r}")
    return [each and int(each) for each in given]


def _check_body(body: Any, count: int, what: str) -> None:
    if not (callable(body) and accepts(body, count)):
        raise ArgumentError(f"the body comes first, and must be a function of {count} arguments: {what}")


def _over_spans[Result](
    shape: Sequence[Int], chosen: Sequence[int], run: Callable[[list[list[Span]]], Result]
) -> Result:
    """Calls `run` with the spans of each dim."""
    wholes = [Span(0, size, block, size) for size, block in zip(shape, chosen)]
    if SCOPE.get().symbols is None:
        return run([whole.tiles() for whole in wholes])
    try:
        return run([[whole] for whole in wholes])
    except UnevenError:
        return run([whole.full_tiles_and_edge() for whole in wholes])


class _MultipliesError(Exception):
    """The body has turned out to multiply matrices, which other blocks suit better."""


class _Map:
    def __init__(self, body: Any, out_shape: Sequence[Int] | None, may_choose_again: bool) -> None:
        self.body, self.out_shape, self.may_choose_again = body, out_shape, may_choose_again
        self.structure: Any = None
        self.kinds: list[tuple[bool, torch.dtype]] = []  # of each leaf: whether it scatters, and its dtype
        self.sums: list[Tensor] = []  # of the leaves that scatter

    def run(self, spans: Sequence[Sequence[Span]]) -> Any:
        joined, sums = iter(self._joined((), spans)), iter(self.sums)
        leaves = [next(sums if scatters else joined).to(dtype) for scatters, dtype in self.kinds]
        # No result is an input, or shares memory with another.
        return self.structure.unflatten([x.clone(memory_format=torch.contiguous_format) for x in leaves])

    def _joined(self, chosen: Sequence[Span], spans: Sequence[Sequence[Span]]) -> list[Tensor]:
        """The blocks of all the tiles that lie in `chosen` along the first dims."""
        if (dim := len(chosen)) == len(spans):
            return self._visit(chosen)
        rows = list(zip(*(self._joined((*chosen, span), spans) for span in spans[dim])))
        for first, *rest in rows:
            if any(x.shape[len(spans) :] != first.shape[len(spans) :] for x in rest):
                raise ArgumentError("a block's later dims must be whole, but these change with the tile's size")
        return [torch.cat(row, dim) if len(row) > 1 else row[0] for row in rows]

    def _visit(self, spans: Sequence[Span]) -> list[Tensor]:
        visit = Visit(spans, is_loop=False)
        leaves, structure = pytree.tree_flatten(visit.call(lambda: self.body(*visit.tiles)))
        if visit.watch.multiplies and self.may_choose_again:
            visit.check()
            raise _MultipliesError
        self._check_kinds(leaves, structure)
        scatters, results = [], []
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                dims, operands = None, [_checked_block(leaf, [tile.size for tile in visit.tiles])]
            else:
                dims, operands = leaf.operands(self.out_shape)
                operands[0] = operands[0].to(_summed_as(leaf.values.dtype))
            scatters.append(dims)
            results.append(operands)
        outputs = visit.finish(self.sums, results, scatters)
        self.sums[:] = [x for x, dims in zip(outputs, scatters) if dims is not None]
        return [x for x, dims in zip(outputs, scatters) if dims is None]

    def _check_kinds(self, leaves: Sequence[Any], structure: Any) -> None:
        for leaf in leaves:
            if not isinstance(leaf, Tensor | ScatterAdd):
                raise ArgumentError(f"the body must return tensors or a `scatter_add`, not a {type(leaf).__name__}")
        added = [x.values for x in leaves if isinstance(x, ScatterAdd)]
        if bool(added) != (self.out_shape is not None):
            raise ArgumentError("give `out_shape` if the body returns a `scatter_add`, and not otherwise")
        kinds = [(False, x.dtype) if isinstance(x, Tensor) else (True, x.values.dtype) for x in leaves]
        if self.structure is None:
            self.structure, self.kinds = structure, kinds
            self.sums += [torch.zeros(self.out_shape or (), dtype=_summed_as(x.dtype), device=x.device) for x in added]
        elif (structure, kinds) != (self.structure, self.kinds):
            raise ArgumentError("the body must return the same structure and dtypes for every tile")


def _summed_as(dtype: torch.dtype) -> torch.dtype:
    """Atomic sums take whole words."""
    return torch.int32 if accumulator(dtype).itemsize < 4 else accumulator(dtype)


def _checked_block(block: Tensor, sizes: Sequence[Int]) -> Tensor:
    if block.ndim < len(sizes) or any(ours != theirs for ours, theirs in zip(block.shape, sizes)):
        raise ArgumentError(
            f"the body returns shape {shown(block.shape)}, which must start with its tiles' sizes, {shown(sizes)}: "
            "move those dims to the front, or give `shape` a 1 for each dim that comes before them"
        )
    for size in block.shape[len(sizes) :]:
        on_host(size)
    return block


def _loop(body: Any, init: Any, spans: Sequence[Span]) -> Any:
    inits, structure = pytree.tree_flatten(init)
    device = SCOPE.get().device
    carries = [as_tensor(x, device) for x in inits]

    def step(span: Span) -> tuple[Visit, list[Tensor]]:
        visit = Visit([span], is_loop=True)
        marks = [visit.carry(x) for x in carries]
        result = visit.call(lambda: body(structure.unflatten([x.clone() for x in marks]), *visit.tiles))
        return visit, [as_tensor(x, device) for x in flatten_like(structure, result, "the body's result", "init")]

    def finish(visit: Visit, results: Sequence[Tensor]) -> list[Tensor]:
        results = [fitted(x.to(old.dtype), old.shape, "an edge tile's carry") for x, old in zip(results, carries)]
        return visit.finish(carries, [[x] for x in results], [None] * len(results))

    if spans[0].size != 0:
        for _ in range(_MOST_WIDENINGS):
            visit, results = step(spans[0])
            wider = list(map(_widened, inits, carries, results))
            if [(x.dtype, x.ndim, x.shape) for x in wider] == [(x.dtype, x.ndim, x.shape) for x in carries]:
                break
            visit.check()
            carries = wider
        else:
            raise ArgumentError("the carry's shape or dtype changes with every step: give `init` those it should keep")
        carries = finish(visit, results)
        for span in spans[1:]:
            carries = finish(*step(span))
    return structure.unflatten([x.clone(memory_format=torch.contiguous_format) for x in carries])


def _widened(init: Any, carry: Tensor, result: Tensor) -> Tensor:
    """`init`, in a shape and dtype that also hold `result`. A number has no precision of its own."""
    try:
        shape = torch.broadcast_shapes(carry.shape, result.shape)
    except (RuntimeError, ValueError):
        raise ArgumentError(
            f"the body turns a carry of shape {shown(carry.shape)} into {shown(result.shape)}: it must keep its shape"
        ) from None
    if isinstance(init, Tensor):
        dtype = torch.promote_types(carry.dtype, result.dtype)
    else:
        dtype = (result.new_empty(1) * init).dtype
    return as_tensor(init, carry.device, dtype).expand(shape)
