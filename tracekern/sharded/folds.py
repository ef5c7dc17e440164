"""Along a sharded dim, each rank folds its shard, the ranks exchange their totals, and each goes on from those."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tracekern.elements import select
from tracekern.jitted import jit
from tracekern.operands import Leaves, Operands, prepare
from tracekern.scans import active_evaluator, associative_scan, reduce, reduced
from tracekern.sharded.collective import Gather, after
from tracekern.sharded.shards import Arguments, Shards, chunk
from tracekern.torch_internals import pytree
from tracekern.trace.scans import segmented


def scan_shards(arguments: Sequence[Any], reverse: bool, exclusive: bool) -> Any:
    shards = Shards(Arguments(*arguments))
    local, totals, prefix = shards.local, [], None
    if line := _Line.of(shards):
        last = 0 if reverse else line.filled - 1
        totals = line.totals(reverse, is_read=line.rank != last)
        before = slice(line.rank + 1, line.filled) if reverse else slice(line.rank)
        if line.rank < line.filled and range(line.filled)[before] and totals[0].numel():
            prefix = _prefix(local, [x[before] for x in totals], reverse)
    if prefix is None:
        options = {"init": local.init, "exclusive": exclusive, "reset": local.reset, "element_ndim": local.element_ndim}
        results = associative_scan(local.combine, local.xs, local.dim, reverse, **options)
    else:
        results = _scan_from(local, prefix, reverse, exclusive)
    return _joined(shards, results, totals, list(range(len(shards.shape))))


def reduce_shards(arguments: Sequence[Any], keepdim: bool) -> Any:
    shards = Shards(Arguments(*arguments))
    local, totals = shards.local, []
    if line := _Line.of(shards):
        totals = line.totals(reverse=False, is_read=True)
        # Every rank gets the whole gradient of a replicated result, and it must count once.
        with torch.set_grad_enabled(torch.is_grad_enabled() and line.rank == 0):
            results = _reduce_totals(local, [x[: line.filled] for x in totals], keepdim)
    else:
        results = reduce(local.combine, local.xs, local.dim, keepdim, init=local.init, element_ndim=local.element_ndim)
    dims = [None if dim == shards.dim else dim for dim in range(len(shards.shape)) if keepdim or dim != shards.dim]
    return _joined(shards, results, totals, dims)


def _joined(shards: Shards, results: Any, totals: Leaves, dims: Sequence[int | None]) -> Any:
    leaves, structure = pytree.tree_flatten(results)
    return structure.unflatten([shards.joined(x, dims) for x in after([*shards.tensors, *totals], leaves)])


class _Line:
    """The ranks that share the scanned dim. The first `filled` of them hold elements."""

    def __init__(self, shards: Shards, mesh_dim: int) -> None:
        self.shards, self.group = shards, shards.mesh.get_group(mesh_dim)
        self.rank, ranks = self.group.rank(), self.group.size()
        self.filled = sum(bool(chunk(range(shards.shape[shards.dim]), ranks, rank)) for rank in range(ranks))

    @staticmethod
    def of(shards: Shards) -> "_Line | None":
        return _Line(shards, shards.sharded.index(shards.dim)) if shards.dim in shards.sharded else None

    def totals(self, reverse: bool, is_read: bool) -> list[Tensor]:
        """Each leaf's total for each rank. `is_read` says whether any rank needs this one's."""
        ours = _total(self.shards.local, reverse, is_read)
        return list(Gather.apply(self.group, *after(self.shards.tensors, ours)))


@jit
def _total(local: Arguments, reverse: bool, is_read: bool) -> Leaves:
    """In accumulator dtypes, so that halves are still rounded once."""
    operands = _without_reset(replace(prepare(*local), init=None))
    if not is_read or any(size == 0 for size in operands.shape):
        return [x.new_zeros(x.shape[: operands.dim] + x.shape[operands.dim + 1 :]) for x in operands.leaves]
    combine = operands.combine
    swapped = replace(operands, combine=lambda left, right: combine(right, left))
    return active_evaluator().reduce(swapped if reverse else operands)


@jit
def _prefix(local: Arguments, totals: Leaves, reverse: bool) -> Leaves:
    operands = prepare(*local)
    in_order = [x.flip(0) if reverse else x for x in totals]
    return active_evaluator().reduce(_over(in_order, _without_reset(operands)))[: len(operands.leaves)]


@jit
def _scan_from(local: Arguments, prefix: Leaves, reverse: bool, exclusive: bool) -> Any:
    operands = prepare(*local)
    states = active_evaluator().scan(replace(operands, init=prefix), reverse, exclusive)
    if exclusive and operands.reset is not None:  # the filler at a reset is `init`, not the prefix
        states = [select(operands.reset, x.unsqueeze(operands.dim), y) for x, y in zip(operands.init or (), states)]
    return operands.results(states)


@jit
def _reduce_totals(local: Arguments, totals: Leaves, keepdim: bool) -> Any:
    return reduced(_over(totals, prepare(*local)), keepdim)


def _over(totals: Leaves, operands: Operands) -> Operands:
    return replace(operands, leaves=[x.movedim(0, operands.dim) for x in totals])


def _without_reset(operands: Operands) -> Operands:
    """The same fold, with a last leaf that says whether a span holds a reset."""
    if (reset := operands.reset) is None:
        return operands
    init = operands.init and [*operands.init, reset.new_zeros(()).expand(reset.select(operands.dim, 0).shape)]
    combine = partial(segmented, operands.combine)
    return replace(operands, combine=combine, leaves=[*operands.leaves, reset], init=init, reset=None)
