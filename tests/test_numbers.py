"""Numbers at the edges of their dtypes: those that do not fit, and the zero that has a sign."""

import math

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE
from torch.testing import assert_close

import tracekern as tk


def assigned(x, index, number):
    x = x.clone()
    x[index] = number
    return x


def first(x):
    return torch.zeros(1, dtype=torch.int64, device=x.device)


STORES = {
    "full": lambda x, n: torch.full(x.shape, n, dtype=x.dtype, device=x.device),
    "lone_full": lambda x, n: x.new_full((), n),
    "full_like": lambda x, n: torch.full_like(x, n),
    "fill_": lambda x, n: x.clone().fill_(n),
    "masked_fill": lambda x, n: x.masked_fill(x > 1, n),
    "where": lambda x, n: torch.where(x > 1, n, x),
    "pad": lambda x, n: F.pad(x, (1, 1), value=n),
    "index_fill": lambda x, n: x.index_fill(0, first(x), n),
    "scatter": lambda x, n: x.scatter(0, first(x), n),
}
OF_INTS = {
    "clamp": lambda x, n: x.clamp(max=n),
    "clamp_min": lambda x, n: x.clamp_min(n),
    "clamp_both": lambda x, n: x.clamp(-abs(n), abs(n)),
    "clamp_to_size": lambda x, n: x.clamp_max(x.shape[0] * abs(n)),
    "hardtanh": lambda x, n: F.hardtanh(x, 0, abs(n)),
    "alpha": lambda x, n: x.add(x, alpha=n),
    "assign": lambda x, n: assigned(x, slice(1, None), n),
    "init": lambda x, n: tk.associative_scan(torch.maximum, x, 0, init=n),
    "segment_init": lambda x, n: tk.segment_reduce("max", x, first(x).expand(3), 2, init=n),
    "loop_init": lambda x, n: tk.tile_loop(lambda top, tile: top + x[tile].amax(), 3, n),
    "other": lambda x, n: tk.tile_map(lambda tile: tk.load(x, tile.index, mask=tile.index > 0, other=n), 3),
    "combine": lambda x, n: tk.associative_scan(lambda p, q: torch.maximum(p, q).clamp(min=n), x, 0),
    "wrapping": lambda x, n: (x + n, x * n, x < n, x & n),
}
INTS = [(torch.int8, 127), (torch.int8, 300), (torch.uint8, -1)]
FLOATS = [(torch.float16, -1e9), (torch.float16, -math.inf), (torch.float32, 1e39)]


def outcome(fn, *args):
    try:
        return fn(*args)
    except (RuntimeError, tk.TracekernError) as error:
        assert "overflow" in str(error) or "outside the representable range" in str(error)
        return error


@pytest.mark.parametrize("name", [*STORES, *OF_INTS])
def test_a_number_overflows_where_it_does_in_torch(name, kernel_backend):
    fn = (STORES | OF_INTS)[name]
    for dtype, number in INTS + FLOATS * (name in STORES):
        x = torch.tensor([1, 44, 3], dtype=dtype, device=DEVICE)
        want, got = (outcome(tk.jit(fn, backend=each), x, number) for each in ("ref", kernel_backend))
        if isinstance(want, Exception):
            assert isinstance(got, tk.TraceError) and got.location == want.location, (dtype, number)
        else:
            assert_close(got, want, rtol=0, atol=0)


def test_each_call_checks_its_float(backend):
    fn, x = tk.jit(STORES["masked_fill"], backend=backend), torch.arange(3.0, device=DEVICE).half()
    for fits in (-1e4, -math.inf):
        assert fn(x, fits).tolist() == [0, 1, fits]
        with pytest.raises(tk.TraceError, match="overflow") as caught:
            fn(x, -1e9)
        assert "masked_fill" in str(caught.value)


def test_each_call_checks_a_size(backend):
    fn = tk.jit(lambda x: torch.full_like(x, x.shape[0]), backend=backend)
    x = torch.zeros(128, dtype=torch.int8, device=DEVICE)
    assert fn(x[:127])[0] == 127
    with pytest.raises(tk.TraceError, match="overflow"):
        fn(x)


@pytest.mark.parametrize("fn", [lambda x, n: x * (1 / n), lambda x, n: x.clamp(max=1 / n)])
def test_a_later_call_divides_by_zero(fn, backend):
    fn, x = tk.jit(fn, backend=backend), torch.ones(3, device=DEVICE)
    assert fn(x, 2.0).tolist() == [0.5] * 3
    with pytest.raises(tk.TraceError, match="ZeroDivisionError") as caught:
        fn(x, 0.0)
    assert caught.value.location.startswith(__file__)


WRONG_DTYPES = [
    lambda x: F.softplus(x),
    lambda x: (x / 2) & 1,
    lambda x: (x / 2).add(x, alpha=1j),
    lambda x: F.gelu(x),
    lambda x: F.huber_loss(x, x),
    lambda x: x.index_select(0, x / 2),
    lambda x: x.index_put((x / 2,), x),
    lambda x: x.index_put((x,), x / 2),
    lambda x: F.layer_norm(x / 2, (3,), x.double()),
    lambda x: x.add(x, alpha=0.5),
    lambda x: 1 - (x > 0),
    lambda x: (x > 0).argmax(),
    lambda x: x.index_add(0, x, x / 2),
    lambda x: x.clone().mul_(0.5),
    lambda x: x.clone().div_(2),
    lambda x: x.clone().clamp_(max=0.5),
    lambda x: (x / 2).mul_(1j),
]


@pytest.mark.parametrize("fn", WRONG_DTYPES)
def test_an_op_on_a_dtype_that_it_does_not_take(fn, backend):
    with pytest.raises(tk.TracekernError) as caught:
        tk.jit(fn, backend=backend)(torch.arange(3, device=DEVICE))
    assert caught.value.location == f"{__file__}:{fn.__code__.co_firstlineno}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [1, 5, 64])
def test_sums_of_negative_zeros(length, dtype, backend):
    def fn(x):
        named = x.sum(1), x.mean(1), x.nansum(1), torch.complex(x.float(), x.float()).sum(1).imag
        return named, (tk.reduce(torch.add, x, 1), tk.associative_scan(torch.add, x, 1))

    named, own = tk.jit(fn, backend=backend)(torch.full((2, length), -0.0, dtype=dtype, device=DEVICE))
    assert not any(x.signbit().any() for x in named)
    assert all(x.signbit().all() for x in own)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_number_is_added_to_a_half_as_on_its_device(dtype, backend):
    """A CPU rounds the number first, and a GPU does not. Where the two cancel, that is the whole result."""

    def fn(x, number):
        return x - 1.7, number - x, x + -number, (x - number) > 0

    x = torch.tensor([1.7, 1.5, 2, -0.1], dtype=dtype, device=DEVICE)
    assert_close(tk.jit(fn, backend=backend)(x, 1.7), fn(x, 1.7), rtol=0, atol=0)


def with_a_scalar(x, scalar):
    return x - scalar, scalar - x, x * scalar, x.clone().add_(scalar, alpha=-1), x.clone().mul_(scalar)


def test_a_gpu_takes_a_scalar_from_the_cpu_unrounded(gpu_backend):
    x, scalar = torch.linspace(1, 2, 129, dtype=torch.bfloat16, device=DEVICE), torch.tensor(1.7)
    for backend in (gpu_backend, "eager"):
        assert_close(tk.jit(with_a_scalar, backend=backend)(x, scalar), with_a_scalar(x, scalar), rtol=0, atol=0)


@pytest.mark.parametrize(("place", "is_rounded"), [("cpu", False), ("meta", True)])
def test_only_a_scalar_on_the_halves_own_device_is_rounded(place, is_rounded):
    graph = tk.make_graph(with_a_scalar)(torch.ones(3, device="meta").bfloat16(), torch.tensor(1.7, device=place))
    assert any(x.dtype == torch.bfloat16 and not x.shape for eqn in graph.eqns for x in eqn.outputs) == is_rounded
