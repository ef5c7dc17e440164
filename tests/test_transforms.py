"""torch.func inside and outside `jit`, forward mode, and second derivatives."""

import os
from functools import partial
from itertools import product

import pytest
import torch
from cases import affine, ema
from cases_elements import compose
from conftest import DEVICE, GPU_BACKENDS, require
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.func import functional_call, grad, hessian, jacrev, jvp, vjp, vmap
from torch.testing import assert_close

import tracekern as tk
from tracekern import associative_scan as scan


def rand(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.rand(shape, dtype=torch.float64, generator=generator).to(DEVICE)


A, X = rand(2, 3, 5)
EVERYTHING = bool(os.environ.get("TRACEKERN_ALL_SAMPLES"))


def rows(a, x):
    return ema(a, x, -1)


def with_options(a, x):
    return scan(affine, (a, x), -1, True, init=(1, x[..., 0]), exclusive=True, reset=a > 0.7)[1]


def captured(a, x):
    def combine(left, right):
        return left + right + left * right * a.sum(-1).tanh()

    return scan(combine, x, -1) + tk.reduce(combine, x, -1, True)


def named(a, x):
    x = torch.nn.functional.rms_norm(x, x.shape[-1:]) * (a > 0.3)
    return x.cumprod(-1) + torch.prod(x, -1, keepdim=True) + x.cummax(-1).values * a.logcumsumexp(dim=-1)


def matrices(a, x):
    vectors = torch.stack([x, a], -1)
    return scan(compose, (vectors[..., None] * vectors.flip(-1)[..., None, :], vectors), -1, element_ndim=(2, 1))[1]


def large_matrices(a, x):
    return scan(torch.matmul, a[..., None, None] * x[..., None, :, None] * x[..., None, None, :], -1, element_ndim=2)


def segments(a, x):
    ids = (a.reshape(-1, 5)[0] * 4).long()
    return tk.segment_reduce("mean", (a * x).movedim(-1, 0), ids, 4, sorted=False)


def loss(fn):
    return lambda a, x: fn(a, x).sin().sum()


TRANSFORMS = {
    "grad": lambda fn: grad(loss(fn), (0, 1)),
    "vjp": lambda fn: lambda a, x: (pair := vjp(fn, a, x))[1](pair[0].cos()),
    "vmap": vmap,
    "vmap_of_one_argument": lambda fn: lambda a, x: vmap(fn, (None, 1), -1)(a[0], x.T),
    "per_example_grad": lambda fn: vmap(grad(loss(fn))),
    "grad_of_vmap": lambda fn: grad(loss(vmap(fn))),
    "jvp": lambda fn: lambda a, x: jvp(fn, (a, x), (x, a)),
    "jacrev": lambda fn: lambda a, x: jacrev(fn)(a[0], x[0]),
    "hessian": lambda fn: lambda a, x: hessian(loss(fn))(a[0], x[0]),
}
FUNCTIONS = [rows, with_options, captured, named, matrices, large_matrices, segments]


def runs():
    """Kernels get the plain scan under every transform, and the others under one. The interpreter gets fewer.

    With TRACEKERN_ALL_SAMPLES=1, `eager` gets every pair.
    """
    on_gpu = DEVICE.type == "cuda"
    for fn, name in product(FUNCTIONS, TRANSFORMS):
        is_main = fn is rows or name == "per_example_grad"
        if is_main or EVERYTHING or (fn in (captured, segments) and name == "vmap_of_one_argument"):
            yield fn, name, "eager"
        if is_main if on_gpu else fn is rows and name in ("per_example_grad", "jvp"):
            yield from ((fn, name, backend) for backend in GPU_BACKENDS)


def expected(fn, name):
    return TRANSFORMS[name](tk.jit(fn, backend="ref"))(A, X)


@pytest.mark.parametrize(("fn", "name", "where"), list(runs()))
def test_outside_jit(fn, name, where):
    assert_close(TRANSFORMS[name](tk.jit(fn, backend=require(where, DEVICE)))(A, X), expected(fn, name))


@pytest.mark.parametrize(("fn", "name", "where"), [*runs(), (captured, "per_example_grad", "ref")])
def test_inside_jit(fn, name, where):
    assert_close(tk.jit(TRANSFORMS[name](fn), backend=require(where, DEVICE))(A, X), expected(fn, name))


@pytest.mark.parametrize("fn", FUNCTIONS if EVERYTHING else [with_options, large_matrices])
def test_second_derivatives(fn):
    assert torch.autograd.gradgradcheck(
        tk.jit(fn, backend="eager"),
        [x[0].clone().requires_grad_() for x in (A, X)],
        fast_mode=True,
        check_undefined_grad=False,
        nondet_tol=1e-12,
    )


def test_second_derivatives_on_kernels(kernel_backend):
    def penalty(backend):
        a = A[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(tk.jit(loss(rows), backend=backend)(a.exp(), X[0]), a, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), a)

    assert_close(penalty(kernel_backend), penalty("ref"))


def slope_by_autograd(a, x):
    return torch.autograd.grad((a * x).exp().tanh().sum(), a, create_graph=True)[0]


@pytest.mark.parametrize("slope", [grad(loss(lambda a, x: rows(a.sigmoid(), x))), slope_by_autograd])
def test_a_gradient_taken_inside_jit_has_a_gradient(slope):
    a = A[0].clone().requires_grad_()
    assert_close(*(torch.autograd.grad(tk.jit(slope, backend=name)(a, X[0]).sum(), a) for name in (None, "ref")))


def test_forward_mode(kernel_backend):
    def tangent(backend):
        with torch.no_grad(), forward_ad.dual_level():
            return forward_ad.unpack_dual(tk.jit(rows, backend=backend)(forward_ad.make_dual(A[0], X[0]), X[0])).tangent

    assert_close(tangent(kernel_backend), tangent("ref"))


def test_direct_calls_under_transforms():
    assert_close(TRANSFORMS["per_example_grad"](captured)(A, X), expected(captured, "per_example_grad"))


def test_a_batching_rule_that_needs_plain_sizes():
    fn = vmap(grad(lambda x: x.index_select(0, x.argsort()).cumsum(0).square().sum()))
    for x in (X, X[:2, :4].contiguous()):
        assert_close(tk.jit(fn)(x), fn(x))


def test_an_argument_that_cannot_require_a_gradient():
    def fn(logits, weights):
        return torch.nn.functional.cross_entropy(logits, logits.argmin(-1), weights)

    assert_close(grad(tk.jit(fn))(X, A[0]), grad(fn)(X, A[0]))


def test_gradients_reach_through_vmap_to_autograd():
    def stopped(x):
        with torch.no_grad():
            scale = x * 2
        return (x * scale).cumsum(0)

    fn, x = vmap(tk.jit(stopped)), X.clone().requires_grad_()
    fn(X)
    assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (fn, vmap(stopped))))


def test_numbers_beside_batched_scalars(kernel_backend):
    def fn(x, gain):
        return gain * (1 + x.sum()) - gain / x[0]

    for gain in (0.1, 0.3):
        for name in ("eager", kernel_backend):
            assert_close(tk.jit(vmap(fn, (0, None)), backend=name)(X, gain), vmap(fn, (0, None))(X, gain))


def test_a_result_that_is_not_batched():
    fn = tk.jit(lambda a, x: (a.cumsum(0), x.cumsum(0) * a.shape[0]))
    assert_close(vmap(fn, (0, None), (0, None))(A, X[0]), (A.cumsum(1), X[0].cumsum(0) * 5))


def test_parameters_passed_by_functional_call():
    class Model(torch.nn.Linear):
        @tk.jit
        def forward(self, x):
            return rows(super().forward(x).sigmoid(), x).sum()

    model = Model(5, 5, device=DEVICE, dtype=torch.float64)
    found = vmap(grad(partial(functional_call, model)), (None, 0))(dict(model.named_parameters()), X)
    assert_close(found["weight"].sum(0), torch.autograd.grad(model(X), model.weight)[0])


def test_vectorized_jacobians():
    assert_close(jacobian(tk.jit(rows), (A[0], X[0]), vectorize=True), jacrev(rows, (0, 1))(A[0], X[0]))
