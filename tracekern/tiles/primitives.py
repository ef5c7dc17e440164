"""The torch ops that carry tiles through tracing.

As a combine is, a body is traced in line: on a `tile_index` for each dim that has several tiles, and in a loop on a
`tile_carry` for each leaf. `open_tiles` names those and the results, and `outline` turns it into `tiles`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any
from weakref import WeakValueDictionary

import sympy
import torch
from torch import fx

from tracekern.torch_internals import expression, expression_as_made
from tracekern.trace.primitives import LIBRARY
from tracekern.trace.symbols import Symbols

type Targets = tuple[int | None, ...]  # a scatter's `dims`, as in the graph, but counted from the end


@dataclass(frozen=True, eq=False)
class Axis:
    """A dim with several tiles."""

    dim: int
    size: Any
    block: int
    tile_size: Any  # `block`, or a symbol of its own if the last tile is shorter

    @property
    def symbol(self) -> sympy.Symbol | None:
        return None if isinstance(self.tile_size, int) else expression_as_made(self.tile_size)

    @property
    def count(self) -> Any:
        return (self.size + self.block - 1) // self.block

    @property
    def edge(self) -> sympy.Expr:
        size = self.size % self.block
        return expression(size)


@dataclass(eq=False)
class Tiling:
    """One traced body. It takes indices, carries, captured tensors, then captured numbers.

    It returns a block for each result whose `scatters` entry is None, and otherwise values, a mask and indices.
    """

    symbols: Symbols
    axes: Sequence[Axis]
    is_loop: bool
    scatters: Sequence[Targets | None] = ()
    body: fx.GraphModule = field(init=False)

    def grouped(self, flat: Iterable[Any]) -> list[list[Any]]:
        """The body's flat results, by the result that they make."""
        remaining = iter(flat)
        return [[next(remaining) for _ in range(1 if dims is None else 2 + dims.count(None))] for dims in self.scatters]

    def serves_edges(self, sizes: Iterable[sympy.Expr]) -> bool:
        """Whether the body, whose tensors have `sizes`, holds for the shorter tiles too. The answer is guarded."""
        choices = {axis.symbol: (sympy.Integer(axis.block), axis.edge) for axis in self.axes if axis.symbol is not None}
        full = {symbol: block for symbol, (block, _) in choices.items()}
        claims = [claim for claim in self.symbols.assumptions() if not claim.free_symbols.isdisjoint(choices)]
        for size in dict.fromkeys(size for size in sizes if not size.free_symbols.isdisjoint(choices)):
            # torch takes a symbolic size to be neither 0 nor 1, and an edge tile has to fit in a full one.
            claims += [sympy.Ge(size, 2, evaluate=False), sympy.Le(size, size.xreplace(full), evaluate=False)]
        corners = [dict(zip(choices, corner)) for corner in product(*choices.values())]
        cases = dict.fromkeys(claim.xreplace(corner) for corner in corners for claim in claims)
        return all(map(self.symbols.env.evaluate_expr, cases))


# An op's arguments cannot be Python objects, so these take a key. The trace's symbols own the Tiling.
TILINGS: WeakValueDictionary[int, Tiling] = WeakValueDictionary()

LIBRARY.define("tile_index(Tensor like, int key, int axis) -> Tensor")
LIBRARY.define("tile_carry(Tensor init) -> Tensor")
LIBRARY.define("tile_take(Tensor x, int dim, Tensor index) -> Tensor")
LIBRARY.define("open_tiles(Tensor[] firsts, Tensor[] marks, Tensor[] results, SymInt[] sizes, int key) -> Tensor[]")
LIBRARY.define("tiles(Tensor[] firsts, Tensor[] captured, Scalar[] numbers, SymInt[] sizes, int key) -> Tensor[]")
INDEX = torch.ops.tracekern.tile_index.default
CARRY = torch.ops.tracekern.tile_carry.default
TAKE = torch.ops.tracekern.tile_take.default  # an `index_select` whose index is known to be in range
OPEN_TILES = torch.ops.tracekern.open_tiles.default  # `firsts` are a loop's inits, or what a map's scatters add to
TILES = torch.ops.tracekern.tiles.default


@torch.library.register_fake(INDEX, lib=LIBRARY)
def _index(like: torch.Tensor, key: int, axis: int) -> torch.Tensor:
    return like.new_empty(TILINGS[key].axes[axis].tile_size)


@torch.library.register_fake(CARRY, lib=LIBRARY)
def _carry(init: torch.Tensor) -> torch.Tensor:
    return init.new_empty(init.shape)


@torch.library.register_fake(TAKE, lib=LIBRARY)
def _take(x: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    return x.new_empty((*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]))


@torch.library.register_fake(OPEN_TILES, lib=LIBRARY)
def _open_tiles(firsts: Any, marks: Any, results: Any, sizes: Sequence[int], key: int) -> list[torch.Tensor]:
    tiling, remaining = TILINGS[key], iter(firsts)
    whole = {axis.dim: size for axis, size in zip(tiling.axes, sizes)}
    outputs = []
    for dims, (block, *_) in zip(tiling.scatters, tiling.grouped(results)):
        is_joined = dims is None and not tiling.is_loop
        shape = [whole.get(dim, size) for dim, size in enumerate(block.shape)] if is_joined else next(remaining).shape
        outputs.append(block.new_empty(shape))
    return outputs


def _refuse_backward(context: Any, *gradients: Any) -> None:
    raise NotImplementedError("a gradient through tiles cannot be taken inside `jit`: take it outside")


# With these, a traced result requires a gradient when the real one would.
for _op in (CARRY, TAKE, OPEN_TILES):
    torch.library.register_autograd(_op, _refuse_backward, lib=LIBRARY)
