"""A call on tensors whose sizes may be symbolic. It is traced for their present values, and guards the rest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracekern.autodiff.derived import draws_at_random
from tracekern.backends import Backend
from tracekern.dispatch import Cache, Target, Traced, under_autograd
from tracekern.embed.op import CALL, has_strides, key_for
from tracekern.errors import TraceError, UnsupportedError
from tracekern.tensors import is_tracked, resolved
from tracekern.torch_internals import FakeTensorMode, disable_current_modes, present_value, suspend_transforms
from tracekern.trace.signature import reached
from tracekern.trace.symbols import describe, free_values
from tracekern.trace.walk import Walk


def stand_in(x: Tensor) -> Tensor:
    """A tensor like `x`, with plain sizes and no memory."""
    shape, strides = ([*map(present_value, each)] for each in (x.shape, x.stride()))
    dtype, device, requires_grad = x.dtype, x.device, is_tracked(x)
    with disable_current_modes(), suspend_transforms(), FakeTensorMode():
        return torch.empty_strided(shape, strides, dtype=dtype, device=device, requires_grad=requires_grad)


class Embedding:
    """Holds none of the call's tensors, and is fixed to its floats."""

    def __init__(self, traced: Traced, backend: Backend, target: Target) -> None:
        if node := draws_at_random(traced.trace):
            raise UnsupportedError("torch would not know that this line is random", node.meta.get("location"))
        self.trace, self.floats = traced.trace, traced.call.floats
        self.trace.check_floats(traced.ints, self.floats)
        self.layouts = describe([resolved(x) for x in traced.call.tensors])[0]
        self.key = key_for(self.trace, backend, target.planning, [self.floats[i] for i in self.trace.floats])
        self.tracked = under_autograd(traced, backend, target, opaque=True)
        with torch.inference_mode(False):
            self.constants = [x.to(self.trace.device) for x in self.trace.constants]

    def outputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        trace, sizes = self.trace, free_values(self.layouts, tensors)
        inputs = [resolved(tensors[i]).to(trace.device) for i in trace.tensors]
        inputs += map(torch.ops.aten.lift_fresh_copy.default, self.constants)
        # On symbolic sizes, each comparison leaves a guard in torch's graph.
        if not (all(map(_is_like, tensors, self.layouts)) and trace.admits(sizes, self.floats)):
            raise TraceError("a tensor that the call captures has been replaced by one of another kind: pass it in")
        all(map(has_strides, inputs, trace.input_strides(sizes)))  # only for the guards: the op copies a misfit
        runner = self.tracked(lambda: lambda inputs, floats: CALL(list(inputs), sizes, self.key))
        outputs = runner(inputs, [self.floats[i] for i in trace.floats])
        return [x.to(device) for x, device in zip(outputs, trace.output_devices)]

    def result(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
        results = self.trace.results
        numbers = results.numbers(free_values(self.layouts, tensors), self.floats) if results.numbers else ()
        return results.build(outputs, numbers)


def _is_like(x: Tensor, layout: Any) -> bool:
    has_sizes = x.ndim == len(layout.sizes) and all(a == b if b >= 0 else a > 1 for a, b in zip(x.shape, layout.sizes))
    return has_sizes and x.dtype == layout.dtype


def call_on_fakes(cache: Cache, fn: Any, args: Any, kwargs: Any, target: Target) -> Any:
    originals: dict[int, Tensor] = {}

    def replaced(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            originals[id(new := stand_in(leaf))] = leaf
            return new
        return leaf

    copies = Walk(reached(fn, args, kwargs).uses, replaced).call(fn, args, kwargs)
    with disable_current_modes():
        traced, backend = cache.traced_for(*copies, target)
        embedding = Embedding(traced, backend, target)
    tensors = [originals.get(id(x), x) for x in traced.call.tensors]
    return embedding.result(tensors, embedding.outputs(tensors))
