"""Scans whose elements are vectors and matrices."""

import pytest
import torch
from cases import Draw
from cases_elements import CASES, biquad, compose, homogeneous
from conftest import require
from evaluator import Translated

import tracekern as tk
from tracekern.testing import CheckError, Reference


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def agrees(fn, *args):
    """Checks eager and the graph against the loop, and returns the graph."""
    expected, translated = tk.jit(fn, backend="ref")(*args), Translated(fn)
    torch.testing.assert_close(tk.jit(fn, backend="eager")(*args), expected)
    torch.testing.assert_close(translated(*args), expected)
    return translated.graphs[0]


def equations(graph, primitive):
    return [eqn for eqn in graph.eqns if eqn.primitive == primitive]


def products(xs, dim=0, **options):
    return tk.associative_scan(torch.matmul, xs, dim, element_ndim=2, **options)


def written_in_place(a, b):
    out = a.clone()
    out[0, 1] = b[2, 2]
    out[2] += b[0]
    return out


ELEMENT_OPS = {
    "matmul": lambda a, b: a @ b.mT + (a @ b[0])[:, None] + b[1] @ a + a[0] @ b[:, 1],
    "einsum": lambda a, b: torch.einsum("ij,kj->ki", a, b) + torch.einsum("ii->", a) + torch.outer(a[0], b[1]),
    "addmm": lambda a, b: torch.addmm(a, a, b, beta=0.5, alpha=2) + torch.addmv(a[0], b, a[1]),
    "stacking": lambda a, b: torch.stack([a[0], b[:, 1], torch.cat([a[1, :1], b.diagonal()[1:]])]).flip(0),
    "constant_indices": lambda a, b: a[[2, 0, 1]] + b[:, torch.arange(3).flip(0)].tril(),
    "reductions": lambda a, b: a.sum(0) + b.mean(1, keepdim=True) + a.cumsum(1) + b.prod() + a.norm(),
    "eye": lambda a, b: a * torch.eye(3, dtype=a.dtype) + b,
    "inv": lambda a, b: torch.linalg.inv(a) + torch.linalg.inv_ex(b).info,
    "solve": lambda a, b: torch.linalg.solve(a, b) + torch.linalg.solve(b, a[0]) + torch.linalg.solve(a, b, left=False),
    "in_place": written_in_place,
}
REAL_ELEMENT_OPS = {
    "log_space": lambda a, b: (a[:, :, None] + b).logsumexp(1) + (a[:, :, None] + b).amax(1) + a.softmax(0),
    "gather": lambda a, b: a.gather(1, b.argmax(1, keepdim=True)) + b[a.argmin(0)],
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.float64) for name in ELEMENT_OPS | REAL_ELEMENT_OPS),
        *((n, torch.complex128) for n in ELEMENT_OPS),
    ],
)
def test_ops_in_a_combine_unroll(name, dtype):
    combine = (ELEMENT_OPS | REAL_ELEMENT_OPS)[name]  # over two elements, it need not be associative
    graph = agrees(lambda x: tk.associative_scan(combine, x, 0, element_ndim=2), randn(2, 5, 3, 3, dtype=dtype))
    assert not equations(graph, "call")


@pytest.mark.parametrize("name", CASES)
def test_graph_of_each_case(name):
    case = CASES[name]
    args = case.draw(Draw((3, 9), -1, "cpu"))
    Reference(case.fn, args).compare(Translated(case.fn)(*args))


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_solve_pivots(size):
    """Each matrix is nearly a permutation, so most have tiny entries where an unpivoted elimination divides."""
    orders = randn(40, size).argsort(-1)
    a = (torch.eye(size)[orders] + 1e-9 * randn(40, size, size)).float()
    b = randn(40, size, size, dtype=torch.float32)
    result = Translated(lambda x: tk.reduce(torch.linalg.solve, x, 0, element_ndim=2))(torch.stack([a, b]))
    torch.testing.assert_close(result, torch.linalg.solve(a.double(), b.double()).float())


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("exclusive", [False, True])
def test_init_reset_and_broadcasting_leaves(reverse, exclusive):
    def fn(A, b, state, reset):
        options = {"init": (torch.eye(2), state), "exclusive": exclusive, "element_ndim": (2, 1)}
        return [tk.associative_scan(compose, (A, b), -1, reverse, reset=each, **options) for each in (None, reset)]

    agrees(fn, randn(2, 2), randn(3, 7, 2), randn(3, 2), randn(1, 7) > 0.5)


def test_scan_is_the_loop(backend, device):
    A, b = randn(6, 2, 2).to(device), randn(6, 2).to(device)
    h, states = torch.ones_like(b[0]), []
    for step in range(6):
        states.append(h := A[step] @ h + b[step])
    scan = tk.jit(lambda xs: tk.associative_scan(compose, xs, 0, init=(0, 1), element_ndim=(2, 1))[1], backend=backend)
    torch.testing.assert_close(scan((A, b)), torch.stack(states))


def test_leaves_of_different_shapes_in_a_dict_and_captured_values():
    weights = randn(2, 3)

    def fn(m, v, s, c):
        def combine(left, right):
            return {"m": left["m"] + right["m"] + c * weights, "v": left["v"] * right["v"], "s": right["s"]}

        xs, ndims = {"m": m, "v": v, "s": s}, {"m": 2, "v": 1, "s": 0}
        return tk.associative_scan(combine, xs, 1, element_ndim=ndims), tk.reduce(combine, xs, 1, element_ndim=ndims)

    agrees(fn, randn(4, 5, 2, 3), randn(1, 5, 4), torch.arange(5)[None], 0.5)


@pytest.mark.parametrize("shape", [(0, 3, 2, 2), (3, 0, 2, 2), (1, 3, 2, 2), (2, 3, 1, 1), (3, 2, 0, 0)])
def test_edge_sizes(shape):
    agrees(lambda x: (products(x), tk.reduce(torch.matmul, x, 0, True, init=1.0, element_ndim=2)), randn(*shape))


def test_strided_and_half_elements():
    agrees(products, randn(3, 6, 5).permute(2, 1, 0)[:, ::2])
    agrees(products, randn(2, 4, 2, 2).bfloat16())


def test_a_new_element_size_traces_again_and_a_new_length_does_not():
    fn = Translated(products)
    for shape in ((5, 2, 2), (9, 2, 2), (5, 3, 3)):
        torch.testing.assert_close(fn(randn(*shape)), products(randn(*shape)))
    assert len(set(fn.graphs)) == 2


def test_constant_entries_and_unused_leaves_fold_away():
    (scan,) = equations(agrees(homogeneous, randn(9), randn(9), 0), "scan")
    assert len(scan.inputs) == 2
    unused = agrees(
        lambda A, b: tk.associative_scan(compose, (A, b), 0, element_ndim=(2, 1))[0], randn(5, 2, 2), randn(5, 2)
    )
    assert len(equations(unused, "scan")[0].inputs) == 4


@pytest.mark.parametrize("backend", ["triton", "cute"])
def test_biquad_moves_only_its_inputs_and_output(backend):
    x, a1, a2 = (torch.empty(64, 2**19, device="meta") for _ in range(3))
    assert not equations(tk.make_graph(biquad)(x, a1, a2, 1), "concat")
    (kernel,) = tk.jit(biquad).lower(x, a1, a2, 1, backend=require(backend)).steps
    assert (len(kernel.reads), len(kernel.writes)) == (3, 1)


@pytest.mark.parametrize(
    ("combine", "size", "why"),
    [(torch.matmul, 9, "more than 64 entries"), (torch.linalg.solve, 5, "solve"), (lambda a, b: a * b.det(), 2, "det")],
)
def test_what_does_not_unroll_runs_in_log_depth_and_says_so(combine, size, why):
    graph = agrees(lambda x: tk.associative_scan(combine, x, 0, element_ndim=2) * 2, randn(2, 3, size, size))
    (call,) = equations(graph, "call")
    assert "log-depth scan" in call.params["label"]
    assert why in call.params["label"]


def test_8_by_8_unrolls():
    assert not equations(agrees(products, randn(3, 8, 8)), "call")


@pytest.mark.parametrize("backend", ["ref", "eager", "triton"])
def test_an_index_out_of_range_in_a_combine_raises(backend):
    fn = tk.jit(lambda x: tk.associative_scan(lambda a, b: b[a], x, 0, element_ndim=1), backend=backend)
    with pytest.raises(tk.BadIndexError):
        fn(torch.tensor([[0, 1], [1, 2], [0, 1], [1, 0]]).flip(1).roll(-1, 0))


def test_gradients_on_eager():
    assert torch.autograd.gradcheck(tk.jit(products, backend="eager"), randn(5, 2, 2).requires_grad_())


def test_check_shows_matrices_that_do_not_associate():
    with pytest.raises(CheckError, match=r"not associative: for a = \(\[\["):
        tk.testing.check(lambda x: tk.associative_scan(lambda a, b: a.T @ b, x, 0, element_ndim=2), randn(4, 2, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"element_ndim": -1}, "not negative"),
        ({"element_ndim": 1.0}, "must hold ints"),
        ({"element_ndim": 3}, "leaf of rank 2"),
        ({"element_ndim": (2, 1, 0)}, "structure of xs"),
        ({"element_ndim": (2, 1), "dim": 1}, "out of range"),
        ({"element_ndim": (2, 1), "init": (0, torch.zeros(3))}, "broadcast to a slice"),
        ({"element_ndim": (2, 1), "combine": lambda left, right: (left[0], left[0])}, "for an element of shape"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(tk.ArgumentError, match=message):
        tk.associative_scan(**{"combine": compose, "xs": (randn(4, 2, 2), randn(4, 2)), "dim": 0, **options})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_memory_accesses_of_a_huge_combine_on_triton(dtype, device, monkeypatch):
    monkeypatch.setattr("tracekern.backends.triton.emit_memory.MOST_OPS_WITH_LAYOUTS", 0)
    x = (torch.eye(2) + 0.1 * randn(37, 2, 2)).to(device, dtype)
    fn = tk.jit(lambda x: products(x), backend="triton", schedule=tk.Schedule("split", tile=8, radix=2))
    assert "tl.load" not in fn.lower(x).source
    assert fn.lower(x).compile()
    torch.testing.assert_close(fn(x), fn(x, backend="ref"))
