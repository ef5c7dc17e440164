"""Fixtures that run a test on each backend, on the GPU where there is one."""

import os

import pytest
import torch

import tracekern as tk
from tracekern import backends

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
GPU_BACKENDS = ("triton", "cute")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores


def require(backend, device=None):
    """Skips the test unless `backend` is installed and, if a device is given, runs on it."""
    if backend == "ref":
        return backend
    try:
        found = backends.get(backend)
    except tk.BackendError as error:
        pytest.skip(error.message)
    if device is not None and (reason := found.why_not(device)):
        pytest.skip(reason)
    return backend


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture(params=backends.NAMES)
def backend(request):
    """Each backend that can run on `device`."""
    return require(request.param, DEVICE)


@pytest.fixture(params=GPU_BACKENDS)
def kernel_backend(request):
    """Each backend that generates kernels and can run them on `device`, if only in an interpreter."""
    return require(request.param, DEVICE)


@pytest.fixture(params=GPU_BACKENDS)
def gpu_backend(request):
    """Each backend that generates kernels, on a real GPU."""
    if DEVICE.type != "cuda":
        pytest.skip("needs a CUDA device")
    return require(request.param, DEVICE)
