"""A jitted call inside `torch.compile`. Dynamo never enters the function: it is traced here, at compile time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracekern.dispatch import Target
from tracekern.embed.calls import Embedding, stand_in
from tracekern.embed.captures import Captures
from tracekern.errors import TracekernError, UnsupportedError
from tracekern.jitted import cache_for, check_kernel_names
from tracekern.schedule.planning import Planning
from tracekern.torch_internals import disable_current_modes
from tracekern.torch_internals.dynamo import Frame, comptime, is_negated_input

_EMBEDDINGS: list[Embedding] = []


def call_in_graph(fn: Any, args: Any, kwargs: Any, backend: str | None, schedule: Any, autotune: bool) -> Any:
    embedding: Any = None
    number = tensors = embedding
    comptime(_prepare)  # which sets those three
    return embedding.result(tensors, _outputs(number, tensors))


@torch.compiler.allow_in_graph
def _outputs(number: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    return _EMBEDDINGS[number].outputs(tensors)


def _prepare(context: Any) -> None:
    frame = Frame(context, stand_in)
    try:
        names = "fn", "args", "kwargs", "backend", "schedule", "autotune"
        fn, args, kwargs, name, schedule, autotune = map(frame.read, names)
        cache, target = cache_for(fn), Target(name, Planning(schedule, autotune))
        check_kernel_names(fn, schedule)
        if target.backend == "ref":
            raise UnsupportedError("the 'ref' backend runs the function as it is, which no op of a graph can")
        captures = Captures(frame, fn, args, kwargs)
        with disable_current_modes():
            traced, backend = cache.traced_for(fn, args, kwargs, target)
            embedding = Embedding(traced, backend, target)
        tensors = captures.tensors()
        if any(map(is_negated_input, tensors)):
            raise UnsupportedError("Inductor would miss an input's lazy negation: call `resolve_neg` on it outside")
    except (TracekernError, NotImplementedError) as error:
        frame.break_graph(f"tracekern: {error}")
    captures.guard()
    Captures(frame, None, (schedule,), {}).guard()
    _EMBEDDINGS.append(embedding)
    frame.assign("embedding", embedding)
    frame.assign("number", len(_EMBEDDINGS) - 1)
    frame.assign_list("tensors", tensors)
