"""Traceable forms of those of torch's own functions that a trace cannot follow."""

from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
# Their fake kernels divide by the number of elements.
_MEAN_GRADIENTS = (_aten.mse_loss_backward, _aten.huber_loss_backward, _aten.smooth_l1_loss_backward)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """torch clamps the norms in place and unseen by autograd, so their gradients pass even where they are tiny."""

    def unit(x: Tensor) -> Tensor:
        x = x if x.is_floating_point() else x.to(torch.result_type(x1, x2))
        if x.is_cuda and x.itemsize == 2 and torch.is_autocast_enabled("cuda"):
            x = x.float()
        norm = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        return x / torch.where(norm < eps, norm - norm.detach() + eps, norm)

    left, right = map(unit, torch.broadcast_tensors(x1, x2))
    return (left * right).sum(dim)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """While tracing, torch only compares, and so ignores a class that is out of range. A gather checks it."""
    if num_classes > 0 and tensor.dtype == torch.int64:
        tensor = torch.arange(num_classes, device=tensor.device).index_select(0, tensor.flatten()).view(tensor.shape)
    return torch.nn.functional.one_hot(tensor, num_classes)


def gradient_of_nothing(op: Any, args: Any) -> Tensor | None:
    """The result of a loss's backward op, if the loss is over no elements."""
    return torch.zeros_like(args[1]) if op.overloadpacket in _MEAN_GRADIENTS and args[1].numel() == 0 else None
