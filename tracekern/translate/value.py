"""A tensor in a graph that is being built, with Python's operators and the views."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import sympy
import torch

from tracekern.graph import Atom, Literal, Number, Var
from tracekern.graph.ops import accumulator
from tracekern.torch_internals import expression
from tracekern.translate.sizes import Int, replaced, same, same_shape

if TYPE_CHECKING:
    from tracekern.translate.builder import Builder


def _method(primitive: str) -> Callable[..., Value]:
    return lambda self, *others: self.builder.op(primitive, self, *others)


def _reflected(primitive: str) -> Callable[..., Value]:
    return lambda self, other: self.builder.op(primitive, other, self)


@dataclass(frozen=True, eq=False)
class Value:
    """A literal has a shape here too, so that a filled tensor and its views need no equation.

    The operators are the primitives: `/` is for floats, and arithmetic on halves gives float32.
    """

    builder: Builder
    atom: Atom
    shape: tuple[Int, ...]

    __add__, __radd__ = _method("add"), _reflected("add")
    __sub__, __rsub__ = _method("sub"), _reflected("sub")
    __mul__, __rmul__ = _method("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _method("div"), _reflected("div")
    __and__, __or__, __xor__, __invert__ = _method("and"), _method("or"), _method("xor"), _method("not")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __neg__, __abs__ = _method("neg"), _method("abs")
    eq, ne, maximum, minimum = _method("eq"), _method("ne"), _method("maximum"), _method("minimum")
    exp, log, log1p, sqrt, rsqrt = _method("exp"), _method("log"), _method("log1p"), _method("sqrt"), _method("rsqrt")
    select = _method("where")  # condition.select(if_true, if_false)

    def __bool__(self) -> bool:
        raise TypeError("a value in a graph is not known while the graph is built")

    @property
    def dtype(self) -> torch.dtype:
        return self.atom.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def constant(self) -> Number | None:
        """The number in every position, where that is known now."""
        known = isinstance(self.atom, Literal) and not isinstance(self.atom.value, sympy.Basic)
        return self.atom.value if known else None  # type: ignore[union-attr]

    def op(self, primitive: str, *others: Any) -> Value:
        return self.builder.op(primitive, self, *others)

    def isnan(self) -> Value:
        return self.ne(self) if self.dtype.is_floating_point else self.builder.full(self.shape, False, torch.bool)

    def to(self, dtype: torch.dtype) -> Value:
        return self.builder.cast(self, dtype)

    def widen(self) -> Value:
        return self.to(accumulator(self.dtype))

    def bitcast(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else self.builder.pointwise("bitcast", [self], dtype)

    def stored(self) -> Value:
        """The same value, as a variable."""
        if isinstance(self.atom, Var):
            return self
        return self.builder.emit("broadcast", [self], self.dtype, self.shape, dims=())

    def _view(self, primitive: str, shape: Sequence[Int], **params: Any) -> Value:
        if isinstance(self.atom, Literal):
            return Value(self.builder, self.atom, tuple(shape))
        return self.builder.emit(primitive, [self], self.dtype, shape, **params)

    def reshape(self, shape: Sequence[Int]) -> Value:
        x = self.builder.before("reshape", self)
        return x if same_shape(x.shape, shape) else x._view("reshape", shape)

    def unsqueeze(self, dim: int) -> Value:
        return self.reshape((*self.shape[:dim], 1, *self.shape[dim:]))

    def slice(self, dim: int, start: Int, size: Int, step: Int = 1) -> Value:
        """`size` elements, all of which must exist."""
        if same(start, 0) and same(step, 1) and same(size, self.shape[dim]):
            return self
        shape = replaced(self.shape, dim, size)
        return self._view("slice", shape, dim=dim, start=expression(start), step=expression(step))

    def at(self, dim: int, index: Int) -> Value:
        return self.slice(dim, index, 1).reshape(replaced(self.shape, dim))

    def flip(self, dim: int) -> Value:
        return self.slice(dim, self.shape[dim] - 1, self.shape[dim], -1)

    def permute(self, order: Sequence[int]) -> Value:
        return self.broadcast([self.shape[dim] for dim in order], [order.index(dim) for dim in range(self.ndim)])

    def expand(self, shape: Sequence[Int]) -> Value:
        return self.broadcast(shape, range(len(shape) - self.ndim, len(shape)))

    def broadcast(self, shape: Sequence[Int], dims: Sequence[int]) -> Value:
        """Dim i becomes `dims[i]` of `shape`, where it has the same size or is repeated from size 1."""
        x, kept = self, []
        for dim, target in enumerate(dims):
            repeated = not same(x.shape[dim], shape[target]) and bool(x.shape[dim] == 1)
            # Sizes that only a guard makes equal are different expressions. A whole slice renames one.
            x = x.slice(dim, 0, 1 if repeated else shape[target])
            if not repeated:
                kept.append(target)
        if len(kept) < self.ndim:
            x = x.reshape([shape[target] for target in kept])
        if kept == sorted(kept) and all(dim in kept or same(size, 1) for dim, size in enumerate(shape)):
            return x.reshape(shape)
        return x._view("broadcast", shape, dims=tuple(kept))
