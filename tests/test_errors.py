"""Bad input gets an error that names its cause and the user's line."""

import itertools
import logging

import numpy as np
import pytest
import torch

import tracekern as tk

X = torch.ones(3, 4)


def add_pairs(left, right):
    return left[0] + right[0], left[1] + right[1]


def raises_at(fn, kind, text, call):
    """`call` must fail on the only line of `fn`."""
    with pytest.raises(kind, match=text) as caught:
        call()
    assert caught.value.location == f"{__file__}:{fn.__code__.co_firstlineno}"


def test_torch_logs_no_traceback_beside_the_error(monkeypatch):
    logger, records = logging.getLogger("torch._subclasses.fake_tensor"), []
    monkeypatch.setattr(logger, "filters", [records.append])
    with pytest.raises(tk.TraceError):
        tk.jit(lambda x: x @ x)(X)
    assert not records and not logger.disabled


@pytest.mark.parametrize(
    ("text", "fn"),
    [
        ("validate_args=False", lambda x: torch.distributions.Normal(x, 1.0, validate_args=True).log_prob(x)),
        ("NumPy needs", lambda x: np.maximum(x, 0)),
        ("needs a tensor's value", lambda x: f"{x.mean():.3f}"),
        (r"\b4\b.*\b3\b", lambda x: x @ x),
    ],
)
def test_an_error_from_inside_a_library_is_put_in_the_users_terms(text, fn):
    raises_at(fn, tk.TraceError, text, lambda: tk.jit(fn)(X))


def test_numpy_gets_plain_sizes():
    def windowed(x, gain):
        return x * torch.from_numpy(np.hanning(x.shape[1])) * gain

    fast = tk.jit(windowed)
    for x, gain in ((X, 2.0), (X[:, :3], 3.0)):
        torch.testing.assert_close(fast(x, gain), windowed(x, gain))


BAD_SCANS = [
    ("out of range", lambda x: tk.cumsum(x, 2)),
    ("out of range", lambda x: x.cumsum(-3)),
    ("dim must be an int", lambda x: tk.cumsum(x, 1.0)),
    ("must be a tensor", lambda x: tk.cumsum([1, 2], 0)),
    ("True or False", lambda x: tk.cumsum(x, 0, x)),
    ("must be a function", lambda x: tk.associative_scan("sum", x, 0)),
    ("at least one tensor", lambda x: tk.associative_scan(add_pairs, (1, 2), 0)),
    ("holds a NoneType", lambda x: tk.associative_scan(add_pairs, (x, None), 0)),
    (r"ids\[:, None\]", lambda x: tk.associative_scan(add_pairs, (x, x[0]), 0)),
    ("do not broadcast", lambda x: tk.associative_scan(add_pairs, (x, x.T), 0)),
    ("must take 2 arguments.*or 4", lambda x: tk.associative_scan(lambda a, b, c: a, (x, x), 0)),
    ("structure of xs", lambda x: tk.associative_scan(lambda a, b: a[0], (x, x), 0)),
    ("structure of xs", lambda x: tk.associative_scan(lambda a, b: (a, b), x, 0)),
    ("init must have the structure", lambda x: tk.associative_scan(add_pairs, (x, x), 0, init=0)),
    ("init has shape", lambda x: tk.associative_scan(torch.add, x, 0, init=x)),
    ("needs `init`", lambda x: tk.associative_scan(torch.add, x, 0, exclusive=True)),
    ("needs `init`", lambda x: tk.reduce(torch.add, x[:0], 0)),
    ("bool tensor", lambda x: tk.associative_scan(torch.add, x, 0, reset=x)),
    ("full rank", lambda x: tk.associative_scan(torch.add, x, 0, reset=x[0] > 0)),
    ("captures must broadcast", lambda x: tk.associative_scan(lambda a, b: a + b + x, x, 0)),
    ("device", lambda x: tk.associative_scan(add_pairs, (x, x.to("meta")), 0)),
    ("device", lambda x: x + x.to("meta")),
]


@pytest.mark.parametrize("name", ["eager", "ref"])
@pytest.mark.parametrize(("text", "fn"), BAD_SCANS)
def test_bad_arguments(text, fn, name):
    raises_at(fn, tk.ArgumentError, text, lambda: tk.jit(fn, backend=name)(X))


IMPURE = [
    (tk.TraceError, "writes to an input.*clone", lambda x: x[0].add_(1)),
    (tk.TraceError, "writes to an input", lambda x: torch.add(x, 1, out=x)),
    (tk.TraceError, "torch.where", lambda x: tk.associative_scan(lambda a, b: a if a > b else b, x[0], 0)),
    (tk.UnsupportedError, "uses `stack`", lambda x: tk.reduce(lambda a, b: torch.stack([a, b]).sum(), x, 0)),
    (tk.TraceError, "NameError", lambda x: undefined(x)),  # noqa: F821
    (tk.BadIndexError, "out of bounds", lambda x: x[x.long() * 9]),
]


@pytest.mark.parametrize("name", ["eager", "ref"])
@pytest.mark.parametrize(("kind", "text", "fn"), IMPURE)
def test_bad_functions(kind, text, fn, name):
    raises_at(fn, kind, text, lambda: tk.jit(fn, backend=name)(X))
    assert X.eq(1).all()


HIDDEN = itertools.repeat(X)
UNTRACEABLE = [
    ("torch.where", lambda x: x if x.sum() > 0 else -x),
    ("torch.where", lambda x: x * x.max().item()),
    ("torch.where", lambda x: x.tolist()),
    ("depends on a tensor's values", lambda x: x[x > 0]),
    ("could not find again", lambda x: x + next(HIDDEN)),
    ("writes to an input or a captured tensor", lambda x: X.mul_(x)),
    ("no `.grad`", lambda x: x if x.grad is None else x.grad),
]


@pytest.mark.parametrize(("text", "fn"), UNTRACEABLE)
def test_what_cannot_be_traced(text, fn):
    raises_at(fn, tk.TraceError, text, lambda: tk.jit(fn)(torch.ones(3, 4)))


def test_autograd_through_a_scan_inside_jit():
    with pytest.raises(tk.TraceError, match=r"use `torch\.func\.grad`"):
        tk.jit(lambda x: torch.autograd.grad(tk.cumsum(x, 0).sum(), x))(torch.ones(3, requires_grad=True))


def test_a_direct_call_names_its_own_line():
    call = lambda: tk.cumsum(X, 5)  # noqa: E731
    raises_at(call, tk.ArgumentError, r"tk\.cumsum\(X, 5\)", call)


def test_state_cannot_be_stored():
    class Stream:
        def step(self, x):
            self.state = x + 1

    stream, table = Stream(), {"state": X}
    for fn in (stream.step, lambda x: table.update(state=table["state"] + x)):
        with pytest.raises(tk.TraceError, match="return the new value"):
            tk.jit(fn)(X)
    assert table["state"] is X


def test_values_that_cannot_pass():
    class Wrapped(torch.Tensor):
        pass

    fn = tk.jit(lambda x: x + 1)
    fn(X)
    for name in ("eager", "ref"):
        with pytest.raises(tk.ArgumentError, match="Wrapped is not a plain tensor"):
            fn(X.as_subclass(Wrapped), backend=name)
        with pytest.raises(tk.ArgumentError, match="sparse"):
            fn(X.to_sparse(), backend=name)
    with pytest.raises(tk.TraceError, match="returns a function"):
        tk.jit(lambda x: lambda: x)(X)


def test_bad_options():
    fn = tk.jit(torch.neg)
    for call in (
        lambda: tk.jit(torch.neg, backend="cuda"),
        lambda: fn(X, backend=""),
        lambda: fn.lower(X, backend="c"),
    ):
        with pytest.raises(tk.BackendError, match="unknown backend"):
            call()
    for name in ("eager", "ref"):
        with pytest.raises(tk.BackendError, match="no kernels to lower"):
            fn.lower(X, backend=name)
    with pytest.raises(tk.BackendError, match="cute"):
        fn(X, backend="cute")
    with pytest.raises(tk.ArgumentError, match="expected a function"):
        tk.jit("triton")
    with pytest.raises(tk.ArgumentError, match="Schedule"):
        tk.jit(torch.neg, schedule="split")


def test_a_check_that_has_no_result_still_runs(backend, device):
    with pytest.raises((tk.TracekernError, torch.linalg.LinAlgError), match="singular"):
        tk.jit(lambda x: torch.linalg.inv(x) + 1, backend=backend)(torch.zeros(2, 2, device=device))
