"""Fixtures that run a test on each backend, on the GPU where there is one."""

import faulthandler
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import tracekern as tk
from tracekern import backends, dispatch, jitted

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
GPU_BACKENDS = ("triton", "cute")
TESTS = Path(__file__).parent
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
LARGE_TESTS_AT_ONCE = 6
HUNG_SECONDS = 100 if DEVICE.type == "cuda" else 900

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores


def pytest_addoption(parser):
    parser.addoption("--all-architectures", action="store_true", help="compile every case for every architecture")


def pytest_configure(config):
    """Workers inherit the folder, so a run shares its kernels and leaves the user's cache alone."""
    if "TRACEKERN_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="tracekern-")
        os.environ["TRACEKERN_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


def in_new_process(function, *args, under=(), **environment):
    """Calls a test module's function, for what would spoil this process or needs a fresh one."""
    code = f"from {function.__module__} import {function.__name__}; {function.__name__}(*{args!r})"
    path = os.pathsep.join([str(TESTS), str(TESTS.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **environment}
    command = [*under, sys.executable, "-u", "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=HUNG_SECONDS)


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


@pytest.fixture
def traces(monkeypatch):
    """Every trace made during the test, which starts with nothing cached."""
    made, make_trace = [], dispatch.make_trace
    monkeypatch.setattr(dispatch, "make_trace", lambda call: made.append(make_trace(call)) or made[-1])
    jitted._shared_cache.cache_clear()
    return made


@pytest.fixture
def watchdog():
    """A hung kernel never returns to Python, so only ending the process stops it."""
    faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture
def room(tmp_path_factory):
    """Room for 8 GB on a GPU that the workers share."""
    with FileLock(tmp_path_factory.getbasetemp().parent / f"room{WORKER % LARGE_TESTS_AT_ONCE}.lock"):
        yield
        torch.cuda.empty_cache()
