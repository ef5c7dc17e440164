"""The recurrences over matrices. What takes `xp` is written for both torch and jax.numpy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tracekern as tk


def _compose(left: Any, right: Any) -> Any:
    (A0, b0), (A1, b1) = left, right
    return A1 @ A0, A1 @ b0 + b1


def biquad_maps(x: Tensor, a1: Tensor, a2: Tensor) -> tuple[Tensor, Tensor]:
    """`y = x + a1 * y[-1] + a2 * y[-2]` as affine maps of (y, y[-1])."""
    zero, one = torch.zeros_like(x), torch.ones_like(x)
    return torch.stack([torch.stack([a1, a2], -1), torch.stack([one, zero], -1)], -2), torch.stack([x, zero], -1)


def biquad(x: Tensor, a1: Tensor, a2: Tensor) -> Tensor:
    return tk.associative_scan(_compose, biquad_maps(x, a1, a2), 1, element_ndim=(2, 1))[1][..., 0]


def biquad_by_hand(x: Any, a1: Any, a2: Any, scan: Callable[..., Any], xp: Any = torch) -> Any:
    """Unrolled into scalars, as torch's fused scan requires."""

    def compose(left: Any, right: Any) -> Any:
        (a, b, c, d, u, v), (e, f, g, h, p, q) = left, right
        return e * a + f * c, e * b + f * d, g * a + h * c, g * b + h * d, e * u + f * v + p, g * u + h * v + q

    return scan(compose, (a1, a2, xp.ones_like(x), xp.zeros_like(x), x, xp.zeros_like(x)), 1)[4]


def biquad_inputs(rows: int, length: int) -> tuple[Tensor, ...]:
    """A resonator for each row, which rings for a thousand steps."""
    radius, angle = 0.999 + 1e-4 * torch.randn(rows, length), 0.5 + 2 * torch.rand(rows, 1)
    return torch.randn(rows, length), 2 * radius * angle.cos(), -radius * radius


def kalman_join(xp: Any, eye: Any, early: Any, late: Any) -> Any:
    """`examples/kalman.py` explains the elements."""
    (A0, b0, C0, eta0, J0), (A1, b1, C1, eta1, J1) = early, late
    M = xp.linalg.inv(eye + C0 @ J1)
    forward, backward = A1 @ M, (M @ A0).T
    return (
        forward @ A0,
        forward @ (b0 + C0 @ eta1) + b1,
        forward @ C0 @ A1.T + C1,
        backward @ (eta1 - J1 @ b0) + eta0,
        backward @ J1 @ A0 + J0,
    )


def kalman_steps(xp: Any, ys: Any, F: Any, Q: Any, H: Any, R: Any) -> Any:
    weights = xp.linalg.solve(H @ Q @ H.T + R, H)
    gain, evidence = Q @ weights.T, F.T @ weights.T
    return F - gain @ H @ F, ys @ gain.T, Q - gain @ H @ Q, ys @ evidence.T, evidence @ H @ F


def kalman(ys: Tensor, F: Tensor, Q: Tensor, H: Tensor, R: Tensor, mean: Tensor, covariance: Tensor) -> Any:
    """The state's mean and covariance after each measurement."""
    join, steps = partial(kalman_join, torch, torch.eye(len(F), device=F.device)), kalman_steps(torch, ys, F, Q, H, R)
    return tk.associative_scan(join, steps, 0, init=(0, mean, covariance, 0, 0), element_ndim=(2, 1, 2, 1, 2))[1:3]


def kalman_inputs(length: int, states: int = 4, measured: int = 2) -> tuple[Tensor, ...]:
    """A state that turns and slowly decays, under far more noise in the measurements than in itself."""
    turn, eye = torch.randn(states, states), torch.eye(states)
    F, H = 0.999 * torch.matrix_exp(0.1 * (turn - turn.T)), torch.randn(measured, states)
    return torch.randn(length, measured), F, 1e-4 * eye, H, torch.eye(measured), torch.randn(states), eye
