"""Scans that go as a tree, the leaves that they carry, and totals that lanes share out."""

import pytest
import torch
from cases import PRIME, affine, modular
from conftest import GPU_BACKENDS, require

import tracekern as tk

SCHEDULES = {
    "persistent": tk.Schedule("persistent", warps=2),
    "looped": tk.Schedule("looped", tile=128, warps=2, vector=2),
    "split": tk.Schedule("split", tile=64, warps=1, radix=2),
}


def integers(device, *shape, high=PRIME):
    return torch.randint(1, high, shape, generator=torch.Generator().manual_seed(0), dtype=torch.int32).to(device)


def assert_exact(jitted, *args):
    torch.testing.assert_close(jitted(*args), jitted(*args, backend="eager"), rtol=0, atol=0)


def leaf_counts(lowered):
    return [len(fold.operands) for launch in lowered.kernels for fold in launch.kernel.folds]


@pytest.mark.parametrize("length", [129, 150, 255])
@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_reverse_scan_passes_over_padding(schedule, columns, length, kernel_backend, device):
    def both_ways(a, b):
        forwards = tk.associative_scan(modular, (a, b), 0)[1]
        backwards = tk.associative_scan(modular, (a, forwards), 0, reverse=True)[1]
        return backwards, backwards[1:] - forwards[:-1]

    jitted = tk.jit(both_ways, backend=kernel_backend, schedule=SCHEDULES[schedule])
    a, b = integers(device, 2, length, columns)
    assert any(fold.detail.reverse for launch in jitted.lower(a, b).kernels for fold in launch.plan.trees)
    assert_exact(jitted, a, b)


@pytest.mark.parametrize(
    ("shape", "tile"), [((2, 8, 32), 16), ((2, 7, 21), 16), ((1, 13, 18), 8), ((3, 4, 39), 32)], ids=str
)
@pytest.mark.parametrize("total", ["sum", "amax", "half"])
def test_lanes_share_out_the_totals_that_are_only_stored(total, shape, tile, kernel_backend, device):
    def across(x):
        y = x.cumsum(2)
        return y.amax(1) if total == "amax" else y.sum(1) if total == "sum" else y.float().sum(1).half()

    jitted = tk.jit(
        across, backend=kernel_backend, schedule=tk.Schedule("looped", tile=tile, width=1, warps=1, vector=4)
    )
    x = -integers(device, *shape, high=5)
    assert [len(launch.plan.shares) for launch in jitted.lower(x).kernels] == [1]
    assert_exact(jitted, x)


def shared_decay(left, right):
    return left[0] * right[0], *(state * right[0] + drive for state, drive in zip(left[1:], right[1:]))


@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize(("dtype", "parts"), [(torch.float32, 1), (torch.complex64, 2)])
def test_a_backward_scans_a_shared_decay_once(dtype, parts, backend):
    leaves = [torch.empty(4, 100, dtype=dtype, device="meta", requires_grad=True) for _ in range(4)]
    jitted = tk.jit(lambda *xs: tk.associative_scan(shared_decay, xs, 1)[1:], backend=require(backend))
    assert leaf_counts(jitted.lower_backward(*leaves)) == [4 * parts] * 2


def sums_and_peak(left, right):
    return left[0] + right[0], right[1] + left[1], left[2].maximum(right[2])


def two_recurrences(left, right):
    return *affine(left[:2], right[:2]), *affine(left[2:], right[2:])


def test_leaves_that_stay_equal_are_scanned_once(kernel_backend, device):
    jitted = tk.jit(lambda x: tk.associative_scan(sums_and_peak, (x, x, x), 0), backend=kernel_backend)
    x = integers(device, 9)
    assert leaf_counts(jitted.lower(x)) == [2]
    assert_exact(jitted, x)


def test_leaves_that_only_start_equal_stay_apart(kernel_backend, device):
    """The two states are alike until it is found that their decays are not."""
    jitted = tk.jit(lambda a, x: tk.associative_scan(two_recurrences, (a, x, x, x), 0), backend=kernel_backend)
    a, x = integers(device, 2, 9, high=4)
    assert leaf_counts(jitted.lower(a, x)) == [4]
    assert_exact(jitted, a, x)


def conjugating(left, right):
    """Composes the maps `h -> a * h + b * conj(h) + c`."""
    (a, b, c), (d, e, f) = left, right
    return d * a + e * b.conj(), d * b + e * a.conj(), d * c + e * c.conj() + f


@pytest.mark.parametrize("skipped", [0, 2])
@pytest.mark.parametrize("first", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("combine", [shared_decay, conjugating])
def test_gradients_of_complex_leaves(combine, first, skipped, kernel_backend, device):
    def fn(*xs):
        return tk.associative_scan(combine, xs, 0)[skipped:]

    dtypes = first, torch.complex128, torch.complex128
    xs = [torch.randn(7, 2, dtype=dtype, device=device, requires_grad=True) for dtype in dtypes]
    weights = torch.randn(3, 7, 2, dtype=torch.complex128, device=device)
    results = [tk.jit(fn, backend=each)(*xs) for each in (kernel_backend, "ref")]
    losses = [sum((y * weight).real.sum() for y, weight in zip(ys, weights)) for ys in results]
    torch.testing.assert_close(*(torch.autograd.grad(loss, xs, materialize_grads=True) for loss in losses))


@pytest.mark.parametrize("warps", [2, 4])
def test_totals_across_warps_that_hold_runs(warps, kernel_backend, device):
    def fn(a, b, c):
        return a.sum(0), tk.reduce(shared_decay, (a, b, c), 0)

    schedule = tk.Schedule("looped", tile=2 * warps, width=1024 // warps // 2, warps=warps, vector=16 // warps)
    jitted, leaves = tk.jit(fn, backend=kernel_backend, schedule=schedule), integers(device, 3, 11, 256, high=3)
    assert kernel_backend != "triton" or jitted.lower(*leaves).source.count("of_each_warp") == 4
    assert_exact(jitted, *leaves)


@pytest.mark.parametrize("shape", [(16, 32), (13, 41)], ids=str)
@pytest.mark.parametrize("is_flipped", [False, True])
def test_work_that_threads_would_repeat_has_its_own_layout(is_flipped, shape, kernel_backend, device):
    def fn(x, weights, bias):
        x = x.flip(1) if is_flipped else x
        gate, is_open = x // 7 % 5, x % 3 == 0
        states = torch.where(is_open[:, None], gate[:, None] * weights, 1).cumsum(2, dtype=torch.int32)
        peak, where = states.max(1)
        return (states.sum(1) + bias) * gate, peak.short(), where + torch.arange(x.shape[1], device=x.device)

    schedule = tk.Schedule("looped", tile=16, width=16, warps=4, vector=8)
    jitted = tk.jit(fn, backend=kernel_backend, schedule=schedule)
    args = integers(device, *shape).short(), integers(device, 7, shape[1], high=9), integers(device, shape[0], 1)
    assert ("relaid" in jitted.lower(*args).source) == (kernel_backend == "cute")
    assert_exact(jitted, *args)
