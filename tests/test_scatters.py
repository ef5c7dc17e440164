"""torch's scatters, in what `test_opinfo.py` does not sample: repeated, negative and bad indices, and NaNs."""

import math

import pytest
import torch
from conftest import DEVICE
from evaluator import Translated
from torch.testing import assert_close

import tracekern as tk

# Each writes rows of `new` to the rows of `x` that `index` names.
SETS = {
    "scatter": lambda x, index, new: x.scatter(0, index[:, None].expand_as(new), new),
    "index_copy": lambda x, index, new: x.index_copy(0, index, new),
    "index_put": lambda x, index, new: x.index_put((index,), new),
}
WRITES = {
    **SETS,
    "index_fill": lambda x, index, new: x.index_fill(0, index, 2.5),
    "index_add": lambda x, index, new: x.index_add(0, index, new),
    "scatter_add": lambda x, index, new: x.scatter_add(0, index[:, None].expand_as(new), new),
    "scatter_amax": lambda x, index, new: x.scatter_reduce(0, index[:, None].expand_as(new), new, "amax"),
    "scatter_prod": lambda x, index, new: x.scatter_reduce(0, index[:, None].expand_as(new), new, "prod"),
}
on_cpu = pytest.mark.skipif(DEVICE.type == "cuda", reason="a failed assertion on a GPU ends the process's use of it")


@pytest.mark.parametrize("name", SETS)
def test_the_last_write_wins(name, backend):
    if backend == "ref":
        pytest.skip("ref runs torch's own op, which leaves the order open")
    new, index = torch.arange(600.0, device=DEVICE).view(300, 2), torch.arange(300, device=DEVICE) % 2 * 2
    result = tk.jit(SETS[name], backend=backend)(-new.new_ones(3, 2), index, new)
    assert result.tolist() == [[596, 597], [-1, -1], [598, 599]]


@pytest.mark.parametrize("name", SETS)
def test_eager_keeps_the_gradients_of_a_repeated_write(name):
    x, new = torch.ones(3, 2, requires_grad=True), torch.ones(4, 2, requires_grad=True)
    index, weights = torch.tensor([2, 0, 2, 2]), torch.arange(6.0).view(3, 2)
    ours, theirs = (fn(x, index, new) for fn in (tk.jit(SETS[name], backend="eager"), SETS[name]))
    assert_close(*(torch.autograd.grad(y, (x, new), weights) for y in (ours, theirs)))


@pytest.mark.parametrize(
    "where",
    [
        lambda i: (i, slice(None), i[:, None]),
        lambda i: (slice(None), i, i.flip(0)),
        lambda i: (slice(None), i[:, None] - 3),
        lambda i: (i[0].expand(1), ..., i),
    ],
)
@pytest.mark.parametrize("adds", [False, True])
def test_assignment_by_several_indices(where, adds):
    def fn(x, index):
        result = x.clone()
        new = x[where(index)].amax(0, keepdim=True)
        result[where(index)] = result[where(index)] + new if adds else new
        return result

    x, index = torch.arange(60.0).view(3, 4, 5), torch.tensor([2, 0, 1])
    assert_close(Translated(fn)(x, index), fn(x, index))


def test_a_write_at_indices_of_rank_0():
    def fn(x, index):
        return x.index_put((index,), x[0] + 1), x.index_put((index, index), x[0, 0], accumulate=True)

    x, index = torch.arange(1.0, 7).view(2, 3), torch.tensor(-1)
    assert_close(Translated(fn)(x, index), fn(x, index))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("include_self", [False, True])
def test_extremes_order_every_float(dtype, include_self):
    def fn(x, index, new):
        return [x.scatter_reduce(0, index, new, how, include_self=include_self) for how in ("amax", "amin")]

    edges = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0, 1e-7, -1e-7, 2, -2, -3], dtype=dtype)
    x, *new = torch.cartesian_prod(edges, edges, edges).t()
    arguments = x, torch.arange(len(x)).repeat(2), torch.cat(new)
    assert_close(Translated(fn)(*arguments), fn(*arguments), rtol=0, atol=0, equal_nan=True)


def test_halves_add_in_float32():
    ones = torch.ones(1000, 1, dtype=torch.bfloat16)
    assert Translated(WRITES["index_add"])(0 * ones[:1], torch.zeros(1000, dtype=torch.int64), ones).item() == 1000


@on_cpu
@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("backend_name", ["eager", "triton"])
def test_bad_indices_raise_and_negative_ones_wrap_only_as_in_torch(name, backend_name):
    fn, x, new = tk.jit(WRITES[name], backend=backend_name), torch.zeros(3, 2), torch.arange(4.0).view(2, 2)
    wraps = name in ("index_put", "index_fill")
    for bad in (3, 2**32, -4 if wraps else -1):
        with pytest.raises(tk.BadIndexError) as caught:
            fn(x, torch.tensor([0, bad]), new)
        assert __file__ in str(caught.value)
    if wraps:
        assert_close(fn(x, torch.tensor([0, -1]), new), WRITES[name](x, torch.tensor([0, 2]), new))


@pytest.mark.parametrize("name", ["index_add", "scatter_add"])
def test_a_write_into_nothing_raises(name):
    with pytest.raises(tk.BadIndexError):
        Translated(WRITES[name])(torch.zeros(0, 2), torch.tensor([0, 0]), torch.ones(2, 2))


def test_sums_of_floats_follow_the_deterministic_flag_from_call_to_call():
    fn, index = Translated(WRITES["index_add"]), torch.tensor([1, 1])
    try:
        for deterministic in (False, True):
            torch.use_deterministic_algorithms(deterministic)
            assert fn(torch.zeros(2, 2), index, torch.ones(2, 2)).tolist() == [[0, 0], [2, 2]]
    finally:
        torch.use_deterministic_algorithms(False)
    assert [graph.eqns[-1].primitive for graph in fn.graphs] == ["scatter", "call"]
