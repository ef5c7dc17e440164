"""A call's gradients as the result of a function, so that they can be compared as any result is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracekern.tensors import tensors_in
from tracekern.torch_internals import pytree
from tracekern.trace.signature import reached
from tracekern.trace.walk import Walk


def gradients(
    compiled: Callable[[Any], Any], fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Tensor]:
    """Of `compiled(fn)`, for fixed random cotangents and each argument or captured tensor that requires a gradient."""
    paths = pytree.tree_leaves_with_path(args) + pytree.tree_leaves_with_path(kwargs)
    names = {id(x): f"argument {pytree.keystr(path)}" for path, x in paths}
    leaves: dict[str, Tensor] = {}

    def stand_in(x: Any) -> Any:
        """A leaf of its own, which a run in float64 widens, and which leaves the user's graph and hooks alone."""
        if not (isinstance(x, Tensor) and x.requires_grad):
            return x
        name = names.setdefault(id(x), f"captured tensor {len(leaves)}, of shape {tuple(x.shape)}")
        return leaves.setdefault(name, x.detach().requires_grad_())

    with torch.enable_grad():
        fn, args, kwargs = Walk(reached(fn, args, kwargs).uses, stand_in).call(fn, args, kwargs)
        results = tensors_in(compiled(fn)(*args, **kwargs))
        outputs = {position: x for position, x in enumerate(results) if x.requires_grad}
        if not (outputs and leaves):
            return {name: torch.zeros_like(x) for name, x in leaves.items()}
        cotangents = [_random_like(x, seed=position) for position, x in outputs.items()]
        found = torch.autograd.grad([*outputs.values()], [*leaves.values()], cotangents, materialize_grads=True)
    return {name: x.detach() for name, x in zip(leaves, found)}


def _random_like(x: Tensor, seed: int) -> Tensor:
    """Values that every float dtype holds exactly, so that runs in any precision get the same ones."""
    generator = torch.Generator().manual_seed(seed)
    real, imaginary = torch.randint(-128, 129, (2, *x.shape), generator=generator, device="cpu") / 64
    return (torch.complex(real, imaginary) if x.is_complex() else real).to(x.device, x.dtype)
