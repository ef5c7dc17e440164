"""What tracing leaves behind."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import fx

from tracekern.errors import explained
from tracekern.graph import Graph
from tracekern.torch_internals import disable_autocast, disable_current_modes, expression, pytree, suspend_transforms
from tracekern.trace.floats import python_floats
from tracekern.trace.overlaps import Window, Write
from tracekern.trace.refusals import Requirement
from tracekern.trace.results import Results
from tracekern.trace.symbols import Symbols


@dataclass(eq=False)
class Trace:
    """A function, for every call with the same static values and layouts whose sizes pass its guards."""

    name: str
    module: fx.GraphModule  # functional ATen ops and folds; takes tensors, then floats
    device: torch.device
    symbols: Symbols
    tensors: Sequence[int]  # which of a call's tensors the module takes
    constants: Sequence[torch.Tensor]  # made by the function, and taken after those
    floats: Sequence[int]  # which of a call's floats it takes
    pinned: dict[int, str]  # the repr of each float on whose value it depends
    results: Results
    output_devices: Sequence[torch.device]  # where PyTorch would leave each output
    differentiable: Sequence[bool]  # whether each output requires a gradient
    hidden_gradient: str | None  # the user's line whose own rule for gradients the module lacks
    traced_floats: Sequence[float]
    writes: Sequence[Write]
    bounded: Sequence[tuple[sympy.Expr, Requirement]]  # run-time floats of which an op refuses some values
    derived: dict[Any, Any] = field(default_factory=dict, repr=False)  # what is compiled from it, such as a backward
    _guard_count: int = field(default=-1, init=False)
    _guards: Callable[..., list[Any]] = field(init=False, repr=False)

    @cached_property
    def graph(self) -> Graph:
        # These import this package. The first two register how our own ops run in PyTorch, and how tiles translate.
        from tracekern.ref import eager  # noqa: F401
        from tracekern.tiles import rules  # noqa: F401
        from tracekern.translate import translate

        with (
            disable_current_modes(),
            suspend_transforms(),
            disable_autocast(),
            torch.inference_mode(False),
            torch.no_grad(),
            python_floats(self.symbols.env),
        ):
            return translate(self.module, name=self.name)

    def admits(self, ints: Sequence[int], floats: Sequence[float]) -> bool:
        """Whether the trace, and its graph if that has been built, hold for these values."""
        if self._guard_count != (count := len(self.symbols.env.guards) + len(self.symbols.env.replacements)):
            self.pinned |= {i: repr(self.traced_floats[i]) for i in self.symbols.guarded_floats()}
            self._guard_count, self._guards = count, self.symbols.evaluator(self.symbols.guards())
        if any(repr(floats[position]) != value for position, value in self.pinned.items()):
            return False
        try:
            return all(self._guards(ints, floats))
        except ZeroDivisionError:  # an earlier guard, which rules that out, has failed
            return False

    @cached_property
    def _bounded_values(self) -> Callable[..., list[Any]]:
        return self.symbols.evaluator([expression for expression, _ in self.bounded])

    def check_floats(self, ints: Sequence[int], floats: Sequence[float]) -> None:
        try:
            numbers = self._bounded_values(ints, floats)
        except ArithmeticError as error:
            raise explained(error)  # noqa: B904
        for (_, requirement), number in zip(self.bounded, numbers):
            requirement.check(number)

    @cached_property
    def _windows(self) -> Callable[..., list[Any]]:
        windows = (sympy.Tuple(*window) for write in self.writes for window in write.windows)
        return self.symbols.evaluator([window.xreplace(self.symbols.tile_sizes) for window in windows])

    def check_writes(self, ints: Sequence[int]) -> None:
        windows = iter(self._windows(ints, self.traced_floats) if self.writes else ())
        for write in self.writes:
            write.check(*(Window(*next(windows)) for _ in write.windows))

    @cached_property
    def outputs(self) -> list[torch.Tensor]:
        """Fake ones."""
        return [node.meta["val"] for node in pytree.tree_leaves(self.module.graph.output_node().args)]

    def empty_outputs(self, ints: Sequence[int]) -> list[torch.Tensor]:
        shapes = [self._evaluated(x.shape, ints) for x in self.outputs]
        return [torch.empty(shape, dtype=x.dtype, device=self.device) for x, shape in zip(self.outputs, shapes)]

    def input_strides(self, ints: Sequence[int]) -> list[list[int]]:
        inputs = [node.meta["val"] for node in self.module.graph.find_nodes(op="placeholder")]
        return [self._evaluated(x.stride(), ints) for x in inputs if isinstance(x, torch.Tensor)]

    def _evaluated(self, sizes: Sequence[Any], ints: Sequence[int]) -> list[int]:
        expressions = [size if isinstance(size, int) else expression(size) for size in sizes]
        return self.symbols.evaluator(expressions)(ints, self.traced_floats)

    def sizes(self, ints: Sequence[int]) -> dict[sympy.Symbol, int]:
        return dict(zip(self.symbols.ints, ints))
