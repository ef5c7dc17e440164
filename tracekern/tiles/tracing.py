"""Runs a body once for a span along each dim. Only a trace has spans of several tiles."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from tracekern.context import SCOPE
from tracekern.errors import UnsupportedError
from tracekern.read_only import ReadOnlyInputs
from tracekern.tensors import storage_id
from tracekern.tiles.indexing import TileIndexing, put_arguments
from tracekern.tiles.primitives import CARRY, INDEX, OPEN_TILES, TILINGS, Axis, Targets, Tiling
from tracekern.tiles.tile import Int, Span, Tile
from tracekern.torch_internals import are_transforms_active, expression, pytree

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm, _aten.bmm, _aten.addmm, _aten.baddbmm)

IN_BODY: ContextVar[bool] = ContextVar("in_body", default=False)


class UnevenError(Exception):
    """One trace cannot serve both the full tiles and the edge tile, so each needs a span of its own."""


def on_host(size: Int) -> Int:
    """`size`, made a constant if it depends on a tile's. That gives the tile's edge a trace of its own."""
    symbols = SCOPE.get().symbols
    varies = (
        isinstance(size, torch.SymInt) and symbols and not expression(size).free_symbols.isdisjoint(symbols.tile_sizes)
    )
    return int(size) if varies else size


class _Outside:
    """The storages that a body has not made."""

    def __init__(self) -> None:
        self.made: set[int] = set()

    def __contains__(self, storage: object) -> bool:
        return storage not in self.made


class _Watch(ReadOnlyInputs):
    """A trace runs the body once for many tiles, so a write to anything older would be repeated too seldom."""

    def __init__(self) -> None:
        super().__init__(())
        self.storages = self.outside = _Outside()
        self.sizes: set[Any] = set()
        self.multiplies = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        tensors: list[Any] = [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)]
        if not op.is_view or op is _aten.lift_fresh.default:
            self.outside.made.update(map(storage_id, tensors))
        self.sizes.update(expression(size) for x in tensors for size in x.shape if isinstance(size, torch.SymInt))
        for flag in pytree.tree_leaves((args, kwargs)):
            if isinstance(flag, torch.SymBool):
                bool(flag)  # translation would guard on it, too late for the edge to get a trace of its own
        self.multiplies |= op.overloadpacket in _PRODUCTS
        return result


class Visit:
    """One run of a body: `call` it, and `finish` with its results. Unfinished, it leaves only dead ops."""

    def __init__(self, spans: Sequence[Span], is_loop: bool) -> None:
        self.scope, self.watch = SCOPE.get(), _Watch()
        axes = [self._axis(dim, span) for dim, span in enumerate(spans) if not span.is_one_tile]
        self.tiling: Tiling | None = None
        if (symbols := self.scope.symbols) is not None and (axes or not is_loop):
            if are_transforms_active():
                raise UnsupportedError("inside `jit`, tiles cannot be under a torch.func transform: apply it outside")
            self.tiling = Tiling(symbols, axes, is_loop)
            TILINGS[id(self.tiling)] = self.tiling
            symbols.tilings.append(self.tiling)
        like = torch.empty(0, dtype=torch.int64, device=self.scope.device)
        indices = {axis.dim: INDEX(like, id(self.tiling), position) for position, axis in enumerate(axes)}
        self.marks = list(indices.values())
        self.tiles = [Tile(indices[d], x) if d in indices else Tile.of(x, like.device) for d, x in enumerate(spans)]

    def _axis(self, dim: int, span: Span) -> Axis:
        if span.size % span.block == 0:
            return Axis(dim, span.size, span.block, span.block)
        if span.size % span.block == 1:  # torch takes a symbolic size to be at least 2, and adds no guard for it
            raise UnevenError
        assert self.scope.symbols is not None
        return Axis(dim, span.size, span.block, self.scope.symbols.new_tile_size(span.block))

    def carry(self, first: Tensor) -> Tensor:
        if self.tiling is None:
            return first
        mark = CARRY(first)
        if first.dtype.is_floating_point and not mark.requires_grad and self.scope.needs_gradient:
            mark.requires_grad_()  # as it may from the second step on
        self.marks.append(mark)
        return mark

    def call(self, function: Callable[[], Any]) -> Any:
        token = IN_BODY.set(True)
        try:
            with TileIndexing(), self.watch if self.marks else nullcontext():
                result = function()
        finally:
            IN_BODY.reset(token)
        return result

    def check(self) -> None:
        """Raises unless all that the trace has assumed so far holds for the edge tiles."""
        if self.tiling is not None:
            sizes = [*self.watch.sizes, *(axis.symbol for axis in self.tiling.axes if axis.symbol is not None)]
            if not self.tiling.serves_edges(sorted(sizes, key=str)):
                raise UnevenError

    def finish(
        self, firsts: Sequence[Tensor], results: Sequence[Sequence[Tensor]], scatters: Sequence[Targets | None]
    ) -> list[Tensor]:
        """Joins blocks, and adds scatters to `firsts`; or takes a loop from `firsts` to its last carries."""
        if self.tiling is None:
            bases = iter(firsts)
            return [each[0] if dims is None else _add(next(bases), dims, each) for dims, each in zip(scatters, results)]
        self.check()
        self.tiling.scatters = scatters
        flat, sizes = [x for each in results for x in each], [axis.size for axis in self.tiling.axes]
        return OPEN_TILES(list(firsts), self.marks, flat, sizes, id(self.tiling)) if flat else []


def _add(base: Tensor, dims: Targets, operands: Sequence[Tensor]) -> Tensor:
    return base.index_put_(*put_arguments(base, dims, operands), accumulate=True)
