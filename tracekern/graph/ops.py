"""The pointwise primitives, which serve inside and outside combines. Every GPU backend spells each one."""

from dataclasses import dataclass

import torch

BOOLS = (torch.bool,)
NARROW_INTS = (torch.uint8, torch.int8, torch.int16, torch.int32)
INTS = (*NARROW_INTS, torch.int64)
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, torch.float64)
DTYPES = BOOLS + INTS + HALVES + FLOATS
COMPLEXES = (torch.complex64, torch.complex128)  # translation splits these into their parts


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which arithmetic on `dtype` is done."""
    return torch.float32 if dtype in HALVES else dtype


@dataclass(frozen=True)
class Op:
    """Operands share one of `dtypes`, and so does the result unless the op is a `comparison`."""

    arity: int
    dtypes: tuple[torch.dtype, ...]
    comparison: bool = False


MATH_UNARY = (
    "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
    "floor", "ceil", "trunc", "round",
)  # fmt: skip
MATH_BINARY = ("pow", "atan2", "copysign", "fmod")

# Halves only move and convert: arithmetic on them is a cast to float32, the op, and a cast back.
OPS: dict[str, Op] = {
    **dict.fromkeys(("add", "sub", "mul"), Op(2, INTS + FLOATS)),
    **dict.fromkeys(("maximum", "minimum"), Op(2, INTS + FLOATS)),  # a NaN wins
    **dict.fromkeys(("neg", "abs"), Op(1, INTS + FLOATS)),
    **dict.fromkeys(("quot", "rem"), Op(2, INTS)),  # rounding towards zero, as in C
    **dict.fromkeys(("shl", "shr"), Op(2, INTS)),  # undefined for a count outside [0, bits)
    **dict.fromkeys(("and", "or", "xor"), Op(2, BOOLS + INTS)),
    "not": Op(1, BOOLS + INTS),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), Op(2, INTS + FLOATS, comparison=True)),
    "div": Op(2, FLOATS),
    **dict.fromkeys(MATH_UNARY, Op(1, FLOATS)),
    **dict.fromkeys(MATH_BINARY, Op(2, FLOATS)),
    "where": Op(3, DTYPES),  # the first operand is bool
    "cast": Op(1, DTYPES),  # to the result's dtype, as `Tensor.to` does
    "bitcast": Op(1, INTS + HALVES + FLOATS),  # to the result's dtype, of the same width
}
