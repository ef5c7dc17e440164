"""Rules for the ops that take or give complex numbers. Each complex operand arrives as a `Complex`."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch

from tracekern.torch_internals import schema
from tracekern.translate.combines import complex_monoid
from tracekern.translate.complexes import Complex, Numeric, as_pairs, converted, parts
from tracekern.translate.entries import entries
from tracekern.translate.pointwise import hypot
from tracekern.translate.reductions import Rows
from tracekern.translate.rules import COMPLEX_RULES, RULES, Site, lookup, rule
from tracekern.translate.value import Value

complex_rule = partial(rule, table=COMPLEX_RULES)

_VIEWS = "view squeeze unsqueeze expand permute transpose t slice select split split_with_sizes unbind diagonal unfold"
_ON_FIRST = """_unsafe_view unsafe_split unsafe_split_with_sizes as_strided flip roll repeat cat stack tril triu
    gather index_select index.Tensor take embedding sum mean neg _neg_view clone alias detach lift_fresh_copy"""
# These treat both parts alike. Each lists the arguments that hold data, and not positions or sizes.
_LINEAR = {
    **dict.fromkeys([*_VIEWS.split(), *(f"{name}_copy" for name in _VIEWS.split()), *_ON_FIRST.split()], (0,)),
    **dict.fromkeys(("slice_scatter", "select_scatter", "diagonal_scatter", "copy", "fill", "full_like"), (0, 1)),
    **dict.fromkeys(("masked_fill", "constant_pad_nd"), (0, 2)),
    "where.self": (1, 2),
    "scalar_tensor": (0,),
    "full": (1,),
    "new_full": (2,),
}


def _on_each_part(data: Sequence[int], site: Site, *args: Any, **kwargs: Any) -> Any:
    if not site.dtype.is_complex or schema(site.op).overload_name == "dtype":
        return NotImplemented

    def part(which: int, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [part(which, each) for each in x]
        return parts(converted(site.builder, x, site.dtype))[which].expand(getattr(x, "shape", ()))

    def apply(which: int) -> Any:
        real_rule: Any = lookup(RULES, site.op)
        operands = [part(which, x) if position in data else x for position, x in enumerate(args)]
        return real_rule(replace(site, on_parts=True), *operands, **kwargs)

    real, imag = apply(0), apply(1)
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


for _name, _data in _LINEAR.items():
    complex_rule(_name)(partial(_on_each_part, _data))


@complex_rule("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty", "empty_strided", "zero")
@complex_rule("ones", "ones_like", "new_ones", "eye", "_to_copy", "_efficientzerotensor")
def _converted_afterwards(site: Site, *args: Any, **kwargs: Any) -> Numeric:
    real_rule: Any = lookup(RULES, site.op)
    return real_rule(replace(site, on_parts=True), *args, **kwargs)


complex_rule("real")(lambda site, z: z.real)
complex_rule("imag")(lambda site, z: z.imag)
complex_rule("complex")(lambda site, real, imag: Complex(real, imag))
complex_rule("polar")(lambda site, radius, angle: Complex(radius * angle.op("cos"), radius * angle.op("sin")))
complex_rule("view_as_real", "view_as_real_copy")(lambda site, z: as_pairs(z))
complex_rule("view_as_complex", "view_as_complex_copy")(lambda site, x: Complex(*entries(x, x.ndim - 1)))
complex_rule("isnan")(lambda site, z: z.real.isnan() | z.imag.isnan())


def _promoted(function: Callable[..., Any], site: Site, *args: Any, rounding_mode: None = None, **kwargs: Any) -> Any:
    dtype = site.dtype if site.dtype.is_complex else args[0].dtype
    convert = partial(converted, site.builder, dtype=dtype)
    return function(*map(convert, args), **{name: convert(x) for name, x in kwargs.items()})


def arithmetic(*names: str) -> Callable[[Any], Any]:
    """Registers a function whose operands all arrive as `Complex`es of one dtype."""

    def register(function: Any) -> Any:
        complex_rule(*names)(partial(_promoted, function))
        return function

    return register


def _number(like: Complex, value: complex) -> Complex:
    return converted(like.real.builder, value, like.dtype)


def _scaled(z: Complex, alpha: Complex | None) -> Complex:
    return z if alpha is None or (alpha.real.constant, alpha.imag.constant) == (1, 0) else z * alpha


arithmetic("add")(lambda z, w, alpha=None: z + _scaled(w, alpha))
arithmetic("sub")(lambda z, w, alpha=None: z - _scaled(w, alpha))
arithmetic("rsub")(lambda z, w, alpha=None: w - _scaled(z, alpha))
arithmetic("mul")(operator.mul)
arithmetic("div")(operator.truediv)
arithmetic("_conj", "_conj_physical", "conj_physical")(lambda z: Complex(z.real, -z.imag))
_abs = arithmetic("abs")(lambda z: hypot(z.real, z.imag))
_angle = arithmetic("angle")(lambda z: z.imag.op("atan2", z.real))
_reciprocal = arithmetic("reciprocal")(lambda z: _number(z, 1) / z)
arithmetic("sgn")(lambda z: z.map(lambda part: _abs(z).eq(0).select(0, part / _abs(z))))


@complex_rule("eq", "ne")
def _compare(site: Site, *operands: Any) -> Value:
    stand_ins: Any = [x if isinstance(x, torch.Tensor | complex) else 0.0 for x in site.args]
    dtype = torch.result_type(*stand_ins)
    z, w = (converted(site.builder, x, dtype) for x in operands)
    equal = z.real.eq(w.real) & z.imag.eq(w.imag)
    return equal if site.op.overloadpacket is torch.ops.aten.eq else ~equal


def _times(size: Value, wave: Value) -> Value:
    """A sine that is exactly 0 stays so, however large its factor."""
    return wave.eq(0).select(wave, size * wave)


@arithmetic("exp")
def _exp(z: Complex) -> Complex:
    # A large size is applied in two halves, as a part can be finite where the size is not.
    is_large = z.real > 64
    size = is_large.select(z.real * 0.5, z.real).exp()
    return Complex(z.imag.op("cos"), z.imag.op("sin")).map(lambda x: _times(is_large.select(size, 1), _times(size, x)))


@arithmetic("log")
def _log(z: Complex) -> Complex:
    long, short = abs(z.real).maximum(abs(z.imag)), abs(z.real).minimum(abs(z.imag))
    # Near the unit circle, where decays lie, rounding the size first would lose most digits of its logarithm.
    near_one = ((long - 1) * (long + 1) + short * short).log1p() * 0.5
    return Complex(((long > 0.5) & (long < 2)).select(near_one, _abs(z).log()), _angle(z))


@arithmetic("sqrt")
def _sqrt(z: Complex) -> Complex:
    is_steep = abs(z.imag).eq(math.inf)
    large = is_steep.select(math.inf, (abs(z.real) * 0.5 + _abs(z.map(lambda part: part * 0.5))).sqrt())
    small = is_steep.select(math.inf, large.eq(0).select(0, abs(z.imag) / (2 * large)))
    is_left = z.real < 0
    return Complex(is_left.select(small, large), is_left.select(large, small).op("copysign", z.imag))


@arithmetic("cosh")
def _cosh(z: Complex) -> Complex:
    return Complex(z.real.op("cosh") * z.imag.op("cos"), _times(z.real.op("sinh"), z.imag.op("sin")))


@arithmetic("sinh")
def _sinh(z: Complex) -> Complex:
    return Complex(z.real.op("sinh") * z.imag.op("cos"), _times(z.real.op("cosh"), z.imag.op("sin")))


arithmetic("rsqrt")(lambda z: _reciprocal(_sqrt(z)))
arithmetic("cos")(lambda z: _cosh(Complex(-z.imag, z.real)))
arithmetic("sin")(lambda z: Complex(*parts(_sinh(Complex(z.imag, z.real)))[::-1]))


@arithmetic("pow.Tensor_Scalar")
def _power(z: Complex, exponent: Complex) -> Complex:
    count: Any = exponent.real.constant
    if exponent.imag.constant != 0 or count not in (0.5, *range(-2, 5)):
        return NotImplemented
    if count == 0.5:
        return _sqrt(z)
    product = reduce(operator.mul, [z] * abs(int(count)) or [_number(z, 1)])
    return product if count >= 0 else _reciprocal(product)


def _accumulate(name: str, site: Site, x: Numeric, dim: int, dtype: Any = None) -> Complex:
    if not site.dtype.is_complex:
        return NotImplemented
    leaves = parts(converted(site.builder, x, site.dtype))
    return Complex(*site.builder.scan(leaves=leaves, dim=dim, **complex_monoid(name)))


complex_rule("cumsum")(partial(_accumulate, "add"))
complex_rule("cumprod")(partial(_accumulate, "mul"))


@complex_rule("prod")
def _product(site: Site, x: Numeric, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Complex:
    if not site.dtype.is_complex:
        return NotImplemented
    real, imag = (Rows(site, part, dim) for part in parts(converted(site.builder, x, site.dtype)))
    totals = site.builder.reduce(
        leaves=[real.values, imag.values], dims=[real.dim], keepdim=True, **complex_monoid("mul")
    )
    return Complex(*totals).map(real.result)


@complex_rule("linalg_vector_norm")
def _norm(site: Site, z: Numeric, *args: Any, **kwargs: Any) -> Value:
    real_rule: Any = lookup(RULES, site.op)
    return real_rule(site, _abs(converted(site.builder, z, site.dtype.to_complex())), *args, **kwargs)
