"""The workloads' answers in float64, computed without tracekern, and how far a result is from them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Result = Tensor | Sequence[Tensor]


def leaves(result: Result) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def recurrence(a: Tensor, b: Tensor, dim: int, reverse: bool = False) -> Tensor:
    """`h = a * h + b`, by doubling the span that each position covers."""
    if reverse:
        return recurrence(a.flip(dim), b.flip(dim), dim).flip(dim)
    a, b = (x.to(torch.float64, copy=True).movedim(dim, 0) for x in (a, b))
    span = 1
    while span < len(a):
        b[span:] += a[span:] * b[:-span]
        a[span:] = a[span:] * a[:-span]
        span *= 2
    return b.movedim(0, dim)


def cumsum(x: Tensor, dim: int) -> Tensor:
    return recurrence(torch.ones_like(x), x, dim)


def mingru(z: Tensor, h: Tensor) -> Tensor:
    gate = z.double().sigmoid()
    return recurrence(1 - gate, gate * h, 1)


def selective_scan(u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    step = dt.double().exp().log1p()
    y = torch.zeros_like(step)
    for state in range(A.shape[1]):  # one at a time, to bound the memory
        y += recurrence((step * A[:, state, None]).exp(), step * u * B[:, state, None], 2) * C[:, state, None]
    return y


def error(result: Result, answer: Result, tolerance: float) -> float:
    """The worst error as a share of its bound: above 1 is wrong.

    Integers must be equal. A float may be off by one unit in its last place plus `tolerance` times the answer's
    root mean square. A lost or misplaced carry is off by a good part of that root mean square.
    """
    worst = 0.0
    for got, want in zip(leaves(result), leaves(answer), strict=True):
        if got.shape != want.shape or got.is_floating_point() != want.is_floating_point():
            return math.inf
        if want.is_floating_point():
            bound = torch.finfo(got.dtype).eps * want.abs() + tolerance * want.square().mean().sqrt()
            worst = max(worst, ((got - want).abs() / bound).nan_to_num(math.inf, math.inf).max().item())
        elif not torch.equal(got, want):
            return math.inf
    return worst


def same_bits(first: Result, second: Result) -> bool:
    return all(
        torch.equal(x.flatten().view(torch.uint8), y.flatten().view(torch.uint8))
        for x, y in zip(leaves(first), leaves(second), strict=True)
    )
