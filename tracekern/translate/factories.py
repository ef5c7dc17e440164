"""Rules for the ops that make a tensor from numbers, or copy one."""

from typing import Any

import torch

from tracekern.graph.ops import DTYPES
from tracekern.torch_internals import disable_current_modes
from tracekern.translate.builder import Builder
from tracekern.translate.calls import call
from tracekern.translate.rules import Site, rule
from tracekern.translate.value import Value

_MAX_INLINE_ELEMENTS = 16  # each costs a comparison and a select


def constant(builder: Builder, tensor: torch.Tensor) -> Value:
    """A tensor that the function wrote out, as in `torch.tensor([1, 2])` or `x[[0, 2]]`."""
    if tensor.numel() > _MAX_INLINE_ELEMENTS or tensor.dtype not in DTYPES:
        copies: list[torch.Tensor] = []

        def fetch(evaluate: Any) -> list[torch.Tensor]:
            copies[:] = copies or [tensor.to(builder.device)]  # on first use: lowering needs no device
            return [copies[0].clone()]

        return call(builder, fetch, "constant", [], tensor)[0]
    with disable_current_modes():
        first, *rest = tensor.flatten().tolist() or [0]
    result = builder.full([tensor.numel()], first, tensor.dtype)
    for position, number in enumerate(rest, 1):
        result = builder.iota(result.shape).eq(position).select(number, result)
    return result.reshape(tensor.shape)


@rule("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty")
@rule("empty_strided", "new_empty_strided", "empty_permuted", "zero", "_efficientzerotensor")
def _zeros(site: Site, *args: Any, **options: Any) -> Value:
    return site.builder.full(site.shape, 0, site.dtype)


@rule("ones", "ones_like", "new_ones")
def _ones(site: Site, *args: Any, **options: Any) -> Value:
    return site.builder.full(site.shape, 1, site.dtype)


@rule("full", "full_like", "new_full", "scalar_tensor", "fill")
def _full(site: Site, *args: Any, **options: Any) -> Value:
    return site.builder.value(args[-1], site.dtype)


@rule("arange")
def _arange(site: Site, *bounds: Any, **options: Any) -> Value:
    positions = site.builder.iota(site.shape)
    if len(bounds) == 1:
        return positions
    start, _, step = (*bounds, 1)[:3]
    if site.dtype.is_floating_point and any(isinstance(x, float | torch.SymFloat) for x in (start, step)):
        positions = positions.to(torch.float64 if site.dtype == torch.float64 else torch.float32)
    return positions * step + start


@rule("eye")
def _eye(site: Site, *sizes: Any, **options: Any) -> Value:
    return site.builder.iota(site.shape, 0).eq(site.builder.iota(site.shape, 1))


@rule("clone", "alias", "alias_copy", "detach", "lift_fresh", "lift_fresh_copy", "prims::convert_element_type")
def _same_values(site: Site, x: Value, *args: Any, **options: Any) -> Value:
    return x


@rule("_to_copy", "copy")
def _copy(site: Site, *operands: Any, **options: Any) -> Value:
    # Whatever the function makes on the CPU is computed on the inputs' device, so a move there is free.
    source = [x for x in site.args if isinstance(x, torch.Tensor)][-1]
    if site.result.device not in (source.device, site.builder.device):
        raise site.unsupported(f"it moves a tensor to {site.result.device}; do that outside the function")
    return [x for x in operands if isinstance(x, Value)][-1]
