"""Faults that scan tools are known for. Each test has the right answer written out, and runs on every backend.

Those of large tensors, segments, tiles, complex numbers and start-up are with the other tests of these.
"""

import math

import pytest
import torch
from cases import affine, ema
from conftest import DEVICE
from torch.autograd import grad
from torch.testing import assert_close

import tracekern as tk

NAN, INF = math.nan, math.inf


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def assert_equal(got, want):
    assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def run(backend):
    return lambda fn, *args: tk.jit(fn, backend=backend)(*args)


def signed_recurrence(length):
    """Inputs for which float32 is exact under any bracketing, and the loop's result."""
    a, b = normal(2, length).unbind()
    a, b = a.sign(), (4 * b).round()
    state, states = 0.0, []
    for factor, term in zip(a.tolist(), b.tolist()):
        states.append(state := factor * state + term)
    return a, b, tensor(states)


def test_reverse_keeps_the_accumulated_side_on_the_left(run):
    a, b = tensor([1, 1.5, 0.8, 2]), tensor([1, -1, 0.5, 2])
    h = run(lambda a, b: tk.associative_scan(affine, (a, b), 0, reverse=True)[1], a, b)
    assert_close(h, tensor([3.15, 2.15, 2.1, 2]))


@pytest.mark.parametrize("length", [64, 128, 8192])
def test_operand_order(run, length):
    a, b, want = signed_recurrence(length)
    assert_equal(run(ema, a, b, 0), want)


def test_operand_order_one_past_every_tile_size(run):
    for power in range(15 if DEVICE.type == "cuda" else 10):
        a, b, want = signed_recurrence(2**power + 1)
        assert_equal(run(ema, a, b, 0), want)


@pytest.mark.parametrize("kind", ["looped", "split"])
def test_operand_order_across_tiles(kernel_backend, kind):
    a, b, want = signed_recurrence(200)
    assert_equal(tk.jit(ema, backend=kernel_backend, schedule=tk.Schedule(kind, tile=32))(a, b, 0), want)


def test_reduce_keeps_operand_order(run):
    last = run(lambda x: tk.reduce(lambda left, right: right, x, 0), torch.arange(128, device=DEVICE))
    assert_equal(last, tensor(127))


def test_combine_is_not_mistaken_for_a_sum(run):
    y = run(lambda x: tk.associative_scan(lambda p, q: p + q + p * q, x, 0), tensor([1.0, 2, 3]))
    assert_equal(y, tensor([1.0, 5, 23]))


def test_check_refuses_a_combine_that_is_not_associative(backend):
    with pytest.raises(tk.TracekernError, match="not associative"):
        tk.testing.check(lambda x: tk.associative_scan(lambda p, q: 0.5 * p + q, x, 0), normal(8), backends=[backend])


def test_cumsum_of_bools_counts(run):
    assert_equal(run(lambda x: x.cumsum(0), tensor([True] * 4)), tensor([1, 2, 3, 4]))


def test_leaves_keep_their_own_dtypes(run):
    def later_max(value0, at0, value1, at1):
        return torch.maximum(value0, value1), torch.where(value1 > value0, at1, at0)

    got = run(lambda *xs: tk.associative_scan(later_max, xs, 0), tensor([1.0, 3, 2]), tensor([0, 1, 2]))
    assert_equal(got, (tensor([1.0, 3, 3]), tensor([0, 1, 1])))


def test_bfloat16_accumulates_in_float32(run):
    got = run(lambda x: tk.cumsum(x, 0), tensor([1] * 4096, torch.bfloat16))
    assert_equal(got, torch.arange(1.0, 4097, device=DEVICE).bfloat16())


def test_bfloat16_rounds_before_a_fused_scan(run):
    x = tensor([-0.001] * 2048, torch.bfloat16)
    assert run(lambda x, b: ema(x.exp(), b, 0), x, torch.ones_like(x))[-1].item() == 2048


def test_input_survives_its_scan(run):
    x = tensor([1.0, 2, 3])
    assert_equal(run(lambda x: (x + x.cumsum(0)) * x, x), tensor([2.0, 10, 27]))
    assert_equal(x, tensor([1.0, 2, 3]))


def test_scan_then_sum_over_another_dim(run):
    def fn(x, y):
        return (x * y).cumsum(0).sum(1)

    x, y = (4 * normal(2, 16, 16, 16)).round()
    assert_equal(run(fn, x, y), fn(x, y))


def test_first_nan_wins(run):
    assert_equal(run(lambda x: (x.amax(), x.argmax()), tensor([6, NAN, 8, NAN])), (tensor(NAN), tensor(1)))


def test_ties(run):
    got = run(lambda x: (x.cummax(0).indices, x.argmax()), tensor([1.0, 3, 3]))
    assert_equal(got, (tensor([0, 1, 2]), tensor(1)))


def test_leaves_of_different_rank_need_a_negative_dim(run):
    with pytest.raises(tk.TracekernError, match=r"\[:, None\]"):
        run(lambda values, ids: tk.associative_scan(affine, (values, ids), 0), normal(64, 64), tensor([0] * 64))


def test_reset_in_reverse_with_init(run):
    def returns(reward, done):
        return tk.associative_scan(affine, (0.5, reward), 0, reverse=True, init=(1, 10), reset=done)[1]

    assert_equal(run(returns, tensor([1.0] * 4), tensor([False, True, False, False])), tensor([1.5, 1, 4, 6]))


@pytest.mark.parametrize(
    ("x", "want"), [([2, -INF, -INF, 1], [2, 2, 2, math.log(math.e**2 + math.e)]), ([-INF, -INF, 0], [-INF, -INF, 0])]
)
def test_logcumsumexp_of_infinities(run, x, want):
    assert_close(run(lambda x: x.logcumsumexp(0), tensor(x)), tensor(want))


def test_integer_division_rounds_down(run):
    got = run(lambda x, y: (x // y, x % y), tensor([1, -7]), tensor([-2, 3]))
    assert_equal(got, (tensor([-1, -3]), tensor([-1, 2])))


def test_padding_never_shows(run):
    def fn(x):
        return x.amax(1), x.prod(1), x.mean(1), x.var(1)

    x = 0.1 * normal(2, 65) - 1
    assert_close(run(fn, x), fn(x))


def test_combine_captures_a_tensor(run):
    c = tensor(10)
    assert_equal(
        run(lambda x: tk.associative_scan(lambda p, q: p + q + c, x, 0), tensor([1, 2, 3])), tensor([1, 13, 26])
    )


@pytest.mark.parametrize(("shape", "dim"), [((0, 3), 0), ((0, 3), 1), ((3, 1), 1)])
def test_nothing_to_scan(run, shape, dim):
    x = normal(*shape)
    assert_equal(run(lambda x: (x.cumsum(dim), tk.associative_scan(torch.mul, x, dim)), x), (x, x))


def test_bias_then_cumsum_just_past_a_threshold(run):
    x, bias = (4 * normal(1, 129, 64)).round(), torch.arange(64.0, device=DEVICE)
    assert_equal(run(lambda x, bias: (x + bias).cumsum(1), x, bias), (x + bias).cumsum(1))


def differentiable(*rows):
    return [tensor(row, torch.float32).requires_grad_() for row in rows]


def test_gradients_of_a_recurrence(run):
    a, b = differentiable([2, 3, 5], [7, 11, 13])
    h = run(ema, a, b, 0)
    assert [x.tolist() for x in (h, *grad(h.sum(), (a, b)))] == [[7, 32, 173], [0, 42, 32], [19, 6, 1]]


def test_gradients_at_ties_are_those_of_the_loop(run):
    (x,) = differentiable([1, 1, 1, 1])
    y = run(lambda x: tk.associative_scan(torch.maximum, x, 0), x)
    assert grad(y[-1], x)[0].tolist() == [0.125, 0.125, 0.25, 0.5]


def test_a_nan_before_a_reset_spoils_no_gradient_after_it(run):
    a, b = differentiable([1, NAN, 2, 3, 2], [1, NAN, 1, 1, 1])
    reset = tensor([False, False, True, False, False])
    h = run(lambda a, b: tk.associative_scan(affine, (a, b), 0, reset=reset)[1], a, b)
    assert [x[2:].tolist() for x in (h, *grad(h.sum(), (a, b)))] == [[1, 4, 9], [0, 3, 4], [10, 3, 1]]


def test_gradient_of_the_initial_state(run):
    a, b, state = differentiable([0.5, 0.5], [1, 1], 4)
    h = run(lambda a, b, state: tk.associative_scan(affine, (a, b), 0, init=(1, state))[1], a, b, state)
    assert (h.tolist(), grad(h[-1], state)[0].item()) == ([3, 2.5], 0.25)


def test_backward_takes_memory_linear_in_the_length(gpu_backend):
    length = 262_144
    a, b = (torch.ones(length, device=DEVICE, requires_grad=True) for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _, of_b = grad(tk.jit(ema, backend=gpu_backend)(a, b, 0).sum(), (a, b))
    assert torch.cuda.max_memory_allocated() - before <= 8 * a.nbytes  # a copy for each level of a tree makes 18
    assert_equal(of_b, torch.arange(length, 0.0, -1, device=DEVICE))


def test_function_without_source(run):
    names = {"tk": tk}
    exec("def fn(x):\n    return tk.associative_scan(lambda p, q: p * q, x + 1, 0)", names)
    assert_equal(run(names["fn"], tensor([1, 2, 3])), tensor([2, 6, 24]))


def test_long_cumsum_repeats_bit_for_bit(gpu_backend):
    fn, x = tk.jit(lambda x: x.cumsum(0), backend=gpu_backend), normal(1_000_003)
    first, *others = (fn(x) for _ in range(10))
    assert_close(first.double(), x.double().cumsum(0), rtol=0, atol=0.01)
    assert all(torch.equal(first.view(torch.int32), other.view(torch.int32)) for other in others)
