"""The pointwise ops that generated CuTe kernels call, on scalars and tiles alike."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import and_
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, Numeric, cute
from cutlass._mlir.dialects import arith
from cutlass.cute.testing import assert_

from tracekern.backends.cute.tile import Scalar, Tile, dims_of, elementwise, gathered, lane_of, spread, warp_of
from tracekern.graph.ops import MATH_BINARY, MATH_UNARY
from tracekern.schedule.plan import Dim


def constant(number: float, dtype: Any) -> Scalar:
    """A run-time value: the DSL would fold a static one by Python's rules, not the GPU's."""
    return dtype(dtype(number).ir_value())


def _typed(function: Callable[..., Scalar]) -> Callable[..., Any]:
    """A plain number takes the dtype of the last operand that has one."""

    def call(*operands: Any) -> Scalar:
        dtype = next(type(each) for each in reversed(operands) if isinstance(each, Numeric))
        return function(*(each if isinstance(each, Numeric) else constant(each, dtype) for each in operands))

    return elementwise(call)


def _integer(signed: Callable[..., Any], unsigned: Callable[..., Any]) -> Callable[..., Any]:
    return _typed(lambda x, y: type(x)((signed if x.signed else unsigned)(x.ir_value(), y.ir_value())))


def select(condition: Scalar, chosen: Scalar, otherwise: Scalar) -> Scalar:
    return type(chosen)(arith.select(condition.ir_value(), chosen.ir_value(), otherwise.ir_value()))


def _absolute(x: Scalar) -> Scalar:
    return cute.math.abs(x) if type(x).is_float or x.signed else x


def _extreme(float32: Callable[..., Scalar], general: Callable[..., Scalar]) -> Callable[..., Any]:
    """A NaN wins. Float32 has one instruction for that, where the general form takes four."""
    return _typed(lambda x, y: float32(x, y, nan=True) if isinstance(x, Float32) else type(x)(general(x, y, True)))


_RENAMED = {"round": "roundeven", "fmod": "rem"}
globals().update({name: _typed(getattr(cute.math, _RENAMED.get(name, name))) for name in MATH_UNARY + MATH_BINARY})
abs = elementwise(_absolute)
where = _typed(select)
quot, rem = _integer(arith.divsi, arith.divui), _integer(arith.remsi, arith.remui)
maximum, minimum = _extreme(cute.arch.fmax, cute.math.max), _extreme(cute.arch.fmin, cute.math.min)
mul = _typed(partial(cute.math.mul, rounding=cute.math.RoundingMode.NEAREST_EVEN))
fma = _typed(cute.math.fma)
fast_exp2 = _typed(partial(cute.math.exp2, approx=True, ftz=True))
fast_div = _typed(partial(cute.math.div, full=True))
bitcast = elementwise(lambda x, dtype: x.bitcast(dtype))


def check(condition: Tile | Scalar, message: str) -> None:
    assert_(reduce(and_, spread(condition, dims_of(condition)).flat), message)


@elementwise
def cast(x: Scalar, dtype: Any) -> Scalar:
    if isinstance(x, Boolean):
        return select(x, constant(1, dtype), constant(0, dtype))
    if dtype is Float32 and isinstance(x, Int32 | Int64):
        return x.to(dtype) + 0.0  # which costs nothing, and keeps a later cast to bfloat16 from skipping this rounding
    return x.to(dtype)


def broadcast(value: Tile | Scalar, dims: Sequence[Dim]) -> Tile:
    return gathered(dims, spread(value, dims).flat)


def arange(dim: Dim) -> Tile:
    first = Int32(warp_of(dim) * (dim.rounds * dim.lanes * dim.run) + lane_of(dim) * dim.run)
    return gathered(
        [dim], (first + (step * dim.lanes * dim.run + i) for step in range(dim.rounds) for i in range(dim.run))
    )
