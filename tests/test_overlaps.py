"""An in-place op that reads what it writes gives PyTorch's result, or is refused."""

import itertools
import random

import pytest
import torch
from conftest import DEVICE, GPU_BACKENDS, require
from torch.testing import assert_close

import tracekern as tk
from tracekern.trace.overlaps import Window, _overlap, overlaps_itself

INDEX = torch.tensor([1, 2, 3, 0], device=DEVICE)
REFUSED = [
    lambda y: y[1:].add_(y[:-1]),
    lambda y: y[:, 1:].add_(y[:, :-1]),  # PyTorch does not notice this one
    lambda y: y[:, 1:].copy_(y[:, :-1]),
    lambda y: y.sub_(y[:, :1]),
    lambda y: y.div_(y[0, 0]),
    lambda y: y.add_(y.T),
    lambda y: torch.add(y[:-1], 1, out=y[1:]),
    lambda y: y.index_add_(0, INDEX, y),
    lambda y: y.index_put_((INDEX,), y),
    lambda y: y.index_put_((INDEX,), y[0, 0], accumulate=True),
    lambda y: y.addmm_(y, y),
    lambda y: torch._foreach_add_([y[0], y[1]], [y[1], y[0]]),
    lambda y: y[0].expand(2, 4).add_(1),
    lambda y: y[0].expand(2, 4).fill_(1),
    lambda y: y.as_strided((2, 2), (1, 1)).mul_(2),
    lambda y: y.as_strided((3, 4), (3, 1))[1].add_(5),
    lambda y: y[0].expand(3, 4)[1].fill_(2),
    lambda y: y.unfold(1, 2, 1)[:, 1].zero_(),
    lambda y: y.unfold(1, 1, 2).split(2)[1].mul_(2),
]
ALLOWED = [
    lambda y: y.mul_(y),
    lambda y: y.__setitem__((slice(None), 1), y[:, 1].add_(1)),
    lambda y: y[:, 1].add_(y[:, 0]),
    lambda y: y[::2].add_(y[1::2]),
    lambda y: y[:, :2].mul_(y[:, 2:]),
    lambda y: y[:, 1:].sub_(y[:, :1]),
    lambda y: y[1:].add_(y[:-1].clone()),
    lambda y: y[:0].add_(y[0]),
    lambda y: y.copy_(y[-1].expand_as(y)),
    lambda y: y.fill_(y[1, 1]),
    lambda y: y.diagonal().add_(y[0, 1]),
    lambda y: y.unfold(1, 2, 2).mul_(2),
    lambda y: y.lerp_(y, y).clamp_(max=y).floor_divide_(y).pow_(y),
    lambda y: torch.where(y > 5, y, -y, out=y),
    lambda y: torch.cumsum(y, 0, out=y),
]
(ALLOWED if DEVICE.type == "cpu" else REFUSED).append(lambda y: y.__setitem__(y > 5, y[1, 2]))  # as in PyTorch


def on_a_copy(write):
    def fn(x):
        y = x.clone()
        write(y)
        return y

    return fn


@pytest.fixture(params=["eager", *GPU_BACKENDS])
def backend(request):
    """Each that traces."""
    return require(request.param, DEVICE)


@pytest.mark.parametrize("write", REFUSED)
def test_a_write_that_depends_on_the_order_is_refused(write, backend):
    with pytest.raises(tk.TraceError, match="clone") as caught:
        tk.jit(on_a_copy(write), backend=backend)(torch.ones(4, 4, device=DEVICE))
    assert caught.value.location == f"{__file__}:{write.__code__.co_firstlineno}"


@pytest.mark.parametrize("write", ALLOWED)
def test_a_write_that_does_not_is_allowed(write, backend):
    fn, x = on_a_copy(write), torch.arange(1.0, 17, device=DEVICE).view(4, 4)
    for each in (x, x.T):
        assert_close(tk.jit(fn, backend=backend)(each), fn(each))


def test_each_size_is_checked(backend):
    fn = on_a_copy(lambda y: y[:3].add_(y[-3:]))
    jitted, x = tk.jit(fn, backend=backend), torch.arange(8.0, device=DEVICE)
    assert_close(jitted(x), fn(x))
    with pytest.raises(tk.TraceError, match="also writes"):
        jitted(x[:5])
    assert_close(jitted(x[:6]), fn(x[:6]))


def test_a_write_in_a_tile(backend):
    def pairs(x):
        return tk.tile_map(lambda rows: on_a_copy(lambda y: y[:, 1].add_(y[:, 0]))(x[rows, :]), len(x), block=4)

    assert tk.jit(pairs, backend=backend)(torch.ones(6, 2, device=DEVICE)).tolist() == [[1, 2]] * 6


def test_overlap_is_exact():
    def places(window):
        indices = itertools.product(*map(range, window.shape))
        return [window.offset + sum(i * stride for i, stride in zip(index, window.strides)) for index in indices]

    draw = random.Random(0)
    for _ in range(2000):
        a, b = (Window(draw.randrange(20), draw.choices(range(1, 4), k=3), draw.choices(range(13), k=3)) for _ in "ab")
        assert _overlap(a, b) == bool({*places(a)} & {*places(b)})
        assert overlaps_itself(a) == (len({*places(a)}) < len(places(a)))


def test_long_interleaved_views_are_told_apart_without_visiting_them():
    every_fourth, odd = Window(0, (2**40, 4), (16, 1)), Window(4, (2**40, 4), (8, 1))
    assert not _overlap(every_fourth, odd)


@pytest.mark.parametrize(
    "scatter",
    [
        lambda y: y.slice_scatter(-y[:1], 0, 1, 2),
        lambda y: y.select_scatter(-y[0], 0, 1),
        lambda y: y.diagonal_scatter(-y[:, 0], 1),
    ],
)
def test_a_scatter_into_a_copy_of_overlapping_windows_is_refused(scatter, kernel_backend):
    """PyTorch's copy overlaps too, so the neighbouring windows would change."""
    x, fast = torch.arange(1.0, 21.0, device=DEVICE), tk.jit(scatter, backend=kernel_backend)
    for apart in (x.unfold(0, 4, 5)[:3], x[:4].expand(3, 4), x.unfold(0, 4, 3)[:3].clone()):
        assert_close(fast(apart), scatter(apart))
    with pytest.raises(tk.TraceError, match="share memory"):
        fast(x.unfold(0, 4, 3)[:3])
    with pytest.raises(tk.TraceError, match="share memory"):
        tk.jit(lambda x: scatter(x.unfold(0, 4, 3)), backend=kernel_backend)(x[:10])


@pytest.mark.parametrize(
    "view",
    [
        lambda y: y.expand_as(y),
        lambda y: y.expand(1, 1, -1)[0, 0, :5],
        lambda y: y[None].expand(0, -1),
        lambda y: y.unfold(0, 2, 2),
        lambda y: y.unfold(-1, 3, 3).t_().unbind()[1].neg_(),
        lambda y: y.as_strided((2, 2), (4, 1), 1),
    ],
)
def test_a_write_through_a_view_changes_just_its_elements(view, backend):
    fn = on_a_copy(lambda y: view(y).fill_(1.5))
    fast = tk.jit(fn, backend=backend)
    for length in (7, 8, 12):
        x = torch.tensor([1e10, torch.inf, *range(2, length)], device=DEVICE)
        assert_close(fast(x), fn(x), rtol=0, atol=0)


@pytest.mark.parametrize("view", [lambda y: y.expand(1, -1), lambda y: y.unfold(0, 2, 2)])
def test_a_write_through_a_view_has_its_gradient(view, backend):
    fn, x = on_a_copy(lambda y: view(y)[:, 1].mul_(3)), torch.arange(7.0, device=DEVICE, requires_grad=True)
    ours, theirs = (torch.autograd.grad(each(x).square().sum(), x) for each in (tk.jit(fn, backend=backend), fn))
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    "write",
    [
        lambda y: y.fill_diagonal_(0),
        lambda y: y.tril_().fill_diagonal_(0),
        lambda y: y.masked_fill_(y.real > 20, -1).as_strided((2, 2), (1, 3)).mul_(2),
        lambda y: y.index_add_(0, INDEX, y.flip(0)).fill_diagonal_(0),
        lambda y: y[2, 1:3].resize_(2).zero_(),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_write_by_address_ignores_where_the_input_lies(write, dtype, backend):
    fn, x = on_a_copy(write), torch.arange(40, device=DEVICE).to(dtype)
    for each in (x[:20].view(4, 5), x[20:].view(4, 5), x[20:].view(5, 4).T):
        assert_close(tk.jit(fn, backend=backend)(each), fn(each))


def test_a_write_by_address_has_its_gradient(backend):
    fn = on_a_copy(lambda y: y.tril_().fill_diagonal_(2))
    x = torch.arange(24.0, device=DEVICE)[4:].view(5, 4).T.requires_grad_()
    ours, theirs = (torch.autograd.grad(each(x).square().sum(), x) for each in (tk.jit(fn, backend=backend), fn))
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    "move", [lambda y: y.t().resize_(2), lambda y: y.resize_as_(y[0]), lambda y: y[1].as_strided_((2,), (2,))]
)
def test_moving_a_tensor_within_its_storage_is_refused(move):
    with pytest.raises(tk.TraceError, match="use `reshape`"):
        tk.jit(on_a_copy(move))(torch.ones(4, 4, device=DEVICE))


def test_a_size_is_read_as_it_was_before_a_transpose_in_place(backend):
    def fn(x):
        pairs = x.clone().reshape(-1, 2).triu_().t_()
        return pairs[: pairs.shape[1] // 8] * pairs.shape[1]

    x = torch.arange(1.0, 17, device=DEVICE).view(4, 4)
    assert_close(tk.jit(fn, backend=backend)(x), fn(x))


def test_as_strided_scatter_writes_to_the_copy_that_it_is_given(backend):
    def fn(x):
        return x.clone().as_strided_scatter(-x[:2], (2,), (3,), 1)

    x = torch.arange(9.0, device=DEVICE)[3:]
    assert_close(tk.jit(fn, backend=backend)(x), fn(x))
    with pytest.raises(tk.TraceError, match="fills its storage"):
        tk.jit(lambda x: x[::2].as_strided_scatter(x[:2], (2,), (1,)), backend=backend)(x)


def test_a_write_to_a_floats_bits_does_not_lose_its_gradient_in_silence(backend):
    fn = on_a_copy(lambda y: y.view(torch.int32).bitwise_and_(-256))
    fast, x = tk.jit(fn, backend=backend), torch.rand(6, device=DEVICE)
    assert_close(fast(x), fn(x), rtol=0, atol=0)
    with pytest.raises(tk.UnsupportedError, match="gradient"):
        fast(x.requires_grad_())
