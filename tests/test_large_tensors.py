"""Tensors of more than 2^31 elements, and grids far longer than the 65,535 blocks that CUDA allows on two of its axes.

Elements are bytes, whose sums wrap, so that each test fits in 8 GB.
"""

import pytest
import torch

import tracekern as tk

pytestmark = pytest.mark.usefixtures("gpu_backend", "room", "watchdog")

SQUARE = (2**15 + 16, 2**16 + 16)


def random_bytes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8, device="cuda")


def jit(fn, backend, kind, *args):
    fn = tk.jit(fn, backend=backend, schedule=tk.Schedule(kind))
    assert kind is None or kind in [kernel.plan.kind for kernel in fn.lower(*args).kernels]
    return fn


@pytest.mark.parametrize(
    ("kind", "shape", "dim", "reverse"),
    [
        ("looped", (2**17 + 1, 2**14 + 1), 1, False),
        ("persistent", (2**25 + 3, 65), 1, True),
        ("persistent", (33, 2**26 + 16), 0, False),
        ("looped", SQUARE, 0, True),
        ("split", (2**31 + 2**20 + 5,), 0, True),
        ("split", (2**25 + 7, 64), 0, False),
        (None, (2**17 + 1, 5, 2**12), 1, False),
    ],
    ids=str,
)
def test_scans(kind, shape, dim, reverse, gpu_backend):
    """Each step of the result is that element of the input, which makes every row its own scan."""
    x, steps = random_bytes(*shape), shape[dim] - 1
    y = jit(lambda x: tk.associative_scan(torch.add, x, dim, reverse), gpu_backend, kind, x)(x)
    first, before, after = (-1, 1, 0) if reverse else (0, 0, 1)
    assert torch.equal(y.select(dim, first), x.select(dim, first))
    x.narrow(dim, after, steps).add_(y.narrow(dim, before, steps))
    assert torch.equal(x, y)


@pytest.mark.parametrize(
    ("kind", "shape", "dim"), [("persistent", (2**25 + 3, 65), 1), ("looped", SQUARE, 0), ("split", SQUARE, 1)], ids=str
)
def test_reductions(kind, shape, dim, gpu_backend):
    x = random_bytes(*shape)
    got = jit(lambda x: tk.reduce(torch.add, x, dim), gpu_backend, kind, x)(x)
    assert torch.equal(got, x.sum(dim, dtype=torch.int8))


def test_positions_and_counts(gpu_backend):
    x = torch.ones(2**31 + 99, dtype=torch.int8, device="cuda")
    x[2**31 + 7] = 2
    got = tk.jit(lambda x: (x.argmax(), x.sum()), backend=gpu_backend)(x)
    assert [each.item() for each in got] == [2**31 + 7, 2**31 + 100]


def test_pointwise_views(gpu_backend):
    x = random_bytes(*SQUARE)
    got = tk.jit(lambda x: ~x.t().flip(0), backend=gpu_backend)(x)
    assert torch.equal(got.bitwise_not_().t(), x.flip(1))


def test_few_elements_far_apart(gpu_backend):
    """Only the offsets are large, not the sizes."""
    x, rows = random_bytes(*SQUARE), torch.tensor([SQUARE[0] - 1, 0, 2**15], dtype=torch.int32, device="cuda")
    column = x[:, -3:]
    assert torch.equal(tk.jit(lambda x: x.cumsum(0), backend=gpu_backend)(column), column.cumsum(0))
    assert torch.equal(tk.jit(lambda x, rows: x[rows].cumsum(1), backend=gpu_backend)(x, rows), x[rows].cumsum(1))


def test_segments(gpu_backend):
    x, length = random_bytes(2**24 + 2**12, 128), 2**12
    count, ids = len(x) // length, torch.arange(len(x), device="cuda") // length
    got = tk.jit(lambda x, ids: tk.segment_reduce(torch.add, x, ids, count, init=0), backend=gpu_backend)(x, ids)
    assert torch.equal(got, x.view(count, length, -1).sum(1, dtype=torch.int8))


def test_segments_that_start_past_2_to_the_31(gpu_backend):
    x, rows, count = random_bytes(2, 2**16), torch.tensor([2**15, 1], device="cuda"), 2**15 + 1
    got = tk.jit(lambda x, rows: tk.segment_reduce("max", x, rows, count, sorted=False), backend=gpu_backend)(x, rows)
    assert torch.equal(got, torch.full_like(got, -128).index_copy_(0, rows, x))


def test_a_scatter(gpu_backend):
    x, rows, new = random_bytes(2**15 + 1, 2**16), torch.tensor([2**15, 1], device="cuda"), random_bytes(2, 2**16)
    got = tk.jit(lambda x, rows, new: x.index_copy(0, rows, new), backend=gpu_backend)(x, rows, new)
    assert torch.equal(got, x.index_copy_(0, rows, new))
