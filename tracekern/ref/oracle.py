"""The `ref` backend: the function itself, untraced, with each scan as a loop over slices."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tracekern.context import Evaluator, Scope, evaluating
from tracekern.elements import select
from tracekern.errors import explained
from tracekern.operands import Leaves, Operands
from tracekern.read_only import ReadOnlyInputs
from tracekern.ref.cumulative import ACCUMULATING, widened
from tracekern.torch_internals import disable_current_modes, pytree
from tracekern.trace.signature import check_tensor, reached


def run(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    inputs = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    for x in inputs:
        check_tensor(x)
    scope = Scope(lambda: reached(fn, tuple(args), dict(kwargs)).leaves)
    try:
        with evaluating(Evaluator(_scan, _reduce), scope), _WideAccumulators(inputs):
            return fn(*args, **kwargs)
    except Exception as error:
        raise explained(error)  # noqa: B904


class _WideAccumulators(ReadOnlyInputs):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in ACCUMULATING:
            return widened(op, *args, **(kwargs or {}))
        return super().__torch_dispatch__(op, types, args, kwargs)


def _states(operands: Operands, reverse: bool) -> Iterator[tuple[Leaves, Leaves]]:
    """The states before and after each element, in scan order. Each is a slice with a new leading dim."""

    def slices(x: torch.Tensor) -> Sequence[torch.Tensor]:
        return x.movedim(operands.dim, 0).split(1)[:: -1 if reverse else 1]

    init = [x[None] for x in operands.init or ()]
    resets = None if operands.reset is None else slices(operands.reset)
    state: Leaves = init
    for step, element in enumerate(zip(*map(slices, operands.leaves))):
        before = state
        if state and resets is not None:
            before = [select(resets[step], filler, x) for filler, x in zip(init, state)]
            # The combine never sees what a reset discards, since a NaN there would reach the gradients.
            left = [select(resets[step], x.detach(), kept) for x, kept in zip(element, state)]
            right = [select(resets[step], x.detach(), x) for x in element]
            state = [select(resets[step], x, y) for x, y in zip(element, operands.batched(left, right))]
        elif state:
            state = operands.batched(state, element)
        else:
            state = element
        yield before, state


def _scan(operands: Operands, reverse: bool, exclusive: bool) -> Leaves:
    with disable_current_modes():  # the combine has been checked, and a mode would slow every step
        states = [before if exclusive else after for before, after in _states(operands, reverse)]
    return [torch.cat(leaf[:: -1 if reverse else 1]).movedim(0, operands.dim) for leaf in zip(*states)]


def _reduce(operands: Operands) -> Leaves:
    return [x.select(operands.dim, -1).clone() for x in _scan(operands, reverse=False, exclusive=False)]
