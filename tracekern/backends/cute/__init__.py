"""The CuTe DSL backend."""

import tempfile
from pathlib import Path
from typing import Any

import cutlass
import torch
import tvm_ffi  # noqa: F401  # launches need it, so its absence should show as "not installed"
from cutlass import cute
from cutlass.cute.runtime import make_fake_stream, make_ptr

from tracekern.backends.cute.emit import CuteWriter, type_name
from tracekern.backends.gpu import KernelBackend, Launcher, load_module
from tracekern.lower.program import TileProgram, lets
from tracekern.program import Launch


class CuteBackend(KernelBackend):
    name = "cute"

    def why_not(self, device: torch.device) -> str | None:
        if device.type == "cuda":
            return None
        return f"it runs on CUDA tensors, not on {device.type}; `.lower(...).compile()` works anywhere"

    def emit(self, program: TileProgram) -> str:
        return CuteWriter(program).module()

    def _compile(self, launch: Launch, capability: int, *options: str) -> Any:
        program = launch.program
        pointers = [
            make_ptr(getattr(cutlass, type_name(each.value.dtype)), 0, cute.AddressSpace.gmem)
            for each in program.pointers
        ]
        scalars = [getattr(cutlass, type_name(each.value.dtype))(0) for each in program.scalars]
        options += ("--enable-tvm-ffi", f"--gpu-arch sm_{capability}")
        options += ("--enable-assertions",) * any(let.op == "check" for let in lets(program.body))
        arguments = (cutlass.Int32(0), make_fake_stream(), *pointers, *scalars)
        return cute.compile(load_module(launch.source).launch, *arguments, options=" ".join(options))

    def machine_code(self, launch: Launch, capability: int) -> tuple[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            self._compile(launch, capability, "--keep-ptx", "--keep-cubin", f"--dump-dir {folder}")
            return next(Path(folder).glob("*.ptx")).read_text(), next(Path(folder).glob("*.cubin")).read_bytes()

    def load(self, launch: Launch, device: torch.device) -> Launcher:
        major, minor = torch.cuda.get_device_capability(device)
        with torch.cuda.device(device):
            compiled = self._compile(launch, 10 * major + minor)
        self.binaries.append(compiled)
        # The DSL's own call converts each pointer in Python. The function beneath it takes plain addresses.
        return compiled.__tvm_ffi_object__()


BACKEND = CuteBackend()
