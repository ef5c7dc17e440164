"""The CuTe DSL backend."""

import platform
import re
import shlex
import threading
from pathlib import Path

import cutlass
import torch
import tvm_ffi
from cutlass import AddressSpace, Int32, cute, runtime
from cutlass.cute.runtime import make_fake_stream, make_ptr

from tracekern.backends.cute.emit import CuteWriter
from tracekern.backends.gpu import KernelBackend, Launcher, load_module
from tracekern.lower.program import TileProgram
from tracekern.lowered import Launch, MachineCode
from tracekern.schedule.plan import Limits

_FIRST_CALL = threading.Lock()


def with_first_call_alone(function: Launcher) -> Launcher:
    """If threads race to a kernel's first call, the DSL's runtime never frees a lock that each later one spins on."""
    run: Launcher

    def first(*arguments: float) -> None:
        nonlocal run
        with _FIRST_CALL:
            function(*arguments)
        run = function

    run = first
    return lambda *arguments: run(*arguments)


class CuteBackend(KernelBackend):
    name = "cute"
    # The host's half of a kernel is built for this CPU.
    toolchain = (
        *(cutlass.__version__, str(cutlass.CUDA_VERSION), tvm_ffi.__version__),
        *(platform.machine(), torch.backends.cpu.get_cpu_capability()),
    )
    environment_prefix = "CUTE_DSL_"
    limits = Limits(has_prefixes=True)

    def why_not(self, device: torch.device) -> str | None:
        if device.type == "cuda":
            return None
        return f"it runs on CUDA tensors, not on {device.type}; `.lower(...).compile()` works anywhere"

    def emit(self, program: TileProgram) -> str:
        return CuteWriter(program).module()

    def compile(self, launch: Launch, capability: int, folder: Path) -> MachineCode:
        module = load_module(launch.source)
        pointers = [make_ptr(dtype, 0, AddressSpace.gmem) for dtype in module.POINTEES]
        arguments = (Int32(0), make_fake_stream(), *pointers, *(dtype(0) for dtype in module.SCALARS))
        kept = f"--keep-ptx --keep-cubin --dump-dir {shlex.quote(str(folder))}"
        options = f"{module.OPTIONS} --gpu-arch sm_{capability} {kept}"
        # The DSL's own engine would go unused: every kernel is loaded from its object file.
        compiled = cute.compile(module.launch, *arguments, options=options, no_jit_engine=True)
        compiled.export_to_c(str(folder / "host.o"), module.__name__)
        ptx, cubin, host_code = (next(folder.glob(f"*.{kind}")).read_bytes() for kind in ("ptx", "cubin", "o"))
        shared_bytes = int(re.findall(r"smem=(\d+)", launch.source)[-1])
        return MachineCode(launch.name, ptx.decode(), cubin, shared_bytes, module.__name__, host_code)

    def load(self, launch: Launch, code: MachineCode, device: torch.device, folder: Path) -> Launcher:
        (path := folder / "host.o").write_bytes(code.host_code)
        return with_first_call_alone(runtime.load_module(str(path), enable_tvm_ffi=True)[code.entry])


BACKEND = CuteBackend()
