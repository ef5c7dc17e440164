"""Small helpers over the tensors that are compared."""

import math

import torch
from torch import Tensor

from tracekern.errors import TracekernError

EPS = torch.finfo(torch.float32).eps


class CheckError(TracekernError, AssertionError):
    """A backend disagrees with the reference, or a combine is not associative."""


def argmax(x: Tensor) -> tuple[int, ...]:
    return tuple((x == x.max()).nonzero()[0].tolist())


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float64))


def finite(x: Tensor) -> Tensor:
    return widened(x).nan_to_num(0, 0, 0)


def distance(x: Tensor, y: Tensor) -> Tensor:
    """Infinite where only one is NaN, or the two are not the same infinity."""
    same = (x == y) | (x.isnan() & y.isnan())
    return torch.where(same, 0, (widened(x) - widened(y)).abs().nan_to_num(math.inf, math.inf))
