"""The functions that are derived from a trace. Each runs its ops again, while it is itself being traced."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from tracekern.autodiff.folds import fold
from tracekern.autodiff.named import STAND_INS
from tracekern.autodiff.products import dense, jvp, sparse, vjp
from tracekern.autodiff.segments import segment_ends
from tracekern.ref.eager import FOR_ANY_TENSOR, program_for
from tracekern.tiles.primitives import TILES
from tracekern.torch_internals import disable_autocast, pytree
from tracekern.trace import Trace
from tracekern.trace.passes import dependents, placeholders
from tracekern.trace.primitives import FOLD, FOLD_VJP, FOLDS, SEGMENT_ENDS
from tracekern.translate.interpreter import draws_random_numbers


def _fold(leaves: Sequence[Tensor], captured: Sequence[Tensor], numbers: Sequence[Any], key: int) -> list[Tensor]:
    how = FOLDS[key]
    return fold(replace(how, combine=lambda *tensors: replay(how.combine, *tensors, *numbers)), leaves, captured)


_REPLACEMENTS: dict[Any, Any] = FOR_ANY_TENSOR | STAND_INS | {FOLD: _fold, FOLD_VJP: _fold, SEGMENT_ENDS: segment_ends}


def replay(module: fx.GraphModule, *inputs: Any) -> list[Tensor]:
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in module.graph.nodes:
        if node.op == "call_function":
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = _REPLACEMENTS.get(node.target, node.target)(*args, **kwargs)
    return [values[node] for node in pytree.tree_leaves(module.graph.output_node().args)]


def draws_at_random(trace: Trace) -> Any:
    """The first node that does, if there is one."""
    return next((x for x in trace.module.graph.nodes if draws_random_numbers(x.target, x.args, x.kwargs)), None)


def addresses_memory(trace: Trace) -> bool:
    """A trace does not know where in its storage an input lies."""
    return bool(trace.module.graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default))


def obstacle(trace: Trace) -> Any:
    """A node that cannot be run again, if there is one: it draws random numbers, or its tiles belong to this trace."""
    return next(iter(trace.module.graph.find_nodes(op="call_function", target=TILES)), draws_at_random(trace))


class Derived:
    """Takes the trace's tensors and floats, then arguments of its own."""

    is_derived, suffix = True, ""

    def __init__(self, trace: Trace) -> None:
        self.module, self.count, self.__name__ = trace.module, len(trace.outputs), trace.name + self.suffix
        self.is_untraceable = False

    def __call__(self, tensors: Sequence[Tensor], floats: Sequence[float], *others: Any) -> Sequence[Tensor | None]:
        return self._with(partial(replay, self.module), tensors, floats, *others)

    def in_pytorch(self, *args: Any) -> Sequence[Tensor | None]:
        """The same on real tensors, with autograd going through each scan's tree."""
        return self._with(program_for(self.module), *args)

    def _with(self, run: Any, tensors: Sequence[Tensor], floats: Sequence[float], *others: Any) -> Any:
        with disable_autocast():  # the trace already holds its casts
            return tuple(self.compute(lambda *tensors: run(*tensors, *floats), tensors, *others))

    def compute(self, function: Any, tensors: Sequence[Tensor], *others: Any) -> Sequence[Tensor | None]:
        return function(*tensors)


class Backward(Derived):
    suffix = "_backward"

    def compute(self, function: Any, tensors: Sequence[Tensor], *others: Any) -> Sequence[Tensor | None]:
        needed, *cotangents = others
        wanted = [position for position in range(len(tensors)) if needed >> position & 1]
        return dense(vjp(function, tensors, wanted, sparse(cotangents)), len(tensors))


class Tangent(Derived):
    suffix = "_tangent"

    def compute(self, function: Any, tensors: Sequence[Tensor], *others: Any) -> Sequence[Tensor | None]:
        return dense(jvp(function, tensors, sparse(others)), self.count)


class Batched(Derived):
    suffix = "_batched"

    def compute(self, function: Any, tensors: Sequence[Tensor], *others: Any) -> Any:
        """Takes the inputs' batch dims, and gives the outputs and theirs."""
        batched = dependents(self.module, [x for x, dim in zip(placeholders(self.module), others) if dim is not None])
        dims: Any = tuple(0 if x in batched else None for x in pytree.tree_leaves(self.module.graph.output_node().args))
        return torch.vmap(lambda *tensors: tuple(function(*tensors)), others, dims)(*tensors), dims
