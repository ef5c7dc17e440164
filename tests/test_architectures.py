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
    ("modular_reverse", "long_inner_even", "split_large", "sm_80"),
    ("mingru", "long_outer_even", "looped_large", "sm_89"),
    ("tile_matmul_bfloat16", "inner_even", "default", "sm_100"),
    ("cummax", "long_outer_odd", "default", "sm_120"),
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
    lowered, asked = jit(name, require(backend), schedule).lower(*draw(name, layout)), []
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = lambda metadata, **_: asked.append(metadata["shared"])
        codes = lowered.compile(arch=arch)
    asked += map(int, re.findall(r"smem=(\d+)", lowered.source))
    for kernel, code, at_launch in zip(lowered.kernels, codes, asked, strict=True):
        assert f".target {arch}" in code.ptx
        registers, static = resources(code.cubin, tmp_path)
        assert registers * kernel.plan.threads <= REGISTERS
        assert static + at_launch <= SHARED_BYTES[arch]
