"""The graph: typed variables, literals and equations. Casts and broadcasts are explicit.

Besides the pointwise ops of `ops.py`, whose operands are literals or have the result's shape, there are:

| primitive   | inputs         | params | meaning |
|-------------|----------------|--------|---------|
| `iota`      |                |        | 0, 1, 2, ... as a 1-D int64 |
| `blank`     |                |        | undefined values, for a scatter to start from |
| `broadcast` | x or a literal | dims   | x's dim i is the result's dims[i], in any order; other dims repeat x |
| `reshape`   | x              |        | the same elements in row-major order; if `tiled`, computed in x's shape |
| `slice`     | x              | dim, start, step | result[i] = x[start + step * i]; a negative step flips |
| `concat`    | xs             | dim    | |
| `gather`    | x, indices     | dims   | x's dim i follows the result's dims[i], or the next index where that is None |
| `scan`      | leaves         | combine, dim, reverse, exclusive | an exclusive scan's first position is undefined |
| `reduce`    | leaves         | combine, dim | drops `dim`, which is never empty |
| `scatter`   | base, values, mask, indices | dims, mode, message | base, updated with values where mask holds |
| `loop`      | carries, others | body, count | the carries after `carries = body(step, *carries, *others)` |
| `as_real`   | x              |        | a complex input or call's result as real [..., 2], in the same memory |
| `as_complex`| x              |        | the inverse, for an output or a call; x has its pairs innermost |
| `call`      | tensors        | function, label | `function(*tensors, evaluate=...)` runs in PyTorch and gives a list |

A gather's indices are int64, have the result's shape, and are asserted to lie in [0, size). With `checked=False`
they are not, and the result is undefined where one is out of range.
A scatter's values, mask and indices share a shape, which its dims and indices map into base as a gather's do. Where
the mask holds, an index out of range fails with `message`. Its mode is "set" (no two positions may meet), "add"
(32 and 64 bits) or "max" (int32 and int64).
A loop's body is a `Graph` without calls or scatters. Its step is an int64 scalar that counts from 0.
A call's `evaluate` turns a symbolic size or run-time float into its value.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

type Size = sympy.Expr
type Shape = tuple[Size, ...]
type Number = bool | int | float


@dataclass(frozen=True, eq=False)
class Var:
    """A tensor. An input has its real strides; elsewhere they are the dense layout to use if it is stored."""

    dtype: torch.dtype
    shape: Shape = ()
    strides: Shape | None = None
    name: str | None = None
    origin: tuple[int, int] | None = None  # of a scan's result: the traced fold's origin, and which of its scalars


@dataclass(frozen=True, eq=False)
class Literal:
    """A scalar that fits any shape. An expression, over sizes and run-time floats, is computed on the host."""

    value: Number | sympy.Expr
    dtype: torch.dtype


type Atom = Var | Literal


@dataclass(frozen=True, eq=False)
class Eqn:
    primitive: str
    inputs: tuple[Atom, ...]
    outputs: tuple[Var, ...]
    params: Mapping[str, Any] = field(default_factory=dict)
    location: str | None = None  # the user's "file:line"


def _show(function: Any) -> str:
    from tracekern.graph.printer import show  # the printer imports this module

    return show(function)


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Var, ...]
    eqns: tuple[Eqn, ...]
    outputs: tuple[Var, ...]
    floats: tuple[sympy.Symbol, ...] = ()  # run-time floats, in the order in which a call passes them
    name: str = "fn"

    __str__ = __repr__ = _show


@dataclass(frozen=True, eq=False)
class Combine:
    """A closed scalar function of pointwise ops: left leaves, then right leaves, to leaves of the same dtypes.

    Its literals are plain numbers. What a user's combine captures travels as further leaves.
    """

    inputs: tuple[Var, ...]
    eqns: tuple[Eqn, ...]
    outputs: tuple[Atom, ...]
    name: str = "combine"
    commutative: bool = False
    identity: tuple[Number, ...] | None = None

    __str__ = __repr__ = _show
