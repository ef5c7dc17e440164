"""A compiled call as one node of autograd's graph. It saves inputs and checkpoints, and recomputes the rest."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tracekern.autodiff.derived import Backward, Batched, Derived, Tangent
from tracekern.autodiff.products import primals
from tracekern.autodiff.saving import blanks_for, unread_inputs
from tracekern.backends import Runner
from tracekern.torch_internals import (
    hidden_from_dynamo,
    is_faking,
    is_legacy_batched,
    legacy_vmap,
    storage_address,
    unwrap_if_dead,
    view_base,
)
from tracekern.trace import Trace

# Gives the compiled form of a function that is derived from the call's trace, on the call's backend.
type Compiler = Callable[[type[Derived]], Callable[..., Any]]


def bits(flags: Sequence[bool]) -> int:
    return sum(flag << position for position, flag in enumerate(flags))


class Recorded:
    """A runner under autograd. Bit `i` of `needed` says whether input `i` requires a gradient.

    Where checkpoints follow the runner's results, `resuming` is a backward that returns a function of them.
    """

    def __init__(self, trace: Trace, compiled: Compiler, runner: Runner, needed: int, resuming: Any = None) -> None:
        self.runner, self.needed, self.backward = runner, needed, compiled(Backward)
        self.results, self.resuming = len(trace.differentiable), resuming
        self.constant_outputs = [position for position, varies in enumerate(trace.differentiable) if not varies]
        self.unread = unread_inputs(trace, needed)
        # The first call settles these for all the others.
        self.blanks: dict[int, Tensor] = {}
        self.may_share = True

    def __call__(self, tensors: Sequence[Tensor], floats: Sequence[float]) -> Sequence[Tensor]:
        return _apply(self, floats, *tensors)

    def outputs(self, tensors: Sequence[Tensor], floats: Sequence[float]) -> tuple[Tensor, ...]:
        outputs = self.runner(tensors, floats)
        if not self.may_share:
            return tuple(outputs)
        own = _unshared(outputs, tensors)
        self.may_share = any(x is not y for x, y in zip(outputs, own))
        return own

    def saved(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        self.blanks = self.blanks or blanks_for(tensors, self.unread)
        return [self.blanks.get(position, x) for position, x in enumerate(tensors)]


def _unshared(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Autograd forbids writes to a Function's result that is a view, and would miss a write to a hidden alias."""
    taken, results = set(map(storage_address, inputs)), []
    for x in outputs:
        results.append(x.clone() if storage_address(x) in taken else x if view_base(x) is x else x.detach())
        taken.add(storage_address(x))
    return tuple(results)


def _layout(x: Tensor) -> tuple[Any, ...]:
    return type(x), x.shape, x.stride(), x.dtype, x.device, x.storage_offset()


class Jitted(torch.autograd.Function):
    """The node of a `Recorded` call. Users see its name, in `grad_fn`."""

    @staticmethod
    def forward(context: Any, call: Recorded, floats: Sequence[float], *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = call.outputs(tensors, floats)
        context.call, context.floats = call, floats
        context.set_materialize_grads(False)
        saved = call.saved(tensors) if call.unread else tensors
        if call.resuming:
            outputs, checkpoints = outputs[: call.results], outputs[call.results :]
            saved, context.layouts = (*saved, *checkpoints), [*map(_layout, checkpoints)]
        context.save_for_backward(*saved)
        if call.constant_outputs:
            context.mark_non_differentiable(*[outputs[position] for position in call.constant_outputs])
        return outputs

    @staticmethod
    @hidden_from_dynamo
    def backward(context: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call, tensors, checkpoints = context.call, context.saved_tensors, ()
        if call.resuming:
            tensors, checkpoints = tensors[: -len(context.layouts)], tensors[-len(context.layouts) :]
        backward = partial(call.backward, tensors, context.floats, call.needed)
        for x in cotangents:
            if x is not None and is_legacy_batched(x):
                return None, None, *legacy_vmap(backward, cotangents)
        # A second derivative has to see how the states came about, and a hook may return them in another form.
        if (
            checkpoints
            and not (torch.is_grad_enabled() or is_faking())
            and [*map(_layout, checkpoints)] == context.layouts
        ):
            return None, None, *call.resuming(tensors, context.floats, call.needed, *cotangents)(checkpoints)
        return None, None, *backward(*cotangents)


# `Jitted.apply` spends microseconds on torch.func, which is known to be off.
_apply = super(torch.autograd.Function, Jitted).apply


def transformed(compiled: Compiler, tensors: Sequence[Tensor], floats: Sequence[float]) -> Sequence[Tensor]:
    """A runner for torch.func and forward mode, where the tensors that will reach a kernel are not known yet."""
    return Transformed.apply(compiled, tuple(floats), *tensors)


class Transformed(torch.autograd.Function):
    @staticmethod
    def forward(compiled: Compiler, floats: Sequence[float], *tensors: Tensor) -> tuple[Tensor, ...]:
        return _unshared(compiled(Derived)(tensors, floats), tensors)

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        context.compiled, context.floats, *tensors = inputs
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors)
        context.save_for_forward(*tensors)

    @staticmethod
    @hidden_from_dynamo
    def backward(context: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # The function that `torch.func.vjp` returns runs after its transform has ended.
        tensors = tuple(map(unwrap_if_dead, context.saved_tensors))
        cotangents = tuple(x if x is None else unwrap_if_dead(x) for x in cotangents)
        needed = bits(context.needs_input_grad[2:])
        return None, None, *context.compiled(Backward)(tensors, context.floats, needed, *cotangents)

    @staticmethod
    def jvp(context: Any, *tangents: Tensor | None) -> Sequence[Tensor | None]:
        return context.compiled(Tangent)(primals(context), context.floats, *tangents[2:])

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], compiled: Compiler, floats: Sequence[float], *tensors: Tensor) -> Any:
        return compiled(Batched)(tensors, floats, *dims[2:])
