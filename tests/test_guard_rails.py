"""Users' text never becomes code, and calls past the stated limits are refused."""

import ast
import symtable
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from conftest import GPU_BACKENDS, require

import tracekern as tk
from tracekern.size_limits import MAX_LEAVES, MAX_OPS, MAX_RANK

PACKAGE = Path(tk.__file__).parent
TEXTS = [
    'x"""\nraise SystemExit(1) #',
    "'); raise SystemExit(1) #",
    "{0}{raise SystemExit(1)}\\",
    "\r\0\N{LINE SEPARATOR}",
    "\N{GREEK SMALL LETTER ALPHA}\N{FULLWIDTH LATIN SMALL LETTER T}\N{FULLWIDTH LATIN SMALL LETTER L}",
    "lambda",
    "9" * 300,
    "",
]


def named(text):
    """A function that has `text` wherever a user can put a name or a string."""

    def combine(left, right):
        return {key: left[key] + right[key] for key in left}

    def fn(mode, **tensors):
        return {mode: tk.associative_scan(combine, tensors, 0)}

    for each in (combine, fn):
        each.__name__ = each.__qualname__ = each.__doc__ = text
        each.__code__ = each.__code__.replace(co_name=text, co_filename=text.replace("\0", ""))
    return fn


def skeleton(source):
    """The code, whatever its variables are called."""
    return [type(node) for node in ast.walk(ast.parse(source))], source.count("#")


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_text_does_not_change_the_generated_code(name):
    def source(text):
        return tk.jit(named(text)).lower(text, **{text: torch.ones(5)}, backend=require(name)).source

    expected = skeleton(source("plain"))
    for text in TEXTS:
        generated = source(text)
        assert generated.isascii()
        assert "raise SystemExit" not in generated
        assert skeleton(generated) == expected


def test_text_comes_back_as_it_went_in(backend, device):
    for text in TEXTS[:3]:
        result = tk.jit(named(text), backend=backend)(text, **{text: torch.ones(3, device=device)})
        assert result[text][text].tolist() == [1, 2, 3]


@pytest.mark.parametrize("text", TEXTS[:3], ids=range(3))
def test_text_stays_data_in_the_guards_of_torch_compile(text):
    table = {text: torch.ones(3), f"{text}!": text}
    inner = tk.jit(lambda x: x * table[text] * len(table[f"{text}!"]))
    torch.compiler.reset()
    compiled = torch.compile(lambda x: inner(x), backend="eager", fullgraph=True)
    for gain in (1, 2):
        table[text] = torch.full((3,), float(gain))
        assert compiled(torch.ones(3)).tolist() == [gain * len(text)] * 3


@pytest.mark.parametrize("name", GPU_BACKENDS)
@pytest.mark.parametrize("kind", ["looped", "split"])
def test_no_name_shadows_one_that_the_module_needs(name, kind):
    def fn(**tensors):
        return sum(tensors.values()).exp().cumsum(0)

    def source(names):
        jitted = tk.jit(fn, backend=require(name), schedule=tk.Schedule(kind))
        return jitted.lower(**{each: torch.empty(100_000, device="meta") for each in names}).source

    def shared(source):
        """The module's names and builtins that its functions read."""
        functions = symtable.symtable(source, "kernel", "exec").get_children()
        return [set(function.get_globals()) for function in functions if isinstance(function, symtable.Function)]

    names = sorted(set().union(*shared(source(["x"]))))
    assert shared(source(names)) == shared(source([f"x{n}" for n in range(len(names))]))


@pytest.mark.parametrize("name", ["eager", "ref"])
def test_too_many_leaves(name):
    def never_called(left, right):
        raise AssertionError

    with pytest.raises(tk.UnsupportedError, match=f"limit is {MAX_LEAVES}"):
        tk.jit(tk.reduce, backend=name)(never_called, [torch.ones(2), *[1] * MAX_LEAVES], 0)


def test_too_many_dims():
    x = torch.ones([1] * MAX_RANK)
    assert tk.cumsum(x, 0).shape == x.shape
    for call in (lambda: tk.cumsum(x[None], 0), lambda: tk.jit(lambda x: x[None].sum())(x)):
        with pytest.raises(tk.UnsupportedError, match=f"limit is {MAX_RANK}"):
            call()


def test_a_permuted_tensor_of_high_rank_lowers():
    x = torch.empty([2] * 24, device="meta").permute(*reversed(range(24)))
    assert len(tk.jit(lambda x: (x + 1).cumsum(3)).lower(x, backend=require("triton")).kernels) == 1


def test_an_endless_loop_is_refused(monkeypatch):
    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setattr("tracekern.size_limits.MAX_OPS", 50)
    with pytest.raises(tk.UnsupportedError, match=r"more than 50 ops.*tile_loop") as caught:
        tk.jit(endless)(torch.ones(2))
    assert caught.value.location == f"{__file__}:{endless.__code__.co_firstlineno + 2}"


def test_a_function_cannot_catch_the_limit(monkeypatch):
    def forgiving(x):
        with suppress(Exception):
            for _ in range(60):
                x = x + 1
        return x

    monkeypatch.setattr("tracekern.size_limits.MAX_OPS", 50)
    with pytest.raises(tk.UnsupportedError, match="more than 50 ops"):
        tk.jit(forgiving)(torch.zeros(2))


def test_the_manual_states_the_limits():
    page = (PACKAGE.parent / "docs/api.md").read_text().partition("## Limits")[2]
    assert all(f"| {limit:,} |" in page for limit in (MAX_LEAVES, MAX_RANK, MAX_OPS))
