"""When a trace is reused, and that nothing it captured goes stale."""

import builtins
import contextvars
import dataclasses
import enum
import functools
import gc
import importlib
import math
import sys
import types
import weakref
from argparse import Namespace
from collections import deque, namedtuple
from operator import attrgetter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tracekern as tk
from tracekern import dispatch

SCALE = 2.0
OFFSET = torch.zeros(4)
X = torch.arange(4.0)


pytestmark = pytest.mark.usefixtures("traces")


def agree(fn, *args, **kwargs):
    for _ in range(2):  # a miss, then a hit
        assert_close(tk.jit(fn)(*args, **kwargs), fn(*args, **kwargs), equal_nan=True)


def test_sizes_are_symbolic(traces):
    for shape in [(2, 3), (5, 5), (7, 100)]:
        agree(lambda x: x.cumsum(1) / x.shape[1], torch.randn(shape))
    assert len(traces) == 1


def test_sizes_0_and_1_and_branches_on_sizes_trace_again(traces):
    def fn(x):
        return x + 1 if x.shape[0] > 4 else x - 1

    for size in (2, 3, 5, 9, 1, 0, 4):
        agree(fn, torch.randn(size))
    assert len(traces) == 4


def test_sizes_that_were_equal_need_not_stay_so():
    def fn(x, y):
        return x + y

    agree(fn, torch.ones(3), torch.ones(3))
    with pytest.raises(tk.TracekernError, match="length 4"):
        tk.jit(fn)(torch.ones(3), torch.ones(4))


def test_the_graph_has_the_real_strides():
    def strides(x):
        (var,) = tk.make_graph(torch.neg)(x).inputs
        return var.shape, var.strides

    (rows, columns), found = strides(torch.ones(3, 4))
    assert found == (columns, 1)
    (rows, columns), found = strides(torch.ones(3, 4).T)
    assert found == (1, rows)
    assert strides(torch.ones(4).expand(3, 4))[1] == (0, 1)
    shape, (pitch, unit) = strides(torch.ones(3, 8)[:, :4])
    assert unit == 1 and pitch.is_Symbol and pitch not in shape


def test_guards_from_translation_count(traces):
    def fn(x):
        return x * 2

    tk.jit(fn)(torch.ones(8))
    (trace,) = traces
    size = next(iter(trace.module.graph.nodes)).meta["val"].shape[0]
    assert size > 5  # as a rule might ask
    assert tk.make_graph(fn)(torch.ones(9)) is trace.graph
    assert tk.make_graph(fn)(torch.ones(3)) is not trace.graph


def test_floats_are_run_time_values(traces):
    for scale in (0.5, 0.0, 1.0, -3.25):
        agree(lambda x, a: x * a + (1 - a) / 3, X.double(), scale)
    assert len(traces) == 1


def test_floats_keep_all_their_digits():
    fn = tk.jit(lambda x, a: (x * (a * 0.1234567890123456789), a / 3))
    result, third = fn(X.double(), 1 / 7)
    assert torch.equal(result, X.double() * (1 / 7 * 0.1234567890123456789))
    assert third == pytest.approx(1 / 7 / 3, rel=1e-15)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, a: x + 1 if a > 0 else x - 1,
        lambda x, a: x * math.exp(min(a, 9)),
        lambda x, a: x * 2 if isinstance(a * 2, float) else x,
        lambda x, a: x if a == math.inf else x.clamp(max=a),
        lambda x, a: x * {0.5: 1, -2.0: 2}.get(a, 3),
        lambda x, a: x + torch.tensor([a, 1, 2, a]),
        lambda x, a: x + torch.tensor(a),
        lambda x, a: x * float(np.tanh(a)),
        lambda x, a: x * len(f"{a:.1f}"),
        lambda x, a: torch.add(x, x, alpha=a) ** a,
        lambda x, a: x[: math.floor(min(a, 9))].sum() + torch.arange(0, 9, min(abs(a), 9)).sum(),
        lambda x, a: x * max(a, 1.0) * abs(a),
        lambda x, a: x * a.is_integer(),
    ],
)
def test_floats_specialise_where_their_value_is_needed(fn):
    for value in (0.5, -2.0, math.inf, 0.5, 3.125):
        agree(fn, X, value)


def test_one_specialised_float_leaves_the_others_symbolic(traces):
    for other in (1.0, 2.0, 3.0):
        agree(lambda x, a, b: x * math.exp(a) + b, X, 0.5, other)
    assert len(traces) == 1


def test_static_values_are_told_apart():
    for value in (1, True, 1.0, 2):
        agree(lambda x, a: x * a, torch.tensor([True, False]), value)
    for dtype in (torch.int32, torch.float64, None):
        agree(lambda x, dtype: x.cumsum(0, dtype=dtype), X, dtype=dtype)


def test_a_fresh_lambda_compiles_once(traces):
    for size in (3, 4, 5):
        x, bias, gain = torch.randn(size), torch.randn(size), size / 2
        agree(lambda x, f: f(x), x, lambda y: y * gain + bias)  # noqa: B023
    assert len(traces) == 1


def test_closures_are_read_again(traces):
    gain, bias, power = 2.0, torch.ones(4), 2

    def fn(x):
        return x**power * gain + bias

    agree(fn, X)
    gain, bias = 3.0, torch.randn(4)
    agree(fn, X)
    bias.add_(1)
    agree(fn, X)
    assert len(traces) == 1
    power = 3
    agree(fn, X)


def helper(x):
    return x * SCALE + OFFSET


def test_the_globals_of_helpers_are_read_again(monkeypatch, traces):
    def fn(x):
        return helper(x) + sum(helper(x * i) for i in range(2))

    agree(fn, X)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    monkeypatch.setitem(globals(), "OFFSET", torch.randn(4))
    agree(fn, X)
    assert len(traces) == 1
    monkeypatch.setitem(globals(), "helper", torch.sin)
    agree(fn, X)


def test_only_what_is_read_matters(traces):
    config, state, log = {"gamma": 0.5, "step": 0}, types.SimpleNamespace(dim=0, step=0), []

    def fn(x):
        log.append(None)
        return x.cumsum(state.dim) * config["gamma"]

    for step in range(3):
        config.update(gamma=step / 4, step=step)
        state.step = step
        agree(fn, X)
    assert len(traces) == 1


def test_only_the_numbered_items_that_are_read_matter(traces):
    row = [2, 0, 3]

    def fn(x, bias=None):
        return x * row[0] + row[-1] if bias is None else x

    for row[1] in range(3):
        agree(fn, X)
    assert len(traces) == 1
    row[0] = 5
    agree(fn, X)


@pytest.mark.parametrize("base", [set, deque, list])
@pytest.mark.parametrize("members", [{}, {"__slots__": ("gain",)}], ids=["dict", "slots"])
def test_a_subclass_of_a_container_is_known_by_what_it_holds(base, members, traces):
    kind = type("Sizes", (base,), members)

    def fn(x, sizes):
        return x * sum(sizes) * sizes.gain

    for gain in (2, 2, 3):
        sizes = kind([1, 2])
        sizes.gain = gain
        agree(fn, X, sizes)
    assert len(traces) == 2


def test_a_class_body_reads_a_closure():
    sizes = [1, 2]

    def fn(x):
        class Totals:
            total = sum(sizes)

        return x * sizes[0] + Totals.total

    for sizes[1] in (2, 3):
        agree(fn, X)


needs_python_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="new in Python 3.15")


@needs_python_3_15
def test_a_frozendict_is_read_again():
    state = types.SimpleNamespace(count=1)
    table = builtins.frozendict(state=state, weight=torch.ones(4), sizes=[1])

    def fn(x, options):
        return x * table["state"].count * table["weight"] + table["sizes"][0] + options["bias"]

    for state.count in (1, 2, 3):
        table["weight"].add_(1)
        agree(fn, X, builtins.frozendict(bias=torch.randn(4)))


@needs_python_3_15
def test_lazy_imports_are_read_again(tmp_path, monkeypatch):
    (tmp_path / "lazy_settings.py").write_text("import torch\ncount, weight = 2, torch.arange(4.0)")
    (tmp_path / "lazy_model.py").write_text("""
lazy import lazy_settings
lazy import not_installed
lazy from lazy_settings import weight

def fn(x):
    return x * lazy_settings.count + weight if x.ndim else not_installed.fn(x)
""")
    monkeypatch.syspath_prepend(tmp_path)
    fn = tk.jit(importlib.import_module("lazy_model").fn, backend="eager")
    assert_close(fn(X), 3 * X)
    sys.modules["lazy_settings"].count = 5
    assert_close(fn(X), 6 * X)
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        fn(X[0])


class Slotted:
    __slots__ = ("value",)


class Plain:
    pass


@dataclasses.dataclass
class Record:
    value: object = None


class Computed:
    @property
    def value(self):
        return self._value

    @value.setter
    def value(self, value):
        self._value = value


class AttributeDict(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


HOLDERS = {
    "instance": Plain,
    "slots": Slotted,
    "dataclass": Record,
    "property": Computed,
    "namespace": types.SimpleNamespace,
    "dict": AttributeDict,
    "set": lambda: type("Tags", (set,), {})(),
    "class": lambda: type("Holder", (), {}),
    "module": lambda: types.ModuleType("settings"),
    "function": lambda: lambda: None,
    "nn": nn.Module,
}


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_attributes_are_read_again(make):
    holder = make()

    def fn(x):
        return x * holder.value

    for value in (2.0, 3.0, 4, torch.randn(4), torch.randn(4)):
        holder.value = value
        agree(fn, X)


def test_items_and_computed_names_are_read_again():
    table, holder, array = {"a": [1.0, (2.0, torch.ones(4))]}, Plain(), np.ones(4, np.float32)

    def fn(x, key):
        return x * table[key][0] + table[key][1][1] + getattr(holder, key * 2) + torch.from_numpy(array)

    for value in (1.0, 2.0):
        table["a"][:] = value, (value, torch.randn(4))
        holder.aa = array[0] = value
        agree(fn, X, "a")


def test_an_instance_can_come_to_hide_its_class():
    class Model:
        gain = 2.0

        def __call__(self, x):
            return self.scaled(x)

        def scaled(self, x):
            return x * self.gain * SCALE

    model = Model()
    agree(model, X)
    Model.gain = 3.0
    agree(model, X)
    model.gain = 4.0
    agree(model, X)
    Model.scaled = lambda self, x: -x
    agree(model, X)


def test_tensors_that_were_one_object_need_not_stay_so():
    class Weights:
        first = second = torch.ones(4)

    def fn(x, y):
        return x * Weights.first - y * Weights.second

    agree(fn, X, X)
    Weights.second = torch.randn(4)
    agree(fn, X, X + 1)


def test_modules_see_new_parameters_and_modes(traces):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.LeakyReLU(0.1))
            self.register_buffer("shift", torch.ones(4))

        def forward(self, x):
            return self.layers(x) + self.shift * (2 if self.training else 3)

    block = Block()
    agree(block, X)
    block.layers[0].weight = nn.Parameter(torch.randn(4, 4))
    block.shift = torch.randn(4)
    agree(block, X)
    assert len(traces) == 1
    agree(block.eval(), X)
    block.layers[2].negative_slope = 0.7
    agree(block, X)
    block.register_forward_hook(lambda module, args, result: -result)
    agree(block, X)
    agree(lambda x, module: module.forward(x), X, block)


def test_wrapped_recursive_and_partial_functions():
    gain = 2.0

    def power(x, count):
        return x if count == 0 else power(x * gain, count - 1)

    for gain in (2.0, 3.0):
        agree(functools.partial(power, count=2), X)
        agree(functools.partial(torch.mul, other=gain), X)
        agree(torch.no_grad()(power), X, 1)
        assert_close(tk.jit(torch.compile(power))(X, 1), X * gain)
        agree(torch.vmap(lambda x: x * gain), X)  # noqa: B023
        agree(X.clone().mul_(gain).add, X)


def test_functions_made_by_exec():
    scope = {"gain": 2.0}
    exec("class Scale:\n def of(self, x): return x * gain\nscale = Scale()\ndef fn(x): return scale.of(x)", scope)
    for scope["gain"] in (2.0, 3.0):
        agree(scope["fn"], X)


def test_globals_with_computed_names():
    settings = types.ModuleType("settings")
    exec("def fn(x, name): return x * globals()[name]", vars(settings))
    for settings.gain in (2.0, 3.0):
        agree(settings.fn, X, "gain")
        agree(lambda x, name: x * getattr(settings, name), X, "gain")


def test_names_never_become_code():
    key = "'); raise SystemExit #\n"
    agree(lambda table, **options: table[key] * options[key], {key: X}, **{key: 2.0})


def test_ambient_settings_are_part_of_the_key():
    def fn(x):
        return x @ x, torch.ones(2) / 3

    x = torch.randn(4, 4)
    agree(fn, x)
    with torch.autocast("cpu", torch.bfloat16):
        agree(fn, x)
        agree(torch.autocast("cpu", enabled=False)(fn), x)
    with torch.inference_mode():
        agree(fn, x)
    with torch.device("meta"):
        assert tk.jit(fn)(x.to("meta"))[1].is_meta
    torch.set_default_dtype(torch.float64)
    try:
        agree(fn, x)
    finally:
        torch.set_default_dtype(torch.float32)
    agree(fn, x)


def test_caches_keep_nothing_of_a_call_alive():
    def call():
        x, bias, holder = torch.ones(4), torch.ones(4), Plain()
        holder.gain = 2.0
        epilogue = lambda y: y * holder.gain + bias  # noqa: E731
        tk.jit(lambda x, f: f(x))(x, epilogue)
        tk.associative_scan(lambda a, b: a + b + bias[0], x, 0)
        return [weakref.ref(value) for value in (x, bias, holder, epilogue)]

    references = call()
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_RUNNERS", 3)
    fn = tk.jit(lambda x: x + 1)
    for size in range(2, 9):
        fn(torch.ones(size))
    assert len(fn._cache.entries[0].runs) == 3


def test_the_module_is_functional_and_takes_every_tensor(traces):
    bias = torch.ones(4)

    def fn(x, gain):
        y = x * gain
        y[1:].add_(torch.tensor([1.0, 2.0, 3.0]))
        return y + bias

    agree(fn, X, 2.0)
    nodes = list(traces[0].module.graph.nodes)
    inputs = [node.meta["val"] for node in nodes if node.op == "placeholder"]
    assert [isinstance(x, torch.Tensor) for x in inputs] == [True, True, True, False]
    assert not any(node.op == "get_attr" for node in nodes)
    ops = [node for node in nodes if hasattr(node.target, "_schema")]
    assert not any(node.target._schema.is_mutable for node in ops)
    assert ops[0].meta["location"] == f"{__file__}:{fn.__code__.co_firstlineno + 1}"


def test_namedtuples_and_dataclasses_pass_both_ways():
    pair = namedtuple("pair", "a b")
    result = tk.jit(lambda p, r: (pair(p.b, p.a), Record(r.value + 1)))(pair(X, 2.0), Record(X))
    assert result[0].a == 2.0 and torch.equal(result[0].b, X) and torch.equal(result[1].value, X + 1)


@pytest.mark.parametrize(
    "show", [str, repr, "{}".format, lambda a: f"{2 * a}", lambda a: f"{a:.2f}", lambda a: str([a])]
)
def test_the_text_of_a_float_or_size_is_its_value(show):
    fn = tk.jit(lambda x, a: (x * a, show(a), show(x.shape[0])))
    for size, a in ((2, 0.5), (2, 1.25), (3, 1.25)):
        assert fn(torch.ones(size), a)[1:] == (show(a), show(size))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_tensor_is_not_mistaken_for_the_last_calls(mode):
    def doubled(x, y):
        return x + y

    fn, base = tk.jit(doubled, backend="triton"), torch.randn(5, dtype=torch.complex64)
    x = base[:4].view(2, 2)
    others = [x, x.t(), x.conj(), x[:1], base[1:].view(2, 2), x.to(torch.complex128), x.imag, x.conj().imag]
    for y in [*others, *reversed(others)]:
        assert_close(fn(x, y), x + y)
        with mode():
            assert_close(fn(x, y), x + y)
    assert not fn(x, x).requires_grad and fn(x.requires_grad_(), x).requires_grad
    with pytest.raises(tk.ArgumentError):
        fn(x, x.detach().to_sparse())


def test_identity_is_kept():
    weight, layer = torch.randn(4), nn.Linear(4, 4)
    state = {weight: torch.randn(4), layer: 3.0}

    def fn(x, y, module):
        return x * (2 if x is y else 3) + (module is layer) + state.get(y, 5) * state.get(module, 7)

    for arguments in [(X, X, layer), (X, X + 1, layer), (X, weight, nn.Linear(4, 4)), (X, X, layer)]:
        agree(fn, *arguments)


def test_a_size_is_an_int(traces):
    def first(x, part):
        return x[: part if isinstance(part, int) else int(part * x.shape[0])]

    for size in (8, 10):
        agree(lambda x: first(x, x.shape[0] // 2), torch.randn(size))
    assert len(traces) == 1 and "isinstance" not in globals()
    for size in (8, 10):
        agree(lambda x: x * {8: 2, 10: 3}[x.shape[0]] + divmod(x.shape[0], 3)[1], torch.randn(size))


@pytest.mark.parametrize("make", [*(HOLDERS[name] for name in ("class", "module", "function")), X.clone])
def test_an_attribute_can_appear(make):
    holder = make()
    asks, assumes = lambda x: x * getattr(holder, "gain", 1), lambda x: x * holder.gain
    agree(asks, X)
    with pytest.raises(tk.TraceError, match="gain"):
        tk.jit(assumes)(X)
    for holder.gain in (2.0, 3.0):
        agree(asks, X)
        agree(assumes, X)


def test_a_subclass_can_come_to_hide_its_base():
    class Activation(nn.ReLU):
        pass

    activation = Activation()
    agree(activation, X)
    Activation.forward = lambda self, x: -x
    agree(activation, X)


def test_what_enums_descriptors_and_context_variables_lead_to_is_read_again(monkeypatch):
    class Mode(enum.Enum):
        SCALED = 1

        def apply(self, x):
            return x * SCALE

    class Helpers:
        apply = functools.partialmethod(lambda self, x: x * SCALE)

    gain, helpers = contextvars.ContextVar("gain", default=5.0), Helpers()
    for scale in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        agree(lambda x, mode: mode.apply(x), X, Mode.SCALED)
        agree(lambda x: helpers.apply(x), X)
        agree(lambda x: x * gain.get(), X)
        gain.set(scale)


def test_no_stand_in_is_left_in_a_list_or_a_cache():
    history, ramp = [None], functools.cache(lambda size: torch.arange(size))
    with pytest.raises(tk.TraceError, match="outlives the call"):
        tk.jit(lambda x: history.append(x + 1))(X)
    with pytest.raises(tk.TraceError, match="keeps a tensor in its cache"):
        tk.jit(lambda x: x + ramp(4))(X)
    assert history == [None] and ramp(4).tolist() == [0, 1, 2, 3]


def test_an_inputs_storage_offset_is_not_guessed():
    with pytest.raises(tk.TraceError, match="place in its storage"):
        tk.jit(lambda x: x.as_strided([2], [1], x.storage_offset()))(X[1:])


def test_the_remainder_of_a_float_is_no_integer():
    def fn(x, time):
        return x + time % 0.75 + 7 % time + x.shape[0] % 1.5 + 9.5 % x.shape[0], time % 1 == 0.5

    for size, time in ((4, 2.5), (4, -1.25), (5, 2.5)):
        assert_close(tk.jit(fn, backend="triton")(torch.ones(size), time), fn(torch.ones(size), time))


def test_float_arithmetic_on_a_size_rounds_as_in_python(traces):
    def fn(x, factor):
        return x[: math.ceil(x.shape[0] * 0.1 * factor)] + (x.shape[0] * 0.1 * factor > 3)

    for size in (7, 10, 20):
        assert_close(tk.jit(fn, backend="triton")(torch.ones(size), 3), fn(torch.ones(size), 3))
    traces.clear()
    for size in (7, 10, 20):
        agree(lambda x: x[: math.ceil(x.shape[0] * 0.7 / 2)] * (x.shape[0] * 0.1 * 3), torch.ones(size))
    assert len(traces) == 1


def test_a_dataclass_keeps_attributes_that_are_not_fields():
    class Doubled(Record):
        def __init__(self, value):
            self.value, self.twice = value, 2 * value

    assert torch.equal(tk.jit(lambda x: Doubled(x))(X).twice, 2 * X)


GAMMA, BASE = attrgetter("gamma"), SimpleNamespace(gamma=2)


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda n: np.polynomial.Polynomial([n]), lambda p: float(p(1.0))),
        (lambda n: np.poly1d([n]), lambda p: float(p(1.0))),
        (lambda n: SimpleNamespace(gamma=n), lambda config: GAMMA(config)),
        (lambda n: SimpleNamespace(gamma=n), lambda config: int("{0.gamma}".format(config))),  # noqa: UP030, UP032
        (lambda n: SimpleNamespace(gamma=n), lambda config: 2 if config == BASE else 3),
        (lambda n: Namespace(gamma=n), lambda config: 2 if config in [Namespace(gamma=2)] else 3),
    ],
)
def test_an_attribute_that_only_a_library_reads_is_watched(make, read):
    fast = tk.jit(lambda x, value: x * read(value))
    assert [fast(torch.ones(()), make(n)).item() for n in (2, 3)] == [2, 3]


def test_a_lone_namespace_is_watched_only_where_it_is_read(traces):
    config = SimpleNamespace(width=2, step=0)
    fast = tk.jit(lambda x: x + (len(x) == config.width))
    for config.step in range(3):
        assert fast(torch.zeros(2)).tolist() == [1, 1]
    assert len(traces) == 1


def test_a_metaclass_is_watched():
    class Settings(type):
        gain = 2

    class Layer(metaclass=Settings):
        pass

    fast = tk.jit(lambda x: x * Layer.gain)
    assert fast(torch.ones(())) == 2
    Settings.gain = 3
    assert fast(torch.ones(())) == 3
