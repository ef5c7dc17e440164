"""`segment_reduce`, against a Python loop over each segment's rows."""

import math
from functools import reduce
from unittest import mock

import pytest
import torch
from cases import PRIME, affine, modular
from conftest import DEVICE, GPU_BACKENDS, require
from evaluator import Translated
from torch.testing import assert_close

import tracekern as tk
from tracekern.translate import segments

ON_GPU = DEVICE.type == "cuda"


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def ints(low, high, *shape):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(sum(shape)))


def by_loop(combine, leaves, ids, count, init):
    totals = []
    for segment in range(count):
        rows = list(zip(*(x[ids == segment] for x in leaves)))
        empty = [torch.full(x.shape[1:], filler, dtype=x.dtype) for x, filler in zip(leaves, init)]
        totals.append(reduce(combine, rows) if rows else empty)
    return tuple(map(torch.stack, zip(*totals)))


@pytest.fixture(params=["ref", "eager", "graph"])
def compiler(request):
    """The graph, with tiles of 4 rows, shows every way in which a segment can meet a tile's edge."""
    with mock.patch.object(segments, "_rows_per_tile", lambda width: 4):
        yield Translated if request.param == "graph" else lambda fn: tk.jit(fn, backend=request.param)


def compose_segments(a, b, ids):
    return tk.segment_reduce(modular, (a, b), ids, 9, init=(1, 0))


@pytest.mark.parametrize("row_shape", [(), (3,), (2, 1)])
def test_rows_keep_their_order_wherever_segments_end(compiler, row_shape):
    fn = compiler(lambda a, b, ids: compose_segments(a, b, ids))
    for rows in (1, 2, 3, 4, 5, 8, 9, 23, 24):
        for ids in (ints(0, 9, rows), ints(3, 5, rows), torch.full((rows,), 8), torch.arange(rows) // 4):
            ids, (a, b) = ids.sort().values, ints(1, PRIME, 2, rows, *row_shape)
            assert_close(fn(a, b, ids), by_loop(modular, (a, b), ids, 9, (1, 0)))


def test_unsorted_ids_keep_the_order_within_a_segment(compiler):
    ids, (a, b) = ints(0, 5, 40).int(), ints(1, PRIME, 2, 40, 2)
    fn = compiler(lambda a, b, ids: tk.segment_reduce(modular, (a, b), ids, 6, init=(1, 0), sorted=False))
    assert_close(fn(a, b, ids), by_loop(modular, (a, b), ids, 6, (1, 0)))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float64], ids=str)
def test_named_ops_promote_and_fill_as_torch_does(compiler, dtype):
    x, ids = ints(0, 3, 3, 11).to(dtype).t(), tensor([0] * 2 + [2] * 9).cpu()
    limits = (-math.inf, math.inf) if dtype.is_floating_point else (0, 1 if dtype == torch.bool else 255)
    floats = x if dtype.is_floating_point else x.float()
    ops = {"sum": (x, torch.sum, 0), "prod": (x, torch.prod, 1), "mean": (floats, torch.mean, 0)}
    ops |= {"max": (x, torch.amax, limits[0]), "min": (x, torch.amin, limits[1])}
    results = compiler(lambda x, ids: {name: tk.segment_reduce(name, x, ids, 3) for name in ops})(x, ids)
    for name, (values, op, identity) in ops.items():
        first, last = op(values[:2], 0), op(values[2:], 0)
        assert_close(results[name], torch.stack([first, torch.full_like(first, identity), last]), msg=name)


def test_halves_are_rounded_once(compiler):
    x, ids = torch.ones(301, dtype=torch.bfloat16), torch.zeros(301, dtype=torch.int64)
    assert compiler(lambda x, ids: tk.segment_reduce("sum", x, ids, 1))(x, ids).tolist() == [300]


def test_init_only_fills_and_captured_values_reach_every_tile(compiler):
    x, ids, init = torch.ones(10, 2), tensor([0] + [2] * 9).cpu(), torch.tensor([5.0, 6.0])

    def fn(x, ids, init, toll, scale):
        return tk.segment_reduce(lambda left, right: left + right + toll * scale, x, ids, len(init) + 1, init=init)

    assert compiler(fn)(x, ids, init, torch.tensor([5.0, 10.0]), 2.0).tolist() == [[1, 1], [5, 6], [89, 169]]


def test_pytrees_and_complex_numbers(compiler):
    xs, ids = {"z": torch.arange(6) * 1j, "x": torch.arange(6.0)}, torch.tensor([0, 1, 1, 1, 1, 1])
    result = compiler(lambda xs, ids: tk.segment_reduce("mean", xs, ids, 3))(xs, ids)
    assert_close(result, {"z": torch.tensor([0, 3j, 0]), "x": torch.tensor([0.0, 3, 0])})


@pytest.mark.parametrize(("shape", "count"), [((0, 3), 2), ((0,), 0), ((4, 0), 2)])
def test_nothing_to_reduce(backend, shape, count):
    x, ids = torch.ones(shape, device=DEVICE), tensor([0] * shape[0], torch.int64)
    result = tk.jit(lambda x, ids: tk.segment_reduce("prod", x, ids, count), backend=backend)(x, ids)
    assert_close(result, x.new_ones(count, *shape[1:]))


def test_a_maximum_of_negative_numbers_is_negative(backend):
    fn = tk.jit(lambda x, ids: tk.segment_reduce("max", x, ids, 2), backend=backend)
    assert_close(fn(tensor([-0.1, -0.2, -0.3]), tensor([0, 0, 1])), tensor([-0.1, -0.3]))


@pytest.mark.parametrize("name", ["ref", "eager", *GPU_BACKENDS])
def test_ids_that_float32_cannot_tell_apart(name):
    def fn(x, ids):
        return tk.segment_reduce("max", x, ids, 2**24 + 2)[2**24 :]

    is_interpreted = name in GPU_BACKENDS and not ON_GPU  # it would take minutes to fill the result
    fn = Translated(fn) if is_interpreted else tk.jit(fn, backend=require(name, DEVICE))
    assert fn(tensor([2, 3, 1], torch.uint8), tensor([2**24, 2**24, 2**24 + 1])).tolist() == [3, 1]


@pytest.mark.skipif(ON_GPU, reason="a failed assertion on a GPU ends the process's use of it")
@pytest.mark.parametrize(
    "ids",
    [
        [-1, 0, 0, 0, 0, 1],
        [-1] * 6,
        [0, 0, 1, 1, 1, 3],
        [3] * 6,
        [0, 1, 0, 2, 2, 2],
        [1, 1, 1, 1, 0, 0],
        [0] * 5 + [2**32],
    ],
    ids=str,
)
def test_bad_ids_are_reported(compiler, ids):
    with pytest.raises(tk.BadIndexError, match="sorted=False"):
        compiler(lambda x, ids: tk.segment_reduce("sum", x, ids, 3))(torch.ones(6), torch.tensor(ids))


@pytest.mark.skipif(ON_GPU, reason="a failed assertion on a GPU ends the process's use of it")
@pytest.mark.parametrize("ids", [[1, 0], [0, 3]], ids=str)
def test_kernels_report_bad_ids(kernel_backend, ids):
    fn = tk.jit(lambda x, ids: tk.segment_reduce("sum", x, ids, 3), backend=kernel_backend)
    with pytest.raises(tk.BadIndexError, match="sorted=False") as caught:
        fn(torch.ones(2), torch.tensor(ids))
    assert __file__ in str(caught.value)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"combine": "median"}, "one of 'sum'"),
        ({"combine": torch.add}, "needs `init`"),
        ({"ids": torch.zeros(4)}, "int32 or int64"),
        ({"ids": torch.zeros(3, dtype=torch.int64)}, r"shape \(4,\)"),
        ({"ids": torch.zeros(4, 1, dtype=torch.int64)}, r"shape \(4,\)"),
        ({"num_segments": -1}, "num_segments"),
        ({"num_segments": torch.tensor(2)}, "num_segments"),
        ({"num_segments": 0}, "out of range"),
        ({"xs": torch.ones(())}, "rank 0"),
        ({"init": torch.ones(3)}, "init has shape"),
        ({"sorted": None}, "True or False"),
    ],
)
def test_bad_arguments(change, words):
    good = {"combine": "sum", "xs": torch.ones(4, 2), "ids": torch.zeros(4, dtype=torch.int64), "num_segments": 2}
    with pytest.raises(tk.TracekernError, match=words) as caught:
        tk.segment_reduce(**good | change)
    assert __file__ in caught.value.location


@pytest.mark.parametrize("name", ["ref", "eager"])
def test_gradients(name):
    def fn(a, b, init, ids):
        states = tk.segment_reduce(affine, (a, b), ids, 4, init=(1, init), sorted=False)
        return states[1], tk.segment_reduce("mean", a, ids.sort().values, 4)

    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((7, 2), (7, 2), (2,))]
    assert torch.autograd.gradcheck(tk.jit(fn, backend=name), (*inputs, torch.tensor([3, 0, 3, 3, 1, 0, 3])))


def test_vmap_over_the_rows_of_several_tables():
    x, ids = torch.randn(3, 4, 2), torch.tensor([0, 0, 0, 2])
    result = torch.vmap(lambda x: tk.segment_reduce("sum", x, ids, 3))(x)
    assert_close(result, torch.zeros(3, 3, 2).index_add(1, ids, x))


def test_new_sizes_outside_jit_share_a_trace():
    tk.segment_reduce("sum", torch.ones(5, 3), torch.arange(5), 7)
    with mock.patch("tracekern.dispatch.make_trace", side_effect=AssertionError("traced again")):
        assert tk.segment_reduce("sum", torch.ones(9, 3), torch.arange(9), 11).sum() == 27


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_a_gather_fuses_in_and_new_counts_compile_nothing(name):
    fn = tk.jit(lambda x, source, ids: tk.segment_reduce("sum", x[source], ids, x.shape[0]), backend=require(name))

    def lowered(nodes, edges):
        source, ids = (torch.empty(edges, dtype=torch.int64, device="meta") for _ in range(2))
        return fn.lower(torch.empty(nodes, 32, device="meta"), source, ids)

    first = lowered(3000, 50_001)
    assert not first.calls
    assert len([kernel for kernel in first.kernels if kernel.plan.kind != "pointwise"]) == 2, first
    assert len([kernel for kernel in first.kernels if "x" in (buffer.name for buffer in kernel.reads)]) == 1, first
    assert {lowered(3001, edges).source for edges in (50_002, 50_044, 50_047, 128 * 400)} == {first.source}
