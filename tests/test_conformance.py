"""Every case on every backend, against the reference.

A GPU runs each case under every schedule. Without one, Triton's interpreter runs a rotating choice of them, which
both backends also compile to machine code.
"""

import zlib
from functools import cache

import cases_elements
import cases_segments
import cases_tiles
import pytest
import torch
from cases import CASES, Draw
from conftest import DEVICE, GPU_BACKENDS, require
from torch.utils._pytree import tree_leaves

import tracekern as tk
from tracekern.testing import Reference

CASES = CASES | cases_elements.CASES | cases_segments.CASES | cases_tiles.CASES
ON_GPU = DEVICE.type == "cuda"

# Shapes with the axis under test. Multiples of 16 take the vector path; no tile divides the odd sizes.
LAYOUTS = {
    "inner_odd": ((3, 37), -1),
    "outer_even": ((48, 16) if ON_GPU else (32, 16), 0),
    "outer_odd": ((37, 3), 0),
    "inner_even": ((4, 48), -1),
}
LONG_LAYOUTS = {
    "long_inner_odd": ((3, 40_009), -1),
    "long_outer_even": ((20_016, 48), 0),
    "long_outer_odd": ((20_011, 5), 0),
    "long_inner_even": ((4, 50_000), -1),
}
SCHEDULES = {
    "default": tk.Schedule(),
    "persistent": tk.Schedule("persistent"),
    "looped": tk.Schedule("looped", tile=8, prefetch=False),
    "looped_prefetch": tk.Schedule("looped", tile=16, prefetch=True),
    "split": tk.Schedule("split", tile=4, radix=2, lead=0),
    "split_lead": tk.Schedule("split", tile=8, radix=2, lead=3),
}
LONG_SCHEDULES = {
    "default": tk.Schedule(),
    "looped_large": tk.Schedule("looped"),
    "split_large": tk.Schedule("split"),
    "split_deep": tk.Schedule("split", tile=256, radix=2, lead=3),
}


def rotate(options, name, steps):
    """Depends on the name, not on its place in the table, so that a new case leaves the others' runs alone."""
    return list(options)[(zlib.crc32(name.encode()) + steps) % len(options)]


def variants(name):
    """The layouts and schedules that a case runs under on this machine."""
    case = CASES[name]
    if not case.folds:
        return [(layout, "default") for layout in ("inner_odd", "inner_even")[: 1 + ON_GPU]]
    chosen = [(rotate(LAYOUTS, name, step), schedule) for step, schedule in enumerate(SCHEDULES)]
    if not ON_GPU:
        return chosen if case.thorough else [rotate(chosen, name[::-1], 0)]
    if case.thorough:
        chosen = [(layout, schedule) for layout in LAYOUTS for schedule in SCHEDULES]
    if case.long:
        chosen += [(layout, schedule) for layout in LONG_LAYOUTS for schedule in LONG_SCHEDULES]
    return chosen


RUNS = [(name, *variant) for name in CASES for variant in variants(name)]


def draw(name, layout, device=DEVICE):
    if CASES[name].cpu_fn and not ON_GPU:
        pytest.skip("torch allows this op on CUDA tensors only")
    return CASES[name].draw(Draw(*(LAYOUTS | LONG_LAYOUTS)[layout], device))


def jit(name, backend, schedule="default"):
    return tk.jit(CASES[name].fn, backend=backend, schedule=(SCHEDULES | LONG_SCHEDULES)[schedule])


@cache
def reference(name, layout):
    case = CASES[name]
    return Reference(case.cpu_fn or case.fn, draw(name, layout, "cpu"), sequential=layout in LAYOUTS)


def bits(tree):
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return [x.new_empty(x.numel()).copy_(x.flatten()).view(torch.uint8).cpu().numpy().tobytes() for x in tensors]


def conform(name, layout, backend, schedule="default"):
    fn, args = jit(name, backend, schedule), draw(name, layout)
    before = bits(args)
    result = fn(*args)
    reference(name, layout).compare(result, backend)
    first = bits(result)
    assert bits(fn(*args)) == first, "a second call gave other bits"
    assert bits(args) == before, "an input was written to"


@pytest.mark.parametrize(("name", "layout"), dict.fromkeys((name, layout) for name, layout, _ in RUNS).keys())
def test_eager(name, layout):
    conform(name, layout, "eager")


@pytest.mark.parametrize(("name", "layout", "schedule"), RUNS)
def test_kernels(name, layout, schedule, kernel_backend):
    conform(name, layout, kernel_backend, schedule)


@pytest.mark.skipif(ON_GPU, reason="test_kernels compiles these for the GPU that is here")
@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize(("name", "layout", "schedule"), [] if ON_GPU else RUNS)
def test_compiles_without_a_gpu(name, layout, schedule, backend):
    lowered = jit(name, require(backend), schedule).lower(*draw(name, layout))
    lowered.compile(arch="sm_90")
    assert bool(lowered.source.strip()) or not lowered.kernels


@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.kernels])
def test_fuses(name, backend):
    case, fn = CASES[name], jit(name, require(backend))
    for layout in ("inner_odd", "outer_odd"):
        lowered = fn.lower(*draw(name, layout))
        assert len(lowered.kernels) == case.kernels, lowered
        assert len(lowered.calls) == len(case.calls), lowered
        assert all(op in call.label for op, call in zip(case.calls, lowered.calls)), lowered
        if case.kernels == 1 and not case.calls:
            assert not lowered.intermediates, lowered


@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize("schedule", [name for name, schedule in SCHEDULES.items() if schedule.kind])
@pytest.mark.parametrize("name", ["modular", "reduce_modular"])
def test_forced_schedule_is_used(name, schedule, backend):
    fn = jit(name, require(backend), schedule)
    for layout in LAYOUTS:
        assert [kernel.plan.kind for kernel in fn.lower(*draw(name, layout)).kernels] == [SCHEDULES[schedule].kind]
