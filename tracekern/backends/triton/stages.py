"""Takes a kernel through Triton's stages, with repairs between them.

`triton.compile` offers no way in between. It also hashes all of Triton for a cache that is not wanted here, which
takes longer than most kernels do.
"""

import re
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from tracekern.backends.triton import repairs
from tracekern.lowered import MachineCode
from tracekern.schedule.plan import MOST_REGISTERS, REGISTERS, WARP

_FALLBACK_REGISTERS = 32
_PARSING = threading.Lock()  # `ast.parse` can fail before Python 3.12.2 if two threads are in it


def machine_code(name: str, module: ModuleType, capability: int, folder: Path) -> MachineCode:
    stages, warps = _Stages(module, capability, folder), module.OPTIONS["num_warps"]
    ttir = stages.edited(stages.run("ttir", stages.parsed()), repairs.without_hints_on_scalars)
    ttgir = stages.edited(stages.run("ttgir", ttir), lambda text: repairs.with_folds_in_safe_layouts(text, warps))
    text = str(ttgir)  # the next stage changes it in place
    ptx = stages.ptx(ttgir)
    if (widened := repairs.with_bytes_moved_as_words(text, ptx)) != text:
        ptx = stages.ptx(stages.read(widened))
    cubin = stages.run("cubin", ptx)
    if "maxnreg" not in module.OPTIONS and _is_starved(cubin, folder):
        registers = min(MOST_REGISTERS, REGISTERS // (warps * WARP))
        ptx = re.sub(r"\.reqntid.*", rf"\g<0>\n.maxnreg {registers}", ptx)
        cubin = stages.run("cubin", ptx)
    if stages.metadata["global_scratch_size"] or stages.metadata["profile_scratch_size"]:
        raise NotImplementedError("the kernel needs Triton's scratch memory, as under its instrumentation")
    return MachineCode(name, ptx, cubin, stages.metadata["shared"], stages.metadata["name"])


def _is_starved(cubin: bytes, folder: Path) -> bool:
    """Given no count of registers and a kernel that must spill, ptxas may take the fewest and spill nearly all."""
    (path := folder / "kernel.cubin").write_bytes(cubin)
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path], text=True)
    ((registers, stack_bytes),) = re.findall(r"REG:(\d+) STACK:(\d+)", usage)
    return int(registers) <= _FALLBACK_REGISTERS and int(stack_bytes) > 4 * _FALLBACK_REGISTERS


class _Stages:
    def __init__(self, module: ModuleType, capability: int, folder: Path) -> None:
        names, self._path = module.KERNEL.arg_names, folder / "edited.mlir"
        divisors = {(names.index(name),): [["tt.divisibility", divisor]] for name, divisor in module.DIVISORS.items()}
        self._source = ASTSource(module.KERNEL, module.SIGNATURE, attrs=divisors)
        self._backend = make_backend(GPUTarget("cuda", capability, WARP))
        self._options = self._backend.parse_options(dict(module.OPTIONS))
        self.metadata: dict[str, Any] = dict(vars(self._options))
        self._stages: dict[str, Callable[..., Any]] = {}
        self._backend.add_stages(self._stages, self._options, self._source.language)
        self._context = ir.context()
        ir.load_dialects(self._context)
        self._backend.load_dialects(self._context)

    def parsed(self) -> Any:
        backend, options = self._backend, self._options
        hooks = backend.get_codegen_implementation(options), backend.get_module_map()
        with _PARSING:
            return self._source.make_ir(backend.target, options, *hooks, self._context)

    def run(self, stage: str, code: Any) -> Any:
        return self._stages[stage](code, self.metadata)

    def ptx(self, ttgir: Any) -> str:
        return self.run("ptx", repairs.without_promises_on_vectors(self.run("llir", ttgir)))

    def read(self, text: str) -> Any:
        self._path.write_text(text)
        code = ir.parse_mlir_module(str(self._path), self._context)
        code.context = self._context
        return code

    def edited(self, code: Any, edit: Callable[[str], str]) -> Any:
        text = str(code)
        return code if (repaired := edit(text)) == text else self.read(repaired)
