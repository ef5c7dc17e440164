"""Jitted and direct calls inside `torch.compile`."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pytest
import torch
from cases import affine, ema
from conftest import DEVICE, require
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tracekern as tk
from examples.tiles import last_state

SETTINGS = {"gain": 2.0, "reverse": False}
fast_ema = tk.jit(ema)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


def rand(*shape):
    return torch.rand(shape, device=DEVICE, requires_grad=True)


def compiled(fn, **options):
    return torch.compile(fn, **{"fullgraph": True, "backend": "aot_eager", **options})


def assert_same_training(fast, slow, *args, parameters=()):
    def outcome(fn):
        result = fn(*args)
        return result, torch.autograd.grad(result.square().sum(), [*args, *parameters], allow_unused=True)

    assert_close(outcome(fast), outcome(slow), rtol=1e-5, atol=1e-5)  # Inductor sums in its own order


class Layer(nn.Module):
    def __init__(self, backend=None):
        super().__init__()
        self.gate, self.drift = nn.Linear(4, 4), nn.Parameter(torch.rand(4))
        self.register_buffer("scale", torch.rand(4))
        self.ema, self.rate = tk.jit(ema, backend=backend), 0.5

    @tk.jit
    def mix(self, x):
        return ema(self.gate(x).sigmoid() * self.rate, x * self.scale if self.training else x, 0)

    def forward(self, x):
        offset = self.drift.tanh()
        total = tk.associative_scan(lambda left, right: left + right + offset + self.drift, x, 0)
        return self.ema(self.gate(x).sigmoid(), total, 0) + self.mix(x)


@pytest.mark.parametrize("name", ["eager", "triton", "cute"])
def test_a_module_trains(name):
    layer = Layer(require(name, DEVICE)).to(DEVICE)
    fast = compiled(layer, backend="inductor" if DEVICE.type == "cuda" else "aot_eager")
    for length in (5, 7, 9) if name == "eager" or DEVICE.type == "cuda" else (5,):
        assert_same_training(fast, layer, rand(length, 4), parameters=list(layer.parameters()))


def test_cuda_graphs_of_inductor(gpu_backend):
    layer = Layer(gpu_backend).to(DEVICE)
    fast = compiled(layer, backend="inductor", mode="reduce-overhead")
    for _ in range(4):  # it warms up, records, and then replays
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_training(fast, layer, rand(5, 4))


@pytest.mark.parametrize("dynamic", [None, True])
def test_floats_that_change(dynamic):
    def fn(x, decay):
        return fast_ema(decay, x, 0) + tk.associative_scan(lambda left, right: left + right + decay, x, 0)

    fast, x = compiled(fn, dynamic=dynamic), rand(5).detach()
    for decay in (0.5, 0.25, 0.75):
        assert_close(fast(x, decay), fn(x, decay))


def test_inductor():
    def fn(a, x):
        return fast_ema(a.T, x[:, 1:].T, 0)

    assert_same_training(compiled(fn, backend="inductor"), fn, rand(3, 5), rand(3, 6))


def test_nothing_goes_stale():
    layer, x = Layer().to(DEVICE), rand(5, 4)
    other = copy.deepcopy(layer)
    nn.init.normal_(other.gate.weight)
    fast = compiled(lambda layer, x: layer.mix(x))
    changes = [
        lambda: None,
        layer.eval,
        lambda: setattr(layer.gate, "weight", nn.Parameter(rand(4, 4))),
        lambda: setattr(layer, "rate", 0.25),
        lambda: setattr(layer, "gate", nn.Tanh()),
    ]
    with torch.no_grad():
        for change in changes:
            change()
            assert_close([fast(layer, x), fast(other, x)], [layer.mix(x), other.mix(x)])


def test_globals_are_read_again(monkeypatch):
    def fn(x):
        return tk.associative_scan(lambda left, right: left + right + SETTINGS["gain"], x, 0) + scaled(x)

    scaled = tk.jit(lambda x: tk.cumsum(x * SETTINGS["gain"], 0, SETTINGS["reverse"]))
    fast, x = compiled(fn), rand(5).detach()
    for key, value in (("gain", 2.0), ("gain", 3.0), ("reverse", True), ("gain", rand().detach())):
        monkeypatch.setitem(SETTINGS, key, value)
        assert_close(fast(x), fn(x))


def test_sizes_stay_symbolic_and_branches_are_guarded():
    graphs = []
    branching = tk.jit(lambda x: (x.cumsum(0)[1:] if x.shape[0] < 8 else x.cumprod(0), 2 * x.shape[0]))
    fast = compiled(lambda x: branching(x), dynamic=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for length in (3, 4, 7, 8, 9):
        x = rand(length)
        assert_close(fast(x), branching(x))
    assert len(graphs) == 2


class Pair(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor


@dataclass
class Options:
    decay: torch.Tensor
    dim: int


with_options = tk.jit(lambda x, options: {"state": ema(options.decay, x, options.dim), "dim": options.dim})
with_constant = tk.jit(lambda x: (x * torch.tensor([1.0, 2, 3], device=x.device)).cumsum(0))
applied = tk.jit(lambda function, x: function(x).cumsum(0))
IDS = torch.tensor([0, 0, 2, 2, 2], device=DEVICE)

CALLS = {
    "options": lambda a, x: tk.associative_scan(affine, (0.9, x), 0, True, init=(1, a[0]), reset=a > 0.7)[1],
    "named_tuple": lambda a, x: tk.reduce(lambda p, q: Pair(*affine(p, q)), Pair(a, x), 0).b,
    "dict": lambda a, x: tk.associative_scan(lambda p, q: {"x": p["x"] * q["x"]}, {"x": a + x}, 1)["x"],
    "builtin_combine": lambda a, x: tk.associative_scan(torch.maximum, x, 0) + tk.cumprod(a, 1, exclusive=True),
    "dataclass": lambda a, x: with_options(x, options=Options(a, 0))["state"],
    "partial": lambda a, x: applied(partial(ema, a, dim=1), x),
    "large_matrices": lambda a, x: tk.associative_scan(torch.matmul, (a @ x.T).expand(3, 5, 5), 0, element_ndim=2),
    "constant": lambda a, x: with_constant(a + x),
    "segments": lambda a, x: tk.segment_reduce("mean", a * x, IDS, a.shape[1]),
    "checkpoint": lambda a, x: checkpoint(lambda a, x: fast_ema(a, x, 0).exp(), a, x, use_reentrant=False),
    "vmap": lambda a, x: torch.vmap(lambda a, x: fast_ema(a, x, 0))(a, x),
    "jitted_in_the_graph": lambda a, x: tk.jit(lambda x: ema(a, x, 0), schedule=tk.Schedule("looped"))(x),
    "default_argument": lambda a, x: tk.associative_scan(lambda p, q, c=a[0]: p + q + c, x, 0),
    "func_grad": lambda a, x: torch.func.grad(lambda a: fast_ema(a, x, 0).square().sum())(a),
    "autocast": lambda a, x: torch.autocast(DEVICE.type, torch.bfloat16)(lambda: applied(lambda x: a @ x.T, x))(),
    "jitted_itself": tk.jit(lambda a, x: ema(a, x, 0)),
}


@pytest.mark.parametrize("name", CALLS)
def test_calls(name):
    assert_same_training(compiled(CALLS[name]), CALLS[name], rand(5, 3), rand(5, 3))


def test_modules_and_methods_as_arguments():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.offsets = nn.ParameterList([torch.rand(3), torch.rand(3)])
            self.layers = nn.Sequential(nn.Linear(3, 3), nn.GELU())
            self.fast = tk.jit(self.layers, schedule=tk.Schedule("looped"))

        def combine(self, left, right):
            return left + right + sum(self.offsets)

        def forward(self, x):
            return tk.associative_scan(self.combine, applied(self.layers, x) + self.fast(x), 0)

    model = Model().to(DEVICE)
    assert_same_training(compiled(model), model, rand(5, 3), parameters=list(model.parameters()))
    with torch.inference_mode():
        x = rand(5, 3)
        assert_close(compiled(model)(x), model(x))


def test_a_jitted_forward():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x).cumsum(0)

    Model.forward = tk.jit(Model.forward)
    model = nn.Sequential(Model(3, 3), nn.Tanh()).to(DEVICE)
    assert_same_training(compiled(model), model, rand(5, 3), parameters=list(model.parameters()))


def test_tiles():
    fn, args = tk.jit(last_state), (rand(6, 35), rand(6, 35))
    with torch.no_grad():
        assert_close(compiled(lambda *args: fn(*args))(*args), fn(*args))


def test_what_no_graph_can_hold_breaks_it():
    def step(a, x):
        x = fast_ema(a, x, 0)
        return torch.autograd.grad(
            (tk.jit(ema)(a, x, 0, backend="ref") * fast_ema(a, x, 0, backend="ref").exp()).sum(), a
        )

    args = rand(5), rand(5)
    assert_close(compiled(step, fullgraph=False)(*args), step(*args))
    torch.compiler.reset()
    with pytest.raises(Exception, match="'ref' backend"):
        compiled(step)(*args)


def test_a_value_assigned_in_the_graph_is_never_missed():
    def fn(layer, x):
        layer.scale, layer.rate = x[0] * 2, 0.125
        return layer.mix(x)

    layer, x = Layer().to(DEVICE), rand(5, 4).detach()
    assert_close(compiled(fn, fullgraph=False)(copy.deepcopy(layer), x), fn(layer, x))


@pytest.mark.parametrize("name", ["eager", "triton"])
def test_lazy_conjugates_and_negations(name):
    sums = tk.jit(lambda x: x.cumsum(0).conj(), backend=require(name, DEVICE))

    def fn(z):
        return torch.view_as_real(sums(z.conj()).resolve_conj()), sums(z.conj().imag)

    z = torch.randn(5, dtype=torch.complex64, device=DEVICE)
    assert_close(compiled(fn)(z), fn(z))
    negated = z.conj().imag
    assert_close(compiled(lambda x: sums(x), backend="inductor", fullgraph=False)(negated), negated.cumsum(0))


def test_export():
    layer, x = Layer().to(DEVICE), rand(5, 4).detach()
    assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))
