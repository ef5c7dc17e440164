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


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_split_kernel_leads_by_no_more_than_its_tiles(backend):
    fn = tk.jit(lambda x: x.log_softmax(0), backend=require(backend), schedule=tk.Schedule("split", tile=2))
    (kernel,) = fn.lower(torch.ones(16, 8)).kernels
    assert kernel.plan.lead <= 16 * 8 // 2
