"""Every op that has a lowering, on the samples of PyTorch's OpInfo database.

A seeded subset runs by default. With TRACEKERN_ALL_SAMPLES=1 the evaluator gets every sample in every dtype.
"""

import math
import os
import random
from contextlib import contextmanager
from functools import cache, partial
from unittest import mock

import pytest
import torch
from conftest import DEVICE
from evaluator import Translated, evaluate
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves, tree_map_only

import tracekern as tk
from tracekern.graph.ops import DTYPES, HALVES
from tracekern.tiles import rules  # noqa: F401  (registered before the tables are watched)
from tracekern.translate import translate
from tracekern.translate.decompositions import DECOMPOSITIONS
from tracekern.translate.rules import RULES

aten = torch.ops.aten
ON_GPU = DEVICE.type == "cuda"
ALL_SAMPLES = bool(os.environ.get("TRACEKERN_ALL_SAMPLES"))
LOWERED_NAMES = {str(op).split(".")[1] for op in (*RULES, *DECOMPOSITIONS)}

# Entries that reach a lowered op under another name.
COMPOSITES = """
__getitem__ __rpow__ float half long bool isfinite log_softmax softmax logsigmoid layer_norm rms_norm group_norm pad
prelu vector_norm entr xlog1py cross nll_loss normalize softsign repeat_interleave diff take_along_dim
"""
UNINITIALISED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
# Entries that only share a name with a lowered op, or address the storage of an input.
NOT_SAMPLED = (
    "as_strided",
    "as_strided.partial_views",
    "as_strided_copy",
    "linspace.tensor_overload",
    "nn.functional.unfold",
    "norm.nuc",
)
# Samples that must be refused: they write to an input, have a data-dependent size, or PyTorch refuses them too.
REFUSED = {
    "_softmax_backward_data": lambda sample: sample.input.dtype != sample.args[0].dtype,
    "__getitem__": lambda sample: any(torch.is_tensor(x) and x.dtype == torch.bool for x in tree_leaves(sample.args)),
    "nn.functional.embedding": lambda sample: sample.kwargs.get("max_norm"),
    "repeat_interleave": lambda sample: torch.is_tensor(sample.kwargs["repeats"]),
}


def written(write):
    def function(x):
        x = x.clone()
        write(x)
        return x

    return function


# Ops that no entry is sure to reach, as functions of a (3, 4) tensor.
EXPLICIT = {
    "copy": written(lambda x: x[1].copy_(x[0])),
    "zero": written(lambda x: x[:, ::2].zero_()),
    "put_under_mask": written(lambda x: x.__setitem__(x > 0, 1)),
    "set_by_index": lambda x: x.scatter(1, x.argmax(1, keepdim=True), x + 1),
    "segments": lambda x: tk.segment_reduce("max", x, torch.arange(3, device=x.device) // 2, 2),
    "constant": lambda x: x + torch.tensor([1, 0, 2, 3], device=x.device),
    "windows": lambda x: (x.t().as_strided([2, 3], [1, 4]), aten.as_strided_copy((x + 1)[1:], [2, 2], [3, 1], 5)),
    "fill_diagonal": written(lambda x: x.fill_diagonal_(7)),
    "aliases": lambda x: (aten.alias(x), x.detach(), torch.ops.prims.convert_element_type(x, torch.float64)),
    "edge_pads": lambda x: [
        torch.nn.functional.pad(x.float().view(1, 3, 2, 2), [1, 0] * rank, mode)
        for rank in (2, 3)
        for mode in ("reflect", "replicate")
    ],
    "user_combine": lambda x: tk.associative_scan(lambda left, right: torch.where(right > 0, right, left), x, 1),
    "lazy_negation": lambda x: torch._neg_view(x) + 1,
    "shift_operators": lambda x: (x.long() << 2, x.long() >> 1),
    "view_copies": lambda x: (aten.select_copy(x, 0, 1), aten.slice_copy(x, 1, 1, 3), aten.split_copy(x, 2)),
    "unsafe_views": lambda x: (aten._unsafe_view(x, [4, 3]), aten.unsafe_split_with_sizes(x, [1, 2])),
    "tile_map": lambda x: tk.tile_map(lambda rows: x.t()[rows, :].cumsum(0), 4, block=2),
    "safe_softmax": lambda x: aten._safe_softmax(x.float().masked_fill(x[:, :1] > 0, -math.inf), 1),
}


class Explicit:
    """Stands in for an OpInfo entry."""

    def __init__(self, name, function):
        self.name = self.full_name = name
        self.op = function

    def supported_dtypes(self, device):
        return {torch.float32, torch.int64}

    def sample_inputs(self, device, dtype):
        return [SampleInput(torch.testing.make_tensor(3, 4, device=device, dtype=dtype))]


ENTRIES = {
    entry.full_name: entry
    for entry in (*op_db, *(Explicit(*item) for item in EXPLICIT.items()))
    if (isinstance(entry, Explicit) or entry.name.rpartition(".")[2] in (*LOWERED_NAMES, *COMPOSITES.split()))
    and not entry.name.startswith(("masked.", "sparse.", "fft."))
    and entry.full_name not in NOT_SAMPLED
    and not entry.supported_dtypes("cpu").isdisjoint(DTYPES)
}


def dtypes_of(name, device, among=DTYPES):
    return [dtype for dtype in among if dtype in ENTRIES[name].supported_dtypes(device)]


class Sample:
    """One call of an entry."""

    def __init__(self, entry, sample):
        self.name, self.description = entry.name, sample.summary()
        self.arguments = ((sample.input, *sample.args), sample.kwargs)
        self.size = max((x.numel() for x in tree_leaves(self.arguments) if torch.is_tensor(x)), default=1)
        op = entry.op
        self.function = lambda args, kwargs: op(*args, **kwargs)

    def check(self, compiler):
        """Each element must be close to PyTorch's result, or to its more exact one in float64."""
        expected = tree_leaves(self.function(*self.arguments))
        actual = tree_leaves(compiler(self.function)(*self.arguments))
        assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected], self.description
        if self.name in UNINITIALISED:
            return
        for position, (ours, theirs) in enumerate(zip(actual, expected)):
            good = self.close(ours, theirs)
            if not good.all() and ours.is_floating_point():
                wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, self.arguments)
                good |= self.close(ours, tree_leaves(self.function(*wide))[position].to(ours.dtype))
            assert good.all(), f"{self.description}: {ours[~good][:5]} should be {theirs[~good][:5]}"

    def check_gradients(self, fn):
        """For a sample in float64, and the compiled `function`."""
        inputs = [x for x in tree_leaves(self.arguments) if torch.is_tensor(x) and x.requires_grad]

        def gradients(fn):
            results = [y for y in tree_leaves(fn(*self.arguments)) if y.requires_grad]
            weights = [torch.arange(y.numel(), dtype=y.dtype, device=y.device).cos().view(y.shape) for y in results]
            return results and torch.autograd.grad(results, inputs, weights, materialize_grads=True)

        torch.testing.assert_close(gradients(fn), gradients(self.function), equal_nan=True)

    def close(self, ours, theirs):
        if not ours.is_floating_point():
            return ours == theirs
        # Samples lie within ±10, so that cancellation leaves an absolute error of ten roundings.
        tolerance = {torch.float64: 1e-12, torch.float32: 4e-6}.get(ours.dtype, torch.finfo(ours.dtype).eps)
        absolute = 1e-3 if ours.dtype in HALVES else 10 * tolerance
        return torch.isclose(ours.double(), theirs.double(), rtol=tolerance, atol=absolute, equal_nan=True)


def edge_samples(entry, dtype, device):
    """For an elementwise op, every combination of the values at which its cases meet."""
    if not isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo) or (entry.name == "long" and dtype.is_floating_point):
        return []
    if dtype.is_floating_point:
        edges = [math.nan, *(sign * x for x in (0.0, 0.1, 0.5, 1.0, 2.5, 100.0, math.inf) for sign in (1, -1))]
    else:
        edges = [0, 1, -1, 2, -2, 7, -7, 8, 63, 64, 127]
    x = torch.tensor(edges, dtype=torch.float64 if dtype.is_floating_point else None).to(device, dtype)
    if isinstance(entry, UnaryUfuncInfo):
        first = next(iter(entry.sample_inputs(device, dtype)))
        return [] if any(map(torch.is_tensor, first.args)) else [SampleInput(x, *first.args, **first.kwargs)]
    y = x[x != 0] if entry.rhs_make_tensor_kwargs.get("exclude_zero") and not dtype.is_floating_point else x.clone()
    return [SampleInput(x[:, None].clone(), y, **entry.sample_kwargs(device, dtype, x)[0])]


def samples(name, dtype, device, count, max_size=math.inf, **options):
    """Up to `count` samples, the same on every run. The edge values and one with several elements come first."""
    entry, refused = ENTRIES[name], REFUSED.get(name, lambda sample: False)
    torch.manual_seed(0)
    inputs = [sample for sample in entry.sample_inputs(device, dtype, **options) if not refused(sample)]
    if device == "cpu":  # where there is a GPU, factories have samples for it too
        inputs = [sample for sample in inputs if torch.device(sample.kwargs.get("device") or device).type == device]
    for sample in inputs if getattr(entry, "is_factory_function", False) else ():
        sample.kwargs.setdefault("device", device)
    found = [Sample(entry, sample) for sample in inputs]
    found = [sample for sample in found if sample.size <= max_size]
    random.Random(f"{name}{dtype}").shuffle(found)
    first = next((sample for sample in found if sample.size > 1), None)
    found.sort(key=lambda sample: sample is not first)
    edges = [] if options else edge_samples(entry, dtype, device)
    return [*(Sample(entry, sample) for sample in edges), *found][:count]


@contextmanager
def watching_lowerings():
    """Yields the set of ops whose lowerings have been used. A decomposition stands for all its overloads."""
    used = set()

    def spy(op, lowering):
        def watched(*args, **kwargs):
            result = lowering(*args, **kwargs)
            used.update([] if result is NotImplemented else [op])
            return result

        return watched

    with (
        mock.patch.dict(RULES, {op: spy(op, rule) for op, rule in RULES.items()}),
        mock.patch.dict(DECOMPOSITIONS, {op: spy(op.overloadpacket, f) for op, f in DECOMPOSITIONS.items()}),
    ):
        yield used


@cache
def check_translation(name):
    dtypes = dtypes_of(name, "cpu")
    if not ALL_SAMPLES:
        dtypes = {*dtypes_of(name, "cpu", [torch.float32]), random.Random(name).choice(dtypes)}
    with watching_lowerings() as used:
        for dtype in dtypes:
            for sample in samples(name, dtype, "cpu", None if ALL_SAMPLES else 2):
                sample.check(Translated)
    return used


DIFFERENTIABLE = [
    name
    for name, entry in ENTRIES.items()
    if getattr(entry, "supports_autograd", False) and torch.float64 in entry.supported_backward_dtypes("cpu")
]
# The entries whose gradients are ops of their own.
WITH_BACKWARD_OPS = [
    name
    for name in DIFFERENTIABLE
    if name.startswith("nn.functional.")
    or name in ["narrow", "select", "sgn", "diagonal", "unfold", "sigmoid", "tanh", "logit", "softmax", "log_softmax"]
]


@cache
def check_gradients(name):
    with watching_lowerings() as used:
        for sample in samples(name, torch.float64, "cpu", 4 if ALL_SAMPLES else 1, requires_grad=True):
            masks = [x for x in tree_leaves(sample.arguments) if torch.is_tensor(x) and x.dtype == torch.bool]
            if "sparse" not in sample.description and not (masks and name == "index_put"):
                fn = Translated(sample.function)
                with fn._registered():
                    sample.check_gradients(fn)
    return used


def check_fused_rms_norm():
    """Only a CUDA trace keeps this op whole, so here it is traced before dispatch."""

    def function(x, weight):
        return aten._fused_rms_norm.default(x, [3, 4], weight, None)

    tensors = torch.randn(2, 3, 4), torch.randn(3, 4)
    with watching_lowerings() as used:
        graph = translate(make_fx(function, tracing_mode="fake", pre_dispatch=True)(*tensors))
    torch.testing.assert_close(evaluate(graph, tensors, {}), function(*tensors))
    return used


@pytest.mark.parametrize("name", ENTRIES)
def test_translation(name):
    check_translation(name)


@pytest.mark.parametrize("name", DIFFERENTIABLE if ALL_SAMPLES else WITH_BACKWARD_OPS)
def test_gradients(name):
    check_gradients(name)


def test_every_lowering_is_exercised():
    used = check_fused_rms_norm().union(*map(check_translation, ENTRIES), *map(check_gradients, WITH_BACKWARD_OPS))
    assert sorted(map(str, {*RULES, *(op.overloadpacket for op in DECOMPOSITIONS)} - used)) == []


def is_interpreted(name, dtype):
    """The interpreter is slow, so it gets a fixed share of the cases."""
    return random.Random(f"{name}{dtype}").random() < 0.25


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, id=f"{name}-{str(dtype).removeprefix('torch.')}")
        for name in ENTRIES
        for dtype in dtypes_of(name, DEVICE.type, [torch.float32, torch.int64])
        if ON_GPU or is_interpreted(name, dtype)
    ],
)
def test_kernels(name, dtype, kernel_backend):
    for sample in samples(name, dtype, DEVICE.type, 10) if ON_GPU else samples(name, dtype, "cpu", 1, max_size=256):
        sample.check(partial(tk.jit, backend=kernel_backend))
