"""What a GPU backend provides, and all that the two share."""

from __future__ import annotations

import hashlib
import linecache
import os
import sys
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import sympy
import torch

from tracekern import disk
from tracekern.backends import Runner
from tracekern.errors import BackendError, UnsupportedError
from tracekern.facts import Facts, Values
from tracekern.fuse.partition import misalignment
from tracekern.graph import Graph
from tracekern.lower.program import TileProgram
from tracekern.lowered import Launch, Lowered, MachineCode, build
from tracekern.runner import make_runner
from tracekern.schedule.plan import VECTOR_BYTES, Limits
from tracekern.schedule.planning import Planning
from tracekern.tuning.tuner import Tuner

if TYPE_CHECKING:
    from tracekern.trace import Trace

# Takes the count of blocks, the stream, the pointers' addresses and the scalars.
type Launcher = Callable[..., None]

_MOST_PROGRAMS = 64  # kept for one graph
_MOST_THREADS = 8
_TOOLCHAINS = threading.RLock()  # both keep global state while they compile


class KernelBackend(ABC):
    name: str
    differentiable = False
    limits = Limits()
    toolchain: tuple[str, ...]  # all that machine code depends on besides source, architecture and environment
    environment_prefix: str  # of the toolchain's own variables
    compiles_in_threads = False  # whether its toolchain can, and lets go of the GIL

    def __init__(self) -> None:
        self._programs: WeakKeyDictionary[Graph, list[tuple[object, Facts, Lowered]]] = WeakKeyDictionary()
        self._launchers: dict[tuple[str, torch.device], Launcher] = {}

    @abstractmethod
    def why_not(self, device: torch.device) -> str | None: ...

    @abstractmethod
    def emit(self, program: TileProgram) -> str:
        """A module's source. It alone decides the machine code."""

    @abstractmethod
    def compile(self, launch: Launch, capability: int, folder: Path) -> MachineCode:
        """For a compute capability such as 90, with an empty folder to work in. Needs no GPU."""

    @abstractmethod
    def load(self, launch: Launch, code: MachineCode, device: torch.device, folder: Path) -> Launcher: ...

    def machine_code(self, launch: Launch, capability: int) -> MachineCode:
        """From the disk, or else compiled and left there."""
        settings = sorted(
            each
            for each in os.environ.items()
            if each[0].startswith(self.environment_prefix) and "CACHE" not in each[0]
        )
        key = (self.toolchain, settings, capability, launch.name, launch.source)
        if fields := disk.read(self.name, key):
            return MachineCode(*fields)
        with tempfile.TemporaryDirectory() as folder:
            code = self.compile(launch, capability, Path(folder))
        disk.write(self.name, key, astuple(code))
        return code

    def machine_codes(self, launches: Sequence[Launch], capability: int) -> list[MachineCode]:
        jobs: list[Callable[[], MachineCode]] = [partial(self.machine_code, each, capability) for each in launches]
        codes = []
        with _TOOLCHAINS, self.toolchain_settings(), ThreadPoolExecutor(_MOST_THREADS) as threads:
            if self.compiles_in_threads and len(jobs) > 1:
                jobs = [threads.submit(job).result for job in jobs]
            try:
                for launch, job in zip(launches, jobs):
                    with self.explaining(launch):
                        codes.append(job())
            finally:
                threads.shutdown(cancel_futures=True)
        return codes

    def toolchain_settings(self) -> AbstractContextManager[Any]:
        """Global ones, which hold while a call's kernels compile."""
        return nullcontext()

    def make_launchers(self, launches: Sequence[Launch], device: torch.device) -> Iterator[Launcher]:
        gpu: Any = torch.cuda.get_device_properties(device)
        for launch, code in zip(launches, self.machine_codes(launches, 10 * gpu.major + gpu.minor)):
            check_shared_memory(launch, code, gpu.shared_memory_per_block_optin)
            with self.explaining(launch), torch.cuda.device(device), tempfile.TemporaryDirectory() as folder:
                launcher = self.load(launch, code, device, Path(folder))
            yield launcher

    def lower(
        self, trace: Trace, sizes: Mapping[sympy.Symbol, int], tensors: Sequence[torch.Tensor], planning: Planning
    ) -> Lowered:
        values = _values(sizes, tensors)
        lowered = self._by_rule(trace, values, planning)
        return Tuner(lowered, values, trace.device).lowered() if planning.autotune else lowered

    def bind(
        self, trace: Trace, sizes: Mapping[sympy.Symbol, int], tensors: Sequence[torch.Tensor], planning: Planning
    ) -> Runner:
        values = _values(sizes, tensors)
        arguments = self._by_rule(trace, values, planning), values, trace.device
        return Tuner(*arguments).runner() if planning.autotune else make_runner(*arguments)

    def planned(
        self, trace: Trace, sizes: Mapping[sympy.Symbol, int], tensors: Sequence[torch.Tensor], planning: Planning
    ) -> tuple[Lowered, Facts]:
        """Without tuning, and with a way to ask more about these sizes."""
        values = _values(sizes, tensors)
        return self._by_rule(trace, values, planning), Facts(values)

    def _by_rule(self, trace: Trace, values: Values, planning: Planning) -> Lowered:
        limits, device = self.limits, trace.device
        if device.type == "cuda" and torch.cuda.is_available():
            limits = replace(limits, multiprocessors=torch.cuda.get_device_properties(device).multi_processor_count)
        programs = self._programs.setdefault(trace.graph, [])
        wanted = limits, planning.schedule, planning.saves, planning.resumes
        for key, facts, lowered in reversed(programs):
            if key == wanted and facts.hold_for(values):
                return lowered
        facts = Facts(values)
        lowered = build(trace.graph, self, facts, limits, planning)
        programs.append((wanted, facts, lowered))
        del programs[:-_MOST_PROGRAMS]
        return lowered

    def launchers(self, launches: Sequence[Launch], device: torch.device) -> dict[Launch, Launcher]:
        if new := [launch for launch in launches if (launch.source, device) not in self._launchers]:
            with _TOOLCHAINS:
                self._launchers |= {(x.source, device): made for x, made in zip(new, self.make_launchers(new, device))}
        return {launch: self._launchers[launch.source, device] for launch in launches}

    @contextmanager
    def explaining(self, launch: Launch) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip()[-500:]}"
            raise BackendError(
                f"the {self.name!r} toolchain failed on kernel {launch.name} ({launch.plan}). "
                f"`.lower(...).source` shows the kernel. {cause}"
            ) from error


def check_shared_memory(launch: Launch, code: MachineCode, available: int) -> None:
    if code.shared_bytes > available:
        raise UnsupportedError(
            f"kernel {launch.name} ({launch.plan}) needs {code.shared_bytes} bytes of shared memory, and this GPU has "
            f"{available}: pin a smaller `tile` or `width`, or `kind='looped'` if it is split, "
            f"as in schedule={{{launch.name!r}: tk.Schedule(tile=...)}}"
        )


def _values(sizes: Mapping[sympy.Symbol, int], tensors: Sequence[torch.Tensor]) -> dict[str, int]:
    addresses = {misalignment(n).name: tensor.data_ptr() % VECTOR_BYTES for n, tensor in enumerate(tensors)}
    return {symbol.name: size for symbol, size in sizes.items()} | addresses


def load_module(source: str, **replacements: Any) -> ModuleType:
    """Both toolchains read a kernel's source, which `linecache` serves without a file."""
    name = f"tracekern_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = filename = f"{name}.py"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    vars(module).update(replacements)
    return module
