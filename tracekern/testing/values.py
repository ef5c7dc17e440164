"""Small helpers over the tensors that are compared."""

import math
from typing import Any

import torch
from torch import Tensor

from tracekern.errors import TracekernError
from tracekern.torch_internals import pytree

EPS = torch.finfo(torch.float32).eps


class CheckError(TracekernError, AssertionError):
    """A backend disagrees with the reference, or a combine is not associative."""


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def argmax(x: Tensor) -> tuple[int, ...]:
    return tuple((x == x.max()).nonzero()[0].tolist())


def is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float64))


def finite(x: Tensor) -> Tensor:
    return widened(x).nan_to_num(0, 0, 0)


def distance(x: Tensor, y: Tensor) -> Tensor:
    """Infinite where only one is NaN, or the two are not the same infinity."""
    same = (x == y) | (x.isnan() & y.isnan())
    return torch.where(same, 0, (widened(x) - widened(y)).abs().nan_to_num(math.inf, math.inf))
