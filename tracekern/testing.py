"""Compares the backends with the reference, within the rounding error that the reference itself shows.

A function runs three times without being traced: as it stands, which gives the expected result; with its scans
bracketed as trees; and in float64. How far these lie apart says how far a right result may be from the first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracekern import backends as registry
from tracekern.context import ACTIVE, Evaluator
from tracekern.elements import select
from tracekern.errors import ArgumentError, BackendError, TracekernError
from tracekern.jitted import jit
from tracekern.operands import Leaves, Operands
from tracekern.ref import log_depth, oracle
from tracekern.schedule.options import Schedule
from tracekern.tiles import blocks
from tracekern.torch_internals import TorchDispatchMode, pytree

_NOISE_MULTIPLE = 8  # of the spread between the three runs
_APPROXIMATION_ULPS = 32  # GPUs approximate exp, division and their kin
_MOST_NOISE = 0.01  # of a typical value: with more allowed, a wrong carry could pass
_SHORTEST_LINE = 32  # a dim shorter than this holds too few samples to judge an error by
_TILES_AT_LEAST = (2, 5)  # along each dim, in the runs that try other blocks for `block=None`
_EPS = torch.finfo(torch.float32).eps
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
aten = torch.ops.aten


class CheckError(TracekernError, AssertionError):
    """A backend disagrees with the reference, or a combine is not associative."""


@dataclass(frozen=True)
class Report:
    ran: dict[str, float]  # each backend's worst error, as a share of what was allowed
    skipped: dict[str, str]  # why

    def __str__(self) -> str:
        ran = [f"{name}: agrees with ref, using {share:.0%} of the tolerance" for name, share in self.ran.items()]
        return "\n".join(ran + [f"{name}: skipped: {reason}" for name, reason in self.skipped.items()])


def check(
    fn: Callable[..., Any],
    /,
    *args: Any,
    backends: Sequence[str] | None = None,
    schedule: Schedule | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> Report:
    """Raises `CheckError` unless `fn(*args, **kwargs)` is the same on every backend that can run here as on "ref".

    Structure, shapes, dtypes, ints, bools, NaNs and infinities must be equal. Other floats may differ by a small
    multiple of the reference's own rounding error, or by `atol + rtol * |ref|` if either is given. Each combine is
    also tested for associativity on these arguments, and tiles with `block=None` at several blocks.
    Gradients are not compared.

    A backend named in `backends` must be able to run. If one of `fn`'s keywords is also one of this function's,
    pass `functools.partial(fn, ...)`.
    """
    if backends is not None and (isinstance(backends, str) or not backends):
        raise ArgumentError(f"backends is a list of one or more names, not {backends!r}")
    reference = Reference(fn, args, kwargs, rtol=rtol, atol=atol)
    variants = {"": fn}
    for parts in _TILES_AT_LEAST if reference.chooses_blocks else ():
        smaller = variants[f" with {parts} or more tiles to a dim"] = _with_blocks(parts, fn)
        with torch.no_grad():
            reference.compare(oracle.run(smaller, args, kwargs), "block=None must not matter, but a smaller block")
    tensors = _tensors((args, kwargs, reference.result))
    device = next((x.device for x in tensors if x.device.type != "cpu"), torch.device("cpu"))
    report = Report({}, {})
    for name in backends or [name for name in registry.NAMES if name != "ref"]:
        if backends is None and (reason := _why_not(name, device)):
            report.skipped[name] = reason
            continue
        with torch.no_grad():
            report.ran[name] = max(
                reference.compare(jit(variant, backend=name, schedule=schedule)(*args, **kwargs), name + how)
                for how, variant in variants.items()
            )
    return report


def _with_blocks(parts: int, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with each block that it leaves open made small enough to cut its dim in about `parts` or more."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with blocks.overridden(lambda size, block: max(min(block // 2, (int(size) + parts - 1) // parts), 1)):
            return fn(*args, **kwargs)

    return run


def _why_not(name: str, device: torch.device) -> str | None:
    try:
        return registry.get(name).why_not(device)
    except BackendError as error:
        return error.message


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


class Reference:
    """What a call should return, to compare any number of results with, on any device.

    With `sequential=False` the tree's result stands in for the loop's, which is slow on a long axis.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        sequential: bool = True,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        kwargs, rounding = kwargs or {}, _Rounding()
        self.chooses_blocks = False

        def note_choice(size: int, block: int) -> int:
            self.chooses_blocks = True
            return block

        with torch.no_grad(), blocks.overridden(note_choice):
            self.result = oracle.run(fn if sequential else _with_scan(_tree_scan, fn), args, kwargs)
            with rounding:
                as_trees = oracle.run(_with_scan(_tree_scan, fn), args, kwargs)
            with _Float64():
                in_float64 = oracle.run(_with_scan(_checked_tree_scan, fn), args, kwargs)
        longest = max((size for x in _tensors((args, kwargs, self.result)) for size in x.shape), default=1)
        self._bounds: list[tuple[Tensor, Tensor] | None] = []
        for want, tree, wide in zip(*map(pytree.tree_leaves, (self.result, as_trees, in_float64)), strict=True):
            if not (isinstance(want, Tensor) and _is_inexact(want) and want.numel()):
                self._bounds.append(None)
                continue
            spread = torch.maximum(_distance(tree, want), _distance(wide, want))
            if rtol is None and atol is None:
                bound = _bound(want, spread, rounding.coarsest(tree), longest)
            else:
                bound = (atol or 0) + (rtol or 0) * _finite(want).abs()
            self._bounds.append((bound, spread))

    def compare(self, result: Any, name: str = "the result") -> float:
        """Raises `CheckError` if `result` is wrong. Returns its worst error as a share of what is allowed."""
        wanted, structure = pytree.tree_flatten_with_path(self.result)
        leaves, found = pytree.tree_flatten(result)
        if found != structure:
            ours, theirs = (pytree.tree_map(_describe, tree) for tree in (result, self.result))
            raise CheckError(f"{name} returns {ours}, where ref returns {theirs}")
        shares = [
            _compare(got, want, bounds, f"{name} disagrees with ref in result{pytree.keystr(path)}")
            for got, (path, want), bounds in zip(leaves, wanted, self._bounds)
        ]
        return max(shares, default=0.0)


def _describe(leaf: Any) -> str:
    return f"{leaf.dtype}{list(leaf.shape)}" if isinstance(leaf, Tensor) else repr(leaf)


def _compare(got: Any, want: Any, bounds: tuple[Tensor, Tensor] | None, title: str) -> float:
    if _describe(got) != _describe(want):
        raise CheckError(f"{title}: it gives {_describe(got)}, not {_describe(want)}")
    if not isinstance(want, Tensor) or not want.numel():
        return 0.0
    got = got.detach().to(want.device)
    if bounds is None:
        share = (got != want).double() * 2
    else:
        distance = _distance(got, want)
        share = torch.where(distance == 0, 0, distance / bounds[0])
    if share.max() <= 1:
        return share.max().item()
    at = _position(share)
    message = (
        f"{title}, at {int((share > 1).sum())} of {want.numel()} positions. The worst is {list(at)}:"
        f" {got[at].item()!r} where ref has {want[at].item()!r}"
    )
    if bounds is not None:
        bound, spread = bounds
        message += f", with {bound[at].item():.3g} allowed"
        if (_distance(got, want) <= torch.maximum(bound, _NOISE_MULTIPLE * _along_lines(spread, torch.amax))).all():
            message += (
                ". The reference moves as much when it is bracketed differently or run in float64, so the function is"
                " sensitive to rounding on this data: use float64 or log space, or pass rtol and atol"
            )
    raise CheckError(message)


def _position(x: Tensor) -> tuple[int, ...]:
    return tuple((x == x.max()).nonzero()[0].tolist())


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float64))


def _finite(x: Tensor) -> Tensor:
    return _wide(x).nan_to_num(0, 0, 0)


def _distance(x: Tensor, y: Tensor) -> Tensor:
    """Infinite where only one is NaN, or the two are not the same infinity."""
    same = (x == y) | (x.isnan() & y.isnan())
    return torch.where(same, 0, (_wide(x) - _wide(y)).abs().nan_to_num(math.inf, math.inf))


def _bound(want: Tensor, spread: Tensor, coarsest: float, longest: int) -> Tensor:
    """How far a right result may be from `want`. `coarsest` is the largest epsilon among its intermediates."""
    info, size = torch.finfo(want.dtype), _finite(want).abs()
    last_place = info.eps * (size + info.tiny)
    scale = torch.maximum(size, _along_lines(size, _typical))  # what cancels to nearly 0 keeps its terms' error
    noise = _along_lines((_finite(spread) - last_place).clamp(min=0), torch.amax)
    # Roundings add up like a random walk along an axis. One of a half-precision intermediate may go either way.
    arithmetic = min(max(coarsest, info.eps), _EPS) * (_APPROXIMATION_ULPS + math.sqrt(longest))
    halves = 2 * coarsest * (coarsest > _EPS)
    flushed = min(info.tiny, torch.finfo(torch.float32).tiny)
    measured = torch.minimum(_NOISE_MULTIPLE * noise, _MOST_NOISE * scale)
    return last_place + flushed + (arithmetic + halves) * scale + measured


def _along_lines(x: Tensor, statistic: Callable[[Tensor, int], Tensor]) -> Tensor:
    """For each element, the least `statistic` of the lines through it, so that rows keep their own scales."""
    lines = [statistic(x, dim).unsqueeze(dim) for dim in range(x.ndim) if x.shape[dim] >= _SHORTEST_LINE]
    return torch.stack([line.expand_as(x) for line in lines or [statistic(x.flatten(), 0)]]).amin(0)


def _typical(x: Tensor, dim: int) -> Tensor:
    """The median of the distinct values, which neither outliers nor a mask's fill value can move."""
    ordered = x.movedim(dim, 0).sort(0).values
    repeated = ordered.diff(dim=0, prepend=torch.zeros_like(ordered[:1])) == 0
    return _finite(ordered.masked_fill(repeated, math.nan).nanmedian(0).values)


def _with_scan(scan: Callable[[Operands, bool, bool], Leaves], fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, for the oracle to run with `scan` in place of its loop."""

    def reduce(operands: Operands) -> Leaves:
        return [x.select(operands.dim, -1).clone() for x in scan(operands, False, False)]

    def run(*args: Any, **kwargs: Any) -> Any:
        token = ACTIVE.set(Evaluator(scan, reduce))
        try:
            return fn(*args, **kwargs)
        finally:
            ACTIVE.reset(token)

    return run


def _in_scan_order(operands: Operands, reverse: bool) -> list[Tensor]:
    """The reset flags and then the leaves, with the scan along dim 0."""
    reset = operands.leaves[0].new_zeros(operands.shape, dtype=torch.bool) if operands.reset is None else operands.reset
    columns = [x.movedim(operands.dim, 0) for x in (reset, *operands.leaves)]
    return [x.flip(0) for x in columns] if reverse else columns


def _tree_scan(operands: Operands, reverse: bool, exclusive: bool) -> Leaves:
    def combine(left: Leaves, right: Leaves) -> list[Tensor]:
        combined = operands.batched(left[1:], right[1:])
        return [left[0] | right[0], *(select(right[0], x, y) for x, y in zip(right[1:], combined))]

    reset, *_ = columns = _in_scan_order(operands, reverse)
    if operands.init is not None:
        columns = [torch.cat([first[None], x]) for first, x in zip((reset[0], *operands.init), columns)]
    _, *states = log_depth.scan(combine, columns, 0)
    if operands.init is not None:
        states = [select(reset, first, x[:-1]) if exclusive else x[1:] for first, x in zip(operands.init, states)]
    return [(x.flip(0) if reverse else x.clone()).movedim(0, operands.dim) for x in states]


def _checked_tree_scan(operands: Operands, reverse: bool, exclusive: bool) -> Leaves:
    """First tries both bracketings of every three neighbours. Some combines are associative on ordered data only."""
    reset, *leaves = _in_scan_order(operands, reverse)
    a, b, c = ([x[part] for x in leaves] for part in (slice(-2), slice(1, -1), slice(2, None)))
    left, right = operands.batched(operands.batched(a, b), c), operands.batched(a, operands.batched(b, c))
    for values in zip(left, right, a, b, c):
        x, y, *elements = (value[..., None].flatten(reset.ndim) for value in values)  # the entries of each element
        differs = x != y
        if _is_inexact(x) and x.numel():  # this runs in float64, so an error of float32's size is no rounding error
            scale = torch.stack([value.abs() for value in (x, *elements)]).amax((0, -1))[..., None]
            differs = x.isfinite() & y.isfinite() & ((x - y).abs() > _EPS * scale)
        differs = differs.any(-1) & ~reset[1:-1] & ~reset[2:]
        if differs.any():
            at = _position(differs)
            shown = [", ".join(_show(leaf[at]) for leaf in each) for each in (a, b, c, left, right)]
            raise CheckError(
                "the combine is not associative: for a = ({}), b = ({}) and c = ({}), combine(combine(a, b), c) is"
                " ({}) but combine(a, combine(b, c)) is ({})".format(*shown)
            )
    return _tree_scan(operands, reverse, exclusive)


def _show(element: Tensor) -> str:
    return f"[{', '.join(map(_show, element))}]" if element.ndim else f"{element.item():.9g}"


def _widen(x: Any) -> Any:
    if isinstance(x, Tensor) and x.dtype in _WIDER:
        return _wide(x)
    return _WIDER.get(x, x) if isinstance(x, torch.dtype) else x


class _Float64(TorchDispatchMode):
    """Computes in float64 whatever is float32. Rounding to a half is part of a function's meaning, and stays."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.view.dtype:  # the bits are still those of a float32
            x, dtype = args
            return _widen(op(x.float() if x.dtype == torch.float64 and dtype.itemsize == 4 else x, dtype))
        args, kwargs = pytree.tree_map(_widen, (args, kwargs or {}))
        return pytree.tree_map(_widen, op(*args, **kwargs))


class _Rounding(TorchDispatchMode):
    """Notes the coarsest intermediate behind each tensor, and shows the error that torch's own sums can have."""

    def __init__(self) -> None:
        super().__init__()
        self._epsilons: dict[int, float] = {}  # by storage, which views share; arguments have no entry

    def coarsest(self, x: Tensor) -> float:
        return self._epsilons.get(x.untyped_storage().data_ptr(), 0.0)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        computed = [x for x in _tensors((args, kwargs)) if x.untyped_storage().data_ptr() in self._epsilons]
        inherited = [max(self.coarsest(x), torch.finfo(x.dtype).eps) for x in computed if _is_inexact(x)]
        if op.overloadpacket in (aten.sum, aten.mean, aten.dot) and args[0].dtype in (*_WIDER, *_WIDER.values()):
            x = args[0]  # no hook can bracket these differently, so move each term by a rounding error instead
            jitter = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
            args = (x + _finite(x).to(x) * jitter * torch.finfo(x.dtype).eps, *args[1:])
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            for x in _tensors(result):
                self._epsilons[x.untyped_storage().data_ptr()] = max(inherited, default=0.0)
        return result
