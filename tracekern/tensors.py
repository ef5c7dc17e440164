"""Small questions about tensors that every stage asks."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap

from tracekern.errors import ArgumentError
from tracekern.torch_internals import are_transforms_active, is_forward_mode, pytree, storage_address

NUMBERS: Any = (int, float, complex, torch.SymBool, torch.SymInt, torch.SymFloat)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_continuous(x: Tensor | torch.dtype) -> bool:
    dtype = x.dtype if isinstance(x, Tensor) else x
    return dtype.is_floating_point or dtype.is_complex


def resolved(tensor: Tensor) -> Tensor:
    """Kernels read memory, and would miss a negation or conjugation that torch has put off."""
    return tensor.resolve_neg().resolve_conj()


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor behind torch.func's. Under `vmap` it holds the whole batch."""
    return debug_unwrap(tensor)


def storage_id(tensor: Tensor) -> int:
    return storage_address(unwrapped(tensor))


def is_tracked(tensor: Tensor) -> bool:
    """Whether it requires a gradient, at any level of torch.func's transforms."""
    inner = debug_unwrap(tensor, recurse=False)
    return tensor.requires_grad or (inner is not tensor and is_tracked(inner))


def may_be_differentiated(tensors: Iterable[Tensor]) -> bool:
    """Under a transform or in forward mode, a tensor does not tell."""
    requires_grad = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return requires_grad or are_transforms_active() or is_forward_mode()


def as_tensor(x: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(x, Tensor):
        return x.to(device, dtype)
    if not isinstance(x, NUMBERS):
        raise ArgumentError(f"expected a tensor or a number, not a {type(x).__name__}")
    return torch.full((), x, dtype=dtype, device=device)


def shown(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, shape))


def fits(shape: Sequence[int], target: Sequence[int]) -> bool:
    return len(shape) <= len(target) and all(a == 1 or a == b for a, b in zip(reversed(shape), reversed(target)))
