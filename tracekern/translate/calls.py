"""Ops that have no rule run in PyTorch, between kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch

from tracekern.errors import explained
from tracekern.tensors import resolved, tensors_in
from tracekern.torch_internals import SYMBOLIC, expression, python_type, pytree
from tracekern.translate.complexes import Numeric
from tracekern.translate.rules import Site
from tracekern.translate.sizes import dense_strides, is_row_major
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
    contiguous: tuple[bool, ...]  # for each operand, as traced. A custom op or a library's may rely on it
    returns_tensors: tuple[bool, ...]  # for each result, as traced

    def __call__(self, *tensors: torch.Tensor, evaluate: Callable[[Any], Any]) -> list[torch.Tensor]:
        remaining = (x.contiguous() if wanted else x for x, wanted in zip(tensors, self.contiguous))

        def actual(leaf: Any) -> Any:
            if isinstance(leaf, SYMBOLIC):
                return python_type(leaf)(evaluate(expression(leaf)))
            return next(remaining) if leaf is torch.Tensor else leaf

        args, kwargs = self.structure.unflatten(map(actual, self.leaves))
        try:
            result = self.op(*args, **kwargs)
        except Exception as error:
            raise explained(error, self.location)  # noqa: B904
        # An LSTM's workspace is traced as an empty tensor, and is None in fact.
        results = compress(pytree.tree_leaves(result), self.returns_tensors)
        return [torch.empty(0) if x is None else resolved(x) for x in results]


def call_op(site: Site, operands: Sequence[Numeric], label: str | None = None) -> list[Value]:
    """`operands` are the values of the op's tensor arguments, in order."""
    builder = site.builder
    leaves, structure = pytree.tree_flatten((tuple(site.args), dict(site.kwargs)))
    label = label or site.op.overloadpacket.__name__
    builder.check_allowed("call", label)
    operands = [x.stored() for x in operands]
    for x, fake in zip(operands, tensors_in(leaves)):
        builder.layouts.setdefault(x.atom, dense_strides(fake))
    contiguous = tuple(map(is_row_major, tensors_in(leaves)))
    leaves = [torch.Tensor if isinstance(x, torch.Tensor) else x for x in leaves]
    returns = tuple(isinstance(x, torch.Tensor) for x in pytree.tree_leaves(site.result))
    op = _FOR_ANY_STRIDES.get(site.op, site.op)
    function = TorchCall(op, tuple(leaves), structure, builder.location, contiguous, returns)
    outputs = [builder.variable(x.dtype, x.shape) for x in tensors_in(site.result)]
    builder.layouts.update({x.atom: dense_strides(fake) for x, fake in zip(outputs, tensors_in(site.result))})
    builder.append("call", operands, outputs, function=function, label=label)
    return outputs
