"""What the arguments of the scans and reductions mean."""

import itertools
import math
from functools import partial

import pytest
import torch
from torch._higher_order_ops.associative_scan import associative_scan as torch_scan
from torch._higher_order_ops.associative_scan import associative_scan_op, wrap_combine_fn_flat
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten

import tracekern as tk


def affine(left, right):
    (a0, b0), (a1, b1) = left, right
    return a0 * a1, b0 * a1 + b1


@pytest.fixture
def run(backend):
    return lambda fn, *args, **kwargs: tk.jit(fn, backend=backend)(*args, **kwargs)


@pytest.fixture
def tensor(device):
    return lambda values, dtype=None: torch.tensor(values, dtype=dtype, device=device)


def loop(a, b, reverse, init, exclusive, reset):
    """The second leaf of the affine scan of Python lists."""
    state, results = init, {}
    for i in range(len(a))[:: -1 if reverse else 1]:
        before = init if reset[i] else state
        state = b[i] if reset[i] or state is None else state * a[i] + b[i]
        results[i] = before if exclusive else state
    return [results[i] for i in range(len(a))]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("init", "exclusive"), [(None, False), (3, False), (3, True)])
@pytest.mark.parametrize("resets", [False, True])
def test_options_together(run, tensor, reverse, init, exclusive, resets):
    a, b = [2, -1, 3, 2, -2, 1, 3], [5, 1, -4, 2, 7, 3, -1]
    flags = [[resets and i in starts for i in range(7)] for starts in ((0, 3, 4), (2, 6))]
    options = {"init": init and (1, init), "exclusive": exclusive, "reset": tensor(flags).T if resets else None}
    xs = tensor(a)[:, None], tensor([b, b]).T
    _, result = run(tk.associative_scan, affine, xs, 0, reverse, **options)
    assert result.T.tolist() == [loop(a, b, reverse, init, exclusive, reset) for reset in flags]


def test_eager_brackets_every_length_in_order():
    for length in range(1, 20):
        a, b = torch.randint(-2, 3, (2, length))
        expected = loop(a.tolist(), b.tolist(), False, None, False, [False] * length)
        assert tk.associative_scan(affine, (a, b), 0)[1].tolist() == expected
        assert tk.reduce(affine, (a, b), 0)[1].item() == expected[-1]


def test_structures_and_combine_forms(run, tensor):
    x, positions = tensor([1.0, 3, 2]), tensor([0, 1, 2])

    def unpacked(best, where, value, position):
        return [torch.maximum(best, value), torch.where(value >= best, position, where)]

    def nested(left, right):
        best, where = unpacked(left["x"], *left["at"], right["x"], *right["at"])
        return {"at": [where], "x": best}

    expected = tensor([1.0, 3, 3]), tensor([0, 1, 1])
    assert_close(run(tk.associative_scan, unpacked, (x, positions), 0), expected)
    assert_close(
        run(tk.associative_scan, nested, {"x": x, "at": [positions]}, 0), {"x": expected[0], "at": [expected[1]]}
    )
    assert_close(run(tk.associative_scan, torch.maximum, x, 0), expected[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_float_leaf_neither_widens_nor_loses_digits(run, tensor, dtype):
    _, result = run(tk.associative_scan, affine, (0.999, tensor([1] * 64, dtype)), 0)
    expected = tensor([(1 - 0.999**n) / 0.001 for n in range(1, 65)], dtype)
    assert_close(result, expected, rtol=1e-11 if dtype == torch.float64 else 0, atol=0)


def test_an_int_leaf_counts(run, tensor):
    count, _ = run(tk.associative_scan, lambda a, x, b, y: (a + b, x + y), (1, tensor([5.0, 5, 5])), 0)
    assert_close(count, tensor([1, 2, 3]))


def test_dtypes_promote_to_a_fixed_point(run, tensor):
    def chain(a0, b0, c0, a1, b1, c1):
        return a1, b1 + 0 * a0, c1 + 0 * b0

    xs = tensor([1, 2], torch.float64), tensor([1.0, 2]), tensor([1, 2])
    assert_close(run(tk.associative_scan, chain, xs, 0), (xs[0],) * 3)
    assert_close(run(tk.associative_scan, torch.add, xs[2], 0, init=0.5), tensor([1.5, 3.5]))
    assert run(tk.associative_scan, torch.add, xs[1], 0, init=xs[0][0]).dtype == torch.float64
    assert run(tk.associative_scan, torch.add, xs[2].to(torch.int8), 0, init=1).dtype == torch.int8


@pytest.mark.parametrize(
    "scan",
    [
        lambda x: torch.cumsum(x, 0),
        lambda x: tk.cumsum(x, 0),
        lambda x: tk.associative_scan(torch.add, x, 0, init=0),
        lambda x: torch.cumsum(x.float(), 0, dtype=x.dtype),
    ],
)
def test_halves_accumulate_in_float32(run, tensor, scan):
    x = tensor([1] * 300, torch.bfloat16)
    assert torch.equal(run(scan, x), x.float().cumsum(0).bfloat16())


def test_a_combine_captures_tensors_floats_and_sizes(run, device):
    def fn(x, bias, gain):
        return tk.associative_scan(lambda a, b: a + b + bias.exp() + x.shape[1] + (a * 0 + 1) * gain, x, 1, init=0)

    for length, gain in ((4, 0.5), (5, 2.0)):
        x, bias = torch.randn(2, length, 3, device=device), torch.randn(2, 1, device=device)
        assert_close(run(fn, x, bias, gain), (x + bias.exp()[:, None] + length + gain).cumsum(1))


def test_a_combine_may_work_in_place_and_return_constants(run, tensor):
    def combine(total, _, x, __):
        total += x
        return total, 7

    x = tensor([1, 2, 3])
    assert_close(run(tk.associative_scan, combine, (x, 7), 0, init=(1, 7)), (tensor([2, 4, 7]), tensor([7, 7, 7])))
    assert_close(run(tk.reduce, combine, (x, 7), 0, init=(x[0], 7)), (tensor(7), tensor(7)))
    assert x.tolist() == [1, 2, 3]


def test_constants_in_a_combine_add_no_leaves():
    def fn(x):
        return tk.associative_scan(lambda a, b: torch.where(b > 0, a + b, 0.0) * torch.tensor(2.0), x, 0)

    (scan,) = tk.make_graph(fn)(torch.ones(3)).eqns
    assert len(scan.inputs) == 1


@pytest.mark.parametrize("name", ["eager", "ref"])
def test_nothing_crosses_a_reset_backward(name):
    a, b = torch.tensor([[1, math.nan, 2, 3, 2], [1, math.inf, 1, 1, 1]], requires_grad=True)
    reset = torch.tensor([False, False, True, False, False])
    _, h = tk.jit(tk.associative_scan, backend=name)(affine, (a, b), 0, init=(1, math.nan), reset=reset)
    assert h[2:].tolist() == [1, 4, 9]
    assert [g[2:].tolist() for g in torch.autograd.grad(h[2:].sum(), (a, b))] == [[0, 3, 4], [10, 3, 1]]


def test_cumsum_and_cumprod(run, tensor):
    x = tensor([2, 3, 4], torch.int8)
    results = [
        run(scan, x, 0, reverse, exclusive=exclusive)
        for scan, reverse, exclusive in itertools.product((tk.cumsum, tk.cumprod), (False, True), (False, True))
    ]
    expected = [[2, 5, 9], [0, 2, 5], [9, 7, 4], [7, 4, 0], [2, 6, 24], [1, 2, 6], [24, 12, 4], [12, 4, 1]]
    assert_close(results, list(tensor(expected)))
    assert_close(run(tk.cumsum, tensor(True), -1), tensor(1))


def test_cumsum_is_known_to_commute():
    (scan,) = tk.make_graph(tk.cumsum)(torch.ones(3), 0, True).eqns
    assert scan.params["combine"].commutative and scan.params["combine"].identity == (0,)


def test_reduce(run, tensor):
    x = tensor([[1, 2, 3], [4, 5, 6]])
    assert run(tk.reduce, lambda left, right: right, x, 1, True).tolist() == [[3], [6]]
    assert run(tk.reduce, affine, (2, x), 0, init=(1, tensor([0, 1, 2])))[1].tolist() == [6, 13, 20]
    assert run(tk.reduce, torch.add, x[:, :0], 1, init=5).tolist() == [5, 5]
    assert run(tk.reduce, torch.add, x[:0], 1).shape == (0,)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1)])
def test_empty_and_single_elements(run, device, shape):
    x = torch.ones(shape, device=device)
    result = run(tk.associative_scan, torch.add, x, 0)
    assert_close(result, x)
    assert result.add_(1).sum() == 2 * x.sum()  # it is no view of the input


def test_torchs_own_operator(run, tensor):
    def fn(a, b):
        return associative_scan_op(lambda a0, b0, a1, b1: affine((a0, b0), (a1, b1)), [a, b], ())[1]

    assert run(fn, tensor([2.0, 3, 5]), tensor([7.0, 11, 13])).tolist() == [7, 32, 173]


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="torch's scan needs CUDA tensors, if only fake ones")
def test_torchs_own_function_traces_to_one_scan():
    with FakeTensorMode():
        x = torch.empty(4, 8, device="cuda")
    graph = tk.make_graph(lambda a, b: torch_scan(affine, (a, b), 1, reverse=True))(x, x)
    primitives = [eqn.primitive for eqn in graph.eqns]
    assert primitives.count("scan") == 1 and "call" not in primitives


@pytest.mark.parametrize("kind", [tuple, list])
def test_torchs_operator_keeps_the_structure_of_xs(kind):
    """This is the call that `torch._higher_order_ops.associative_scan` makes, for CUDA tensors only."""

    def fn(xs):
        leaves, spec = tree_flatten(xs)
        combine = partial(
            wrap_combine_fn_flat, combine_fn=lambda a, b: kind(map(torch.maximum, a, b)), spec=spec, num_leaves=2
        )
        return torch.ops.higher_order.associative_scan(combine, leaves, additional_inputs=())

    x = torch.tensor([1, 3, 2])
    result = tk.jit(fn)(kind([x, -x]))
    assert type(result) is kind
    assert [leaf.tolist() for leaf in result] == [[1, 3, 3], [-1, -1, -1]]
