"""Splits what a function returns into tensors, which a backend computes, and the rest."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tracekern.errors import TraceError
from tracekern.torch_internals import SYMBOLIC, expression, python_type, pytree
from tracekern.trace.symbols import Symbols

_CONSTANTS = (int, float, complex, str, bytes, type(None), torch.dtype, torch.device, enum.Enum)
type _Build = Callable[[Sequence[torch.Tensor], Sequence[Any]], Any]


class Results:
    """Appends the tensors of `result` to `tensors`, and keeps none of them."""

    def __init__(self, result: Any, tensors: list[torch.Tensor], symbols: Symbols) -> None:
        self._expressions: list[Any] = []
        self.build = self._builder(result, tensors)
        self.is_one_tensor = isinstance(result, torch.Tensor)
        self.numbers = symbols.evaluator(self._expressions) if self._expressions else None

    def _builder(self, value: Any, found: list[torch.Tensor]) -> _Build:
        if isinstance(value, torch.Tensor):
            position = len(found)
            found.append(value)
            return lambda tensors, numbers: tensors[position]
        if isinstance(value, SYMBOLIC):
            position, kind = len(self._expressions), python_type(value)
            self._expressions.append(expression(value))
            return lambda tensors, numbers: kind(numbers[position])
        if isinstance(value, _CONSTANTS):
            return lambda tensors, numbers: value
        children, assemble = _take_apart(value)
        builders = [self._builder(child, found) for child in children]
        return lambda tensors, numbers: assemble([build(tensors, numbers) for build in builders])


def _take_apart(value: Any) -> tuple[Sequence[Any], Callable[[list[Any]], Any]]:
    if type(value) in (tuple, list, torch.Size):
        return value, type(value)
    if not pytree.tree_is_leaf(value):
        children, structure = pytree.tree_flatten(value, is_leaf=lambda x: x is not value)
        return children, structure.unflatten
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        kind, names = type(value), [field.name for field in dataclasses.fields(value)]
        names += [name for name in getattr(value, "__dict__", ()) if name not in names]  # as from `__post_init__`

        def assemble(children: list[Any]) -> Any:
            instance = object.__new__(kind)
            for name, child in zip(names, children):
                object.__setattr__(instance, name, child)
            return instance

        return [getattr(value, name) for name in names], assemble
    raise TraceError(
        f"the function returns a {type(value).__name__}: return tensors, numbers and strings, "
        "in tuples, lists, dicts, dataclasses or registered pytrees"
    )
