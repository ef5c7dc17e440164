"""Reductions over the runs of rows that share an id: a scan that restarts with each run, read where each ends."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tracekern.autodiff.segments import segment_ends as traced_segment_ends
from tracekern.errors import ArgumentError, BadIndexError
from tracekern.jitted import jit
from tracekern.operands import Leaves, Operands, prepare
from tracekern.ref.segments import segment_ends
from tracekern.scans import active_evaluator, check_flags
from tracekern.tensors import may_be_differentiated, shown
from tracekern.torch_internals import pytree
from tracekern.trace.scans import EVALUATOR
from tracekern.translate.combines import extreme, position_dtype

_NAMED: dict[str, Any] = {
    "sum": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
    "mean": torch.add,
}


def segment_reduce(
    combine: Any, xs: Any, ids: torch.Tensor, num_segments: int, *, init: Any = None, sorted: bool = True
) -> Any:
    """Row `s` of the result combines, in order, the rows of `xs` whose id is `s`.

    combine: "sum", "prod", "max", "min", "mean", or an associative function as for `associative_scan`.
    ids:     an int32 or int64 for each row, in [0, num_segments).
    init:    what an empty segment holds. A function needs it; a named op defaults to its identity.
    sorted:  promises that the ids never decrease, which is checked. Without it, the rows are sorted first.
    """
    if isinstance(num_segments, torch.Tensor):
        raise ArgumentError("num_segments is a size, so it cannot be a tensor: take its `int(...)` outside `tk.jit`")
    if (
        isinstance(num_segments, bool)
        or not isinstance(num_segments, int | np.integer | torch.SymInt)
        or num_segments < 0
    ):
        raise ArgumentError(f"num_segments must be an int that is not negative, not {num_segments!r}")
    if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(f"ids must be an int32 or int64 tensor, not {getattr(ids, 'dtype', type(ids).__name__)}")
    # An int is part of what is compiled and a size is not, so the count travels as the size of an empty tensor.
    segments = torch.empty((num_segments, 0), device=ids.device)
    return _segment_reduce(combine, xs, ids, segments, init, sorted)


@jit
def _segment_reduce(combine: Any, xs: Any, ids: torch.Tensor, segments: torch.Tensor, init: Any, sorted: bool) -> Any:
    check_flags(sorted=sorted)
    if isinstance(combine, str):
        operands = _named(combine, xs, init)
    elif callable(combine) and init is None:
        raise ArgumentError("a combine that is a function needs `init`, which empty segments hold")
    else:
        operands = prepare(combine, xs, 0, init)
    _check_ids(ids, operands.leaves[0])
    fills = [x.to(dtype).expand(segments.shape[0], *x.shape) for x, dtype in zip(operands.init or (), operands.dtypes)]
    if operands.leaves[0].numel() == 0:
        return operands.results([x.clone() for x in fills])
    if segments.shape[0] == 0:
        raise BadIndexError("every segment id is out of range, since num_segments is 0")

    if not sorted:
        ids, order = ids.sort(stable=True)
        operands = replace(operands, leaves=[x.index_select(0, order) for x in operands.leaves])
    if combine == "mean":
        operands = _counting(operands)
    elif combine in ("max", "min") and may_be_differentiated(operands.leaves):
        operands = _sharing_ties(operands)
    first = operands.leaves[0]
    starts = ids != torch.constant_pad_nd(ids, (1, 0), -1)[:-1]
    reset = starts[(slice(None),) + (None,) * (first.ndim - 1)].expand(first.shape)
    states = active_evaluator().scan(replace(operands, init=None, reset=reset), False, False)
    ends = traced_segment_ends if active_evaluator() is EVALUATOR else segment_ends
    return operands.results(ends(list(states), ids, fills, combine == "mean"))


def _named(name: str, xs: Any, init: Any) -> Operands:
    """The op applies to each leaf on its own."""
    if name not in _NAMED:
        raise ArgumentError(f"the combine is a function or one of {', '.join(map(repr, _NAMED))}, not {name!r}")

    def promoted(x: torch.Tensor) -> torch.Tensor:
        if x.is_floating_point() or x.is_complex() or name in ("max", "min"):
            return x
        return x.to(torch.get_default_dtype() if name == "mean" else torch.int64)

    def identity(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            raise ArgumentError(f"for {name!r}, xs must hold only tensors, but holds a {type(x).__name__}")
        return extreme(x.dtype, -1 if name == "max" else 1) if name in ("max", "min") else int(name == "prod")

    def combine(left: Any, right: Any) -> Any:
        return pytree.tree_map(_NAMED[name], left, right)

    xs = pytree.tree_map_only(torch.Tensor, promoted, xs)
    return replace(prepare(combine, xs, 0, pytree.tree_map(identity, xs) if init is None else init), name=name)


def _counting(operands: Operands) -> Operands:
    """With a last leaf that counts rows."""

    def combine(left: Leaves, right: Leaves) -> list[torch.Tensor]:
        return [*operands.combine(left[:-1], right[:-1]), left[-1] + right[-1]]

    return replace(operands, combine=combine, leaves=[*operands.leaves, _ones(operands)])


def _sharing_ties(operands: Operands) -> Operands:
    """With a count of the tied rows for each leaf, so that they get equal gradients, as from `amax`."""
    count = len(operands.leaves)

    def combine(left: Leaves, right: Leaves) -> list[torch.Tensor]:
        values, ties = operands.combine(left[:count], right[:count]), []
        for n, (x, y, best) in enumerate(zip(left, right, values)):
            before, after = (torch.where(side[n] == best, side[count + n], 0) for side in (left, right))
            ties.append(before + after)
            if best.is_floating_point():
                share = after.to(best.dtype) / ties[n].clamp(min=1)
                values[n] = torch.where(x - y == 0, x - share * (x - y), best)  # which is `best` in either case
        return [*values, *ties]

    return replace(operands, combine=combine, leaves=[*operands.leaves, *[_ones(operands)] * count])


def _ones(operands: Operands) -> torch.Tensor:
    first = operands.leaves[0]
    return first.new_ones((), dtype=position_dtype(first.shape[0])).expand(first.shape)


def _check_ids(ids: torch.Tensor, rows: torch.Tensor) -> None:
    if ids.ndim != 1 or ids.shape[0] != rows.shape[0]:
        shape = shown(ids.shape)
        raise ArgumentError(f"ids must have shape ({int(rows.shape[0])},), one for each row of xs, but has {shape}")
    if ids.device != rows.device:
        raise ArgumentError(f"xs and ids are on different devices, {rows.device} and {ids.device}")
