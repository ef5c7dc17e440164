"""A jitted call inside `torch.compile`. Dynamo never enters the function: it is traced here, at compile time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracekern.dispatch import Target
from tracekern.embed.calls import Embedding
from tracekern.embed.captures import Captures
from tracekern.embed.mirror import Mirror
from tracekern.errors import TracekernError, UnsupportedError
from tracekern.jitted import cache_for, check_kernel_names
from tracekern.schedule.planning import Planning
from tracekern.torch_internals import disable_current_modes, dynamo, dynamo_comptime, dynamo_translator

comptime = dynamo_comptime()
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
    translator = dynamo_translator(context)
    variables, mirror = translator.symbolic_locals, Mirror(translator)
    try:
        names = "fn", "args", "kwargs", "backend", "schedule", "autotune"
        fn, args, kwargs, name, schedule, autotune = (mirror(variables[name]) for name in names)
        cache, target = cache_for(fn), Target(name, Planning(schedule, autotune))
        check_kernel_names(fn, schedule)
        if target.backend == "ref":
            raise UnsupportedError("the 'ref' backend runs the function as it is, which no op of a graph can")
        captures = Captures(mirror, fn, args, kwargs)
        with disable_current_modes():
            traced, backend = cache.traced_for(fn, args, kwargs, target)
            embedding = Embedding(traced, backend, target)
        tensors = captures.tensors()
        if any(x.source and x.as_proxy().node.meta["example_value"].is_neg() for x in tensors):
            raise UnsupportedError("Inductor would miss an input's lazy negation: call `resolve_neg` on it outside")
    except (TracekernError, NotImplementedError) as error:
        context.graph_break(f"tracekern: {error}")
    captures.guard()
    Captures(mirror, None, (schedule,), {}).guard()
    _EMBEDDINGS.append(embedding)
    kinds = dynamo().variables
    variables["tensors"] = kinds.ListVariable(tensors)
    variables["number"] = kinds.ConstantVariable.create(len(_EMBEDDINGS) - 1)
    variables["embedding"] = kinds.VariableTracker.build(translator, embedding, mirror.source_for(embedding))
