"""A complex tensor as two real ones. A graph holds a complex dtype only where PyTorch or the caller sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tracekern.translate.builder import Builder
from tracekern.translate.entries import entries, stacked
from tracekern.translate.sizes import Int, broadcast_shapes
from tracekern.translate.value import Value


@dataclass(frozen=True, eq=False)
class Complex:
    """The parts share a dtype. The operators take only other `Complex`es."""

    real: Value
    imag: Value

    @property
    def dtype(self) -> torch.dtype:
        return self.real.dtype.to_complex()

    @property
    def shape(self) -> tuple[Int, ...]:
        return broadcast_shapes([self.real.shape, self.imag.shape])

    def map(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def expand(self, shape: Sequence[Int]) -> Complex:
        return self.map(lambda part: part.expand(shape))

    def stored(self) -> Value:
        """A new variable of the complex dtype."""
        builder, shape = self.real.builder, self.shape
        pairs, whole = builder.variable(self.real.dtype, (*shape, 2)), builder.variable(self.dtype, shape)
        # Not shared with an equal concat, since its layout follows the complex variable's.
        pieces = [part.expand(shape).unsqueeze(len(shape)).stored() for part in parts(self)]
        builder.append("concat", pieces, [pairs], dim=len(shape))
        builder.append("as_complex", [pairs], [whole])
        return whole

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        (a, b), (c, d) = parts(self), parts(other)
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Complex) -> Complex:
        """Smith's method: it divides through by the divisor's larger part, so that nothing is squared."""
        (a, b), (c, d) = parts(self), parts(other)
        is_flat = abs(c) >= abs(d)
        large, small = is_flat.select(c, d), is_flat.select(d, c)
        is_zero = large.eq(0) & small.eq(0)
        ratio = is_zero.select(0, small / large)
        length = is_zero.select(0, large + small * ratio)
        real, imag = is_flat.select(a + b * ratio, a * ratio + b), is_flat.select(b - a * ratio, b * ratio - a)
        return Complex(real / length, imag / length)


type Numeric = Any  # a Value or a Complex


def parts(x: Numeric) -> list[Value]:
    return [x.real, x.imag] if isinstance(x, Complex) else [x]


def from_parts(values: Sequence[Value]) -> Numeric:
    return Complex(*values) if len(values) == 2 else values[0]


def split(x: Numeric) -> Numeric:
    """An input or a call's result as a `Complex`, if its dtype is one."""
    if isinstance(x, Complex) or not x.dtype.is_complex:
        return x
    return Complex(*entries(x.builder.emit("as_real", [x], x.dtype.to_real(), (*x.shape, 2)), x.ndim))


def as_pairs(x: Complex) -> Value:
    return stacked(parts(x), [2])


def converted(builder: Builder, x: Any, dtype: torch.dtype) -> Numeric:
    """A number, `Value` or `Complex` in `dtype`, as `Tensor.to` gives it."""
    if isinstance(x, Value) and x.dtype == dtype:
        return x
    real, *imag = [x.real, x.imag] if isinstance(x, Complex | complex) else [x]
    if dtype.is_complex:
        value = builder.value(real, dtype.to_real())
        return Complex(
            value, builder.value(imag[0], value.dtype) if imag else builder.full(value.shape, 0, value.dtype)
        )
    if dtype == torch.bool and imag:
        return builder.value(real, dtype) | builder.value(imag[0], dtype)
    return builder.value(real, dtype)
