"""Extends the equations for one tile to all the tiles.

A variable gains a leading dim for each axis with whose tiles it varies, and takes the sizes that it has in a full
tile. An edge tile's data comes first along each dim. What follows is padding, which may hold anything, and which
each rule keeps out of the data and away from every assertion.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import sympy
import torch

from tracekern.graph import Atom, Combine, Eqn, Graph, Literal, Shape, Var
from tracekern.graph.ops import OPS
from tracekern.tiles.primitives import Targets, Tiling
from tracekern.torch_internals import expression
from tracekern.translate.builder import Builder
from tracekern.translate.simplify import live_equations
from tracekern.translate.sizes import Int, replaced
from tracekern.translate.value import Value

type Axes = tuple[int, ...]  # positions among a tiling's axes, in rising order


class Batch(NamedTuple):
    value: Value
    axes: Axes = ()  # one for each leading dim


def emit_loop(
    builder: Builder,
    count: Int,
    carries: Sequence[Value],
    others: Sequence[Value],
    step: Callable[[Value, Sequence[Value]], Sequence[Value]],
) -> list[Value]:
    """A loop whose body is `step(its number, [*carries, *others])`, which gets values of a builder of its own."""
    inner, operands = Builder(), [x.stored() for x in (*carries, *others)]
    inner.location = builder.location
    number, inputs = inner.variable(torch.int64), [inner.variable(x.dtype, x.shape) for x in operands]
    outputs: Any = tuple(x.expand(carry.shape).stored().atom for x, carry in zip(step(number, inputs), carries))
    variables: Any = tuple(x.atom for x in (number, *inputs))
    body = Graph(variables, live_equations(inner.eqns, outputs), outputs, name="step")
    results = [builder.variable(x.dtype, x.shape) for x in carries]
    builder.append("loop", operands, results, body=body, count=expression(count))
    return results


class Padder:
    """With `step`, the tiling's one axis is a loop's, whose tiles come one at a time and need no leading dim."""

    def __init__(self, builder: Builder, tiling: Tiling, step: Value | None = None) -> None:
        self.builder, self.tiling, self.step, self.env = builder, tiling, step, tiling.symbols.env
        self.all_axes = tuple(range(len(tiling.axes))) if step is None else ()
        self.ragged = {axis.symbol: i for i, axis in enumerate(tiling.axes) if axis.symbol is not None}
        self.full = {symbol: sympy.Integer(tiling.axes[i].block) for symbol, i in self.ragged.items()}
        self.known: dict[Atom, Batch] = {}
        self.producers: dict[Atom, Eqn] = {}

    def run(self, eqns: Sequence[Eqn], known: dict[Atom, Batch]) -> None:
        """Adds each result to `known`."""
        self.known, location = known, self.builder.location
        self.producers = {var: eqn for eqn in eqns for var in eqn.outputs}
        for eqn in eqns:
            self.builder.location = eqn.location
            results = (self._pointwise if eqn.primitive in OPS else getattr(self, f"_{eqn.primitive}"))(eqn)
            known.update(zip(eqn.outputs, [results] if isinstance(results, Batch) else results, strict=True))
        self.builder.location = location

    # Sizes

    def _varies(self, *numbers: Any) -> bool:
        return any(isinstance(x, sympy.Basic) and not x.free_symbols.isdisjoint(self.ragged) for x in numbers)

    def _padded(self, size: sympy.Expr) -> Int:
        size = self.env.replace(size.xreplace(self.full))
        return int(size) if size.is_number else self.env.create_symintnode(size, hint=None)

    def _shape(self, axes: Axes, shape: Shape) -> tuple[Int, ...]:
        return (*(self.tiling.axes[i].count for i in axes), *map(self._padded, shape))

    def _number(self, axis: int) -> Batch:
        """Each tile's place along `axis`."""
        return Batch(self.builder.iota(self._shape((axis,), ())), (axis,)) if self.step is None else Batch(self.step)

    def _true(self, number: Any, dtype: torch.dtype = torch.int64) -> Batch:
        """A number's value in each tile. The host works it out for the full tiles and for the edge."""
        for symbol, axis in self.ragged.items():
            if isinstance(number, sympy.Basic) and symbol in number.free_symbols:
                sizes = (self.tiling.axes[axis].edge, self.full[symbol])
                edge, full = (self._true(number.xreplace({symbol: size}), dtype) for size in sizes)
                place, axes = self._number(axis), self._axes(self._number(axis), edge, full)
                is_last = Batch(place.value.eq(self.tiling.axes[axis].count - 1), place.axes)
                operands = [self._spread(x, axes, ()) for x in (is_last, edge, full)]
                return Batch(self.builder.pointwise("where", operands, dtype), axes)
        if isinstance(number, sympy.Basic) and number.is_number:
            return Batch(self.builder.full((), int(number) if number.is_integer else float(number), dtype))
        return Batch(Value(self.builder, Literal(number, dtype), ()))

    # Operands

    def _axes(self, *items: Any) -> Axes:
        """The axes along which any of these batches, atoms or numbers varies."""
        found = set[int]()
        for item in items:
            if isinstance(item, Batch):
                found.update(item.axes)
            elif isinstance(item, Var):
                found.update(self.known[item].axes)
            elif isinstance(number := getattr(item, "value", item), sympy.Basic) and self.step is None:
                found.update(self.ragged[symbol] for symbol in number.free_symbols & self.ragged.keys())
        return tuple(sorted(found))

    def _spread(self, x: Batch | Atom, axes: Axes, shape: Shape, dims: Iterable[int] | None = None) -> Value:
        """`x` with a leading dim for each of `axes`, and its own dims as `dims` of `shape`, or as the last."""
        if not isinstance(x, Batch):
            x = self._true(x.value, x.dtype) if isinstance(x, Literal) else self.known[x]
        dims = range(len(shape) - x.value.ndim + len(x.axes), len(shape)) if dims is None else dims
        return x.value.broadcast(self._shape(axes, shape), [*map(axes.index, x.axes), *(len(axes) + d for d in dims)])

    def _scalar(self, number: sympy.Expr, axes: Axes, shape: Shape) -> Value:
        return self._spread(self._true(number), axes, shape)

    def _along(self, axes: Axes, shape: Shape, dim: int) -> Value:
        return self.builder.iota(self._shape(axes, shape), len(axes) + dim)

    def _is_data(self, axes: Axes, shape: Shape, dims: Iterable[int] | None = None) -> Value:
        """False in the padding of `dims`, or of any dim."""
        ragged = [dim for dim in (range(len(shape)) if dims is None else dims) if self._varies(shape[dim])]
        inside = [self._along(axes, shape, dim) < self._scalar(shape[dim], axes, shape) for dim in ragged]
        return reduce(and_, inside, self.builder.full(self._shape(axes, shape), True, torch.bool))

    def _fetch(self, x: Atom, indices: Sequence[Value], dims: Any, axes: Axes, shape: Shape, checked: bool) -> Value:
        table = self.known[x]
        dims = [*map(axes.index, table.axes), *(None if dim is None else len(axes) + dim for dim in dims)]
        return self.builder.gather(table.value, indices, dims, self._shape(axes, shape), checked=checked)

    def _within(self, indices: Sequence[Value], table: Var, dims: Any, axes: Axes, shape: Shape) -> list[Value]:
        """An index into the table's padding becomes one that fails its assertion."""
        sizes = [size for size, dim in zip(table.shape, dims) if dim is None]
        return [
            (index < self._scalar(size, axes, shape)).select(index, -1) if self._varies(size) else index
            for index, size in zip(indices, sizes)
        ]

    # The ends of a body

    def positions(self, axis: int) -> Batch:
        place, block = self._number(axis), self.tiling.axes[axis].block
        shape = (sympy.Integer(block),)
        return Batch(self._spread(place, place.axes, shape) * block + self._along(place.axes, shape, 0), place.axes)

    def joined(self, blocks: Batch) -> Value:
        """The tiles' blocks side by side, without the padding."""
        counted = {axis.dim: axis for axis in self.tiling.axes}
        shape: list[Int] = []
        merged, leading, own = [], [], []
        for dim, size in enumerate(blocks.value.shape[len(blocks.axes) :]):
            if dim in counted:
                leading.append(len(shape))
                shape.append(counted[dim].count)
            own.append(len(shape))
            shape.append(size)
            merged.append(counted[dim].count * size if dim in counted else size)
        x = blocks.value.broadcast(shape, [*(leading[axis] for axis in blocks.axes), *own])
        if counted:
            x = self.builder.emit("reshape", [x.stored()], x.dtype, merged, tiled=True)
        for dim, axis in counted.items():
            x = x.slice(dim, 0, axis.size)
        return x

    def add(self, base: Value, values: Batch, dims: Targets, operands: Sequence[Batch], traced: Any) -> Value:
        """`base`, with every tile's scatter added. `traced` is the values' variable in the body."""
        axes, shape = self.all_axes, traced.shape
        added, mask, *indices = (self._spread(x, axes, shape) for x in (values, *operands))
        targets = [None if dim is None else dim % added.ndim for dim in dims]
        message, mask = "an index of `scatter_add` is out of range", mask & self._is_data(axes, shape)
        return self.builder.scatter(base, added, indices, targets, mode="add", message=message, mask=mask)

    # A rule for each primitive

    def _pointwise(self, eqn: Eqn) -> Batch:
        (result,), axes = eqn.outputs, self._axes(*eqn.inputs)
        operands = [self._spread(x, axes, result.shape) for x in eqn.inputs]
        return Batch(self.builder.pointwise(eqn.primitive, operands, result.dtype), axes)

    def _iota(self, eqn: Eqn) -> Batch:
        return Batch(self._along((), eqn.outputs[0].shape, 0))

    def _broadcast(self, eqn: Eqn) -> Batch:
        axes = self._axes(*eqn.inputs)
        return Batch(self._spread(eqn.inputs[0], axes, eqn.outputs[0].shape, eqn.params["dims"]), axes)

    def _reshape(self, eqn: Any) -> Batch:
        (x,), new = eqn.inputs, eqn.outputs[0].shape
        if self._padding_layout(x.shape) == self._padding_layout(new):
            return Batch(self.known[x].value.reshape(self._shape(self._axes(x), new)), self._axes(x))
        axes = self._axes(x, *x.shape, *new)

        def stride(shape: Shape, dim: int) -> Value:
            return self._scalar(sympy.Mul(*shape[dim + 1 :]), axes, new)

        zero = self._scalar(sympy.S.Zero, axes, new)
        flat = sum((self._along(axes, new, dim) * stride(new, dim) for dim in range(len(new))), zero)
        indices = [
            flat.op("quot", stride(x.shape, dim)).op("rem", self._scalar(size, axes, new))
            for dim, size in enumerate(x.shape)
        ]
        return Batch(self._fetch(x, indices, [None] * len(indices), axes, new, checked=False), axes)

    def _padding_layout(self, shape: Shape) -> list[tuple[sympy.Expr, sympy.Expr]]:
        """For each ragged dim, how many runs of data it makes and how long they are. The padding follows each."""
        dims = [dim for dim, size in enumerate(shape) if self._varies(size)]
        return [(sympy.expand(math.prod(shape[:dim])), sympy.expand(math.prod(shape[dim:]))) for dim in dims]

    def _slice(self, eqn: Eqn) -> Batch:
        (x,), shape = eqn.inputs, eqn.outputs[0].shape
        dim, start, step = (eqn.params[name] for name in ("dim", "start", "step"))
        axes = self._axes(x, start, step)
        if not self._varies(start, step):
            return Batch(
                self.known[x].value.slice(len(axes) + dim, *map(self._padded, (start, shape[dim], step))), axes
            )
        index = self._scalar(start, axes, shape) + self._scalar(step, axes, shape) * self._along(axes, shape, dim)
        return Batch(self._fetch(x, [index], replaced(range(len(shape)), dim, None), axes, shape, checked=False), axes)

    def _concat(self, eqn: Any) -> Batch:
        dim, shape = eqn.params["dim"], eqn.outputs[0].shape
        sizes = [x.shape[dim] for x in eqn.inputs]
        axes = self._axes(*eqn.inputs, *sizes[:-1])
        if not self._varies(*sizes[:-1]):
            return Batch(
                self.builder.concat([self._spread(x, axes, x.shape) for x in eqn.inputs], len(axes) + dim), axes
            )
        result, dims = None, replaced(range(len(shape)), dim, None)
        for position, x in enumerate(eqn.inputs):
            index = self._along(axes, shape, dim) - self._scalar(sympy.Add(*sizes[:position]), axes, shape)
            piece = self._fetch(x, [index], dims, axes, shape, checked=False)
            result = piece if result is None else (index >= 0).select(piece, result)
        assert result is not None
        return Batch(result, axes)

    def _gather(self, eqn: Any) -> Batch:
        (table, *positions), shape, dims = eqn.inputs, eqn.outputs[0].shape, eqn.params["dims"]
        checked = eqn.params.get("checked", True)
        axes = self._axes(*eqn.inputs, *((*shape, *table.shape) if checked else ()))
        indices = [self._spread(x, axes, shape) for x in positions]
        if checked:
            # Along the other dims, the padding repeats the data's indices.
            spanned = {dim for x in positions for dim in self._spanned(x)}
            is_data = self._is_data(axes, shape, sorted(spanned))
            indices = [is_data.select(index, 0) for index in self._within(indices, table, dims, axes, shape)]
        return Batch(self._fetch(table, indices, dims, axes, shape, checked), axes)

    def _spanned(self, x: Var) -> Sequence[int]:
        """The dims along which `x` may vary."""
        eqn = self.producers.get(x)
        return eqn.params["dims"] if eqn is not None and eqn.primitive == "broadcast" else range(len(x.shape))

    def _scatter(self, eqn: Any) -> Batch:
        (base, *operands), shape, dims = eqn.inputs, eqn.inputs[1].shape, eqn.params["dims"]
        axes = self._axes(*eqn.inputs, *base.shape, *shape)
        values, mask, *indices = (self._spread(x, axes, shape) for x in operands)
        result = self.builder.scatter(
            self._spread(base, axes, base.shape),
            values,
            self._within(indices, base, dims, axes, shape),
            [*range(len(axes)), *(None if dim is None else len(axes) + dim for dim in dims)],
            mode=eqn.params["mode"],
            message=eqn.params["message"],
            mask=mask & self._is_data(axes, shape),
        )
        return Batch(result, axes)

    def _scan(self, eqn: Any) -> list[Batch]:
        combine, dim, shape = eqn.params["combine"], eqn.params["dim"], eqn.inputs[0].shape
        meets_padding = self._varies(shape[dim]) and (eqn.primitive == "reduce" or eqn.params["reverse"])
        axes = self._axes(*eqn.inputs, *[shape[dim]] * meets_padding)
        leaves = [self._spread(x, axes, shape) for x in eqn.inputs]
        if meets_padding:
            is_data, source = self._is_data(axes, shape, [dim]), self.producers.get(eqn.inputs[0])
            if combine.identity is None:
                leaves, combine = [*leaves, is_data], _skipping_padding(combine)
            elif combine.name == "add" and len(leaves) == 1 and source is not None and source.primitive == "mul":
                # Zeroing the factors leaves a matrix product recognisable as one.
                first, second = (is_data.select(self._spread(x, axes, shape), 0) for x in source.inputs)
                leaves = [first * second]
            else:
                leaves = [is_data.select(x, neutral) for x, neutral in zip(leaves, combine.identity)]
        results = [self.builder.variable(x.dtype, self._shape(axes, eqn.outputs[0].shape)) for x in leaves]
        params = {**eqn.params, "combine": combine, "dim": len(axes) + dim}
        self.builder.append(eqn.primitive, [x.stored() for x in leaves], results, **params)
        return [Batch(x, axes) for x in results[: len(eqn.outputs)]]

    _reduce = _scan

    def _loop(self, eqn: Any) -> list[Batch]:
        body, axes, count = eqn.params["body"], self.all_axes, len(eqn.outputs)
        batches = [Batch(self._spread(x, axes, x.shape), axes) for x in eqn.inputs[:count]]
        batches += [self.known[x] for x in eqn.inputs[count:]]

        def step(number: Value, inputs: Sequence[Value]) -> list[Value]:
            inner = Padder(number.builder, self.tiling, None if self.step is None else inputs[-1])
            known = dict(zip(body.inputs, [Batch(number), *(Batch(x, old.axes) for x, old in zip(inputs, batches))]))
            inner.run(body.eqns, known)
            return [inner._spread(x, axes, x.shape) for x in body.outputs]

        values = [x.value for x in batches] + ([] if self.step is None else [self.step])
        results = emit_loop(self.builder, self._padded(eqn.params["count"]), values[:count], values[count:], step)
        return [Batch(x, axes) for x in results]


def _skipping_padding(combine: Combine) -> Combine:
    """`combine` with one more leaf, which is false for a span that holds only padding."""
    count, eqns = len(combine.outputs), list(combine.eqns)
    left, right, flags = combine.inputs[:count], combine.inputs[count:], (Var(torch.bool), Var(torch.bool))

    def emit(primitive: str, *inputs: Atom) -> Var:
        eqns.append(Eqn(primitive, inputs, (Var(inputs[-1].dtype),)))
        return eqns[-1].outputs[0]

    outputs = [
        emit("where", flags[0], emit("where", flags[1], both, x), y) for both, x, y in zip(combine.outputs, left, right)
    ]
    outputs.append(emit("or", *flags))
    return replace(combine, inputs=(*left, flags[0], *right, flags[1]), eqns=tuple(eqns), outputs=tuple(outputs))
