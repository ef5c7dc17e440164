"""Rules for torch's named reductions, and for the normalisations that are built on them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tracekern.translate.builder import merged
from tracekern.translate.combines import first_extreme, monoid, position_dtype
from tracekern.translate.pointwise import power
from tracekern.translate.rules import Site, rule
from tracekern.translate.sizes import Int, memory_order, replaced
from tracekern.translate.value import Value

type Dims = Sequence[int] | int | None


class Rows:
    """A tensor with the reduced dims merged into one, so that each step of a composite op shares that axis.

    Reduced values keep the dim, with size 1. No dims, as None or an empty list, means all of them.
    """

    def __init__(self, site: Site, x: Value, dims: Dims, order: Sequence[int] | None = None) -> None:
        self.site = site
        x = x if x.ndim else x.unsqueeze(0)
        chosen = {dim % x.ndim for dim in ([dims] if isinstance(dims, int) else dims or range(x.ndim))}
        if len(chosen) > 1:
            order = order or memory_order(site.args[0])
        self.values = merged(x, [dim for dim in order or range(x.ndim) if dim in chosen])
        self.dim = min(chosen)
        self.size = self.values.shape[self.dim]

    def fold(self, primitive: str, x: Value) -> Value:
        return x.builder.reduce(leaves=[x], dims=[self.dim], keepdim=True, **monoid(primitive, x.dtype))[0]

    def total(self) -> Value:
        """PyTorch starts a sum from 0.0, so it is never -0.0."""
        x = self.values
        return (x.builder.reduce(leaves=[x], dims=[self.dim], **monoid("add", x.dtype))[0] + 0).unsqueeze(self.dim)

    def mean(self, x: Value) -> Value:
        return self.fold("add", x) / self.size

    def moments(self) -> tuple[Value, Value, Value]:
        """The mean, the deviations from it, and the sum of their squares. Two passes avoid cancellation."""
        mean = self.mean(self.values)
        deviations = self.values - mean
        return mean, deviations, self.fold("add", deviations * deviations)

    def result(self, x: Value) -> Value:
        """A reduced value in the shape that the op returns."""
        if len(self.site.shape) < x.ndim:
            x = x.reshape(replaced(x.shape, self.dim))
        return x.reshape(self.site.shape)


def _fold(primitive: str, site: Site, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    rows = Rows(site, x.to(site.dtype), dim)
    return rows.result(rows.total() if primitive == "add" else rows.fold(primitive, rows.values))


def _quantify(primitive: str, site: Site, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    truth = x.to(torch.bool)
    if isinstance(dim, Sequence) and not dim:  # unlike other reductions, these take an empty list literally
        return truth
    rows = Rows(site, truth, dim)
    return rows.result(rows.fold(primitive, rows.values))


def _extreme_and_position(primitive: str, site: Site, x: Value, dim: Dims = None, keepdim: bool = False) -> list[Value]:
    rows = Rows(site, x, dim, order=range(x.ndim))
    positions = site.builder.iota(rows.values.shape, rows.dim, position_dtype(rows.size))
    results = site.builder.reduce(dims=[rows.dim], keepdim=True, **first_extreme(primitive, rows.values, positions))
    return [rows.result(result) for result in results]


def _position(primitive: str, *args: Any, **kwargs: Any) -> Value:
    return _extreme_and_position(primitive, *args, **kwargs)[1]


rule("sum")(partial(_fold, "add"))
rule("prod")(partial(_fold, "mul"))
rule("any")(partial(_quantify, "maximum"))
rule("all")(partial(_quantify, "minimum"))
for _name, _primitive in (("max", "maximum"), ("min", "minimum")):
    rule(f"a{_name}", f"{_name}.default")(partial(_fold, _primitive))
    rule(f"{_name}.dim")(partial(_extreme_and_position, _primitive))
    rule(f"arg{_name}")(partial(_position, _primitive))


@rule("aminmax")
def _aminmax(site: Site, x: Value, dim: Dims = None, keepdim: bool = False) -> list[Value]:
    return [_fold(primitive, site, x, dim) for primitive in ("minimum", "maximum")]


@rule("mean")
def _mean(site: Site, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    rows = Rows(site, x.to(site.dtype), dim)
    return rows.result(rows.total() / rows.size)


def _spread(
    root: bool, site: Site, x: Value, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> list[Value]:
    rows = Rows(site, x, dim)
    mean, _, squares = rows.moments()
    freedom = site.builder.full((), rows.size - (1 if correction is None else correction), squares.dtype).maximum(0)
    variance = squares / freedom
    return [rows.result(variance.sqrt() if root else variance), rows.result(mean + 0)]


rule("var.correction", "var_mean.correction")(partial(_spread, False))
rule("std.correction", "std_mean.correction")(partial(_spread, True))


@rule("logsumexp")
def _logsumexp(site: Site, x: Value, dim: Dims, keepdim: bool = False) -> Value:
    rows = Rows(site, x.to(site.dtype), dim)
    peak = rows.fold("maximum", rows.values)
    shift = abs(peak).eq(math.inf).select(0, peak)
    return rows.result(rows.fold("add", (rows.values - shift).exp()).log() + shift)


@rule("linalg_vector_norm")
def _norm(site: Site, x: Value, order: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    rows, order = Rows(site, x.to(site.dtype).widen(), dim), float(order)
    x, number = rows.values, partial(site.builder.full, (), dtype=rows.values.dtype)
    if math.isinf(order):
        return rows.result(rows.fold("maximum" if order > 0 else "minimum", abs(x)))
    if order == 0:
        return rows.result(rows.fold("add", x.ne(0).to(x.dtype)))
    total = rows.fold("add", power(x if order % 2 == 0 else abs(x), number(order)))
    return rows.result(power(total, number(1 / order)))


def _softmax_terms(site: Site, x: Value, dim: int) -> tuple[Value, Value, Value]:
    rows = Rows(site, x, dim)
    shifted = rows.values - rows.fold("maximum", rows.values)
    return shifted, shifted.exp(), rows.fold("add", shifted.exp())


@rule("_softmax")
def _softmax(site: Site, x: Value, dim: int, half_to_float: bool) -> Value:
    _, weights, total = _softmax_terms(site, x, dim)
    return (weights * (1 / total)).reshape(site.shape)


@rule("_log_softmax")
def _log_softmax(site: Site, x: Value, dim: int, half_to_float: bool) -> Value:
    shifted, _, total = _softmax_terms(site, x, dim)
    return (shifted - total.log()).reshape(site.shape)


def _affine(x: Value, weight: Value | None, bias: Value | None, shape: Sequence[Int]) -> Value:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _standardize(rows: Rows, eps: Any) -> list[Value]:
    mean, deviations, squares = rows.moments()
    scale = (squares / rows.size + eps).rsqrt()
    return [deviations * scale, mean, scale]


def _as_results(site: Site, values: Sequence[Value]) -> list[Value]:
    return [x.reshape(fake.shape) for x, fake in zip(values, site.result)]


@rule("native_layer_norm")
def _layer_norm(site: Site, x: Value, shape: Sequence[Int], weight: Any, bias: Any, eps: Any) -> list[Value]:
    rows = Rows(site, x, range(-len(shape), 0), order=range(x.ndim))
    normal, *statistics = _standardize(rows, eps)
    return _as_results(site, [_affine(normal, weight, bias, [rows.size]), *statistics])


@rule("_fused_rms_norm")
def _rms_norm(site: Site, x: Value, shape: Sequence[Int], weight: Any, eps: Any) -> list[Value]:
    rows = Rows(site, x.widen(), range(-len(shape), 0), order=range(x.ndim))
    x = rows.values
    scale = (rows.mean(x * x) + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return _as_results(site, [_affine(x * scale, weight, None, [rows.size]), scale])


@rule("native_group_norm")
def _group_norm(
    site: Site, x: Value, weight: Any, bias: Any, batch: Int, channels: Int, area: Int, groups: int, eps: Any
) -> list[Value]:
    grouped = (groups, channels // groups * area)

    def per_element(x: Value | None) -> Value | None:
        return None if x is None else x.broadcast([channels, area], [0])

    normal, *statistics = _standardize(Rows(site, x.reshape([batch, *grouped]), -1), eps)
    return _as_results(site, [_affine(normal, per_element(weight), per_element(bias), grouped), *statistics])
