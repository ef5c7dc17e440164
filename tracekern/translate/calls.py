"""Ops that have no rule run in PyTorch, between kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tracekern.errors import explained
from tracekern.tensors import resolved, tensors_in
from tracekern.torch_internals import pytree
from tracekern.translate.complexes import Numeric
from tracekern.translate.rules import Site
from tracekern.translate.sizes import SYMBOLIC, dense_strides, expression
from tracekern.translate.value import Value

# A stored operand may not have the strides that tracing saw, and `view` alone depends on them.
_FOR_ANY_STRIDES = dict.fromkeys(
    (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default), torch.ops.aten.reshape.default
)


@dataclass(frozen=True)
class TorchCall:
    """An op with its arguments, flattened. The type `torch.Tensor` holds each tensor's place."""

    op: Any
    leaves: tuple[Any, ...]
    structure: Any
    location: str | None

    def __call__(self, *tensors: torch.Tensor, evaluate: Callable[[Any], Any]) -> list[torch.Tensor]:
        remaining = iter(tensors)

        def actual(leaf: Any) -> Any:
            if isinstance(leaf, SYMBOLIC):
                return leaf.node.pytype(evaluate(expression(leaf)))
            return next(remaining) if leaf is torch.Tensor else leaf

        args, kwargs = self.structure.unflatten(map(actual, self.leaves))
        try:
            result = self.op(*args, **kwargs)
        except Exception as error:
            raise explained(error, self.location)  # noqa: B904
        return [resolved(x) for x in tensors_in(result)]


def call_op(site: Site, operands: Sequence[Numeric], label: str | None = None) -> list[Value]:
    """`operands` are the values of the op's tensor arguments, in order."""
    builder = site.builder
    leaves, structure = pytree.tree_flatten((tuple(site.args), dict(site.kwargs)))
    label = label or site.op.overloadpacket.__name__
    builder.check_allowed("call", label)
    operands = [x.stored() for x in operands]
    for x, fake in zip(operands, tensors_in(leaves)):
        builder.layouts.setdefault(x.atom, dense_strides(fake))
    leaves = [torch.Tensor if isinstance(x, torch.Tensor) else x for x in leaves]
    function = TorchCall(_FOR_ANY_STRIDES.get(site.op, site.op), tuple(leaves), structure, builder.location)
    outputs = [builder.variable(x.dtype, x.shape) for x in tensors_in(site.result)]
    builder.layouts.update({x.atom: dense_strides(fake) for x, fake in zip(outputs, tensors_in(site.result))})
    builder.append("call", operands, outputs, function=function, label=label)
    return outputs
