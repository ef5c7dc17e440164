"""A compiled call: its steps, and the account of them that `.lower()` gives."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import sympy

from tracekern.errors import ArgumentError
from tracekern.facts import Facts
from tracekern.fuse.checkpoints import resuming, saving
from tracekern.fuse.kernel import Buffer, Kernel
from tracekern.fuse.partition import Call, Partition, partition
from tracekern.graph import Graph
from tracekern.lower import lower
from tracekern.lower.program import TileProgram
from tracekern.schedule.checkpoints import planned
from tracekern.schedule.options import Schedule
from tracekern.schedule.plan import Limits, Plan
from tracekern.schedule.planning import Planning

if TYPE_CHECKING:
    from tracekern.backends.gpu import KernelBackend


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel of a call."""

    name: str
    plan: Plan
    source: str
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    program: TileProgram
    kernel: Kernel
    schedule: Schedule  # what the plan was made from

    @classmethod
    def of(
        cls,
        kernel: Kernel,
        name: str,
        backend: KernelBackend,
        facts: Facts,
        limits: Limits,
        options: Schedule,
        next_boards: Sequence[Buffer],
    ) -> Launch:
        program = lower(*planned(kernel, facts, limits, options), facts, name, next_boards)
        reads, writes = tuple(kernel.reads), tuple(kernel.writes)
        return cls(name, program.plan, backend.emit(program), reads, writes, program, kernel, options)

    def __repr__(self) -> str:
        return f"kernel {self.name}: {self.plan}"


@dataclass(frozen=True)
class MachineCode:
    name: str
    ptx: str
    cubin: bytes
    shared_bytes: int  # that a launch asks for
    entry: str  # the symbol to call
    host_code: bytes = b""  # an object file that holds the cubin and launches it, where the toolchain makes one

    def __repr__(self) -> str:
        return f"{self.name}: {len(self.cubin)} bytes of machine code"


@dataclass(frozen=True, eq=False)
class Lowered:
    name: str
    backend: KernelBackend
    limits: Limits
    floats: tuple[sympy.Symbol, ...]
    partition: Partition
    steps: tuple[Launch | Call, ...]

    @property
    def kernels(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def schedules(self) -> dict[str, Schedule]:
        """What to pass as `schedule=` to get these plans again."""
        return {kernel.name: kernel.schedule for kernel in self.kernels}

    @property
    def calls(self) -> list[Call]:
        """The steps that run through PyTorch."""
        return [step for step in self.steps if isinstance(step, Call)]

    @property
    def intermediates(self) -> list[Buffer]:
        outputs = {view.buffer for view in self.partition.outputs}
        return list(dict.fromkeys(buffer for step in self.steps for buffer in step.writes if buffer not in outputs))

    @property
    def source(self) -> str:
        """The generated module of each kernel, in launch order."""
        return "\n\n".join(kernel.source for kernel in self.kernels)

    def compile(self, arch: str = "sm_90") -> list[MachineCode]:
        """Compiles every kernel for an architecture. Needs no GPU."""
        match = re.fullmatch(r"sm_(\d{2,3})a?", str(arch))
        if match is None or int(match[1]) < 80:
            raise ArgumentError(f'arch is "sm_80" or later, such as "sm_90", not {arch!r}')
        return self.backend.machine_codes(self.kernels, int(match[1]))

    def __str__(self) -> str:
        kernels, calls = len(self.kernels), len(self.calls)
        through_torch = f", {calls} step{'s' * (calls > 1)} through PyTorch" if calls else ""
        lines = [f"{self.name} on {self.backend.name}: {kernels} kernel{'s' * (kernels != 1)}{through_torch}"]
        for number, step in enumerate(self.steps, 1):
            reads, writes = (", ".join(buffer.name for buffer in each) for each in (step.reads, step.writes))
            what = repr(step) if isinstance(step, Launch) else f"PyTorch: {step.label}"
            lines += [f"  {number}. {what}", f"     reads {reads or 'nothing'}; writes {writes}"]
            reasons = self.partition.reasons
            lines += [f"     cut at {buffer.name}: {reasons[buffer]}" for buffer in step.writes if buffer in reasons]
        return "\n".join(lines)

    __repr__ = __str__


def build(graph: Graph, backend: KernelBackend, facts: Facts, limits: Limits, planning: Planning) -> Lowered:
    parts = partition(graph, facts)
    parts = saving(parts, planning.saves, facts) if planning.saves else parts
    parts = resuming(parts, planning.resumes, facts) if planning.resumes else parts
    kernels = [step for step in parts.steps if isinstance(step, Kernel)]

    def launch(kernel: Kernel, following: Launch | Call | None) -> Launch:
        name = graph.name if len(kernels) == 1 else f"{graph.name}_{kernels.index(kernel) + 1}"
        boards = following.program.boards if isinstance(following, Launch) else []
        return Launch.of(kernel, name, backend, facts, limits, planning.schedule_for(name), boards)

    steps: list[Launch | Call] = []
    for step in reversed(parts.steps):
        steps.insert(0, launch(step, next(iter(steps), None)) if isinstance(step, Kernel) else step)
    return Lowered(graph.name, backend, limits, graph.floats, parts, tuple(steps))
