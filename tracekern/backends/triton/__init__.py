"""The Triton backend. CPU tensors go through Triton's interpreter."""

from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tracekern.backends.gpu import KernelBackend, Launcher, load_module
from tracekern.backends.triton.emit import TritonWriter
from tracekern.backends.triton.interpreter import interpreted
from tracekern.lower.program import TileProgram
from tracekern.program import Launch
from tracekern.schedule.plan import WARP, Limits


class TritonBackend(KernelBackend):
    name = "triton"
    limits = Limits(has_dot=True, copies_small_values=True, outer_dims_ascend=triton.__version__.startswith("3.6."))

    def why_not(self, device: torch.device) -> str | None:
        return None if device.type in ("cuda", "cpu") else f"it runs on CUDA and CPU tensors, not on {device.type}"

    def emit(self, program: TileProgram) -> str:
        return TritonWriter(program).module()

    def _compile(self, launch: Launch, capability: int) -> Any:
        module = load_module(launch.source)
        names = module.KERNEL.arg_names
        divisors = {(names.index(name),): [["tt.divisibility", divisor]] for name, divisor in module.DIVISORS.items()}
        source = ASTSource(module.KERNEL, module.SIGNATURE, attrs=divisors)
        return triton.compile(source, target=GPUTarget("cuda", capability, WARP), options=module.OPTIONS)

    def machine_code(self, launch: Launch, capability: int) -> tuple[str, bytes]:
        compiled = self._compile(launch, capability)
        return compiled.asm["ptx"], compiled.asm["cubin"]

    def load(self, launch: Launch, device: torch.device) -> Launcher:
        if device.type == "cpu":
            return interpreted(launch)
        major, minor = torch.cuda.get_device_capability(device)
        kernel = self._compile(launch, 10 * major + minor)
        with torch.cuda.device(device):
            run = kernel.run  # loads the binary
        function, metadata = kernel.function, kernel.packed_metadata

        def launcher(blocks: int, stream: int, *arguments: float) -> None:
            run(blocks, 1, 1, stream, function, metadata, None, None, None, *arguments)

        self.binaries.append(kernel)
        return launcher


BACKEND = TritonBackend()
