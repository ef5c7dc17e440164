"""Turns a combine over small vectors and matrices into one over their entries.

The combine is first translated as any function is. Its few primitives are then run on arrays of scalar values.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import fx

from tracekern.errors import BadIndexError, UnsupportedError
from tracekern.graph import Atom, Combine, Eqn, Literal, Var
from tracekern.graph.ops import OPS
from tracekern.translate.builder import Builder
from tracekern.translate.complexes import Numeric, from_parts, parts, split
from tracekern.translate.entries import entries, static
from tracekern.translate.interpreter import interpret
from tracekern.translate.matrices import MATRIX_RULES
from tracekern.translate.simplify import live_equations
from tracekern.translate.value import Value

MOST_ENTRIES = 64  # of an element, or of a tensor that the combine captures
MOST_INTERMEDIATE_ENTRIES = 4096

type Array = Any  # a NumPy array of Values


class ElementCombine:
    """Raises `UnsupportedError` if the combine cannot be unrolled."""

    def __init__(
        self, outer: Builder, module: fx.GraphModule, leaves: Sequence[Numeric], rank: int, captured: Any, numbers: Any
    ) -> None:
        inner = Builder()
        self.outer, inner.location, inner.rules = outer, outer.location, MATRIX_RULES

        def stand_in(x: Numeric, rank: int, what: str) -> Numeric:
            count = math.prod(x.shape[rank:])
            if not 0 < count <= MOST_ENTRIES:
                raise UnsupportedError(f"{what} has {'no' if count == 0 else f'more than {MOST_ENTRIES}'} entries")
            return from_parts([inner.variable(part.dtype, [*map(int, x.shape[rank:])]) for part in parts(x)])

        arguments = [stand_in(x, rank, "an element") for x in (*leaves, *leaves)]
        arguments += [stand_in(x, 0, "a captured tensor") for x in captured]
        results = interpret(inner, module, [*arguments, *numbers])
        self.captured = [entry for x in captured for part in parts(x) for entry in entries(part, 0)]
        self.inputs: Any = [part.atom for x in arguments for part in parts(x)]
        self.outputs = [part.stored().atom for x in results for part in parts(split(x))]
        self.eqns = live_equations(inner.eqns, self.outputs)
        for eqn in sorted(self.eqns, key=lambda eqn: eqn.primitive != "call"):
            if eqn.primitive not in OPS and not hasattr(_Unroller, f"_{eqn.primitive}"):
                raise UnsupportedError(f"its `{eqn.params.get('label', eqn.primitive)}` does not unroll")
            if not all(static(*x.shape) and math.prod(x.shape) <= MOST_INTERMEDIATE_ENTRIES for x in eqn.outputs):
                raise UnsupportedError(f"it computes a tensor of more than {MOST_INTERMEDIATE_ENTRIES} entries")

    def __call__(
        self, builder: Builder, capture: Callable[[Value], Value], left: Sequence[Value], right: Sequence[Value]
    ) -> list[Value]:
        """Takes and returns entries, and last a flag that says whether an index has been out of range."""
        unroller = _Unroller(builder, lambda literal: capture(Value(self.outer, literal, ())))
        remaining = iter([*left[:-1], *right[:-1], *map(capture, self.captured)])
        arrays = [_array(_shape(var), lambda index: next(remaining)) for var in self.inputs]
        results = unroller.run(self, arrays)
        return [*(x for array in results for x in array.flat), left[-1] | right[-1] | unroller.out_of_range]


def _shape(var: Var) -> tuple[int, ...]:
    return tuple(map(int, var.shape))


def _array(shape: Sequence[int], entry: Callable[[tuple[int, ...]], Value]) -> Array:
    array = np.empty(shape, object)
    for index in np.ndindex(*shape):
        array[index] = entry(index)
    return array


class _Unroller:
    """Has a method for each primitive that is not pointwise."""

    def __init__(self, builder: Builder, literal: Callable[[Literal], Value]) -> None:
        self.builder, self.literal = builder, literal
        self.out_of_range = builder.full((), False, torch.bool)

    def run(self, function: Combine | ElementCombine, arrays: Sequence[Array]) -> list[Array]:
        known: dict[Atom, Array] = dict(zip(function.inputs, arrays, strict=True))

        def read(atom: Atom) -> Array:
            return _array((), lambda index: self.literal(atom)) if isinstance(atom, Literal) else known[atom]

        outer_location = self.builder.location
        for eqn in function.eqns:
            self.builder.location = eqn.location
            method = self.pointwise if eqn.primitive in OPS else getattr(self, f"_{eqn.primitive}")
            results = method(eqn, *map(read, eqn.inputs), **eqn.params)
            known.update(zip(eqn.outputs, results if isinstance(results, list) else [results]))
        self.builder.location = outer_location
        return [*map(read, function.outputs)]

    def pointwise(self, eqn: Eqn, *operands: Array) -> Array:
        arrays, dtype = np.broadcast_arrays(*operands), eqn.outputs[0].dtype
        return _array(arrays[0].shape, lambda at: self.builder.pointwise(eqn.primitive, [x[at] for x in arrays], dtype))

    def _iota(self, eqn: Eqn) -> Array:
        return _array(_shape(eqn.outputs[0]), lambda at: self.builder.full((), at[0], torch.int64))

    def _reshape(self, eqn: Eqn, x: Array) -> Array:
        return x.reshape(_shape(eqn.outputs[0]))

    def _slice(self, eqn: Eqn, x: Array, dim: int, start: Any, step: Any) -> Array:
        if not static(start, step):
            raise UnsupportedError("it slices at a position that depends on a size")
        return x.take(int(start) + int(step) * np.arange(_shape(eqn.outputs[0])[dim]), dim)

    def _concat(self, eqn: Eqn, *pieces: Array, dim: int) -> Array:
        return np.concatenate(pieces, dim)

    def _gather(self, eqn: Eqn, x: Array, *indices: Array, dims: Sequence[int | None]) -> Array:
        def entry(at: tuple[int, ...]) -> Value:
            return self.chosen(
                x[(*(slice(None) if dim is None else at[dim] for dim in dims), ...)], [i[at] for i in indices]
            )

        return _array(_shape(eqn.outputs[0]), entry)

    _broadcast = _gather

    def chosen(self, x: Array, indices: Sequence[Value]) -> Value:
        if not indices:
            return x[()]
        index, *others = indices
        if index.constant is not None:
            if not 0 <= index.constant < len(x):
                raise BadIndexError(f"index {index.constant} is out of range for size {len(x)}", self.builder.location)
            return self.chosen(x[index.constant, ...], others)
        self.out_of_range |= (index < 0) | (index >= len(x))
        result = self.chosen(x[0, ...], others)
        for position in range(1, len(x)):
            result = index.eq(position).select(self.chosen(x[position, ...], others), result)
        return result

    def _matmul(self, eqn: Eqn, a: Array, b: Array) -> Array:
        """A product with a constant zero is left out, as in a sparse matrix."""

        def entry(at: tuple[int, ...]) -> Value:
            pairs = zip(a[at[:-1]], b[(*at[:-2], slice(None), at[-1])])
            terms = [x * y for x, y in pairs if x.constant != 0 and y.constant != 0]
            return reduce(operator.add, terms or [self.builder.full((), 0, eqn.outputs[0].dtype)])

        return _array(_shape(eqn.outputs[0]), entry)

    def states(self, leaves: Sequence[Array], combine: Combine, dim: int, reverse: bool) -> list[list[Array]]:
        take = partial(np.moveaxis, source=dim, destination=0)
        states: list[list[Array]] = []
        for step in range(leaves[0].shape[dim])[:: -1 if reverse else 1]:
            element = [take(x)[step, ...] for x in leaves]
            results = self.run(combine, [*states[-1], *element]) if states else element
            states.append([np.broadcast_to(x, element[0].shape) for x in results])
        return states

    def _reduce(self, eqn: Eqn, *leaves: Array, combine: Combine, dim: int) -> list[Array]:
        return self.states(leaves, combine, dim, reverse=False)[-1]

    def _scan(self, eqn: Eqn, *leaves: Array, combine: Combine, dim: int, reverse: bool, exclusive: bool) -> Any:
        states = self.states(leaves, combine, dim, reverse)
        states = [states[0], *states[:-1]] if exclusive else states
        return [np.stack(leaf[:: -1 if reverse else 1], dim) for leaf in zip(*states)]
