"""The gradient of a scan `y[i] = f(y[i - 1], x[i])`, whose states have the cotangents `g`.

What reaches `y[i - 1]` through the later states is `s[i] = vjp_left(y[i - 1], x[i])(g[i] + s[i + 1])`, which one scan
in the opposite direction gives (`adjoints.py`). Then `dx[i] = vjp_right(y[i - 1], x[i])(g[i] + s[i + 1])`. Position
`i` reads no input but its own, and nothing is divided.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tracekern.autodiff.adjoints import adjoints
from tracekern.autodiff.folds import as_leaf, batch_shape, carrying, fold
from tracekern.autodiff.products import Sparse, added, vjp
from tracekern.autodiff.steps import Steps, at_position, shifted
from tracekern.elements import select
from tracekern.trace.primitives import Fold


def pull_back(
    how: Fold,
    leaves: Sequence[Tensor],
    captured: Sequence[Tensor],
    results: Sequence[Tensor],
    cotangents: Sparse,
    wanted: Sequence[int],
) -> Sparse:
    """The cotangents of the `wanted` ones among the leaves and, after them, the captured tensors."""
    count, shape = len(leaves), batch_shape(how, leaves)
    if not cotangents:
        return {}
    if how.identity == 0:
        return {0: _of_sum(how, cotangents[0])}
    # A captured tensor's cotangent is that of a leaf which repeats it, summed.
    moved = [position - count for position in wanted if position >= count]
    extra = len(moved)

    def repeated(*tensors: Tensor) -> list[Tensor]:
        return [as_leaf(how, x, shape) for x in tensors]

    sources = [captured[n] for n in moved]
    spread, others = repeated(*sources), [x for n, x in enumerate(captured) if n not in moved]
    states = fold(replace(how, reduces=False), leaves, captured) if how.reduces else results
    before = states if how.exclusive else [shifted(x, how.dim, how.reverse) for x in states]
    first = at_position(leaves[0], shape, how.dim, last=how.reverse)
    if how.rank is not None or torch.is_grad_enabled():
        # The first step is discarded, but it must pass the checks of indices, and have a finite derivative.
        before = [select(first, x, state) for x, state in zip(leaves, before)]
    steps = Steps(carrying(how, count, captured, moved), [*spread, *before], [*spread, *leaves], others)
    wanted = [*range(extra), *(position + extra for position in wanted if position < count)]
    found = _of_leaves(steps, {position + extra: g for position, g in cotangents.items()}, wanted, first)
    summed = vjp(repeated, sources, range(extra), {n: x for n, x in found.items() if n < extra})
    return {n - extra: x for n, x in found.items() if n >= extra} | {count + moved[n]: x for n, x in summed.items()}


def _of_sum(how: Fold, cotangent: Tensor) -> Tensor:
    (total,) = fold(replace(how, reverse=not how.reverse, exclusive=False), [cotangent])
    return shifted(total, how.dim, not how.reverse) if how.exclusive else total


def _of_leaves(steps: Steps, cotangents: Sparse, wanted: Sequence[int], first: Tensor) -> Sparse:
    how, leaves = steps.how, steps.elements
    last = at_position(leaves[0], batch_shape(how, leaves), how.dim, last=not how.reverse)
    if how.reduces:
        cotangents = {n: _only(last, g.unsqueeze(how.dim).expand_as(leaves[n])) for n, g in cotangents.items()}
    totals = {n: shifted(x, how.dim, not how.reverse) for n, x in adjoints(steps, cotangents).items()}
    totals = totals if how.exclusive else added(cotangents, totals)
    through, found = steps.to_right(totals, wanted), {}
    for n in wanted:
        if n in through or n in totals:  # the first state is the first element
            zero = leaves[n].new_zeros(()).expand_as(leaves[n])
            found[n] = select(first, totals.get(n, zero), through.get(n, zero))
    # No result depends on an exclusive scan's last element, even if it is a NaN.
    return {n: _only(~last, x) for n, x in found.items()} if how.exclusive else found


def _only(mask: Tensor, x: Tensor) -> Tensor:
    return select(mask, x, x.new_zeros(()).expand_as(x))
