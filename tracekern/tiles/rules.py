"""Translates a traced body to equations for one tile, which `padding` then extends to all the tiles."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tracekern.errors import UnsupportedError
from tracekern.graph import Literal
from tracekern.tiles.padding import Batch, Padder, emit_loop
from tracekern.tiles.primitives import TAKE, TILES, TILINGS, Tiling
from tracekern.translate.builder import Builder
from tracekern.translate.combines import monoid
from tracekern.translate.complexes import Numeric, from_parts, parts, split
from tracekern.translate.interpreter import interpret
from tracekern.translate.matrices import MATRIX_RULES
from tracekern.translate.rules import COMPLEX_RULES, EVEN_WHEN_EMPTY, Site, rule
from tracekern.translate.simplify import live_equations
from tracekern.translate.sizes import Int, replaced
from tracekern.translate.value import Value


class _BodyBuilder(Builder):
    """A body has to stay inside one kernel, so it multiplies matrices itself and calls nothing."""

    def __init__(self, outer: Builder, is_loop: bool) -> None:
        super().__init__()
        self.location, self.rules, self.is_loop = outer.location, MATRIX_RULES, is_loop

    def check_allowed(self, primitive: str, what: str) -> None:
        if primitive == "call" or (primitive == "scatter" and self.is_loop):
            raise UnsupportedError(
                f"this body has to run inside a kernel, where `{what}` cannot: "
                "do it before or after the tiles, or use backend='eager'",
                self.location,
            )

    def emit(
        self, primitive: str, inputs: Sequence[Value], dtype: torch.dtype, shape: Sequence[Int], **params: Any
    ) -> Value:
        if primitive != "matmul":
            return super().emit(primitive, inputs, dtype, shape, **params)
        (a, b), rows = inputs, len(shape) - 2
        space = (*shape[:-1], a.shape[-1], shape[-1])
        terms = a.broadcast(space, range(rows + 2)) * b.broadcast(space, [*range(rows), rows + 1, rows + 2])
        return self.reduce(leaves=[terms], dims=[rows + 1], **monoid("add", dtype))[0]


def _flat(values: Sequence[Numeric]) -> list[Value]:
    return [part.expand(x.shape) for x in values for part in parts(split(x))]


def _like(values: Sequence[Value], originals: Sequence[Any]) -> list[Numeric]:
    """Undoes `_flat`."""
    remaining = iter(values)
    return [from_parts([next(remaining) for _ in range(1 + x.dtype.is_complex)]) for x in originals]


@rule(TAKE)
@rule(TAKE, table=COMPLEX_RULES)
def _take(site: Site, x: Numeric, dim: int, index: Value) -> Numeric:
    indices, dims = [index.broadcast(site.shape, [dim])], replaced(range(len(site.shape)), dim, None)
    return from_parts([site.builder.gather(part, indices, dims, site.shape, checked=False) for part in _flat([x])])


class _Body:
    """The equations for one tile, in terms of its true sizes."""

    def __init__(self, outer: Builder, tiling: Tiling, carries: Any, captured: Any, numbers: Sequence[Any]) -> None:
        self.tiling, inner = tiling, _BodyBuilder(outer, tiling.is_loop)
        self.indices = [inner.variable(torch.int64, [axis.tile_size]) for axis in tiling.axes]
        self.inputs = [inner.variable(x.dtype, x.shape) for x in _flat(carries)]
        self.inputs += [
            Value(inner, x.atom, x.shape) if isinstance(x.atom, Literal) else inner.variable(x.dtype, x.shape)
            for x in _flat(captured)
        ]
        arguments = [*self.indices, *_like(self.inputs, [*carries, *captured]), *numbers]
        self.results = [[x.stored() for x in _flat([each])] for each in interpret(inner, tiling.body, arguments)]
        self.eqns = live_equations(inner.eqns, [x.atom for each in self.results for x in each])
        if not tiling.serves_edges(size for eqn in self.eqns for var in eqn.outputs for size in var.shape):
            raise UnsupportedError(
                "this body needs other code for its edge tile than for a full one: choose a block that divides the "
                "size or leaves a longer edge, or use backend='eager'",
                outer.location,
            )

    def run(self, padder: Padder, inputs: Sequence[Value]) -> list[list[Batch]]:
        known = {x.atom: padder.positions(axis) for axis, x in enumerate(self.indices)}
        known |= {inside.atom: Batch(outside) for inside, outside in zip(self.inputs, inputs, strict=True)}
        padder.run(self.eqns, known)
        return [[known[x.atom] for x in each] for each in self.results]


@rule(TILES)
@rule(TILES, table=COMPLEX_RULES)
def _tiles(site: Site, firsts: list[Numeric], captured: list[Numeric], numbers: Any, sizes: Any, key: int) -> Any:
    tiling, builder = TILINGS[key], site.builder
    if tiling.is_loop:
        body = _Body(builder, tiling, firsts, captured, numbers)

        def step(number: Value, inputs: Sequence[Value]) -> list[Value]:
            return [x.value for each in body.run(Padder(number.builder, tiling, number), inputs) for x in each]

        return _like(emit_loop(builder, tiling.axes[0].count, _flat(firsts), _flat(captured), step), firsts)
    if torch.are_deterministic_algorithms_enabled() and any(x.dtype.to_real().is_floating_point for x in firsts):
        return NotImplemented  # atomic sums land in any order
    body, padder = _Body(builder, tiling, [], captured, numbers), Padder(builder, tiling)
    bases, outputs = iter(firsts), []
    groups = zip(tiling.grouped(body.run(padder, _flat(captured))), tiling.grouped(body.results))
    for dims, ((values, *rest), ((traced, *_), *_)) in zip(tiling.scatters, groups):
        if dims is None:
            outputs.append(from_parts([*map(padder.joined, values)]))
        else:
            add = partial(padder.add, dims=dims, operands=[x for (x,) in rest], traced=traced.atom)
            outputs.append(from_parts([*map(add, _flat([next(bases)]), values)]))
    return outputs


EVEN_WHEN_EMPTY.add(_tiles)
