"""Complex numbers: the rules on OpInfo's samples and on hard values, and what reaches the graph."""

import math
import random
from functools import partial

import pytest
import torch
from cases import affine
from evaluator import Translated
from test_elements import agrees, equations, randn
from torch.testing._internal.common_methods_invocations import op_db

import tracekern as tk
from tracekern.translate.rules import COMPLEX_RULES

c64, c128 = torch.complex64, torch.complex128
NAMES = {str(op).split(".")[1] for op in COMPLEX_RULES} | {"conj", "isinf", "isfinite", "linalg.vector_norm"}
# These give uninitialised memory, or address the storage of an input.
ENTRIES = {
    entry.full_name: entry
    for entry in op_db
    if entry.name in NAMES and "empty" not in entry.name and entry.name != "as_strided"
    if c128 in entry.supported_dtypes("cpu") or entry.name in ("complex", "polar", "view_as_complex")
}
waves = partial(randn, dtype=c128)


@pytest.mark.parametrize("name", ENTRIES)
def test_rule_on_samples(name):
    entry, op = ENTRIES[name], ENTRIES[name].op
    torch.manual_seed(0)
    samples = list(entry.sample_inputs("cpu", c128 if c128 in entry.supported_dtypes("cpu") else torch.float64))
    for sample in random.Random(name).sample(samples, min(2, len(samples))):
        args = (sample.input, *sample.args)
        result = Translated(lambda args, kwargs: op(*args, **kwargs))(args, sample.kwargs)
        torch.testing.assert_close(result, op(*args, **sample.kwargs), equal_nan=True)


def grid(*sizes):
    parts = torch.tensor([sign * size for size in sizes for sign in (1, -1)])
    return torch.complex(*torch.meshgrid(parts, parts, indexing="ij")).flatten()


@pytest.mark.parametrize("op", [torch.abs, torch.sqrt, torch.log, torch.reciprocal, torch.sgn, torch.angle])
def test_no_needless_overflow(op):
    z = grid(1e-30, 0.6, 0.8, 1.0, 1e30)
    torch.testing.assert_close(
        Translated(op)(z), op(z.to(c128)).to(op(z).dtype), rtol=2e-6, atol=1e-7 * (op is torch.log)
    )


def test_division_of_large_and_small_numbers():
    for z in (grid(1e30, 3e31), grid(1e-30, 3e-31)):
        torch.testing.assert_close(Translated(torch.div)(z[:, None], z), (z.to(c128)[:, None] / z).to(c64))


@pytest.mark.parametrize("op", [torch.abs, torch.sqrt, torch.log, torch.isnan, torch.isinf, lambda z: z / (z - z).real])
def test_zeros_and_infinities(op):
    z = grid(0.0, 2.0, math.inf)
    torch.testing.assert_close(Translated(op)(z), op(z), equal_nan=True)


def test_exp_at_the_edge_of_the_range():
    z = torch.complex(torch.tensor([89.0, math.inf, -math.inf, 200.0]), torch.tensor([0.8, 0.0, 1.0, 0.0]))
    torch.testing.assert_close(Translated(torch.exp)(z), z.to(c128).exp().to(c64))


def test_rotation_by_i(backend, device):
    a, b = torch.full((3,), 1j, device=device), torch.ones(3, dtype=c64, device=device)
    h = tk.jit(lambda a, b: tk.associative_scan(affine, (a, b), 0)[1], backend=backend)(a, b)
    assert h.tolist() == [1, 1 + 1j, 1j]


def test_lazy_conjugation_and_negation(backend, device):
    fn = tk.jit(lambda z: (z.cumsum(0), z.conj(), z.conj().imag * 2, z.conj().real, z.conj() * z), backend=backend)
    z = waves(5).to(device)
    for each in (z, z.conj(), torch._neg_view(z), z):
        torch.testing.assert_close(fn(each), fn(each.resolve_conj().resolve_neg(), backend="ref"))


def test_parts_and_captured_values_in_a_combine():
    def fn(z, w):
        def by_parts(left, right):
            return torch.complex(left.real + right.real, torch.maximum(left.imag, right.conj().imag.neg()))

        def shifted(left, right):
            return left + right + w + 1j

        return tk.associative_scan(by_parts, z, 1), tk.reduce(shifted, z.real, 1), tk.cumprod(z, 0, exclusive=True)

    assert not equations(agrees(fn, waves(3, 5), waves(3)), "call")


def test_a_complex_number_as_a_leaf_takes_its_neighbours_precision():
    agrees(lambda x: tk.associative_scan(affine, (0.6 + 0.8j, x), 0), randn(7))
    assert tk.associative_scan(affine, (1j, torch.ones(3)), 0)[1].dtype == c64


def test_ops_without_a_rule_run_in_pytorch():
    graph = agrees(lambda z: (z * 2).T.atan().sum(0), waves(3, 4))
    assert [eqn.params["label"] for eqn in equations(graph, "call")] == ["atan"]
    graph = agrees(lambda z: tk.associative_scan(lambda a, b: a + b.atan(), z, 0), waves(2, 4))
    assert "log-depth scan" in equations(graph, "call")[0].params["label"]


def test_results_have_their_own_memory_and_pytorchs_layout(backend, device):
    z = waves(3, 4).to(device).T
    results = tk.jit(lambda z: (z.clone(), z * 2, z * 2, torch.view_as_real(z + 1)), backend=backend)(z)
    torch.testing.assert_close(results, (z, z * 2, z * 2, torch.view_as_real(z + 1)))
    assert [x.stride() for x in results[:3]] == [z.stride()] * 3
    assert len({x.data_ptr() for x in (z, *results)}) == 5
