"""Rules for the ops that make a tensor from numbers, or copy one."""

from typing import Any

import torch

from tracekern.graph.ops import FLOATS, accumulator
from tracekern.translate.rules import Site, rule
from tracekern.translate.sizes import Int
from tracekern.translate.value import Value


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
        positions = positions.to(accumulator(site.dtype))
    return positions * step + start


@rule("linspace.default")
def _linspace(site: Site, start: Any, end: Any, steps: Int, **options: Any) -> Value:
    builder, dtype = site.builder, site.dtype
    if dtype not in FLOATS:
        return NotImplemented  # PyTorch rounds the steps of these, in a way of its own on each device
    start, end = (builder.full((), x, dtype) for x in (start, end))
    if steps == 1:
        return start
    # Each half counts from its own end, so that both ends are exact.
    position, step = builder.iota(site.shape), (end - start) / (steps - 1)
    from_end = end - step * (steps - 1 - position).to(dtype)
    return (position < steps // 2).select(start + step * position.to(dtype), from_end)


@rule("eye")
def _eye(site: Site, *sizes: Any, **options: Any) -> Value:
    return site.builder.iota(site.shape, 0).eq(site.builder.iota(site.shape, 1))


@rule("clone", "alias", "alias_copy", "detach", "lift_fresh_copy", "prims::convert_element_type")
def _same_values(site: Site, x: Value, *args: Any, **options: Any) -> Value:
    return x


@rule("_to_copy")
def _convert(site: Site, x: Value, **options: Any) -> Value:
    # `vmap` converts a number with this op too.
    if isinstance(x, Value) and site.result.device != site.args[0].device:
        raise site.unsupported(f"it moves a tensor to {site.result.device}; do that outside the function")
    return x


@rule("copy")
def _copy(site: Site, destination: Value, source: Value, non_blocking: bool = False) -> Value:
    return source
