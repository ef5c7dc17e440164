"""What holds while a user's function runs, whether it is being traced or run by the reference."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from tracekern.torch_internals import allow_compiled_functions_in_fx, pytree

if TYPE_CHECKING:
    from tracekern.operands import Operands
    from tracekern.trace.symbols import Symbols


@dataclass(frozen=True)
class Evaluator:
    """Gives scans and reductions their meaning. Both take and return leaves in accumulator dtypes."""

    scan: Callable[[Operands, bool, bool], Sequence[torch.Tensor]]  # operands, reverse, exclusive
    reduce: Callable[[Operands], Sequence[torch.Tensor]]


@dataclass
class Scope:
    """The call that is under way. The reference has no symbols."""

    tensors: Callable[[], Sequence[torch.Tensor]]  # its arguments and what it captures
    symbols: Symbols | None = None

    @cached_property
    def device(self) -> torch.device:
        """Where to make a tensor that no operand places."""
        devices = [x.device for x in self.tensors()] or [torch.get_default_device()]
        return next((device for device in devices if device.type != "cpu"), devices[0])

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(x.requires_grad for x in self.tensors())


SCOPE: ContextVar[Scope] = ContextVar("scope")
ACTIVE: ContextVar[Evaluator | None] = ContextVar("evaluator", default=None)
# While a jitted function runs on DTensors, this takes the function and arguments of each jitted call inside it.
ON_SHARDS: ContextVar[Callable[[Any, Any, Any], Any] | None] = ContextVar("on_shards", default=None)
LOCK = threading.RLock()  # tracing and torch.compile's stance use state that all threads share


@contextmanager
def evaluating(evaluator: Evaluator, scope: Scope) -> Iterator[None]:
    token, scope_token = ACTIVE.set(evaluator), SCOPE.set(scope)
    try:
        # torch's own scan hides its operator inside torch.compile, which must step aside.
        with LOCK, torch.compiler.set_stance("force_eager"), allow_compiled_functions_in_fx(), _TorchScans():
            yield
    finally:
        ACTIVE.reset(token)
        SCOPE.reset(scope_token)


class _TorchScans(TorchFunctionMode):
    """Sends the operator behind `torch._higher_order_ops.associative_scan` to ours."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not getattr(torch.ops.higher_order, "associative_scan", None):
            return func(*args, **(kwargs or {}))
        from tracekern.scans import associative_scan  # which imports this module

        combine, leaves, extra = args
        results = associative_scan(
            lambda left, right: pytree.tree_leaves(combine(*left, *right, *extra)), list(leaves), dim=0
        )
        # torch leaves it to its compiler to restore the structure of xs, which it has bound to the combine.
        structure = getattr(combine, "keywords", {}).get("spec")
        return results if structure is None else structure.unflatten(results)
