"""The workloads' answers in float64, computed without tracekern, and how far a result is from them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Result = Tensor | Sequence[Tensor]
_BLOCK = 4096
_PART = 1 << 26  # of a result, compared at once


def leaves(result: Result) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def _delayed(x: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(x[:1]), x[:-1]])


class _Recurrence(torch.autograd.Function):
    """Along dim 0, by doubling the span that each position covers. Its gradient is the same recurrence, backwards."""

    @staticmethod
    def forward(context: Any, decay: Tensor, x: Tensor) -> Tensor:
        a, b, span = decay.clone(), x.clone(), 1
        while span < len(a):
            b[span:] += a[span:] * b[:-span]
            a[span:] = a[span:] * a[:-span]
            span *= 2
        context.save_for_backward(decay, b)
        return b

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        decay, states = context.saved_tensors
        total = _Recurrence.apply(_delayed(decay.flip(0)).conj(), cotangent.flip(0)).flip(0)
        return total * _delayed(states).conj(), total


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float64))


def recurrence(a: Tensor, b: Tensor, dim: int, reverse: bool = False) -> Tensor:
    """`h = a * h + b`."""
    if reverse:
        return recurrence(a.flip(dim), b.flip(dim), dim).flip(dim)
    return _Recurrence.apply(*(widen(x).movedim(dim, 0) for x in (a, b))).movedim(0, dim)


def with_gradients(fn: Callable[..., Result], *tensors: Tensor) -> tuple[Tensor, ...]:
    """`fn`'s results for all the tensors but the last, then their gradients with that one as each cotangent."""
    results = leaves(fn(*tensors[:-1]))
    differentiable = [x for x in results if x.requires_grad]
    return *map(Tensor.detach, results), *torch.autograd.grad(
        differentiable, tensors[:-1], tensors[-1:] * len(differentiable)
    )


def _in_blocks(scan: Callable[..., Tensor], combine: Callable[..., Tensor], rows: Tensor) -> Tensor:
    """`scan(rows, 1)`, which torch would take seconds over if the rows are few and long."""
    if (length := rows.shape[1]) <= _BLOCK:
        return scan(rows, 1)
    blocks = scan(F.pad(rows, (0, -length % _BLOCK), value=1).unflatten(1, (-1, _BLOCK)), 2)
    before = _in_blocks(scan, combine, blocks[:, :-1, -1])
    blocks = torch.cat([blocks[:, :1], combine(before[..., None], blocks[:, 1:])], 1)
    return blocks.flatten(1)[:, :length]


running_sum = partial(_in_blocks, torch.cumsum, torch.add)
running_product = partial(_in_blocks, torch.cumprod, torch.mul)


def running_logsumexp(rows: Tensor) -> Tensor:
    return running_sum(rows.exp()).log()


def running_max(rows: Tensor) -> tuple[Tensor, Tensor]:
    highest = partial(_in_blocks, lambda x, dim: x.cummax(dim).values, torch.maximum)
    indices = highest((rows == highest(rows.detach())) * torch.arange(rows.shape[1], device=rows.device))
    return rows.gather(1, indices), indices


def unit_recurrence(decay: Tensor, *drives: Tensor) -> list[Tensor]:
    """The decay's product, and `h = a * h + b` for each drive. Dividing is safe, for decays of magnitude 1."""
    product = running_product(decay)
    return [product, *(product * running_sum(drive / product) for drive in drives)]


def matrix_recurrence(A: Tensor, b: Tensor) -> Tensor:
    """`h = A @ h + b` along the dim before the matrices', likewise."""
    A, b = (x.to(torch.float64, copy=True).movedim(-3, 0) for x in (A, b[..., None]))

    def times(x: Tensor, y: Tensor) -> Tensor:  # a library's batched product is slow on tiny matrices
        return (x[..., None] * y[..., None, :, :]).sum(-2)

    span = 1
    while span < len(A):
        b[span:] += times(A[span:], b[:-span])
        A[span:] = times(A[span:], A[:-span])
        span *= 2
    return b.movedim(0, -3)[..., 0]


def kalman(ys: Tensor, *model: Tensor) -> tuple[Tensor, Tensor]:
    """The textbook filter. Its covariance ignores the data, so a loop finds it, and stops once it has settled."""
    F, Q, H, R, mean, P = (x.double().cpu() for x in model)
    steps: list[tuple[Tensor, Tensor, Tensor]] = []
    while len(steps) < len(ys):
        before, P = P, F @ P @ F.T + Q
        K = P @ H.T @ torch.linalg.inv(H @ P @ H.T + R)
        P = P - K @ H @ P
        P = (P + P.T) / 2
        steps.append((F - K @ H @ F, K, P))
        if (P - before).norm() < 1e-13 * P.norm():
            break
    at = torch.arange(len(ys), device=ys.device).clamp(max=len(steps) - 1)
    A, gains, covariances = (torch.stack(each).to(ys.device)[at] for each in zip(*steps))
    b = (gains * ys[:, None]).sum(-1)
    b[0] += A[0] @ mean.to(ys.device)
    return matrix_recurrence(A, b), covariances


def cumsum(x: Tensor, dim: int) -> Tensor:
    return recurrence(torch.ones_like(x), x, dim)


def mingru(z: Tensor, h: Tensor) -> Tensor:
    gate = z.double().sigmoid()
    return recurrence(1 - gate, gate * h, 1)


def selective_scan(u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    step = dt.double().exp().log1p()

    def share(state: int) -> Tensor:
        return recurrence((step * A[:, state, None]).exp(), step * u * B[:, state, None], 2) * C[:, state, None]

    # One state at a time, backwards too, to bound the memory.
    return sum(checkpoint(share, state, use_reentrant=False) for state in range(A.shape[1]))


def _kind(x: Tensor) -> tuple[bool, bool]:
    return x.is_floating_point(), x.is_complex()


def error(result: Result, answer: Result, tolerance: float, relative: float = 0) -> float:
    """The worst error as a share of its bound: above 1 is wrong.

    Integers must be equal. A float may be off by one unit in its last place, `relative` times its value, and
    `tolerance` times the answer's root mean square. A lost or misplaced carry is off by a good part of the last.
    """
    worst = 0.0
    for got, want in zip(leaves(result), leaves(answer), strict=True):
        if got.shape != want.shape or _kind(got) != _kind(want):
            return math.inf
        if any(_kind(want)):
            limits = torch.finfo(got.dtype)
            least = tolerance * torch.linalg.vector_norm(want) / want.numel() ** 0.5 + limits.eps * limits.tiny
            for x, y in zip(got.flatten().split(_PART), want.flatten().split(_PART)):
                shares = (x - y).abs() / ((limits.eps + relative) * y.abs() + least)
                shares = shares.where(x != y.to(x.dtype), 0)  # both may overflow
                worst = max(worst, shares.nan_to_num(math.inf, math.inf).max().item())
        elif not torch.equal(got, want):
            return math.inf
    return worst


def same_bits(first: Result, second: Result) -> bool:
    return all(
        torch.equal(x.contiguous().flatten().view(torch.uint8), y.contiguous().flatten().view(torch.uint8))
        for x, y in zip(leaves(first), leaves(second), strict=True)
    )
