"""A compiled call as one node of autograd's graph. It saves its inputs, and the backward recomputes the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tracekern.autodiff.derived import Backward, Batched, Derived, Tangent
from tracekern.autodiff.products import primals
from tracekern.backends import Runner
from tracekern.context import storage_id
from tracekern.torch_internals import hidden_from_dynamo, unwrap_if_dead
from tracekern.trace import Trace


@dataclass(frozen=True, eq=False)
class Differentiable:
    """A trace, with what is derived from it on one backend."""

    trace: Trace
    compiled: Callable[[type[Derived]], Callable[..., Any]]

    @cached_property
    def backward(self) -> Callable[..., Any]:
        return self.compiled(Backward)

    @cached_property
    def constant_outputs(self) -> list[int]:
        return [position for position, needed in enumerate(self.trace.differentiable) if not needed]

    def recorded(self, runner: Runner, needed: int) -> Runner:
        """`runner`, under autograd. Bit `i` of `needed` says whether input `i` requires a gradient."""
        # The method of the base class spends microseconds on torch.func, which is known to be off.
        apply = super(torch.autograd.Function, JittedFunction).apply
        return lambda tensors, floats: apply((self, runner, floats, needed), *tensors)

    def transformed(self, tensors: Sequence[Tensor], floats: Sequence[float]) -> Sequence[Tensor]:
        return TransformedFunction.apply(self, tuple(floats), *tensors)


def _unshared(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Autograd forbids writes to a Function's result that is a view, and would miss a write to a hidden alias."""
    taken, results = set(map(storage_id, inputs)), []
    for x in outputs:
        results.append(x.clone() if storage_id(x) in taken else x.detach())
        taken.add(storage_id(x))
    return tuple(results)


def _keep(context: Any, call: Differentiable, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    context.set_materialize_grads(False)
    context.save_for_backward(*tensors)
    if call.constant_outputs:
        context.mark_non_differentiable(*[outputs[position] for position in call.constant_outputs])


class JittedFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, state: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        call, runner, floats, _ = context.state = state
        outputs = _unshared(runner(tensors, floats), tensors)
        _keep(context, call, tensors, outputs)
        return outputs

    @staticmethod
    @hidden_from_dynamo
    def backward(context: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call, _, floats, needed = context.state
        return None, *call.backward(context.saved_tensors, floats, cotangents, needed)


class TransformedFunction(torch.autograd.Function):
    """For torch.func and forward mode, where the tensors that will reach a runner are not known beforehand."""

    @staticmethod
    def forward(call: Differentiable, floats: Sequence[float], *tensors: Tensor) -> tuple[Tensor, ...]:
        return _unshared(call.compiled(Derived)(tensors, floats), tensors)

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        context.call, context.floats, *tensors = inputs
        _keep(context, context.call, tensors, outputs)
        context.save_for_forward(*tensors)

    @staticmethod
    @hidden_from_dynamo
    def backward(context: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # The function that `torch.func.vjp` returns runs after its transform has ended.
        tensors = tuple(map(unwrap_if_dead, context.saved_tensors))
        cotangents = tuple(x if x is None else unwrap_if_dead(x) for x in cotangents)
        needed = bits(context.needs_input_grad[2:])
        return None, None, *context.call.backward(tensors, context.floats, cotangents, needed)

    @staticmethod
    def jvp(context: Any, *tangents: Tensor | None) -> Sequence[Tensor | None]:
        call = context.call
        found = call.compiled(Tangent)(primals(context), context.floats, tangents[2:], len(call.trace.differentiable))
        return tuple(x if needed else None for x, needed in zip(found, call.trace.differentiable))

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], call: Differentiable, floats: Sequence[float], *tensors: Tensor) -> Any:
        outputs = call.compiled(Batched)(tensors, floats, *dims[2:])
        return outputs, (0,) * len(outputs)


def bits(flags: Sequence[bool]) -> int:
    return sum(flag << position for position, flag in enumerate(flags))
