"""What ordinary programs have met, each shrunk to the lines at fault."""

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE
from torch.testing import assert_close

import tracekern as tk


def agree(fn, backend, *tensors):
    """In values and gradients."""

    def outcome(fn):
        inputs = [x.to(DEVICE).clone().requires_grad_() for x in tensors]
        y = fn(*inputs)
        cotangent = torch.arange(1, y.numel() + 1).view(y.shape).to(y)
        return y, torch.autograd.grad(y, inputs, cotangent)

    assert_close(outcome(tk.jit(fn, backend=backend)), outcome(fn), equal_nan=True)


def test_cosine_similarity_has_gradients(backend):
    x = torch.tensor([[1, -2, 3], [0, 0, 0], [0.01, 0.02, 0]], dtype=torch.float64)
    agree(lambda x, y: F.cosine_similarity(x, y, dim=-1, eps=0.1), backend, x, x[0].flip(0))
    agree(torch.vmap(lambda x, y: F.cosine_similarity(x, y, 0, 0.1)), backend, x, x.flip(1))


def test_a_buffer_is_filled_under_no_grad(backend):
    def fn(x):
        target = torch.zeros_like(x)
        with torch.no_grad():
            target[1:] = x[:-1]
            target += x
        target[0] *= x[2]
        return target.add_(x) * x

    agree(fn, backend, torch.tensor([1.0, 2, 3]))


@pytest.mark.parametrize("loss", [F.mse_loss, F.huber_loss, F.smooth_l1_loss])
def test_the_gradient_of_a_loss_over_an_empty_batch(loss, backend):
    agree(lambda x, y: loss(x, y), backend, torch.ones(0, 3), torch.ones(0, 3))


@pytest.mark.parametrize("fn", [lambda x: x.max(), lambda x: x.min(0), lambda x: x[:, 9:].max(dim=-1)])
def test_an_extreme_of_nothing_is_an_error(fn, backend):
    with pytest.raises(tk.TracekernError):
        tk.jit(fn, backend=backend)(torch.ones(0, 3, device=DEVICE))


def test_a_negative_beta_is_an_error(backend):
    fn, x = tk.jit(lambda x, beta: F.smooth_l1_loss(x, 3 * x, beta=beta), backend=backend), torch.ones(2, device=DEVICE)
    assert fn(x, 1.0).item() == 1.5
    with pytest.raises(tk.TraceError, match="negative"):
        fn(x, -1.0)


def test_celu_without_an_alpha_is_an_error(backend, traces):
    fn, x = tk.jit(lambda x, alpha: F.celu(x, alpha), backend=backend), torch.tensor([-1.0, 2], device=DEVICE)
    assert_close(fn(x, 0.5), F.celu(x, 0.5))
    with pytest.raises(tk.TraceError, match="alpha"):
        fn(x, 0.0)
    assert len(traces) <= 1


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (lambda x, ids: x.index_put((ids,), x[0, 0]), torch.int16),
        (lambda x, ids: x.index_put((ids,), x[0, 0]), torch.float32),
        (lambda x, ids: F.nll_loss(x, ids), torch.bool),
        (lambda x, ids: F.cross_entropy(x, ids), torch.int32),
    ],
)
def test_ids_of_a_dtype_that_torch_refuses_are_an_error(fn, dtype, backend):
    with pytest.raises(tk.TracekernError):
        tk.jit(fn, backend=backend)(torch.ones(2, 2, device=DEVICE), torch.ones(2, dtype=dtype, device=DEVICE))


def test_one_hot_checks_its_classes(backend):
    fn = tk.jit(lambda ids: F.one_hot(ids, 3).cumsum(0), backend=backend)
    assert fn(torch.tensor([2, 0], device=DEVICE)).tolist() == [[0, 0, 1], [1, 0, 1]]
    for bad in (3, -1) if DEVICE.type == "cpu" else ():  # a failed assertion would end this process's use of a GPU
        with pytest.raises(tk.TracekernError):
            fn(torch.tensor([2, bad]))
