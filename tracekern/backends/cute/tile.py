"""One thread's share of a tile, as an array of DSL scalars. All of this runs while a kernel is traced."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any

import numpy as np
from cutlass import cute

from tracekern.schedule.plan import Dim

type Scalar = Any  # a DSL number


def thread_id() -> Scalar:
    return cute.arch.thread_idx()[0]


def lane_of(dim: Dim) -> Scalar:
    return (thread_id() >> dim.lane_stride.bit_length() - 1) & dim.lanes - 1


def warp_of(dim: Dim) -> Scalar:
    return (thread_id() >> dim.warp_stride.bit_length() - 1) & dim.warps - 1


def thread_bits(dim: Dim) -> int:
    """The bits of a thread's id that say where it is along `dim`."""
    return (dim.lanes - 1) * dim.lane_stride | (dim.warps - 1) * dim.warp_stride


def _shape(dims: Iterable[Dim]) -> list[int]:
    return [dim.rounds * dim.run for dim in dims]


def gathered(dims: Sequence[Dim], scalars: Iterable[Scalar]) -> Tile | Scalar:
    """The value over `dims` with these registers, in row-major order."""
    array = np.fromiter(scalars, object).reshape(_shape(dims))
    return Tile(tuple(dims), array) if dims else array.item()


def gathered_along(dims: tuple[Dim, ...], along: Dim, scalars: Iterable[Scalar]) -> Tile:
    """The same, from registers that run along one dim first."""
    moved = gathered([*(dim for dim in dims if dim != along), along], scalars)
    return Tile(dims, np.moveaxis(moved.registers, -1, dims.index(along)))


def dims_of(*values: Tile | Scalar) -> tuple[Dim, ...]:
    dims = {dim for value in values if isinstance(value, Tile) for dim in value.dims}
    return tuple(sorted(dims, key=lambda dim: dim.place or 0))


def spread(value: Tile | Scalar, dims: Sequence[Dim]) -> np.ndarray:
    """The registers of `value`, repeated over all of `dims`."""
    if not isinstance(value, Tile):
        return np.broadcast_to(np.fromiter([value], object).reshape(()), _shape(dims))
    shape = [size if dim in value.dims else 1 for dim, size in zip(dims, _shape(dims))]
    return np.broadcast_to(value.registers.reshape(shape), _shape(dims))


def elementwise(function: Callable[..., Scalar]) -> Callable[..., Any]:
    """Lets a function of scalars take tiles too."""

    @wraps(function)
    def lifted(*operands: Any) -> Any:
        dims = dims_of(*operands)
        if not dims:
            return function(*operands)
        return gathered(dims, map(function, *(spread(operand, dims).flat for operand in operands)))

    return lifted


class Tile:
    def __init__(self, dims: tuple[Dim, ...], registers: np.ndarray) -> None:
        self.dims, self.registers = dims, registers

    # The DSL carries a tile through a loop by these two.
    def __extract_mlir_values__(self) -> list[Any]:
        return [scalar.ir_value() for scalar in self.registers.flat]

    def __new_from_mlir_values__(self, values: Sequence[Any]) -> Tile:
        return gathered(self.dims, (type(old)(new) for old, new in zip(self.registers.flat, values)))


def _reflected(function: Callable[[Scalar, Scalar], Scalar]) -> Callable[[Scalar, Scalar], Scalar]:
    return lambda right, left: function(left, right)


for _name in ("add", "sub", "mul", "truediv", "lshift", "rshift", "and", "or", "xor"):
    setattr(Tile, f"__{_name}__", elementwise(getattr(operator, f"__{_name}__")))
    setattr(Tile, f"__r{_name}__", elementwise(_reflected(getattr(operator, f"__{_name}__"))))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "invert"):
    setattr(Tile, f"__{_name}__", elementwise(getattr(operator, f"__{_name}__")))
