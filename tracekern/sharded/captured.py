"""The tensors that a combine captures, and copies of the combine with others in their places."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from tracekern.errors import UnsupportedError
from tracekern.operands import prepare
from tracekern.tensors import tensors_in
from tracekern.trace.signature import reached
from tracekern.trace.walk import Walk


def stand_in(x: Tensor, shape: Any = None) -> Tensor:
    """Of the whole tensor's shape, in no memory."""
    return torch.ones((), dtype=x.dtype, device=x.device).expand(x.shape if shape is None else shape)


def is_replicated(x: Tensor) -> bool:
    return not isinstance(x, DTensor) or all(placement.is_replicate() for placement in x.placements)


class Captured:
    """`for_checks` is the combine with plain tensors of the whole shapes, which need no gradients."""

    def __init__(self, combine: Any) -> None:
        self._combine, self._walk = combine, reached(combine, (), {})
        self.tensors = self._walk.leaves
        self._plain: dict[int, Tensor] = {}
        self.for_checks = self._replacing(self._make_plain)
        self._refuse_fixed([x for x in self.tensors if isinstance(x, DTensor)])

    def _make_plain(self, x: Tensor) -> Tensor:
        local = (x.to_local() if isinstance(x, DTensor) else x).detach() if is_replicated(x) else stand_in(x)
        return self._plain.setdefault(id(x), local)

    def _replacing(self, replace: Callable[[Tensor], Tensor]) -> Any:
        walk = Walk(self._walk.uses, lambda x: replace(x) if isinstance(x, Tensor) else x)
        return walk.call(self._combine, (), {})[0] if self.tensors else self._combine

    def _refuse_fixed(self, tensors: list[Tensor]) -> None:
        if any(id(x) not in self._plain for x in tensors):
            raise UnsupportedError(
                "in a sharded scan, the combine cannot reach a DTensor or a parameter through a class, a slot or a "
                "cycle of references: put it in a local variable first"
            )

    def replaced(self, replace: Callable[[Tensor], Tensor], *arguments: Any) -> Any:
        """The combine, with `replace(x)` for each tensor that it uses in `prepare(combine, *arguments)`.

        A method of a module reaches every parameter that `forward` names, so reaching one does not tell.
        """
        with torch.no_grad(), _Arguments() as seen:
            prepare(self.for_checks, *arguments)
        used = {id(x): x for x in self.tensors if id(self._plain.get(id(x), x)) in seen.ids}
        self._refuse_fixed([x for x in used.values() if x.requires_grad])
        return self._replacing(lambda x: replace(x) if id(x) in used else self._plain[id(x)])


class _Arguments(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, tensors_in((args, kwargs))))
        return func(*args, **(kwargs or {}))
