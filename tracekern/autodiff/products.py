"""Products with a function's Jacobian, by torch's autograd. `None` stands for a zero, which is never computed with."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tracekern.tensors import is_continuous
from tracekern.torch_internals import are_transforms_active

type Function = Callable[..., Sequence[Any]]
type Sparse = dict[int, Tensor]  # by position, without the zeros


def sparse(values: Sequence[Tensor | None]) -> Sparse:
    return {position: x for position, x in enumerate(values) if x is not None}


def dense(values: Mapping[int, Tensor], count: int) -> tuple[Tensor | None, ...]:
    return tuple(map(values.get, range(count)))


def added(first: Sparse, second: Sparse) -> Sparse:
    return first | {key: first[key] + x if key in first else x for key, x in second.items()}


def primals(context: Any) -> tuple[Tensor, ...]:
    """What a Function has saved for its `jvp`, without the tangents that would call that `jvp` again."""
    return tuple(forward_ad.unpack_dual(x).primal for x in context.saved_tensors)


def vjp(function: Function, inputs: Sequence[Any], wanted: Sequence[int], cotangents: Sparse) -> Sparse:
    """The cotangents of the `wanted` inputs, given those of the results."""
    wanted = [position for position in wanted if is_continuous(inputs[position])]
    create_graph = torch.is_grad_enabled()
    reached: list[int] = []

    def pull(*varied: Tensor) -> list[Tensor]:
        changed = dict(zip(wanted, varied))
        results = function(*(changed.get(position, x) for position, x in enumerate(inputs)))
        if not (ends := [position for position in cotangents if results[position].requires_grad]):
            return []
        outputs, weights = ([each[position] for position in ends] for each in (results, cotangents))
        found = sparse(torch.autograd.grad(outputs, varied, weights, create_graph=create_graph, allow_unused=True))
        reached.extend(wanted[position] for position in found)
        return list(found.values())

    if not (wanted and cotangents):
        return {}
    varied = [inputs[position] for position in wanted]
    if are_transforms_active():  # where only another transform may start to track a tensor
        gradients: Any = torch.func.vjp(lambda *varied: (varied[0], pull(*varied)), *varied, has_aux=True)[-1]
    else:
        with torch.enable_grad():
            gradients = pull(*(torch.ops.aten.alias(x).requires_grad_() for x in varied))
    return dict(zip(reached, gradients))


def jvp(function: Function, inputs: Sequence[Any], tangents: Sparse) -> Sparse:
    """The tangents of the results. The vjp is linear in the cotangents, so its own vjp is the jvp."""
    moved, results = list(tangents), function(*inputs)
    ends = [position for position, y in enumerate(results) if is_continuous(y)]

    def pull(*cotangents: Tensor) -> list[Tensor]:
        found = vjp(function, inputs, moved, dict(zip(ends, cotangents)))
        return [found[position] if position in found else torch.zeros_like(inputs[position]) for position in moved]

    ones = [torch.ones_like(results[position]) for position in ends]
    found = vjp(pull, ones, range(len(ends)), dict(enumerate(tangents.values())))
    return {end: found[n] if n in found else torch.zeros_like(results[end]) for n, end in enumerate(ends)}
