"""The gradients of every conformance case that has floats.

`eager` is held to the reference, on the cases' own ties, NaNs and halves, and kernels are held to `eager`. All are
held to finite differences in float64. Without a GPU, Triton's interpreter runs a few of the cases.
"""

import pytest
import torch
from cases import Draw
from conftest import DEVICE, GPU_BACKENDS, require
from test_conformance import CASES, LAYOUTS, LONG_LAYOUTS, LONG_SCHEDULES, ON_GPU, SCHEDULES, bits, draw, jit, rotate
from torch.utils._pytree import tree_leaves, tree_map


def is_continuous(x):
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def continuous(tree):
    return [x for x in tree_leaves(tree) if is_continuous(x)]


class SmoothDraw(Draw):
    """Without ties, NaNs and infinities, where differences say nothing."""

    def _sample(self, sampler, shape, dtype):
        if not dtype.is_floating_point:
            return super()._sample(sampler, shape, dtype)
        return super()._sample(sampler, shape, torch.float64) + 1e-3 * super()._sample(torch.rand, shape, torch.float64)

    def spoiled(self, *values):
        return self.normal() / 10


NAMES = [
    name
    for name, case in CASES.items()
    if not name.startswith(("tile_", "arg")) and continuous(case.draw(Draw((2, 2), 0, "cpu")))
]
DIFFERENTIABLE = [name for name in NAMES if name != "index_put"]  # PyTorch gives a gradient to overwritten values too
FEW = ["ema", "returns", "reset_stops_nan", "cummax", "captured_float", "biquad", "cumprod"]
ADD_IN_ANY_ORDER = ("gather_then_scan", "index_then_sum", "segment_mean_of_gather")


def variants(name):
    if not ON_GPU:
        return [("inner_odd", rotate(SCHEDULES, name, 0))]
    chosen = [(rotate(LAYOUTS, name, 1), rotate(SCHEDULES, name, 0) if CASES[name].folds else "default")]
    if CASES[name].long:
        chosen += [(rotate(LONG_LAYOUTS, name, n), rotate(LONG_SCHEDULES, name, 2 * n)) for n in range(2)]
    return chosen


def weights(results):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(y.shape, dtype=y.dtype, generator=generator).to(y.device) for y in results]


def gradients(fn, args):
    inputs = [x.requires_grad_() for x in continuous(args)]
    results = [y for y in continuous(fn(*args)) if y.requires_grad]
    return torch.autograd.grad(results, inputs, weights(results), allow_unused=True)


def assert_same_gradients(found, expected, length=0):
    """Along a long axis, each step of a product may round the same way."""
    for x, y in zip(found, expected, strict=True):
        assert (x is None) == (y is None)
        if y is not None and y.numel():
            size = y.dtype.to_real().itemsize
            tolerance = {2: 2e-2, 4: 2e-4, 8: 1e-10}[size] + length * 2.0 ** (-52 if size == 8 else -23)
            scale = y.abs().nan_to_num(0, 0).max().item()
            torch.testing.assert_close(x, y, rtol=tolerance, atol=tolerance * scale / 4, equal_nan=True)


def gradcheck(name, backend):
    """Along one random direction for each input, which keeps the differences few."""
    args = CASES[name].draw(SmoothDraw(*LAYOUTS[rotate(LAYOUTS, name, 0) if ON_GPU else "inner_odd"], DEVICE))
    args = tree_map(lambda x: x.to(torch.promote_types(x.dtype, torch.float64)) if is_continuous(x) else x, args)
    fn, directions = jit(name, backend), weights(continuous(args))

    def along(steps):
        moves = map(torch.mul, directions, steps)
        results = continuous(fn(*tree_map(lambda x: x + next(moves) if is_continuous(x) else x, args)))
        results = [y.where(y.isfinite(), 0) for y in results if y.dtype.to_real() == torch.float64]
        return sum((y * weight).real.sum() for y, weight in zip(results, weights(results)))

    steps = torch.zeros(len(directions), dtype=torch.float64, device=DEVICE, requires_grad=True)
    options = {"eps": 1e-7, "atol": 1e-4, "rtol": 1e-5, "nondet_tol": 1e-9 * (name in ADD_IN_ANY_ORDER)}
    assert torch.autograd.gradcheck(along, steps, check_undefined_grad=False, **options)


@pytest.mark.parametrize("name", NAMES if ON_GPU else [name for name in NAMES if not name.endswith(("16", "64"))])
def test_eager(name):
    args = draw(name, "outer_odd", "cpu")
    assert_same_gradients(gradients(jit(name, "eager"), args), gradients(jit(name, "ref"), args))


@pytest.mark.parametrize("name", DIFFERENTIABLE if ON_GPU else FEW)
def test_gradcheck_on_eager(name):
    gradcheck(name, "eager")


@pytest.mark.parametrize(
    ("name", "layout", "schedule"), [(name, *each) for name in (NAMES if ON_GPU else FEW) for each in variants(name)]
)
def test_kernels(name, layout, schedule, kernel_backend):
    fn, args = jit(name, kernel_backend, schedule), draw(name, layout)
    found = gradients(fn, args)
    length = max(LONG_LAYOUTS[layout][0]) if layout in LONG_LAYOUTS else 0
    assert_same_gradients(found, gradients(jit(name, "eager"), args), length)
    assert name in ADD_IN_ANY_ORDER or bits(gradients(fn, args)) == bits(found), "a second call gave other bits"


@pytest.mark.parametrize("name", DIFFERENTIABLE if ON_GPU else FEW[:2])
def test_gradcheck_on_kernels(name, kernel_backend):
    gradcheck(name, kernel_backend)


@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize("name", ["ema", "mingru", "biquad", "softmax"])
def test_the_backward_is_one_kernel(name, backend):
    args = draw(name, "inner_odd")
    for x in continuous(args):
        x.requires_grad_()
    lowered = jit(name, require(backend)).lower_backward(*args)
    assert (len(lowered.kernels), lowered.calls, lowered.intermediates) == (1, [], []), lowered
    lowered.compile(arch="sm_90")
