"""torch's cumulative ops, held to this project's numerics."""

from collections.abc import Callable
from typing import Any

import torch

from tracekern.graph.ops import accumulator
from tracekern.ref.log_depth import scan

_aten = torch.ops.aten
ACCUMULATING: dict[Any, Callable[..., torch.Tensor]] = {
    _aten.cumsum.default: torch.add,
    _aten.cumprod.default: torch.mul,
    _aten.logcumsumexp.default: torch.logaddexp,
}


def widened(op: Callable[..., torch.Tensor], x: torch.Tensor, dim: int, dtype: Any = None) -> torch.Tensor:
    """`op(x, dim, dtype=dtype)`, with a float32 accumulator for halves."""
    x = x.to(dtype or x.dtype)
    result = op(x.to(accumulator(x.dtype)), dim)
    return result.to(x.dtype) if dtype or x.is_floating_point() else result


def repeatable(op: Any, x: torch.Tensor, dim: int, dtype: Any = None) -> torch.Tensor:
    """`widened`, with the same bits every time. On a GPU, torch's bracketing of a lone row depends on timing."""

    def by_tree(x: torch.Tensor, dim: int) -> torch.Tensor:
        return scan(lambda left, right: [ACCUMULATING[op](*left, *right)], [x], dim % x.ndim)[0]

    exact = not ((dtype or x.dtype).is_floating_point or x.is_complex())
    lone_row = x.numel() > 1 and x.numel() == x.shape[dim]
    return widened(by_tree if lone_row and not exact and not x.is_cpu else op, x, dim, dtype)
