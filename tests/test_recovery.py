"""A long-lived process: the call after an interruption works, and calls leave nothing behind."""

import gc
import sys
import weakref
from contextlib import contextmanager

import pytest
import torch
from conftest import DEVICE, GPU_BACKENDS, in_new_process, require

import tracekern as tk
from tracekern import backends

ON_GPU = DEVICE.type == "cuda"


def test_out_of_memory(gpu_backend):
    """There is room for the first result and not for the second, on a first call and on a warm one."""
    fn = tk.jit(lambda x: (x.cumsum(0), x.cummax(0).values), backend=gpu_backend, schedule=tk.Schedule("split"))
    x = torch.randint(0, 99, (2**25,), device="cuda")
    for _ in range(2):
        gc.collect()
        torch.cuda.empty_cache()
        before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1.5 * x.nbytes) / total)
        try:
            with pytest.raises(torch.OutOfMemoryError):
                fn(x)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        gc.collect()
        assert torch.cuda.memory_allocated() == before
        assert torch.equal(fn(x)[0], x.cumsum(0))


# Parts of the paths of files in which a first call spends its time.
STAGES = ["test_recovery", "fx/experimental/proxy_tensor", "tracekern/translate", "tracekern/fuse", "tracekern/lower"]
TOOLCHAIN_STAGES = {
    "triton": ["triton/compiler/code_generator", "triton/language/semantic", "backends/nvidia/compiler"],
    "cute": ["ast_preprocessor", "backends/cute/folds", "base_dsl/compiler"],
}


@contextmanager
def interrupted(stage, calls):
    """Presses Ctrl-C as a function of `stage` starts, after letting some pass."""

    def trace(frame, event, argument):
        nonlocal calls
        code = frame.f_code
        # No program can recover from an interruption of its clean-up.
        if stage in code.co_filename and not code.co_name.startswith("__") and code.co_name != "interrupted":
            calls -= 1
            if calls < 0:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sys.settrace(trace)
        try:
            yield
        finally:
            sys.settrace(None)


def interrupt_each_stage(backend):
    def shifted_sums(x, shift):
        return tk.associative_scan(lambda left, right: left + right, x + shift, 0)

    fn, x = tk.jit(shifted_sums, backend=backend), torch.arange(40, device=DEVICE)

    def first_call(shift):
        if not ON_GPU:
            assert fn.lower(x, shift).compile()[0].cubin
        if backends.get(backend).why_not(DEVICE) is None:
            assert torch.equal(fn(x, shift), (x + shift).cumsum(0))

    first_call(1)
    for shift, stage in enumerate(STAGES + TOOLCHAIN_STAGES[backend], 2):  # a new int compiles anew
        print(stage)
        with interrupted(stage, calls=2):
            first_call(shift)
        first_call(shift)


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_ctrl_c_during_a_compilation(name, tmp_path):
    done = in_new_process(interrupt_each_stage, require(name), TRACEKERN_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr


def footprint():
    gc.collect()
    return sys.getallocatedblocks(), torch.cuda.memory_allocated() if ON_GPU else 0


def assert_leaves_nothing(call, times):
    """Keeping even one object a call would take `times` blocks of Python's memory."""
    for number in range(min(times, 200)):
        call(number)
    blocks, device_bytes = footprint()
    for number in range(times):
        call(number)
    blocks_after, device_bytes_after = footprint()
    assert blocks_after - blocks < times // 2
    assert device_bytes_after <= device_bytes


@pytest.fixture(params=["eager", *GPU_BACKENDS])
def compiled_backend(request):
    """Each backend that keeps what it has compiled, where it is fast enough for many calls."""
    if (request.param in GPU_BACKENDS) != ON_GPU:
        pytest.skip("kernels are tested with a CUDA device, and eager without one")
    return require(request.param, DEVICE)


def test_many_calls_leak_nothing(compiled_backend):
    fn = tk.jit(lambda x, scale: (x * scale).cumsum(0), backend=compiled_backend, schedule=tk.Schedule("split", 64))
    x = torch.ones(256, device=DEVICE)
    assert_leaves_nothing(lambda number: fn(x.clone(), number + 0.5), 100_000)


def test_throw_away_lambdas_leak_nothing(compiled_backend):
    alive = weakref.WeakSet()

    def call(number):
        toll, x = torch.full((), float(number), device=DEVICE), torch.ones(4, device=DEVICE)
        fn = lambda x: tk.associative_scan(lambda left, right: left + right + toll, x, 0)  # noqa: E731
        result = tk.jit(fn, backend=compiled_backend)(x)
        alive.update([toll.untyped_storage(), x.untyped_storage(), result.untyped_storage(), fn])
        if number % 100 == 0:
            assert result.tolist() == [1 + step * (number + 1) for step in range(4)]

    assert_leaves_nothing(call, 1000)
    assert not alive


def test_training_steps_leak_nothing(compiled_backend):
    fn = tk.jit(lambda x: tk.associative_scan(torch.mul, x, 0), backend=compiled_backend)
    x = torch.ones(8, device=DEVICE, requires_grad=True)

    def step(number):
        fn(x)  # a graph that is dropped unused
        fn(x).sum().backward()

    assert_leaves_nothing(step, 1000)
