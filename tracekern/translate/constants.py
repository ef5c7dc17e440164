"""The pointwise primitives in terms of torch, which folds those whose operands are all known."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from tracekern.graph import Literal, Number
from tracekern.torch_internals import disable_current_modes

_RENAMED: dict[str, Callable[..., torch.Tensor]] = {
    "quot": partial(torch.div, rounding_mode="trunc"),
    "rem": torch.fmod,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
}


def apply(primitive: str, operands: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    if primitive == "cast":
        return operands[0].to(dtype)
    if primitive == "bitcast":
        return operands[0].view(dtype)
    return (_RENAMED.get(primitive) or getattr(torch, primitive))(*operands)


def convert(number: Number, dtype: torch.dtype) -> Number:
    """`number` as `dtype` holds it: rounded or wrapped around."""
    exact = torch.float64 if isinstance(number, float) else torch.int64 if number < 2**63 else torch.uint64
    return fold("cast", [Literal(number, exact)], dtype)


def fold(primitive: str, operands: Sequence[Literal], dtype: torch.dtype) -> Number:
    with disable_current_modes():
        return apply(primitive, [torch.tensor(x.value, dtype=x.dtype, device="cpu") for x in operands], dtype).item()
