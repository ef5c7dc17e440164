"""What each rank of a group runs for `test_sharded`. Every rank builds the same whole tensors, and checks its part."""

import math
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves

import tracekern as tk

CASES = {}
ROWS, TIME, WHOLE = (Shard(0),), (Shard(1),), (Replicate(),)
randn = partial(torch.randn, dtype=torch.float64)


def case(function):
    CASES[function.__name__] = function
    return function


def affine(left, right):
    (a0, b0), (a1, b1) = left, right
    return a0 * a1, b0 * a1 + b1


class Rank:
    def __init__(self, device, backend):
        self.device, self.backend, self.size = device, backend, dist.get_world_size()
        self.mesh = DeviceMesh.from_group(dist.group.WORLD, device)

    def place(self, x, placements, mesh=None):
        """With None, a plain tensor."""
        local = x.detach().to(self.device)
        if placements is not None:
            local = distribute_tensor(local, mesh or self.mesh, placements, src_data_rank=None)
        return local.requires_grad_(x.requires_grad)

    def assert_part_of(self, got, want):
        """Gathers nothing, since gloo cannot do that for a DTensor on CUDA."""
        if isinstance(got, DTensor):
            assert got.shape == want.shape
            placements = [Replicate() if x.is_partial() else x for x in got.placements]
            want = self.place(want.detach(), placements, got.device_mesh).to_local()
            got = got.redistribute(placements=placements).to_local()
        torch.testing.assert_close(got.cpu(), want.cpu(), equal_nan=True)

    def compare(self, fn, *operands, mesh=None, gradients=True):
        """Each operand is a tensor and its placements. Values and gradients must be those of a loop in one process."""
        whole = [
            x.detach().requires_grad_(gradients and (x.is_floating_point() or x.is_complex())) for x, _ in operands
        ]
        placed = [self.place(x, placements, mesh) for x, (_, placements) in zip(whole, operands)]
        wanted, results = tree_leaves(tk.jit(fn, backend="ref")(*whole)), tk.jit(fn, backend=self.backend)(*placed)
        weighted = []
        for got, want in zip(tree_leaves(results), wanted, strict=True):
            assert isinstance(got, DTensor)
            self.assert_part_of(got, want)
            if want.requires_grad:
                weight = torch.randn_like(want)
                weighted.append((want, weight, got, self.place(weight, got.placements, got.device_mesh)))
        if weighted:
            wanted, weights, got, placed_weights = zip(*weighted)
            torch.autograd.backward(wanted, weights)
            torch.autograd.backward(got, placed_weights)
            for ours, theirs in zip(placed, whole):
                if theirs.requires_grad:
                    if isinstance(ours, DTensor):  # a gradient that was gathered on the way would be replicated
                        assert [x.is_shard() for x in ours.grad.placements] == [x.is_shard() for x in ours.placements]
                    self.assert_part_of(ours.grad, torch.zeros_like(theirs) if theirs.grad is None else theirs.grad)
        return results

    def refuses(self, message, fn, *operands, error=tk.UnsupportedError):
        placed = [self.place(*operand) for operand in operands]
        with collectives() as sent, pytest.raises(error, match=message) as caught:
            fn(*placed)
        assert not sent
        assert caught.value.location.startswith(__file__)


@contextmanager
def collectives():
    """Counts the calls of each collective by the bytes that this rank gives it."""
    sent = Counter()

    def counted(name, position):
        function = getattr(dist, name)

        def call(*args, **kwargs):
            sent[name, args[position].nbytes] += 1
            return function(*args, **kwargs)

        return mock.patch.object(dist, name, call)

    with counted("all_gather", 1), counted("all_reduce", 0):
        yield sent


def pair(length, placements=TIME):
    return (randn(3, length), placements), (randn(3, length), placements)


def lengths(rank):
    """Shards that are uneven, and shards of which the last are empty."""
    return 3 * rank.size - 1, rank.size // 2


@case
def both_directions(rank):
    for length in (*lengths(rank), 0):
        for reverse in (False, True):
            results = rank.compare(lambda *xs, r=reverse: tk.associative_scan(affine, xs, 1, r), *pair(length))
            assert [x.placements for x in results] == [TIME, TIME]


@case
def init_exclusive_and_reset(rank):
    def scan(reverse, exclusive, a, b, h, reset):
        return tk.associative_scan(affine, (a, b), 1, reverse, init=(1, h), exclusive=exclusive, reset=reset)

    for length, exclusive in zip(lengths(rank), (True, False)):
        reset = torch.arange(length) == torch.tensor([[-1], [length // 2], [length - 2]])
        operands = *pair(length), (randn(3), WHOLE), (reset, TIME)
        rank.compare(partial(scan, True, exclusive), *operands)
        rank.compare(partial(scan, False, exclusive), *operands, gradients=False)


@case
def nothing_crosses_a_reset(rank):
    def scan(x, reset):
        return tk.associative_scan(torch.mul, x, 0, reset=reset)

    x, reset = randn(3 * rank.size), torch.arange(3 * rank.size) == 2
    x[0] = math.nan
    rank.compare(scan, (x, ROWS), (reset, ROWS), gradients=False)
    placed = rank.place(x.requires_grad_(), ROWS)
    tk.jit(scan, backend=rank.backend)(placed, reset.to(rank.device)).to_local().sum().backward()
    assert placed.grad.to_local()[2 * (dist.get_rank() == 0) :].isfinite().all()


@case
def sums_and_products(rank):
    x = randn(3, 3 * rank.size - 1)
    x[1, 2] = 0
    rank.compare(lambda x: tk.cumprod(x, -1, reverse=True, exclusive=True), (x, TIME))
    rank.compare(lambda x: tk.cumsum(x, 1), (x > 0, TIME))


@case
def halves_are_rounded_once(rank):
    x = torch.ones(259 * rank.size, dtype=torch.bfloat16)
    got = tk.jit(tk.cumsum, backend=rank.backend)(rank.place(x, ROWS), 0)
    assert torch.equal(got.to_local(), rank.place(x.float().cumsum(0).bfloat16(), ROWS).to_local())


@case
def reductions(rank):
    def total(a, b, h):
        return tk.reduce(affine, (a, b), 1, init=(1, h))

    for length in (*lengths(rank), 0):
        results = rank.compare(total, *pair(length), (randn(3), WHOLE))
        assert [x.placements for x in results] == [WHOLE, WHOLE]
    last = rank.compare(lambda x: tk.reduce(lambda _, right: right, x, 0, keepdim=True), (torch.arange(11), ROWS))
    assert last.to_local().tolist() == [10]


@case
def matrices_beside_complex_numbers_and_ints(rank):
    def combine(left, right):
        return {"m": right["m"] @ left["m"], "z": left["z"] * right["z"], "n": left["n"] + right["n"]}

    def scan(m, z, n):
        return tk.associative_scan(combine, {"m": m, "z": z, "n": n}, 0, element_ndim={"m": 2, "z": 0, "n": 0})

    length = 3 * rank.size - 1
    z, n = torch.randn(length, dtype=torch.complex128), torch.arange(length, dtype=torch.int16)
    rank.compare(scan, (randn(length, 2, 2), ROWS), (z, ROWS), (n, ROWS))


@case
def replicated_plain_and_captured_operands(rank):
    def scan(decay, x, shift, gain):
        def combine(left, right):
            return left[0] * right[0] * gain, left[1] + right[1] + shift

        return tk.associative_scan(combine, (decay, x), -1)

    length = 3 * rank.size - 1
    rank.compare(scan, (randn(length), None), (randn(3, length), TIME), (randn(3), WHOLE), (randn(3), None))


@case
def a_method_as_the_combine(rank):
    class Model(torch.nn.Module):
        def __init__(self, shift, weight):
            super().__init__()
            self.shift, self.weight = shift, weight

        def combine(self, left, right):
            return left + right + self.shift

        def forward(self, x):
            return tk.associative_scan(self.combine, x * self.weight, 1)

    rank.compare(lambda x, shift, weight: Model(shift, weight)(x), pair(5)[0], (randn(3), WHOLE), pair(5)[1])


@case
def other_dims_need_no_collective(rank):
    def both(a, b, h):
        return tk.associative_scan(affine, (a, b), 1, init=(1, h))[1], tk.reduce(affine, (a, b), 1)[1]

    with collectives() as sent:
        results = rank.compare(both, (randn(1, 5), WHOLE), (randn(3, 5), ROWS), (randn(3), ROWS))
    assert not sent
    assert [x.placements for x in results] == [ROWS, ROWS]


@case
def traffic_is_one_total_each_way(rank):
    for length in (3 * rank.size, 30 * rank.size):
        with collectives() as sent:
            rank.compare(lambda *xs: tk.associative_scan(affine, xs, 1), *pair(length))
        total = 2 * 3 * 8  # leaves, rows and bytes
        assert sent == {("all_gather", total): 1, ("all_reduce", rank.size * total): 1}


@case
def a_mesh_of_two_dims(rank):
    def both(a, b):
        return tk.associative_scan(affine, (a, b), 1)[1], tk.reduce(affine, (a, b), 1)[1]

    mesh = DeviceMesh(rank.device, torch.arange(rank.size).view(-1, 2))
    for rows in (3, 1):  # one row leaves a whole line of ranks with nothing
        a, b = (randn(rows, 5), (Replicate(), Shard(1))), (randn(rows, 5), (Shard(0), Shard(1)))
        states, last = rank.compare(both, a, b, mesh=mesh, gradients=rows > 1)
        assert (states.placements, last.placements) == ((Shard(0), Shard(1)), (Shard(0), Replicate()))
    rank.compare(both, (randn(3, 5), None), (randn(3, 5), (Shard(0), Shard(0))), mesh=mesh, gradients=False)
    rank.refuses("several dims", lambda x: tk.cumsum(x, 0), (randn(8), (Shard(0), Shard(0)), mesh))
    rank.refuses("meshes", both, (randn(3, 5), TIME), (randn(3, 5), WHOLE * 2, mesh), error=tk.ArgumentError)


@case
def calls_inside_take_the_outer_backend(rank):
    traced = []

    @tk.jit
    def inner(x):
        traced.append(type(x) is not torch.Tensor)
        return x + 1

    def outer(x):
        return inner(x.to_local()), tk.cumsum(torch.sigmoid(x), 0)

    x = randn(7)
    rank.assert_part_of(tk.jit(outer, backend="ref")(rank.place(x, ROWS))[1], x.sigmoid().cumsum(0))
    assert traced == [False]


@case
def direct_calls(rank):
    x = randn(3, 3 * rank.size - 1)
    for _ in range(2):
        rank.assert_part_of(tk.cumsum(rank.place(x, TIME), 1), x.cumsum(1))
        rank.assert_part_of(tk.cumsum(rank.place(x, None), 1), x.cumsum(1))
    rank.assert_part_of(tk.cumsum(rank.place(x.T, ROWS).T, 1), x.cumsum(1))


@case
def unsupported_placements(rank):
    x, scan = randn(4, 4), partial(tk.associative_scan, affine)
    partial_sum = DTensor.from_local(x.to(rank.device), rank.mesh, [Partial()])
    rank.refuses("Partial", lambda: tk.cumsum(partial_sum, 0))
    rank.refuses("different operands", lambda *xs: scan(xs, 1), (x, ROWS), (x, TIME))
    rank.refuses("different operands", lambda x, h: scan((x, x), 1, init=(1, h)), (x, TIME), (x[0], ROWS))
    rank.refuses("is broadcast", lambda *xs: scan(xs, 1), (x[:, :1], TIME), (x, TIME))
    matrices = randn(3, 4, 4), TIME
    rank.refuses("within an element", lambda x: tk.reduce(torch.matmul, x, 0, element_ndim=2), matrices)


@case
def unsupported_captures(rank):
    def shifted(x, c):
        return tk.associative_scan(lambda left, right: left + right + c, x, 1)

    def through_a_class(x, c):
        holder = type("Holder", (), {"shift": c, "__module__": __name__})
        return tk.associative_scan(lambda left, right: left + right + holder.shift, x, 1)

    x, c = randn(8, 4), randn(8)
    rank.refuses("only a replicated one", shifted, (x, None), (c, ROWS))
    rank.refuses("varies along a sharded dim", shifted, (x, ROWS), (c, WHOLE))
    rank.refuses("through a class", through_a_class, (x, TIME), (c, WHOLE))


@case
def segments_and_tiles_refuse(rank):
    x, ids = (randn(8), ROWS), (torch.arange(8), None)
    for wrap in (lambda fn: fn, tk.jit):
        rank.refuses("segment_reduce", wrap(lambda x, ids: tk.segment_reduce("sum", x, ids, 8)), x, ids)
        rank.refuses("tile_map", wrap(lambda x: tk.tile_map(lambda tile: x[tile], 8)), x)
        rank.refuses("tile_loop", wrap(lambda x: tk.tile_loop(lambda total, tile: total + x[tile].sum(), 8, 0.0)), x)
    rank.refuses("DTensor", lambda x: tk.make_graph(torch.exp)(x), x, error=tk.ArgumentError)


@case
def wrong_arguments(rank):
    refuses = partial(rank.refuses, error=tk.ArgumentError)
    x, local_flags = (randn(8), ROWS), (torch.ones(8 // rank.size, dtype=torch.bool), None)
    refuses("out of range", lambda x: tk.cumsum(x, 1), x)
    refuses(r"broadcast to \(8,\)", lambda x, y: tk.associative_scan(torch.add, x, 0, reset=y), x, local_flags)
    refuses("needs `init`", lambda x: tk.associative_scan(torch.add, x, 0, exclusive=True), x)
    irregular = DTensor.from_local(randn(1).to(rank.device), rank.mesh, ROWS, shape=(8,), stride=(1,))
    refuses("torch.chunk", lambda: tk.cumsum(irregular, 0))


@case
def second_derivatives_and_transforms_raise(rank):
    rank.refuses("torch.func", torch.vmap(lambda x: tk.cumsum(x, 0)), pair(5)[0])
    x = rank.place(randn(3 * rank.size).requires_grad_(), ROWS)
    with pytest.raises(tk.UnsupportedError, match="second derivative"):
        torch.autograd.grad(tk.cumprod(x, 0).to_local().sum(), x, create_graph=True)
