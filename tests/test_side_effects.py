"""Tracing may run a function more than once, or not to its end. Neither may change a result or the user's values."""

import io
from collections import deque
from functools import cache, cached_property
from types import SimpleNamespace

import pytest
import torch

import tracekern as tk

X = torch.ones(2)


def run_twice(x, scale):
    """A branch on a float has it traced again, as a constant."""
    return x * 2 if scale > 1 else x


@pytest.mark.parametrize(
    "make", [iter, reversed, lambda items: map(abs, items), lambda items: (item for item in items)]
)
def test_an_iterator_from_outside_is_refused_unread(make):
    items = make([1, 2, 1])
    holder = [items]
    for call in (
        lambda: tk.jit(lambda x, items: x * sum(items))(X, items),
        lambda: tk.jit(lambda x: x * next(items))(X),
        lambda: tk.jit(lambda x, first, second: x * sum(second[0]))(X, holder, holder),
    ):
        with pytest.raises(tk.TraceError, match="pass a list"):
            call()
    assert list(items) == [1, 2, 1]


def test_an_iterator_that_is_not_read_and_a_file_are_allowed():
    def fn(x, batches, log):
        print("traced", file=log)
        return x + (batches is not None)

    log = io.StringIO()
    assert tk.jit(fn)(X, iter([1]), log).tolist() == [2, 2]
    assert log.getvalue() == "traced\n"


@pytest.mark.parametrize("kind", [list, deque, set])
@pytest.mark.parametrize("length", [3, 100])
def test_a_function_that_empties_its_argument_is_not_run_again(kind, length):
    def fn(x, todo, scale):
        total = 0
        while todo:
            total += todo.pop()
        return run_twice(x * total, scale)

    with pytest.raises(tk.TraceError, match="work on a copy"):
        tk.jit(fn)(X, kind(range(length)), 2.0)


def test_a_function_that_advances_a_counter_is_not_run_again():
    state = SimpleNamespace(step=0)

    def fn(x, scale):
        state.step += 1
        return run_twice(x * state.step, scale)

    with pytest.raises(tk.TraceError, match="work on a copy"):
        tk.jit(fn)(X, 2.0)


@pytest.mark.parametrize("change", ["setting", "hook"])
def test_a_run_that_ends_before_it_undoes_a_change_is_not_repeated(change):
    config, module = {"gain": 1}, torch.nn.Identity()

    def fn(x, scale):
        if change == "hook":
            handle = module.register_forward_hook(lambda module, inputs, output: output * 2)
        config["gain"] *= 2 if change == "setting" else 1
        y = module(x) * config["gain"] * len(float.hex(scale))  # which takes only a real float
        config["gain"] = 1
        if change == "hook":
            handle.remove()
        return y

    with pytest.raises(tk.TraceError, match="undo the change in a `finally`"):
        tk.jit(fn)(X, 2.0)


def test_logs_and_caches_of_plain_values_survive_a_second_run():
    class Config:
        def __init__(self):
            self.depth = None

        @cached_property
        def heads(self):
            return 3

    config, log, squares = Config(), [], {}

    def fn(x, scale):
        log.append("ran")
        config.depth = config.depth or 5
        return run_twice(x * config.heads * config.depth * squares.setdefault(2, 4), scale)

    assert tk.jit(fn)(X, 2.0).tolist() == [120, 120]
    assert log == ["ran", "ran"]


@pytest.mark.parametrize(("size", "message"), [(2, "outlives the call"), (5, "broadcast")])
def test_no_stand_in_is_left_behind(size, message):
    seen, table, state = ["start"], {}, SimpleNamespace(last=None)

    @cache
    def ones():
        return torch.ones(2)

    def fn(x):
        seen.append(x := x + ones())
        table["x"] = state.last = x
        return x + torch.ones(size)

    with pytest.raises(tk.TraceError, match=message):
        tk.jit(fn)(X)
    assert (seen, table, state.last) == (["start"], {}, None)
    assert ones().tolist() == [1, 1]
