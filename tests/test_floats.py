"""Arithmetic on run-time floats and on sizes gives the bits that Python gives."""

import math

import pytest
import torch
from conftest import DEVICE

import tracekern as tk


def chain(g, n):
    for _ in range(200):
        g = g + g * 0.001
    return g


STEPS = {
    "absorbed": lambda g, n: (g + 1e20) - 1e20,
    "cancelled": lambda g, n: g - g,
    "own_quotient": lambda g, n: g / g,
    "times_zero": lambda g, n: g * 0,
    "plus_zero": lambda g, n: sum([g]),
    "there_and_back": lambda g, n: g * 1e10 * 1e-10,
    "square": lambda g, n: g * g,
    "distributed": lambda g, n: 3 * (g + 0.1) - 0.3,
    "negated": lambda g, n: -(g - 1.0),
    "long_constant": lambda g, n: g * 0.30000000000000004 + 5e-324,
    "quotients": lambda g, n: 1 / (3 / abs(g)) / (n / 7),
    "extremes": lambda g, n: torch.sym_max(g, 0.0) - torch.sym_min(2, g),
    "absorbed_size": lambda g, n: (n + 1e20) - 1e20,
    "size": lambda g, n: n * 0.1 * 3 * g,
    "whole_part": lambda g, n: math.floor(n * 0.1 * 3 * 10) + g,
}
BY_VALUE = {
    "is_nan": lambda g, n: 1.0 if g != g else 2.0,
    "is_infinite": lambda g, n: 1.0 if g < math.inf else 2.0,
    "overflows": lambda g, n: 1.0 if g * 1e20 == math.inf else 2.0,
    "sign": lambda g, n: math.copysign(1, g * 0) if g == g else 0.0,
    "negative_zero": lambda g, n: -0.0 - g,
    "infinity": lambda g, n: g * math.inf,
    "floored": lambda g, n: g // 0.1 + n // 0.1,
    "fixed_size": lambda g, n: -(n - 3.0) if n == 3 else g,
    "rounded_size": lambda g, n: round(n * 7, -1) + g,
    "chain": chain,
}
VALUES = [0.7, 1.0, -2.5, 0.0, -0.0, 1e300, math.inf, -math.inf, math.nan]


def agree(number, backend):
    def fn(x, g):
        return x * number(g, x.shape[0]), number(g, x.shape[0])

    jitted = tk.jit(fn, backend=backend)
    for size, g in [(3, g) for g in VALUES] + [(4, 0.7)]:
        x = torch.ones(size, dtype=torch.float64, device=DEVICE)
        try:
            want = number(g, size)
        except ZeroDivisionError:
            with pytest.raises(tk.TraceError, match="ZeroDivisionError"):
                jitted(x, g)
        else:
            tensor, returned = jitted(x, g)
            assert repr(tensor[0].item()) == repr(returned) == repr(want), (size, g)


@pytest.mark.parametrize("name", STEPS)
def test_arithmetic_is_pythons_and_one_trace_serves_every_finite_value(name, backend, traces):
    agree(STEPS[name], backend)
    assert sum(math.isfinite(trace.traced_floats[0]) for trace in traces) == (backend != "ref")


@pytest.mark.parametrize("name", BY_VALUE)
def test_what_needs_the_value_gets_it(name, backend):
    agree(BY_VALUE[name], backend)


def test_arithmetic_survives_in_place_ops_combines_and_gradients(backend):
    def fn(x, g):
        y = x.clone().mul_((g + 1e20) - 1e20 + 2)
        return tk.associative_scan(lambda left, right: left + right + (g + 1e20 - 1e20), y, 0)

    x = torch.ones(3, device=DEVICE, requires_grad=True)
    y = tk.jit(fn, backend=backend)(x, 0.5)
    assert y.tolist() == [2, 4, 6]
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [6, 4, 2]
