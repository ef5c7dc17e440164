"""Rules for the pointwise ops."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tracekern.graph.ops import MATH_UNARY, NARROW_INTS, accumulator
from tracekern.torch_internals import CLAMP_IGNORES_WIDE_BOUNDS
from tracekern.translate.rules import Site, rule
from tracekern.translate.value import Value


def _operand(site: Site, x: Any, dtype: torch.dtype, rounds_numbers: bool = False) -> Any:
    """As in PyTorch's kernels, a tensor is rounded to `dtype` before the arithmetic, and a number seldom is."""
    if x is None or isinstance(x, str):
        return x
    return site.builder.value(x, dtype if rounds_numbers or isinstance(x, Value) else accumulator(dtype)).widen()


def arithmetic(*names: str, rounds_numbers: bool = False, rounds_on_cpu: bool = False) -> Callable[[Any], Any]:
    """Registers a function whose operands all arrive as values of the dtype in which the result is computed."""

    def register(function: Any) -> Any:
        @rule(*names)
        def promoted(site: Site, *args: Any, **kwargs: Any) -> Any:
            rounds = rounds_numbers or (rounds_on_cpu and site.first_result.device.type == "cpu")
            convert = partial(_operand, site, dtype=site.dtype, rounds_numbers=rounds)
            return function(*map(convert, args), **{name: convert(x) for name, x in kwargs.items()})

        return function

    return register


def _primitive(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.op(name, *others)


def _compare(primitive: str, site: Site, *operands: Any) -> Value:
    def stand_in(x: Any) -> Any:
        return x if isinstance(x, torch.Tensor | bool) else 0.0 if isinstance(x, float | torch.SymFloat) else 0

    dtype = torch.result_type(*map(stand_in, site.args))
    return site.builder.op(primitive, *(site.builder.value(x, dtype) for x in operands))


def _logical(primitive: str, site: Site, *operands: Value) -> Value:
    return site.builder.op(primitive, *(x.to(torch.bool) for x in operands))


def _round_to_integer(primitive: str, x: Value) -> Value:
    return x.op(primitive) if x.dtype.is_floating_point else x


_ROUNDINGS = ("floor", "ceil", "trunc", "round")
for _name in (*MATH_UNARY, "atan2", "copysign", "mul", "neg", "abs", "maximum", "minimum"):
    _function = partial(_round_to_integer, _name) if _name in _ROUNDINGS else _primitive(_name)
    arithmetic("round.default" if _name == "round" else _name)(_function)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(_name)(partial(_compare, _name))
for _name in ("and", "or", "xor", "not"):
    arithmetic(f"bitwise_{_name}")(_primitive(_name))
    rule(f"logical_{_name}")(partial(_logical, _name))
arithmetic("_neg_view")(operator.neg)
arithmetic("reciprocal")(partial(operator.truediv, 1))


@arithmetic("add", rounds_on_cpu=True)
def _add(x: Value, y: Value, alpha: Any = 1) -> Value:
    return x + y * alpha


@arithmetic("sub", rounds_on_cpu=True)
def _sub(x: Value, y: Value, alpha: Any = 1) -> Value:
    return x - y * alpha


@arithmetic("rsub", rounds_on_cpu=True)
def _rsub(x: Value, y: Value, alpha: Any = 1) -> Value:
    return y - x * alpha


@arithmetic("div")
def _div(x: Value, y: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    if rounding_mode == "trunc":
        return (x / y).op("trunc") if x.dtype.is_floating_point else x.op("quot", y)
    return x / y


@arithmetic("fmod", rounds_numbers=True)
def _fmod(x: Value, y: Value) -> Value:
    return x.op("fmod" if x.dtype.is_floating_point else "rem", y)


def _has_wrong_sign(remainder: Value, divisor: Value) -> Value:
    if divisor.constant is not None:
        return remainder < 0 if divisor.constant > 0 else remainder > 0
    return remainder.ne(0) & ((remainder < 0) ^ (divisor < 0))


def _exact_log2(x: Value) -> int | None:
    number = x.constant
    return number.bit_length() - 1 if isinstance(number, int) and number > 0 and number.bit_count() == 1 else None


@arithmetic("remainder", rounds_numbers=True)
def _remainder(x: Value, y: Value) -> Value:
    if _exact_log2(y) is not None:
        return x & (y - 1)
    remainder = _fmod(x, y)
    return _has_wrong_sign(remainder, y).select(remainder + y, remainder)


@arithmetic("floor_divide")
def floor_divide(x: Value, y: Value) -> Value:
    if (bits := _exact_log2(y)) is not None:
        return x.op("shr", bits)
    remainder = _fmod(x, y)
    too_high = _has_wrong_sign(remainder, y).to(x.dtype)
    if not x.dtype.is_floating_point:
        return x.op("quot", y) - too_high
    # floor(x / y) is one too high where the quotient rounds up to an integer, as in 1 // 0.1.
    quotient = (x - remainder) / y - too_high
    floor = quotient.op("floor")
    floor = (quotient - floor > 0.5).select(floor + 1, floor)
    return y.eq(0).select(x / y, quotient.eq(0).select(quotient.op("copysign", x / y), floor))


def _shift_is_defined(count: Value) -> Value:
    return (count >= 0) & (count < 8 * count.dtype.itemsize)


@arithmetic("bitwise_left_shift", "__lshift__")
def _shift_left(x: Value, count: Value) -> Value:
    defined = _shift_is_defined(count)
    return defined.select(x.op("shl", defined.select(count, 0)), 0)


@arithmetic("bitwise_right_shift", "__rshift__")
def _shift_right(x: Value, count: Value) -> Value:
    defined = _shift_is_defined(count)
    shifted = x.op("shr", defined.select(count, 8 * x.dtype.itemsize - 1))
    return shifted if x.dtype.is_signed else defined.select(shifted, 0)


def _repeated_product(x: Value, exponent: int) -> Value:
    if exponent < 2:
        return x if exponent else x.builder.full(x.shape, 1, x.dtype)
    root = _repeated_product(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


@arithmetic("pow", rounds_numbers=True)
def power(x: Value, y: Value) -> Value:
    exponent: Any = y.constant
    if not x.dtype.is_floating_point:
        if exponent is not None and exponent >= 0:
            return _repeated_product(x, exponent)
        # Any other base needs a loop over the exponent's bits.
        return _shift_left(x - 1, y) if x.constant == 2 else NotImplemented
    if exponent in (0.5, -0.5):
        return x.sqrt() if exponent > 0 else x.rsqrt()
    if exponent in range(-2, 5):
        product = _repeated_product(x, abs(int(exponent)))
        return product if exponent >= 0 else 1 / product
    return y.op("exp2") if x.constant == 2 else x.op("pow", y)


@rule("where.self")
def _where(site: Site, condition: Value, x: Value, y: Value) -> Value:
    return condition.select(x.to(site.dtype), y.to(site.dtype))


@rule("masked_fill")
def _masked_fill(site: Site, x: Value, mask: Value, fill: Any) -> Value:
    return mask.select(site.builder.value(fill, x.dtype), x)


def _bound(site: Site, bound: Any) -> Any:
    if CLAMP_IGNORES_WIDE_BOUNDS and site.dtype in NARROW_INTS and isinstance(bound, int | torch.SymInt):
        info = torch.iinfo(site.dtype)
        bound = site.builder.value(bound, torch.int64).maximum(info.min).minimum(info.max)
    return _operand(site, bound, site.dtype)


@rule("clamp", "clamp_min")
def _clamp(site: Site, x: Value, low: Any = None, high: Any = None) -> Value:
    x, low, high = _operand(site, x, site.dtype), _bound(site, low), _bound(site, high)
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


@rule("clamp_max")
def _clamp_max(site: Site, x: Value, high: Any) -> Value:
    return _clamp(site, x, high=high)


@arithmetic("fmax")
def _fmax(x: Value, y: Value) -> Value:
    return ((x > y) | y.isnan()).select(x, y)


@arithmetic("fmin")
def _fmin(x: Value, y: Value) -> Value:
    return ((x < y) | y.isnan()).select(x, y)


@arithmetic("sign", "sgn")
def _sign(x: Value) -> Value:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@rule("signbit")
def _signbit(site: Site, x: Value) -> Value:
    return (x.bitcast(getattr(torch, f"int{8 * x.dtype.itemsize}")) if x.dtype.is_floating_point else x) < 0


@rule("isnan")
def _isnan(site: Site, x: Value) -> Value:
    return x.isnan()


@rule("isinf")
def _isinf(site: Site, x: Value) -> Value:
    return abs(x).eq(math.inf) if x.dtype.is_floating_point else site.builder.full((), False, torch.bool)


@arithmetic("hypot")
def hypot(x: Value, y: Value) -> Value:
    # Squaring the ratio, not the sides, cannot overflow.
    long, short = abs(x).maximum(abs(y)), abs(x).minimum(abs(y))
    ratio = long.eq(0).select(0, short / long)
    return (abs(x).eq(math.inf) | abs(y).eq(math.inf)).select(math.inf, long * (1 + ratio * ratio).sqrt())


@rule("round.decimals")
def _round_decimals(site: Site, x: Value, decimals: int) -> Value:
    scale = 10.0 ** abs(decimals)
    return (x * scale).op("round") / scale if decimals >= 0 else (x / scale).op("round") * scale


@arithmetic("lerp")
def _lerp(start: Value, end: Value, weight: Value) -> Value:
    # Starting from the nearer end makes both ends exact.
    near_start = abs(weight) < 0.5
    return near_start.select(weight, weight - 1) * (end - start) + near_start.select(start, end)


def smaller_over_larger(x: Value, y: Value, exponential: str = "exp") -> Value:
    """The ratio of two numbers that are given as logarithms. It is 1 for equal infinities."""
    return x.eq(y).select(1, (-abs(x - y)).op(exponential))


@arithmetic("logaddexp")
def _logaddexp(x: Value, y: Value) -> Value:
    return x.maximum(y) + smaller_over_larger(x, y).log1p()


@arithmetic("logaddexp2")
def _logaddexp2(x: Value, y: Value) -> Value:
    return x.maximum(y) + smaller_over_larger(x, y, "exp2").log1p() * math.log2(math.e)


@arithmetic("relu")
def _relu(x: Value) -> Value:
    return x.maximum(0)


@arithmetic("sigmoid")
def _sigmoid(x: Value) -> Value:
    return 1 / (1 + (-x).exp())


@arithmetic("silu")
def _silu(x: Value) -> Value:
    return x / (1 + (-x).exp())


@arithmetic("softplus")
def _softplus(x: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    return (x * beta > threshold).select(x, (x * beta).exp().log1p() / beta)
