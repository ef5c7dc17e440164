"""What PyTorch's kernels refuse and its fake tensors let through: numbers that overflow, dtypes and sizes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tracekern.errors import TraceError
from tracekern.graph.ops import NARROW_INTS, accumulator
from tracekern.tensors import is_continuous
from tracekern.torch_internals import CLAMP_IGNORES_WIDE_BOUNDS, schema

_FILLS = ("full", "full_like", "new_full", "fill", "scalar_tensor")
_WRITES = ("masked_fill", "index_fill", "scatter", "constant_pad_nd")
_CLAMPS = ("clamp", "clamp_min", "clamp_max", "hardtanh")
# The arguments that each op checks, or None for all its numbers. Other ops wrap them.
_CHECKED: dict[str, tuple[str, ...] | None] = {
    **dict.fromkeys((*_FILLS, *_WRITES), ("value", "fill_value", "s")),
    **dict.fromkeys((*_CLAMPS, "threshold", "lerp", "logit")),
    **dict.fromkeys(("leaky_relu", "elu", "celu", "softplus")),
    **dict.fromkeys(("add", "sub", "rsub", "index_add"), ("alpha",)),
    **dict.fromkeys(("addcmul", "addcdiv"), ("value",)),
    "pow": ("exponent",),
    "linspace": ("start", "end"),
}
_FLOATS_ONLY = frozenset(
    """celu gelu glu hardsigmoid hardswish log_sigmoid_forward _prelu_kernel frac lerp
    binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss soft_margin_loss""".split()  # noqa: SIM905
)
_INDEXED = ("embedding", "index_select", "index_add", "index_copy", "index_fill", "index_reduce")  # by a second tensor
_INDICES_AND_MASKS = {torch.int32, torch.int64, torch.bool, torch.uint8}
_REALS = (int, float, torch.SymInt, torch.SymFloat)


@dataclass(frozen=True)
class Bounds:
    """What one use of a number admits. Infinities and NaN fit every float."""

    dtype: torch.dtype
    low: int
    high: int
    location: str | None

    def check(self, number: Any) -> None:
        if not (self.low <= number <= self.high or (self.dtype.is_floating_point and not math.isfinite(number))):
            raise TraceError(
                f"{number} cannot be converted to {self.dtype} without overflow: use a wider dtype, or a number "
                f"within `torch.{'finfo' if self.dtype.is_floating_point else 'iinfo'}({self.dtype})`",
                self.location,
            )


@dataclass(frozen=True)
class Divisor:
    name: str
    location: str | None

    def check(self, number: Any) -> None:
        if number == 0:
            raise TraceError(f"{self.name} is a divisor, and cannot be 0", self.location)


type Requirement = Bounds | Divisor


def checked_numbers(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, location: str | None
) -> Iterator[tuple[Any, Requirement]]:
    """The numbers that this use of `op` checks."""
    name = op.overloadpacket.__name__.removesuffix("_")
    if op.namespace != "aten" or name not in _CHECKED or not isinstance(result, torch.Tensor):
        return
    if name == "celu" and len(args) > 1:
        yield args[1], Divisor("`celu`'s `alpha`", location)
    # A CPU lets a lone half overflow, and a GPU computes with halves in float32.
    is_stored = name in _WRITES or (name in _FILLS and not (result.is_cpu and result.numel() == 1))
    dtype = result.dtype.to_real() if is_stored else accumulator(result.dtype.to_real())
    if dtype == torch.bool or (dtype.is_floating_point and (name == "pow" or dtype.itemsize not in (2, 4))):
        return
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    given = {argument.name: x for argument, x in zip(schema(op).arguments, args)} | dict(kwargs)
    for key in _CHECKED[name] or given:
        number = given.get(key)
        if isinstance(number, complex) and number.imag and not result.is_complex():
            raise TraceError(f"{number} cannot be converted to {result.dtype}: use a complex dtype", location)
        is_size = isinstance(number, torch.SymInt)
        if isinstance(number, _REALS) and not (is_size and info.max >= torch.iinfo(torch.int64).max):
            wraps = not dtype.is_signed and isinstance(number, int | torch.SymInt) and name != "pow"  # from below
            low, high = -int(info.max) if wraps else int(info.min), int(info.max)
            if CLAMP_IGNORES_WIDE_BOUNDS and name in _CLAMPS and dtype in NARROW_INTS:
                widest = torch.iinfo(torch.int64)
                low, high = (widest.min, high) if key.startswith("min") else (int(info.min), widest.max)
            negated = name in ("sub", "rsub")  # which add the opposite
            yield number, Bounds(dtype, *((-high, -low) if negated else (low, high)), location)


def check_dtypes(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or name == "lift_fresh":  # whose operand is a real tensor
        return
    dtypes = [x.dtype for x in args if isinstance(x, torch.Tensor)]
    if name in ("sub", "sub_", "rsub", "argmax", "argmin") and torch.bool in dtypes:
        raise TraceError(f"`{name}` does not take a bool tensor: convert it first, or invert a mask with `~`")
    if name.removesuffix("_") in _FLOATS_ONLY and not any(map(is_continuous, dtypes)):
        raise TraceError(f"`{name}` does not take {dtypes[0]} tensors: convert them to floats first")
    if name.removesuffix("_") in _INDEXED and dtypes[1] not in (torch.int32, torch.int64):
        raise TraceError(f"`{name}` needs an int64 index, but got {dtypes[1]}: use `.long()`")
    if name.removesuffix("_") == "index_put":
        if others := {x.dtype for x in args[1] if x is not None} - _INDICES_AND_MASKS:
            raise TraceError(f"an index cannot be a {others.pop()} tensor: use `.long()`")
        if dtypes[0] != dtypes[1] and args[2].numel() != 1:
            raise TraceError(f"an indexed write needs values of the destination's dtype, {dtypes[0]}, not {dtypes[1]}")
    if name == "nll_loss_forward" and dtypes[1] != torch.int64:
        raise TraceError(f"a loss needs its classes as int64, but got {dtypes[1]}: use `.long()`")
    if name == "native_layer_norm" and not {*dtypes} <= {dtypes[0], accumulator(dtypes[0])}:
        raise TraceError(f"`layer_norm` of a {dtypes[0]} tensor needs a weight and a bias of that dtype")
    if isinstance(kwargs.get("alpha"), float | torch.SymFloat) and name.removesuffix("_") in ("add", "sub", "rsub"):
        common = torch.result_type(*args[:2])
        if not (common.is_floating_point or common.is_complex):
            raise TraceError(f"`{name}` of {common} tensors needs an int as its `alpha`: convert them to floats first")
    if name.removesuffix("_") in ("index_add", "index_copy", "index_reduce") and dtypes[0] != dtypes[2]:
        raise TraceError(f"`{name}` needs a source of the destination's dtype, {dtypes[0]}, but got {dtypes[2]}")
    if torch.Tag.pointwise in op.tags and name.endswith("_") and (pure := getattr(torch.ops.aten, name[:-1], None)):
        has_complex = any(isinstance(x, complex) for x in args) or any(dtype.is_complex for dtype in dtypes)
        may_widen = has_complex or not dtypes[0].is_floating_point
        if may_widen and not torch.can_cast(dtype := pure(*args, **kwargs).dtype, dtypes[0]):
            raise TraceError(f"`{name}` cannot write its {dtype} result to a {dtypes[0]} tensor: use `{name[:-1]}`")


def check_domain(op: Any, args: Sequence[Any]) -> None:
    name = op.overloadpacket.__name__
    if op.namespace == "aten" and name in ("max", "min") and args[0].ndim:
        dim = args[1] if len(args) > 1 else None
        if not isinstance(dim, torch.Tensor) and (args[0].numel() if dim is None else args[0].shape[dim]) == 0:
            raise TraceError(f"`{name}` over no elements has no value: use `tk.reduce` with an `init`")
    if name == "smooth_l1_loss" and len(args) > 3 and args[3] < 0:
        raise TraceError("`smooth_l1_loss` does not take a negative `beta`")
