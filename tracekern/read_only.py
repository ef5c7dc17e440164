"""Keeps a function from writing to its inputs, whether it is being traced or run by the reference."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import torch

from tracekern.errors import TraceError
from tracekern.tensors import storage_id, tensors_in
from tracekern.torch_internals import TorchDispatchMode, schema


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(schema(op).arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


class ReadOnlyInputs(TorchDispatchMode):
    """Refuses an op that would write to `inputs` or to a view of one."""

    def __init__(self, inputs: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.storages: Container[int] = {storage_id(x) for x in inputs}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if schema(op).is_mutable:
            for x in tensors_in(written_arguments(op, args, kwargs)):
                self.on_write(op, x)
        return op(*args, **kwargs)

    def on_write(self, op: Any, x: torch.Tensor) -> None:
        if storage_id(x) in self.storages:
            raise TraceError(
                f"`{op.overloadpacket.__name__}` writes to an input or a captured tensor: "
                "work on a `.clone()`, or use the op that returns its result, and return the new value"
            )
