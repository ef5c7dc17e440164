"""Runs a lowered call at fixed sizes, as a straight-line function in which all that stays the same is a constant."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import sympy
import torch

from tracekern.backends import Runner
from tracekern.facts import Values, evaluate
from tracekern.fuse.kernel import Buffer
from tracekern.fuse.partition import Call
from tracekern.fuse.windows import View
from tracekern.graph import Shape
from tracekern.lower.program import Scalar
from tracekern.lowered import Launch, Lowered
from tracekern.schedule.plan import VECTOR_BYTES
from tracekern.torch_internals import current_cuda_device, current_raw_stream, raw_allocator


def make_runner(lowered: Lowered, values: Values, device: torch.device) -> Runner:
    writer = _Writer(lowered, values, device)
    inputs, outputs = lowered.partition.inputs, lowered.partition.outputs
    writer.line(f"[{', '.join(map(writer.declare, inputs))}] = tensors")
    kept = {*inputs, *(view.buffer for view in outputs)}
    last_use = {buffer: step for step in lowered.steps for buffer in (*step.reads, *step.writes)}
    for step in lowered.steps:
        if isinstance(step, Launch):
            writer.launch(step)
        else:
            writer.call(step)
        writer.release(buffer for buffer, user in last_use.items() if user is step and buffer not in kept)
    writer.line(f"return [{', '.join(map(writer.view, outputs))}]")
    return writer.function()


@lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<frozen tracekern runner>", "exec")


def _on_device(device: torch.device, run: Runner, *arguments: Any) -> Sequence[torch.Tensor]:
    with torch.cuda.device(device):
        return run(*arguments)


class _Writer:
    """The source holds only names made here. Sizes are among its constants, so other sizes share its code."""

    def __init__(self, lowered: Lowered, values: Values, device: torch.device) -> None:
        self.lowered, self.values, self.device = lowered, values, device
        self.launchers = lowered.backend.launchers(lowered.kernels, device)
        self.lines = ["def run(tensors, floats):"]
        self.names: dict[Buffer, str] = {}
        self.constants: dict[str, Any] = {"empty": raw_allocator(device)}
        if device.type == "cuda":
            index, elsewhere = self.constant(device.index), self.constant(partial(_on_device, device))
            self.line(f"if {self.constant(current_cuda_device)}() != {index}:")
            self.line(f"    return {elsewhere}(run, tensors, floats)")
            self.line(f"stream = {self.constant(current_raw_stream)}({index})")
        else:
            self.line("stream = 0")

    def function(self) -> Runner:
        exec(_compiled("\n    ".join(self.lines)), self.constants)
        return self.constants["run"]

    def line(self, text: str) -> None:
        self.lines.append(text)

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def declare(self, buffer: Buffer) -> str:
        self.names[buffer] = f"buffer{len(self.names)}"
        return self.names[buffer]

    def release(self, buffers: Iterable[Buffer]) -> None:
        self.lines += [f"del {self.names[buffer]}" for buffer in buffers]

    def _sizes(self, shape: Shape) -> tuple[int, ...]:
        return sizes_of(shape, self.values)

    def tensor(self, buffer: Buffer) -> str:
        """Allocates a buffer where it is first named. A later kernel may update it, and an empty one has none."""
        if buffer not in self.names:
            layout = (self._sizes(buffer.shape), self._sizes(buffer.strides), buffer.dtype)
            self.line(f"{self.declare(buffer)} = empty({', '.join(map(self.constant, layout))})")
        return self.names[buffer]

    def view(self, view: View) -> str:
        name = self.tensor(view.buffer)
        if view == View.whole(view.buffer):
            return name
        shape, strides = self.constant(self._sizes(view.shape)), self.constant(self._sizes(view.strides))
        offset = self.constant(evaluate(view.offset, self.values))
        return f"{name}.as_strided({shape}, {strides}, {name}.storage_offset() + {offset})"

    def _evaluator(self) -> Callable[[sympy.Expr, Sequence[float]], Any]:
        values, names = self.values, [symbol.name for symbol in self.lowered.floats]
        return lambda expression, floats: evaluate(expression, {**values, **dict(zip(names, floats))})

    def _scalar(self, scalar: Scalar) -> str:
        kind, floats = float if scalar.value.dtype.is_floating_point else int, self.lowered.floats
        if scalar.expression.free_symbols.isdisjoint(floats):
            return self.constant(kind(evaluate(scalar.expression, self.values)))
        if scalar.expression in floats:
            return f"{kind.__name__}(floats[{floats.index(scalar.expression)}])"
        return f"{kind.__name__}({self.constant(partial(self._evaluator(), scalar.expression))}(floats))"

    def launch(self, step: Launch) -> None:
        program = step.program
        dirty = [board for board in program.boards if board not in self.names]  # any other has been cleared
        for buffer in (*step.reads, *step.writes):
            self.tensor(buffer)
        arguments = [self.constant(evaluate(program.blocks, self.values)), "stream"]
        arguments += [f"{self.tensor(pointer.buffer)}.data_ptr()" for pointer in program.pointers]
        arguments += map(self._scalar, program.scalars)
        self.lines += [f"{self.names[board]}.zero_()" for board in dirty]
        self.line(f"{self.constant(self.launchers[step])}({', '.join(arguments)})")
        self.release(program.scratch)

    def call(self, step: Call) -> None:
        function, evaluator, device = step.eqn.params["function"], self._evaluator(), self.device
        layouts = [(self._sizes(each.shape), self._sizes(each.strides), each.dtype) for each in step.writes]

        def as_traced(result: torch.Tensor, layout: Any) -> torch.Tensor:
            """Later kernels were compiled for the layout that tracing predicted."""
            if result.stride() == layout[1] and result.data_ptr() % VECTOR_BYTES == 0 and result.device == device:
                return result
            return raw_allocator(device)(*layout).copy_(result)

        def run(floats: Sequence[float], *operands: torch.Tensor) -> list[torch.Tensor]:
            # The graph already holds autocast's casts.
            with torch.autocast(device.type, enabled=False):
                results = function(*operands, evaluate=lambda size: evaluator(size, floats))
            return [as_traced(*pair) for pair in zip(results, layouts, strict=True)]

        operands = ", ".join(map(self.view, step.operands))
        self.line(f"[{', '.join(map(self.declare, step.writes))}] = {self.constant(run)}(floats, {operands})")


def sizes_of(shape: Shape, values: Values) -> tuple[int, ...]:
    return tuple(int(evaluate(size, values)) for size in shape)
