"""The Triton backend. CPU tensors go through Triton's interpreter."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import triton

from tracekern.backends.gpu import KernelBackend, Launcher, load_module
from tracekern.backends.triton import stages
from tracekern.backends.triton.emit import TritonWriter
from tracekern.backends.triton.interpreter import interpreted
from tracekern.lower.program import TileProgram
from tracekern.lowered import Launch, MachineCode
from tracekern.schedule.plan import Limits
from tracekern.torch_internals import load_cubin

_SCALAR_TYPES = {torch.int32: "i", torch.int64: "l", torch.float32: "f", torch.float64: "d"}
_NO_SCRATCH = (0, 0)  # Triton ends each kernel's parameters with two pointers of its own
_IS_3_6 = triton.__version__.startswith("3.6.")
_ENVIRONMENT = {"DISABLE_MMA_V5": "1"} if _IS_3_6 else {}  # it cannot reshape a factor for sm_100's matrix units


class TritonBackend(KernelBackend):
    name = "triton"
    toolchain = (triton.__version__,)
    environment_prefix = "TRITON_"
    compiles_in_threads = True
    limits = Limits(
        has_dot=True,
        copies_small_values=True,
        is_slow_across_warps=True,
        scans_only_whole_tiles=True,
        rearranges=True,
        outer_dims_ascend=_IS_3_6,
    )

    def why_not(self, device: torch.device) -> str | None:
        return None if device.type in ("cuda", "cpu") else f"it runs on CUDA and CPU tensors, not on {device.type}"

    def emit(self, program: TileProgram) -> str:
        return TritonWriter(program).module()

    def compile(self, launch: Launch, capability: int, folder: Path) -> MachineCode:
        return stages.machine_code(launch.name, load_module(launch.source), capability, folder)

    def toolchain_settings(self) -> AbstractContextManager[Any]:
        return patch.dict(os.environ, _ENVIRONMENT)

    def make_launchers(self, launches: Sequence[Launch], device: torch.device) -> Iterator[Launcher]:
        return map(interpreted, launches) if device.type == "cpu" else super().make_launchers(launches, device)

    def load(self, launch: Launch, code: MachineCode, device: torch.device, folder: Path) -> Launcher:
        (path := folder / "kernel.cubin").write_bytes(code.cubin)
        run, function = load_cubin(str(path), code.entry, code.shared_bytes, device)
        warps, shared_bytes, types = launch.plan.warps, code.shared_bytes, parameter_types(launch.program)

        def launcher(blocks: int, stream: int, *arguments: float) -> None:
            run(function, blocks, 1, 1, warps, shared_bytes, types, arguments + _NO_SCRATCH, stream)

        return launcher


def parameter_types(program: TileProgram) -> str:
    """As the launcher spells them."""
    scalars = "".join(_SCALAR_TYPES[scalar.value.dtype] for scalar in program.scalars)
    return "O" * len(program.pointers) + scalars + "O" * len(_NO_SCRATCH)


BACKEND = TritonBackend()
