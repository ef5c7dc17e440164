"""The op that runs a trace's kernels. torch's tracers and compilers see only the shapes of its results."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

from tracekern.backends import Backend, Runner
from tracekern.context import LOCK
from tracekern.schedule.plan import VECTOR_BYTES
from tracekern.schedule.planning import Planning
from tracekern.tensors import resolved
from tracekern.torch_internals import allow_transforms, disable_autocast, hidden_from_dynamo, storage_address
from tracekern.trace import Trace
from tracekern.trace.primitives import LIBRARY

MAX_RUNNERS = 4096  # of one op

LIBRARY.define("call(Tensor[] tensors, SymInt[] sizes, str key) -> Tensor[]", tags=[torch.Tag.needs_exact_strides])
CALL = torch.ops.tracekern.call.default


@dataclass(eq=False)
class _Embedded:
    trace: Trace
    backend: Backend
    planning: Planning
    floats: Sequence[float]
    runners: dict[Hashable, Runner] = field(default_factory=dict)

    def bind(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Runner:
        """Real strides can differ from those that torch predicted when it traced its graph."""
        strides = self.trace.input_strides(sizes)

        def as_traced(tensors: Sequence[Tensor]) -> list[Tensor]:
            return [
                x if has_strides(x, each) else x.new_empty_strided(x.shape, each).copy_(x)
                for x, each in zip(tensors, strides)
            ]

        runner = self.backend.bind(self.trace, self.trace.sizes(sizes), as_traced(tensors), self.planning)
        if all(map(has_strides, tensors, strides)):
            return runner
        return lambda tensors, floats: runner(as_traced(tensors), floats)


# A graph names its traces by key, and nothing says when the last graph has gone.
_EMBEDDED: dict[str, _Embedded] = {}


def has_strides(x: Tensor, strides: Sequence[Any]) -> bool:
    return x.numel() == 0 or all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), strides))


def key_for(trace: Trace, backend: Backend, planning: Planning, floats: Sequence[float]) -> str:
    identity = CALL, backend.name, repr(planning), repr(floats)
    with LOCK:
        if identity not in trace.derived:
            # Inductor keeps code on disk by its graph's text, which must therefore decide the results' shapes.
            digest = sha256(repr([(x.dtype, x.shape) for x in trace.outputs]).encode()).hexdigest()[:16]
            key = trace.derived[identity] = f"{trace.name}_{len(_EMBEDDED)}_{digest}"
            _EMBEDDED[key] = _Embedded(trace, backend, planning, floats)
    return trace.derived[identity]


@torch.library.register_fake(CALL, lib=LIBRARY)
def _results(tensors: Sequence[Tensor], sizes: Sequence[Any], key: str) -> list[Tensor]:
    return _EMBEDDED[key].trace.empty_outputs(sizes)


@hidden_from_dynamo
def _call(tensors: Sequence[Tensor], sizes: Sequence[int], key: str) -> list[Tensor]:
    call = _EMBEDDED[key]
    metadata = (*sizes, *[(x.stride(), x.data_ptr() % VECTOR_BYTES) for x in tensors])
    if (runner := call.runners.get(metadata)) is None:
        with LOCK:
            if len(call.runners) >= MAX_RUNNERS:
                call.runners.clear()
            runner = call.runners[metadata] = call.bind(tensors, sizes)
    # A combine that runs in PyTorch is mapped by `vmap`, and the trace already holds autocast's casts.
    with allow_transforms(), torch.no_grad(), disable_autocast():
        outputs = runner(tensors, call.floats)
    taken, results = set(map(storage_address, tensors)), []
    for x in map(resolved, outputs):  # an op's results are laid out as promised, and share no memory
        is_own = x.is_contiguous() and not x.storage_offset() and storage_address(x) not in taken
        results.append(x if is_own else x.clone(memory_format=torch.contiguous_format))
        taken.add(storage_address(x))
    return results


LIBRARY.impl("call", _call, "CompositeExplicitAutograd")
