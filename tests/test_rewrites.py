"""Folds that the fuser splits into several: partial totals after a scan, and chunks of a large combine."""

import pytest
import torch
from cases import PRIME, affine, modular
from conftest import GPU_BACKENDS, require

import tracekern as tk
from benchmarks.workloads import WORKLOADS
from tracekern.fuse import chunks, combines, partials


def integers(device, *shape, high=5):
    return torch.randint(1, high, shape, generator=torch.Generator().manual_seed(0), dtype=torch.int32).to(device)


def assert_exact(jitted, *args):
    torch.testing.assert_close(jitted(*args), jitted(*args, backend="eager"), rtol=0, atol=0)


@pytest.fixture
def small_blocks(monkeypatch):
    for name, value in {"SMALLEST_SPLIT": 0, "LONGEST_WHOLE": 2, "NARROWEST": 2, "WIDEST": 4}.items():
        monkeypatch.setattr(partials, name, value)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(combines, "BULKY_COST", 8)
    monkeypatch.setattr(chunks, "CHUNK", 4)
    monkeypatch.setattr(chunks, "LONGEST_SERIAL", 4)


@pytest.mark.parametrize("across", [8, 10])
def test_totals_across_blocks_share_the_scans_kernel(across, small_blocks, kernel_backend, device):
    def fn(x):
        y = x.cumsum(1)
        return y, (-y).amax(2), y.argmin(2), (y * x).sum((0, 1))

    jitted, x = tk.jit(fn, backend=kernel_backend), integers(device, 2, 5, across)
    lowered = jitted.lower(x)
    assert sum(any(fold.op == "scan" for fold in launch.kernel.folds) for launch in lowered.kernels) == 1
    assert "a scan's blocks each reduce their own part" in str(lowered)
    assert_exact(jitted, x)


def test_a_total_across_blocks_can_meet_the_scan_again(small_blocks, kernel_backend, device):
    def fn(x):
        y = tk.cumsum(x, 0, reverse=True)
        return y - y.sum(1, keepdim=True)

    assert_exact(tk.jit(fn, backend=kernel_backend), integers(device, 5, 9))


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_the_selective_scans_backward_stores_no_states(backend):
    workload = WORKLOADS["selective_scan_grad"]
    lowered = tk.jit(workload.fn).lower_backward(*workload.make_inputs("meta")[:-1], backend=require(backend))
    assert [bool(launch.plan.trees) for launch in lowered.kernels] == [True, False, False, False]


@pytest.mark.parametrize("length", [5, 16, 37])
@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"init": (1, 0), "exclusive": True}], ids=str)
def test_scans_in_chunks(length, options, small_chunks, kernel_backend, device):
    def fn(a, b):
        return tk.associative_scan(modular, (a, b), 0, **options)

    jitted, (a, b) = tk.jit(fn, backend=kernel_backend), integers(device, 2, length, 2, high=PRIME)
    assert "a large combine is scanned in chunks" in str(jitted.lower(a, b))
    assert_exact(jitted, a, b)


def test_reductions_in_chunks(small_chunks, kernel_backend, device):
    jitted = tk.jit(lambda a, b: tk.reduce(modular, (a, b), 1), backend=kernel_backend)
    a, b = integers(device, 2, 3, 23, high=PRIME)
    assert "a large combine is scanned in chunks" in str(jitted.lower(a, b))
    assert_exact(jitted, a, b)


def test_a_scan_and_its_shift_are_one_scan():
    def fn(a, b):
        y = tk.associative_scan(affine, (a, b), 1)[1]
        return y - torch.nn.functional.pad(y, (1, 0))[:, :-1]

    x = torch.empty(64, 4096, device="meta")
    (launch,) = tk.jit(fn, backend=require("triton")).lower(x, x).kernels
    assert len(launch.kernel.folds) == 1
