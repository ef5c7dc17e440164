"""The registry of backends. A GPU toolchain is imported only when its backend is first asked for."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Protocol

import sympy
import torch

from tracekern.errors import BackendError
from tracekern.schedule.planning import Planning

if TYPE_CHECKING:
    from tracekern.trace import Trace

# Takes the graph's inputs and its run-time floats, and returns its outputs.
type Runner = Callable[[Sequence[torch.Tensor], Sequence[float]], Sequence[torch.Tensor]]


class Backend(Protocol):
    """Runs traces. `ref` is not one of these: it runs the function itself."""

    name: str
    differentiable: bool

    def why_not(self, device: torch.device) -> str | None:
        """The reason that this backend cannot run on `device`, if there is one."""

    def bind(
        self, trace: Trace, sizes: Mapping[sympy.Symbol, int], tensors: Sequence[torch.Tensor], planning: Planning
    ) -> Runner:
        """A runner for inputs with the sizes, strides, device and address modulo 16 that `tensors` have."""


_MODULES = {"triton": "tracekern.backends.triton", "cute": "tracekern.backends.cute", "eager": "tracekern.ref.eager"}
_REMEDIES = {"triton": "install triton", "cute": "install tracekern with its `cute` extra"}
NAMES = (*_MODULES, "ref")


def check_name(name: str) -> None:
    if name not in NAMES:
        raise BackendError(f"unknown backend {name!r}: choose from {', '.join(map(repr, NAMES))}")


@cache
def get(name: str) -> Backend:
    check_name(name)
    try:
        return importlib.import_module(_MODULES[name]).BACKEND
    except ImportError as error:
        raise BackendError(f"the {name!r} backend is not installed ({error}): {_REMEDIES[name]}") from error
