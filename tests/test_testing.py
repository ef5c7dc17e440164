"""`tk.testing` passes what is right up to rounding, and nothing else."""

import math
from functools import partial

import pytest
import torch
from cases import affine, ema

import tracekern as tk
from tracekern.testing import CheckError, Reference, check

check_eager = partial(check, backends=["eager"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_reports_what_ran_and_why_the_rest_did_not():
    report = check(ema, torch.rand(2, 9), torch.randn(2, 9), dim=1)
    assert set(report.ran) == {"triton", "eager"}
    assert all(0 <= share <= 1 for share in report.ran.values())
    assert report.skipped["cute"] in str(report)


def test_a_named_backend_is_never_skipped():
    with pytest.raises(tk.BackendError):
        check(torch.exp, torch.ones(3), backends=["cute"])


@pytest.mark.parametrize("backends", ["eager", []])
def test_backends_is_a_list_of_names(backends):
    with pytest.raises(tk.ArgumentError, match="list"):
        check(torch.exp, torch.ones(3), backends=backends)


def test_a_backend_that_disagrees_is_named():
    def differs_when_traced(x):
        return x + (type(x) is torch.Tensor)

    with pytest.raises(AssertionError, match="eager disagrees with ref") as caught:
        check_eager(differs_when_traced, torch.zeros(3))
    assert isinstance(caught.value, tk.TracekernError)
    assert __file__ in str(caught.value)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((torch.tensor([1.0, math.nan, math.inf]), torch.tensor([2**40])), "returns"),
        ({"x": torch.ones(1, 3)}, r"result\['x'\].*\[1, 3\]"),
        ({"x": torch.ones(3, dtype=torch.float64)}, "float64"),
        ({"x": torch.tensor([1.0, 0.0, math.inf])}, r"worst is \[1\]"),
        ({"x": torch.tensor([1.0, math.nan, -math.inf])}, r"worst is \[2\]"),
        ({"x": torch.tensor([math.nan, math.nan, math.inf])}, r"worst is \[0\]"),
        ({"x": torch.tensor([1.001, math.nan, math.inf])}, "1 of 3 positions"),
        ({"n": torch.tensor([2**40 + 1])}, "1099511627777 where ref has 1099511627776"),
    ],
)
def test_each_kind_of_difference_is_shown(result, message):
    right = {"x": torch.tensor([1.0, math.nan, math.inf]), "n": torch.tensor([2**40])}
    reference = Reference(lambda tree: {key: x.clone() for key, x in tree.items()}, (right,))
    assert reference.compare(right) == 0
    with pytest.raises(CheckError, match=message):
        reference.compare(right | result if isinstance(result, dict) else result)


def test_given_tolerances_replace_the_default():
    x = torch.rand(5) + 1
    assert 0 < Reference(torch.sqrt, (x,), rtol=0.1).compare(1.05 * x.sqrt()) < 1
    with pytest.raises(CheckError):
        Reference(torch.sqrt, (x,), atol=0).compare(torch.nextafter(x.sqrt(), x))


def tiled_cumsum(x, tile, stale_tile=None):
    """As a looped kernel adds, in float32. One tile's total can be left out of the carry."""
    carry, tiles = 0, []
    for index, part in enumerate(x.float().split(tile, -1)):
        tiles.append(carry + part.cumsum(-1))
        carry = carry if index == stale_tile else tiles[-1][..., -1:]
    return torch.cat(tiles, -1).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scan", [torch.cumsum, partial(tk.associative_scan, torch.add)], ids=["torch", "tk"])
def test_passes_another_bracketing_but_not_a_wrong_carry(scan, dtype):
    x = torch.randn(2, 40_000).to(dtype)
    reference = Reference(scan, (x, 1), sequential=False)
    assert reference.compare(tiled_cumsum(x, 8)) <= 1
    with pytest.raises(CheckError, match="positions"):
        reference.compare(tiled_cumsum(x, 8, stale_tile=4000))


def test_huge_values_elsewhere_do_not_hide_an_error():
    def masked(x):
        return x.cumsum(1).masked_fill(torch.arange(200) >= 64, -1e30)

    x = torch.randn(3, 200) * torch.tensor([[1e-6], [1], [1e6]])
    wrong = masked(x)
    wrong[0, 32:64] *= 1.01
    with pytest.raises(CheckError, match=r"worst is \[0, "):
        Reference(masked, (x,)).compare(wrong)


def test_float64_is_held_to_its_own_precision():
    x = torch.randn(100, dtype=torch.float64)
    with pytest.raises(CheckError):
        Reference(torch.cumsum, (x, 0)).compare(x.float().cumsum(0).double())


def test_a_sum_that_cancels_keeps_the_error_of_its_terms():
    x = torch.randn(1000)
    x[-1] -= x.sum() - 0.01
    assert Reference(torch.sum, (x,)).compare(tiled_cumsum(x, 8)[-1]) <= 1


def test_sensitivity_to_bracketing_is_told_from_a_bug():
    a, b = torch.tensor([1, 1e30, 1e30, 1e30]), torch.zeros(4)  # the loop stays at 0; products of a overflow
    with pytest.raises(CheckError, match="sensitive to rounding"):
        check_eager(ema, a, b, 0)
    with pytest.raises(CheckError) as caught:
        Reference(ema, (torch.rand(4), b, 0)).compare(torch.ones(4))
    assert "sensitive" not in str(caught.value)


@pytest.mark.parametrize("fold", [tk.associative_scan, tk.reduce])
@pytest.mark.parametrize("weight", [0.5, 0.9999])
def test_a_combine_that_is_not_associative(fold, weight):
    with pytest.raises(CheckError, match="not associative"):
        check_eager(lambda x: fold(lambda p, q: weight * p + q, x, 1), torch.randn(2, 5))


def test_a_combine_that_is_not_associative_once_the_state_has_grown():
    x = torch.cat([torch.ones(40), -torch.ones(5)])
    with pytest.raises(tk.testing.CheckError, match=r"not associative: for a = \(30\)"):
        tk.testing.check(lambda x: tk.associative_scan(lambda p, q: (p + q).clamp(max=30), x, 0), x)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.jacrev, torch.func.jacfwd])
def test_combines_are_tested_under_a_transform(transform):
    def fn(x, weight):
        return transform(lambda x: tk.associative_scan(lambda p, q: weight * p + q, x, -1))(x)

    x = torch.arange(8.0).view(2, 4)
    assert tk.testing.check(fn, x, 1.0, backends=["eager"]).ran == {"eager": 0}
    with pytest.raises(tk.testing.CheckError, match="not associative"):
        tk.testing.check(fn, x, 0.5, backends=["eager"])


def test_the_counter_example_is_real():
    with pytest.raises(CheckError, match=r"a = \(8\), b = \(4\) and c = \(1\).* is \(3\) but .* is \(5\)"):
        check_eager(lambda x: tk.associative_scan(torch.sub, x, 0), torch.tensor([8, 4, 1]))


def test_a_combine_need_only_be_associative_on_the_data():
    def segment_sum(total0, id0, total1, id1):
        return torch.where(id0 == id1, total0 + total1, total1), id1

    def fn(x, ids):
        return tk.associative_scan(segment_sum, (x, ids), 0)[0]

    assert check_eager(fn, torch.randn(6), torch.tensor([0, 0, 1, 1, 1, 2])).ran
    with pytest.raises(CheckError, match="not associative"):
        check_eager(fn, torch.randn(6), torch.tensor([0, 1, 0, 1, 1, 2]))


def test_captured_weights_bit_casts_and_writes_to_temporaries():
    weight = torch.randn(4, 4, requires_grad=True)

    def fn(x, *, gain):
        y = torch.zeros(3, 4)
        y += (x @ weight) * gain
        return tk.associative_scan(affine, (0.5, y), 0)[1], x.view(torch.int32) >> 23

    assert check_eager(fn, torch.randn(3, 4), gain=1.5).ran


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
def test_gradients_of_arguments_and_captured_tensors_are_compared(dtype):
    decay = torch.tensor(0.9, dtype=dtype, requires_grad=True)
    x = torch.randn(3, 100, dtype=dtype, requires_grad=True)
    report = check_eager(lambda x: ema(decay, x.tanh(), 1), x)
    assert 0 <= report.gradients["eager"] <= 1
    assert "eager's backward: agrees" in str(report)
    assert x.grad is None and decay.grad is None


@pytest.mark.parametrize(("wrong", "message"), [(0, r"gradients\['argument \[0\]'\]"), (1, "captured tensor")])
def test_a_wrong_gradient_is_named(wrong, message):
    weight = torch.randn(5, requires_grad=True)

    def leaks_when_traced(x):
        leak = (x, weight)[wrong]
        return x * weight + 0.01 * (leak - leak.detach()) * (type(x) is not torch.Tensor)

    x = torch.randn(5, requires_grad=True)
    with pytest.raises(CheckError, match=message):
        check_eager(leaks_when_traced, x)
    with torch.no_grad():
        assert not check_eager(leaks_when_traced, x).gradients


def test_a_backward_that_a_backend_refuses_is_reported():
    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: 2 * x)

    report = check_eager(lambda x: Doubled.apply(x), torch.ones(3, requires_grad=True))
    assert "autograd.Function" in report.skipped["eager's backward"]


@pytest.mark.parametrize("layer", [torch.nn.Conv1d(4, 4, 2), torch.nn.GRU(3, 2)], ids=["convolution", "gru"])
def test_layers_that_refuse_mixed_dtypes(layer):
    assert check_eager(lambda x: layer(x.cumsum(-1)), torch.randn(2, 4, 3)).gradients["eager"] <= 1
