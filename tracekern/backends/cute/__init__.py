"""The CuTe DSL backend."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import tvm_ffi  # noqa: F401  # launches need it, so its absence should show as "not installed"
from cutlass import AddressSpace, Int32, cute
from cutlass.cute.runtime import make_fake_stream, make_ptr

from tracekern.backends.cute.emit import CuteWriter
from tracekern.backends.gpu import KernelBackend, Launcher, load_module
from tracekern.lower.program import TileProgram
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
        module = load_module(launch.source)
        pointers = [make_ptr(dtype, 0, AddressSpace.gmem) for dtype in module.POINTEES]
        arguments = (Int32(0), make_fake_stream(), *pointers, *(dtype(0) for dtype in module.SCALARS))
        options += (module.OPTIONS, f"--gpu-arch sm_{capability}")
        return cute.compile(module.launch, *arguments, options=" ".join(options))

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
