"""Separates a combine from the tensors that it captures, which a torch.func transform has to see as operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tracekern.probes import OnStandIns
from tracekern.tensors import tensors_in
from tracekern.torch_internals import pytree


@dataclass(frozen=True)
class _Slot:
    key: int


class _Tape(TorchFunctionMode):
    """Records the calls that depend on the elements. Any other tensor that they take is captured."""

    def __init__(self, elements: Sequence[Tensor]) -> None:
        super().__init__()
        self.derived = {id(x): x for x in elements}  # these hold their tensors, so that no id is reused
        self.captured: dict[int, Tensor] = {}
        self.calls: list[tuple[Any, Any, list[int], bool]] = []
        self.grad_enabled = torch.is_grad_enabled()

    def slot(self, x: Tensor) -> _Slot:
        if id(x) not in self.derived:
            self.captured[id(x)] = x
        return _Slot(id(x))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = tensors_in(result)
        if (made or result is None) and any(id(x) in self.derived for x in tensors_in((args, kwargs))):
            arguments = pytree.tree_map_only(Tensor, self.slot, (args, kwargs or {}))
            self.calls.append((func, arguments, [*map(id, made)], self.grad_enabled and not torch.is_grad_enabled()))
            self.derived.update({id(x): x for x in made})
        return result


def closed(
    combine: Callable[..., Sequence[Tensor]], leaves: Sequence[Tensor], rank: int | None
) -> tuple[Callable[..., list[Tensor]], list[Tensor]]:
    """A function of the left leaves, the right ones and the captured tensors, and those tensors."""
    elements = [
        torch.ones([1] if rank is None else x.shape[rank:], dtype=x.dtype, device=x.device) for x in (*leaves, *leaves)
    ]
    with OnStandIns(), _Tape(elements) as tape:
        results = combine(*[x.clone() for x in elements])
    outputs, calls = [*map(tape.slot, results)], tape.calls
    inputs = [*map(id, elements), *tape.captured]

    def play(*tensors: Tensor) -> list[Tensor]:
        values = dict(zip(inputs, tensors, strict=True))
        for func, arguments, made, no_grad in calls:
            args, kwargs = pytree.tree_map_only(_Slot, lambda slot: values[slot.key], arguments)
            with torch.set_grad_enabled(torch.is_grad_enabled() and not no_grad):
                values.update(zip(made, tensors_in(func(*args, **kwargs))))
        return [values[slot.key] for slot in outputs]

    return play, list(tape.captured.values())
