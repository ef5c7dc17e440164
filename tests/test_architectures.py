"""The conformance cases compile for GPUs that they are not run on, and fit them. This needs no GPU.

A few cases stand for all, unless pytest is given --all-architectures.
"""

import re
import subprocess

import pytest
import triton
from conftest import GPU_BACKENDS, require
from test_conformance import CASES, LONG_LAYOUTS, LONG_SCHEDULES, draw, jit, rotate, variants

REGISTERS = 65_536  # of a block, on all of these
SHARED_BYTES = {"sm_80": 163 << 10, "sm_89": 99 << 10, "sm_100": 227 << 10, "sm_120": 99 << 10}

# Long axes get the largest tiles.
SAMPLE = [
    ("ema", "long_inner_even", "split_large", "sm_80"),
    ("ema", "long_outer_even", "looped_large", "sm_89"),
    ("tile_matmul_bfloat16", "inner_even", "default", "sm_100"),
    ("softmax", "long_inner_even", "default", "sm_120"),
]


def variant(name, step):
    """Another layout and schedule for each architecture."""
    if CASES[name].long:
        return rotate(LONG_LAYOUTS, name, step), rotate(LONG_SCHEDULES, name[::-1], step)
    return rotate(variants(name), name, step)


def pytest_generate_tests(metafunc):
    runs = SAMPLE
    if metafunc.config.getoption("--all-architectures"):
        runs = [(name, *variant(name, step), arch) for name in CASES for step, arch in enumerate(SHARED_BYTES)]
    metafunc.parametrize(("name", "layout", "schedule", "arch"), runs)


def resources(cubin, folder):
    """Registers for each thread, and bytes of static shared memory."""
    (path := folder / "kernel.cubin").write_bytes(cubin)
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return map(int, re.search(r"REG:(\d+).*SHARED:(\d+)", usage).groups())


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_fits(name, layout, schedule, arch, backend, tmp_path):
    lowered = jit(name, require(backend), schedule).lower(*draw(name, layout))
    for kernel, code in zip(lowered.kernels, lowered.compile(arch=arch), strict=True):
        assert f".target {arch}" in code.ptx
        registers, static_bytes = resources(code.cubin, tmp_path)
        assert registers * kernel.plan.threads <= REGISTERS
        assert static_bytes + code.shared_bytes <= SHARED_BYTES[arch]
