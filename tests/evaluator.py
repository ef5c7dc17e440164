"""Evaluates graphs with plain torch ops, so that translation is tested apart from any backend.

It is strict: each result must have its variable's dtype and shape, and a combine's claims are put to use.
"""

from itertools import count
from unittest import mock

import sympy
import torch

import tracekern as tk
from tracekern import backends
from tracekern.graph import Literal, verify
from tracekern.translate.constants import apply

_SERIAL_NUMBERS = count()


def evaluate(graph, tensors, sizes, floats=()):
    """`sizes` gives the value of each symbolic size."""
    verify(graph)
    known = {**sizes, **dict(zip(graph.floats, floats, strict=True))}
    known = {symbol: sympy.sympify(value) for symbol, value in known.items()}

    def number(value):
        if not isinstance(value, sympy.Basic):
            return value
        value = value.xreplace(known)
        return int(value) if value.is_Integer else float(value)

    results = _run(graph, tensors, number)
    return [_laid_out(x, var, number) for x, var in zip(results, graph.outputs)]


def _laid_out(x, var, number):
    if var.strides is None:
        return x.contiguous()
    return torch.empty_strided(x.shape, [*map(number, var.strides)], dtype=x.dtype).copy_(x)


def _run(function, tensors, number=None):
    """Without `number`, `function` is a combine, and is mapped over the tensors."""
    values = dict(zip(function.inputs, tensors, strict=True))

    def read(atom):
        if not isinstance(atom, Literal):
            return values[atom]
        return torch.tensor(number(atom.value) if number else atom.value, dtype=atom.dtype)

    for eqn in function.eqns:
        operands = [*map(read, eqn.inputs)]
        shapes = [tuple(map(number, var.shape)) if number else tensors[0].shape for var in eqn.outputs]
        if eqn.primitive == "call":
            operands = [
                _laid_out(x, var, number) if var not in function.inputs else x for x, var in zip(operands, eqn.inputs)
            ]
            results = eqn.params["function"](*operands, evaluate=number)
        elif eqn.primitive == "loop":
            results, others = operands[: len(shapes)], operands[len(shapes) :]
            for step in range(number(eqn.params["count"])):
                results = _run(eqn.params["body"], [torch.tensor(step), *results, *others], number)
        elif eqn.primitive == "blank":
            results = [_undefined(torch.empty(shapes[0], dtype=eqn.outputs[0].dtype))]
        elif eqn.primitive in _FOLDS:
            results = _FOLDS[eqn.primitive](operands, **eqn.params)
        elif eqn.primitive in _MOVES:
            results = [_MOVES[eqn.primitive](shapes[0], *operands, **{k: number(v) for k, v in eqn.params.items()})]
        else:
            results = [apply(eqn.primitive, operands, eqn.outputs[0].dtype).expand(shapes[0])]
        assert [(x.dtype, x.shape) for x in results] == [(var.dtype, s) for var, s in zip(eqn.outputs, shapes)], eqn
        values.update(zip(eqn.outputs, results))
    return [*map(read, function.outputs)]


def _positions(shape, dim):
    return torch.arange(shape[dim]).reshape([-1 if d == dim else 1 for d in range(len(shape))])


def _gather(shape, x, *indices, dims, checked=True):
    remaining = iter(indices)
    indices = [next(remaining) if dim is None else _positions(shape, dim) for dim in dims]
    outside = torch.zeros(shape, dtype=torch.bool)
    for index, size in zip(indices, x.shape):
        outside |= (index < 0) | (index >= size)
    if not outside.any():
        return x[tuple(indices)].expand(shape)
    if checked:
        raise IndexError("an index is out of range")
    found = x[tuple(index.masked_fill(outside, 0) for index in indices)]
    return torch.where(outside, _undefined(found), found)


def _undefined(like):
    """Values that show if they are used."""
    return torch.full_like(like, torch.nan if like.is_floating_point() else 101)


def _scatter(shape, base, values, mask, *indices, dims, mode, message):
    try:
        places = torch.arange(base.numel()).reshape(shape)
        remaining = iter(indices)
        indices = [next(remaining) if dim is None else _positions(mask.shape, dim) for dim in dims]
        indices = [index.expand(mask.shape)[mask] for index in indices]
        places = _gather(values[mask].shape, places, *indices, dims=[None] * len(dims))
    except IndexError:
        raise tk.BadIndexError(message) from None
    if mode == "set":
        assert len(places.unique()) == len(places), "two positions meet"
        return base.flatten().scatter(0, places, values[mask]).reshape(shape)
    return base.flatten().scatter_reduce(0, places, values[mask], {"add": "sum", "max": "amax"}[mode]).reshape(shape)


def _slice(shape, x, dim, start, step):
    return x.index_select(dim, start + step * torch.arange(shape[dim]))


def _combined(combine, left, right):
    if combine.commutative:
        left, right = right, left
    return [x.expand(left[0].shape) for x in _run(combine, [*left, *right])]


def _scan(leaves, combine, dim, reverse=False, exclusive=False):
    leaves = [(x.flip(dim) if reverse else x).movedim(dim, 0) for x in leaves]
    if combine.identity is not None:
        neutral = [torch.full_like(x, value) for x, value in zip(leaves, combine.identity)]
        leaves = _combined(combine, neutral, _combined(combine, leaves, neutral))
    distance = 1
    while distance < len(leaves[0]):
        tails = _combined(combine, [x[:-distance] for x in leaves], [x[distance:] for x in leaves])
        leaves = [torch.cat([x[:distance], tail]) for x, tail in zip(leaves, tails)]
        distance *= 2
    leaves = [(x.roll(1, 0) if exclusive else x).movedim(0, dim) for x in leaves]
    return [x.flip(dim) if reverse else x for x in leaves]


_FOLDS = {
    "scan": _scan,
    "reduce": lambda leaves, combine, dim: [x.select(dim, -1) for x in _scan(leaves, combine, dim)],
}
_MOVES = {
    "iota": lambda shape: torch.arange(*shape),
    "broadcast": _gather,
    "gather": _gather,
    "scatter": _scatter,
    "as_real": lambda shape, x: torch.view_as_real(x),
    "as_complex": lambda shape, x: torch.complex(*x.unbind(-1)),
    "reshape": lambda shape, x, tiled=False: x.reshape(shape),
    "slice": _slice,
    "concat": lambda shape, *pieces, dim: torch.cat(pieces, dim),
}


class Translated:
    """`tk.jit(fn)` with the evaluator as its backend. `graphs` collects the graphs that calls have used."""

    name, differentiable = "evaluator", False

    def __init__(self, fn):
        self.key = f"{self.name}{next(_SERIAL_NUMBERS)}"  # jitted functions share runners by the backend's name
        with self._registered():
            self.jitted, self.graphs = tk.jit(fn), []

    def _registered(self):
        return mock.patch.multiple(backends, NAMES=(self.key,), get=lambda name: self)

    def __call__(self, *args, **kwargs):
        with self._registered():
            return self.jitted(*args, **kwargs, backend=self.key)

    def why_not(self, device):
        return None

    def lower(self, trace, *_):
        """Having this tells `jit` that the graph, with its guards, is needed."""
        return trace.graph

    def bind(self, trace, sizes, tensors, schedule):
        self.graphs.append(self.lower(trace))
        return lambda tensors, floats: evaluate(trace.graph, tensors, sizes, floats)
