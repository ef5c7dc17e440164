"""Faults that random programs found, each cut down to a few lines."""

import pytest
import torch
from conftest import DEVICE, GPU_BACKENDS, require

import tracekern as tk


def scaled_rows(x, y):
    return x.cumsum(0)[:, None] * y


def test_a_scan_beside_a_wider_value(kernel_backend):
    """Triton 3.6 gave the scan's dim of 1 the layout of a vector, and then failed to compile it."""
    fn = tk.jit(scaled_rows, backend=kernel_backend, schedule=tk.Schedule("persistent", warps=8, vector=8))
    x, y = torch.arange(32.0, device=DEVICE), torch.arange(32.0 * 64, device=DEVICE).view(32, 64)
    fn.lower(x, y).compile()
    assert torch.equal(fn(x, y), scaled_rows(x, y))


def test_an_ordered_reduction_beside_a_wider_value(kernel_backend):
    """Triton's scan took its carry from the wrong lane where lower lanes held copies."""

    def fn(a, b, y):
        total = tk.reduce(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (a | 1, b), 1, keepdim=True)[1]
        return tk.cumsum(total, 0, reverse=True).unsqueeze(2) * y

    a, b = torch.randint(1, 999, (2, 2, 19), generator=torch.Generator().manual_seed(0), dtype=torch.int32).to(DEVICE)
    y, fast = torch.arange(1, 4, dtype=torch.int32, device=DEVICE), tk.jit(fn, backend=kernel_backend)
    assert torch.equal(fast(a, b, y), fast(a, b, y, backend="ref"))


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_split_kernel_leads_by_no_more_than_its_tiles(backend):
    fn = tk.jit(lambda x: x.log_softmax(0), backend=require(backend), schedule=tk.Schedule("split", tile=2))
    (kernel,) = fn.lower(torch.ones(16, 8)).kernels
    assert kernel.plan.lead <= 16 * 8 // 2
