"""The table of rules, each of which writes one op in terms of the graph's primitives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from tracekern.errors import UnsupportedError
from tracekern.translate.builder import Builder
from tracekern.translate.sizes import Int


@dataclass(frozen=True)
class Site:
    """One use of an op. `args`, `kwargs` and `result` hold the fake tensors that tracing saw."""

    builder: Builder
    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any
    on_parts: bool = False  # the rule is at work on the real or the imaginary part of complex numbers

    @property
    def first_result(self) -> torch.Tensor:
        return self.result if isinstance(self.result, torch.Tensor) else self.result[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.first_result.dtype.to_real() if self.on_parts else self.first_result.dtype

    @property
    def shape(self) -> tuple[Int, ...]:
        return tuple(self.first_result.shape)

    def unsupported(self, why: str) -> UnsupportedError:
        return UnsupportedError(f"cannot compile `{self.op}`: {why}", self.builder.location)


# `rule(site, *args, **kwargs)` gets a Value for each tensor. It returns a Value for each result, which the caller
# casts and broadcasts to what PyTorch gives, or NotImplemented to have PyTorch run the op.
type Rule = Callable[..., Any]
RULES: dict[Any, Rule] = {}
COMPLEX_RULES: dict[Any, Rule] = {}  # for the uses of an op in which anything is complex
EVEN_WHEN_EMPTY: set[Rule] = set()  # the rules that have indices to check, whatever the size of their result


def find_op(name: str) -> Any:
    """The op called "add", "max.dim" or "prims::add"."""
    namespace, _, name = name.rpartition("::")
    return reduce(getattr, name.split("."), getattr(torch.ops, namespace or "aten"))


def rule[R: Rule](*ops: Any, table: dict[Any, Rule] = RULES) -> Callable[[R], R]:
    """Registers a rule for ops or their names. An op without an overload stands for all its overloads."""

    def register(function: R) -> R:
        table.update({find_op(op) if isinstance(op, str) else op: function for op in ops})
        return function

    return register


def lookup(table: Mapping[Any, Rule], op: Any) -> Rule | None:
    return table.get(op) or table.get(getattr(op, "overloadpacket", None))
