"""Tiles: padding never shows, indexing follows PyTorch, and mistakes are named."""

import pytest
import torch
import torch.nn.functional as F
from cases import modular
from conftest import DEVICE, GPU_BACKENDS, require
from evaluator import Translated

import tracekern as tk
from examples.tiles import last_state, matmul, row_sums_and_column_peaks, segment_sum


def normal(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def ways(fn):
    """The three that need no kernels."""
    return [tk.jit(fn, backend="ref"), tk.jit(fn, backend="eager"), Translated(fn)]


def agree(fn, *args, expected=None):
    ref, *others = ways(fn)
    expected = ref(*args) if expected is None else expected
    for run in (ref, *others):
        torch.testing.assert_close(run(*args), expected, rtol=1e-4, atol=1e-5)


def affine(left, right):
    return left[0] * right[0], left[1] * right[0] + right[1]


def in_place(x):
    x[0] = 7
    return x.mul_(2)


BLOCKWISE = {
    "reductions": lambda x: x + (-x.abs()).amax(0) + x.exp().sum(1, keepdim=True) + x.prod(0) + x.argmin(0),
    "means": lambda x: x - x.mean(0) + x.var(1, keepdim=True, correction=0) + x.shape[0] ** 0.5,
    "whole_block": lambda x: x + x.mean() + x.flatten().cumsum(0).view(x.shape) + x.argmax(),
    "softmax": lambda x: x.softmax(0) + x.logsumexp(1, keepdim=True),
    "reverse": lambda x: tk.associative_scan(affine, (x, x), 0, True, init=(1, 2))[1] + tk.cumsum(x, 1, True),
    "ordered_reduce": lambda x: x + tk.reduce(affine, (x, x), 0)[1],
    "views": lambda x: x.flip(0) + x[-1] + x.roll(1, 1) + x.T.cumsum(0).T + x.tril(),
    "shifts": lambda x: torch.cat([x[1:] - x[:-1], x[:1]]) + F.pad(x, (1, 0))[:, :-1],
    "gather": lambda x: x.gather(0, x.argmax(0, keepdim=True)) + x,
    "products": lambda x: x @ (x.T @ x) + torch.addmm(x, x, x.T @ x, alpha=0.5) + (x @ x[0])[:, None] + x[0] @ x[0],
    "scatter": lambda x: x.index_add(0, (x[:, 0] > 0).long() * (x.shape[0] - 1), x),
    "branch_on_size": lambda x: x + 1 if x.shape[0] == 4 else x * x.shape[1],
    "python_loop": lambda x: x + sum(x[i] for i in range(x.shape[0])),
    "in_place": in_place,
    "complex": lambda x: torch.complex(x, x.flip(1)).cumprod(0),
}


def blockwise(f, x, block):
    return torch.cat([torch.cat([f(y.clone()) for y in rows.split(block[1], 1)], 1) for rows in x.split(block[0])])


def tiled(f, block):
    return lambda x: tk.tile_map(lambda rows, cols: f(x[rows, cols]), x.shape, block=block)


@pytest.mark.parametrize("name", BLOCKWISE)
def test_an_edge_tile_is_just_shorter(name):
    x = normal(11, 13)
    agree(tiled(BLOCKWISE[name], (4, 5)), x, expected=blockwise(BLOCKWISE[name], x, (4, 5)))


def test_traces_are_reused_only_where_they_hold():
    def f(x):
        return torch.cat([x[1:] - x[:-1], x.mean(0, keepdim=True)]) + (x.shape[0] == 4)

    runs = ways(tiled(f, (6, 2)))
    for length in (17, 15, 14, 13, 12, 16, 23, 7, 6, 3, 1):
        x = normal(length, 2)
        for run in runs:
            torch.testing.assert_close(run(x), blockwise(f, x, (6, 2)))


def test_sizes_with_like_edges_share_a_graph():
    run = Translated(lambda x: tk.tile_map(lambda rows: x[rows].cumsum(0), x.shape[0], block=8))
    for length in (19, 28, 1006):
        assert run(torch.ones(length)).tolist() == [i % 8 + 1 for i in range(length)]
    assert len(set(run.graphs)) == 1


def test_a_tile_knows_its_place():
    def fn(x):
        def body(tile):
            facts = tile.index, tile.begin, tile.end, tile.size, tile.block_size, x[tile.begin], x[tile.end - 1]
            return {"facts": torch.stack([x[tile] * 0 + fact for fact in facts], 1)}

        return tk.tile_map(body, x.shape, block=4)

    ends = [(i, i // 4 * 4, min(i // 4 * 4 + 4, 7)) for i in range(7)]
    expected = torch.tensor([[i, begin, end, end - begin, 4, 10 * begin, 10 * end - 10] for i, begin, end in ends])
    agree(fn, torch.arange(7) * 10, expected={"facts": expected})


def test_empty():
    x = normal(0, 3)
    agree(tiled(torch.exp, None), x, expected=x)
    agree(lambda x: tk.tile_loop(lambda total, rows: total + x[rows].amax(), 0, 2.0), x, expected=torch.tensor(2.0))
    agree(segment_sum, x, torch.zeros(0, dtype=torch.int64), 2, expected=torch.zeros(2, 3))


INDICES = {
    "apart": lambda tile, i: (i, slice(None), i),
    "beside_an_int": lambda tile, i: (1, tile, i[:2]),
    "ellipsis": lambda tile, i: (..., None, tile),
    "two_dims": lambda tile, i: (tile, i[:, None], i),
    "stepped": lambda tile, i: (i[0], slice(1, None, 2), tile.index - 7),
}


@pytest.mark.parametrize("name", INDICES)
def test_an_index_means_what_it_does_in_torch(name):
    class Slice:
        def __init__(self, start):
            self.index = torch.arange(7)[start : start + 4]
            self.slice = slice(start, start + 4)

    def fn(x, i):
        def body(tile):
            index = INDICES[name](tile, i)
            keep = x[index] > 0
            return tk.scatter_add(index, tk.load(x, index, mask=keep, other=-1), mask=keep | (x[index] < -1))

        return tk.tile_map(body, 7, block=4, out_shape=x.shape)

    x, i, expected = normal(7, 7, 7), torch.tensor([2, -1, 2]), torch.zeros(343)
    for start in (0, 4):
        index = tuple(getattr(each, "slice", each) for each in INDICES[name](Slice(start), i))
        values = torch.where(x > 0, x, -1.0 * (x < -1))[index]
        expected.index_add_(0, torch.arange(343).view(7, 7, 7)[index].flatten(), values.flatten())
    agree(fn, x, i, expected=expected.view(7, 7, 7))


@pytest.mark.parametrize("length", [11, 9, 8, 3])
def test_loops_keep_their_order(length):
    def fn(a, b):
        def step(carry, tile):
            return modular(carry, tk.reduce(modular, (a[:, tile], b[:, tile]), 1))

        return tk.tile_loop(step, a.shape[1], (1, 0), block=4)

    a, b = (normal(2, 3, length) * 100).long().abs()
    agree(fn, a, b, expected=tk.reduce(modular, (a, b), 1))


def test_nesting(kernel_backend):
    def loops(x):
        def outer(total, rows):
            return tk.tile_loop(lambda inner, cols: inner / 2 + x[rows, cols].mean(0).amax(), 13, total, block=5)

        return tk.tile_loop(outer, 11, 0, block=4)

    def maps(x):
        def outer(rows):
            return tk.tile_map(lambda cols: x[rows, cols].softmax(0).cumsum(1).T, 13, block=5).T

        return tk.tile_map(outer, 11, block=4)

    def loop_over_a_tile(x):
        def outer(rows):
            return x[rows] + tk.tile_loop(lambda total, i: total / 2 + x[rows][i].sum(0), rows.size, 0, block=2)

        return tk.tile_map(outer, 11, block=4)

    for fn in (loops, maps, loop_over_a_tile):
        agree(fn, normal(11, 13))
        tk.testing.check(fn, normal(11, 13, device=DEVICE), backends=[kernel_backend])


def test_carries_can_swap_or_stay(backend):
    def fn(x):
        return tk.tile_loop(lambda c, tile: (c[1], c[0] + x[tile].sum(), c[2]), x.shape[0], (0, 1, 5), block=3)

    assert [*map(int, tk.jit(fn, backend=backend)(torch.arange(8, device=DEVICE)))] == [13, 16, 5]


def test_a_number_as_init_takes_the_precision_of_the_carry():
    x = normal(7).double()
    total = tk.tile_loop(lambda total, tile: total + 0 * x[tile].sum(), 7, 0.1, block=4)
    assert total.dtype == torch.float64 and total.item() == 0.1


def test_halves_are_summed_in_float32(backend):
    def fn(x):
        return tk.tile_map(lambda tile: tk.scatter_add(tile.index * 0, x[tile]), x.shape, block=64, out_shape=1)

    assert tk.jit(fn, backend=backend)(torch.ones(300, dtype=torch.bfloat16, device=DEVICE)).tolist() == [300]


def test_the_last_segment_of_a_partial_tile_is_counted(backend):
    values, ids = torch.ones(131, 17, device=DEVICE), torch.zeros(131, dtype=torch.int64, device=DEVICE)
    assert tk.jit(segment_sum, backend=backend)(values, ids, 2).tolist() == [[131] * 17, [0] * 17]


def test_deterministic_algorithms_avoid_atomics():
    arguments = normal(300, 32), torch.zeros(300, dtype=torch.int64), 2
    torch.use_deterministic_algorithms(True)
    try:
        assert "atomic" not in tk.jit(segment_sum).lower(*arguments, backend=require("triton")).source
        agree(segment_sum, *arguments)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "atomic" in tk.jit(segment_sum).lower(*arguments, backend="triton").source


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_the_examples_fuse(backend):
    def lowered(fn, *args):
        result = tk.jit(fn, backend=require(backend)).lower(*args)
        assert not result.calls
        return result

    x, ids = torch.empty(1003, 1003, device="meta"), torch.empty(1003, dtype=torch.int64, device="meta")
    product = lowered(matmul, x.bfloat16(), x.bfloat16(), lambda total, rows, cols: total + x[0, cols])
    assert len(product.kernels) == 1 and ("dot(" in product.source) == (backend == "triton")
    assert len(lowered(last_state, x, x).kernels) == 1
    assert len(lowered(row_sums_and_column_peaks, x).kernels) == 2
    assert len(lowered(segment_sum, x, ids, 9).kernels) == 2  # the first fills the output with zeros


def test_gradients_are_right_or_refused():
    a, b = (x.double().requires_grad_() for x in normal(2, 6, 35))
    for fn in (last_state, lambda a, b: segment_sum(a.T * b.T, torch.arange(35) // 4, 9)):
        assert torch.autograd.gradcheck(tk.jit(fn, backend="eager"), (a, b), fast_mode=True)
        with pytest.raises(tk.UnsupportedError, match="gradient"):
            tk.jit(fn, backend=require("triton"))(a, b)


def test_check_tries_several_blocks():
    def fn(x, block):
        return tk.tile_map(lambda tile: x[tile].cumsum(0), x.shape, block=block)

    assert "eager" in tk.testing.check(fn, normal(11), 4, backends=["eager"]).ran
    with pytest.raises(tk.testing.CheckError, match="block=None must not matter"):
        tk.testing.check(fn, normal(11), None, backends=["eager"])


def over(body, **options):
    return lambda x: tk.tile_map(lambda tile: body(x, tile), x.shape[0], **{"block": 4, **options})


def assign(x, tile):
    x.clone()[tile] = 0


MISTAKES = {
    "must start with its tiles": (over(lambda x, tile: x[tile].sum(0, keepdim=True)), tk.ArgumentError),
    "later dims must be whole": (over(lambda x, tile: x[tile] @ x[tile].T), tk.ArgumentError),
    "give `out_shape`": (over(lambda x, tile: tk.scatter_add(tile, x[tile])), tk.ArgumentError),
    "positive ints": (over(lambda x, tile: x[tile], block=0), tk.ArgumentError),
    "cover 11 positions": (over(lambda x, tile: x[:, tile].T), tk.BadIndexError),
    "cannot assign": (over(assign), tk.TraceError),
    "must be a bool": (over(lambda x, tile: tk.load(x, tile, mask=x[tile])), tk.ArgumentError),
    "function of 2 arguments": (lambda x: tk.tile_map(lambda tile: x[tile], x.shape), tk.ArgumentError),
    "keep its shape": (lambda x: tk.tile_loop(lambda c, t: x[t, 0], 11, x[0], block=4), tk.ArgumentError),
    "edge tile's carry": (lambda x: tk.tile_loop(lambda c, t: x[t], 11, 0, block=4), tk.ArgumentError),
    "structure of init": (lambda x: tk.tile_loop(lambda c, t: (c, c), 11, 0, block=4), tk.ArgumentError),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    fn, error = MISTAKES[message]
    for run in ways(fn):
        with pytest.raises(error, match=message) as caught:
            run(normal(11, 3))
        assert __file__ in caught.value.location


@pytest.mark.parametrize("shift", [1, -12])
def test_a_bad_index_is_reported(shift):
    loads = over(lambda x, tile: tk.load(x, tile.index + shift, mask=tile.index >= 0))
    adds = over(lambda x, tile: tk.scatter_add(tile.index + shift, x[tile]), out_shape=11)
    reads_padding = over(lambda x, tile: x[tile][tile.index * 0 + 3])
    for fn in (loads, adds, reads_padding):
        for run in (*ways(fn), tk.jit(fn, backend=require("triton"))):
            with pytest.raises(IndexError):
                run(normal(11))


def test_a_body_cannot_write_to_what_it_captures():
    def fn(x):
        count = torch.zeros(())
        return tk.tile_map(lambda tile: x[tile] + count.add_(1), x.shape, block=4)

    with pytest.raises(tk.TraceError, match="captured tensor"):
        tk.jit(fn)(normal(11))


def test_an_op_without_a_lowering_runs_only_in_torch():
    fn, x = over(lambda x, tile: x[tile].sort().values), normal(11)
    assert torch.equal(tk.jit(fn, backend="eager")(x), tk.jit(fn, backend="ref")(x))
    with pytest.raises(tk.UnsupportedError, match="`sort`"):
        tk.make_graph(fn)(x)
