"""Runs a lowered call at fixed sizes. All that doesn't change from call to call is worked out beforehand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from tracekern.backends import Runner
from tracekern.facts import Values, evaluate
from tracekern.fuse.kernel import Buffer
from tracekern.fuse.partition import Call
from tracekern.fuse.windows import View
from tracekern.graph import Shape
from tracekern.program import Launch, Lowered
from tracekern.schedule.plan import VECTOR_BYTES
from tracekern.torch_internals import current_raw_stream

Memory: TypeAlias = list[Any]  # a call's tensors, by slot
Step: TypeAlias = Callable[[Memory, Sequence[float]], None]


def make_runner(lowered: Lowered, values: Values, device: torch.device) -> Runner:
    binder = _Binder(lowered, values, device)
    outputs = {view.buffer for view in lowered.partition.outputs}
    written = {buffer for step in lowered.steps for buffer in step.writes}
    # An empty buffer has no kernel.
    steps = [
        binder.allocation(buffer) for buffer in binder.slots if buffer not in (*written, *lowered.partition.inputs)
    ]
    last_use = {buffer: step for step in lowered.steps for buffer in (*step.reads, *step.writes)}
    for step in lowered.steps:
        steps.append(binder.launch(step) if isinstance(step, Launch) else binder.call(step))
        done = [binder.slots[each] for each, user in last_use.items() if user is step and each in written - outputs]
        if done:
            steps.append(partial(_release, done))
    results = [binder.reader(view) for view in lowered.partition.outputs]
    blank = [None] * (len(binder.slots) - len(lowered.partition.inputs))

    def run(tensors: Sequence[torch.Tensor], floats: Sequence[float]) -> list[torch.Tensor]:
        memory = [*tensors, *blank]
        for step in steps:
            step(memory, floats)
        return [result(memory) for result in results]

    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return run

    def run_on_device(tensors: Sequence[torch.Tensor], floats: Sequence[float]) -> list[torch.Tensor]:
        with torch.cuda.device(device):
            return run(tensors, floats)

    return run_on_device


def _release(slots: list[int], memory: Memory, floats: Sequence[float]) -> None:
    for slot in slots:
        memory[slot] = None


class _Binder:
    def __init__(self, lowered: Lowered, values: Values, device: torch.device) -> None:
        self.lowered, self.values, self.device = lowered, values, device
        touched = (buffer for step in lowered.steps for buffer in (*step.reads, *step.writes))
        buffers = dict.fromkeys([*lowered.partition.inputs, *touched, *(v.buffer for v in lowered.partition.outputs)])
        self.slots = {buffer: slot for slot, buffer in enumerate(buffers)}
        self.allocated: set[Buffer] = set()  # a scatter updates what an earlier kernel wrote
        self.float_names = [symbol.name for symbol in lowered.floats]

    def _sizes(self, shape: Shape) -> tuple[int, ...]:
        return tuple(int(evaluate(size, self.values)) for size in shape)

    def _with_floats(self, floats: Sequence[float]) -> Values:
        return {**self.values, **dict(zip(self.float_names, floats))}

    def _allocator(self, buffer: Buffer) -> Callable[[], torch.Tensor]:
        shape, strides = self._sizes(buffer.shape), self._sizes(buffer.strides)
        return partial(torch.empty_strided, shape, strides, dtype=buffer.dtype, device=self.device)

    def allocation(self, buffer: Buffer) -> Step:
        slot, allocate = self.slots[buffer], self._allocator(buffer)
        return lambda memory, floats: memory.__setitem__(slot, allocate())

    def reader(self, view: View) -> Callable[[Memory], torch.Tensor]:
        slot = self.slots[view.buffer]
        if view == View.whole(view.buffer):
            return lambda memory: memory[slot]
        shape, strides, offset = self._sizes(view.shape), self._sizes(view.strides), evaluate(view.offset, self.values)
        return lambda memory: memory[slot].as_strided(shape, strides, memory[slot].storage_offset() + offset)

    def launch(self, step: Launch) -> Step:
        program, index = step.program, self.device.index
        launcher = self.lowered.backend.launcher(step, self.device)
        stream = partial(current_raw_stream, index) if self.device.type == "cuda" else int
        blocks = evaluate(program.blocks, self.values)
        written = [(self.slots[each], self._allocator(each)) for each in step.writes if each not in self.allocated]
        self.allocated.update(step.writes)
        pointed = [self.slots[pointer.buffer] for pointer in program.pointers if pointer.buffer not in program.scratch]
        scratch = [
            partial(
                torch.zeros if zeroed else torch.empty, self._sizes(each.shape), dtype=each.dtype, device=self.device
            )
            for each, zeroed in program.scratch.items()
        ]

        def scalars(values: Values) -> list[int | float]:
            return [
                (float if each.value.dtype.is_floating_point else int)(evaluate(each.expression, values))
                for each in program.scalars
            ]

        varies = any(not each.expression.free_symbols.isdisjoint(self.lowered.floats) for each in program.scalars)
        fixed = [] if varies else scalars(self.values)

        def run(memory: Memory, floats: Sequence[float]) -> None:
            for slot, allocate in written:
                memory[slot] = allocate()
            tensors = [memory[slot] for slot in pointed]
            if scratch:
                tensors += [allocate() for allocate in scratch]
            arguments = scalars(self._with_floats(floats)) if varies else fixed
            launcher(blocks, stream(), *map(torch.Tensor.data_ptr, tensors), *arguments)

        return run

    def call(self, step: Call) -> Step:
        function, readers = step.eqn.params["function"], [self.reader(view) for view in step.operands]
        written = [(self.slots[each], self._sizes(each.strides), self._allocator(each)) for each in step.writes]

        def run(memory: Memory, floats: Sequence[float]) -> None:
            operands = [read(memory) for read in readers]
            # The graph already holds autocast's casts.
            with torch.autocast(self.device.type, enabled=False):
                results = function(*operands, evaluate=lambda size: evaluate(size, self._with_floats(floats)))
            for (slot, strides, allocate), result in zip(written, results, strict=True):
                # Later kernels were compiled for the layout that tracing predicted.
                is_as_traced = result.stride() == strides and result.data_ptr() % VECTOR_BYTES == 0
                memory[slot] = result if is_as_traced and result.device == self.device else allocate().copy_(result)

        return run
