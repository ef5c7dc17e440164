"""The gradient of a scan `y[i] = f(y[i - 1], x[i])`, whose states have the cotangents `g`.

What reaches `y[i - 1]` through the later states is `s[i] = vjp_left(y[i - 1], x[i])(g[i] + s[i + 1])`, which one scan
in the opposite direction gives (`adjoints.py`). Then `dx[i] = vjp_right(y[i - 1], x[i])(g[i] + s[i + 1])`. Position
`i` reads no input but its own, and nothing is divided.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tracekern.autodiff.adjoints import adjoints, are_within_reach
from tracekern.autodiff.folds import as_leaf, batch_shape, carrying, fold
from tracekern.autodiff.products import Sparse, added, vjp
from tracekern.autodiff.steps import Steps, shifted
from tracekern.elements import at_position, select
from tracekern.tensors import is_continuous
from tracekern.trace.primitives import Fold
from tracekern.translate.entries import static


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
    by_tree = bool(how.pulls) or not are_within_reach(Steps(how, leaves, leaves, captured))
    # A captured tensor's cotangent is that of a leaf which repeats it, summed.
    moved = [n for n in range(len(captured)) if by_tree or count + n in wanted]
    sources, others = [captured[n] for n in moved], [x for n, x in enumerate(captured) if n not in moved]

    def repeated(*tensors: Tensor) -> list[Tensor]:
        return [as_leaf(how, x, shape) for x in tensors]

    extra, spread, whole = len(moved), repeated(*sources), carrying(how, count, captured, moved)
    wanted = [*range(extra), *(n + extra for n in wanted if n < count)]
    elements, cotangents = [*spread, *leaves], {n + extra: g for n, g in cotangents.items()}
    if by_tree:
        found = _by_tree(whole, elements, cotangents, wanted)
    elif how.reduces and how.rank is not None and static(shape[how.dim]) and shape[how.dim] == 2:
        found = _of_pair(whole, elements, others, cotangents, wanted)
    else:
        states = fold(replace(how, reduces=False), leaves, captured) if how.reduces else results
        found = _of_steps(Steps(whole, [*spread, *_before(how, leaves, states)], elements, others), cotangents, wanted)
    summed = vjp(repeated, sources, range(extra), {n: x for n, x in found.items() if n < extra})
    return {n - extra: x for n, x in found.items() if n >= extra} | {count + moved[n]: x for n, x in summed.items()}


def _of_sum(how: Fold, cotangent: Tensor) -> Tensor:
    (total,) = fold(replace(how, reverse=not how.reverse, exclusive=False), [cotangent])
    return shifted(total, how.dim, not how.reverse) if how.exclusive else total


def _end(how: Fold, leaves: Sequence[Tensor], last: bool) -> Tensor:
    """A mask of the first or the last position, in the scan's order."""
    return at_position(leaves[0], batch_shape(how, leaves), how.dim, last=last != how.reverse)


def _before(how: Fold, leaves: Sequence[Tensor], states: Sequence[Tensor]) -> Sequence[Tensor]:
    before = states if how.exclusive else [shifted(x, how.dim, how.reverse) for x in states]
    if how.rank is None and not torch.is_grad_enabled():
        return before
    # The first step is discarded, but it must pass the checks of indices, and have a finite derivative.
    first = _end(how, leaves, last=False)
    return [select(first, x, state) for x, state in zip(leaves, before)]


def _for_each_state(how: Fold, leaves: Sequence[Tensor], cotangents: Sparse) -> Sparse:
    """A reduction is its scan's last state."""
    if not how.reduces:
        return cotangents
    last = _end(how, leaves, last=True)
    return {n: _only(last, g.unsqueeze(how.dim).expand_as(leaves[n])) for n, g in cotangents.items()}


def _of_steps(steps: Steps, cotangents: Sparse, wanted: Sequence[int]) -> Sparse:
    how, leaves = steps.how, steps.elements
    cotangents = _for_each_state(how, leaves, cotangents)
    totals = {n: shifted(x, how.dim, not how.reverse) for n, x in adjoints(steps, cotangents).items()}
    totals = totals if how.exclusive else added(cotangents, totals)
    through, first, found = steps.to_right(totals, wanted), _end(how, leaves, last=False), {}
    for n in wanted:
        if n in through or n in totals:  # the first state is the first element
            zero = _zeros_like(leaves[n])
            found[n] = select(first, totals.get(n, zero), through.get(n, zero))
    if not how.exclusive:
        return found
    used = ~_end(how, leaves, last=True)  # no result depends on the last element, even if it is a NaN
    return {n: _only(used, x) for n, x in found.items()}


def _of_pair(
    how: Fold, leaves: Sequence[Tensor], captured: Sequence[Tensor], cotangents: Sparse, wanted: Sequence[int]
) -> Sparse:
    """One use of the combine, as for `init`, needs no scan."""
    left, right = ([x.narrow(how.dim, side, 1) for x in leaves] for side in range(2))
    steps, cotangents = Steps(how, left, right, captured), {n: g.unsqueeze(how.dim) for n, g in cotangents.items()}
    sides = steps.to_left(cotangents), steps.to_right(cotangents, wanted)
    reached = [n for n in wanted if any(n in side for side in sides)]
    return {n: torch.cat([side.get(n, _zeros_like(left[n])) for side in sides], how.dim) for n in reached}


def _by_tree(how: Fold, leaves: Sequence[Tensor], cotangents: Sparse, wanted: Sequence[int]) -> Sparse:
    """Leaves large elements to autograd, through the log-depth scan that PyTorch runs. Ties follow that tree."""
    cotangents = _for_each_state(how, leaves, cotangents)
    padded = [cotangents.get(n, _zeros_like(x)) for n, x in enumerate(leaves)]
    pulls = [*how.pulls, sum(1 << n for n in cotangents)]
    found = fold(replace(how, reduces=False, pulls=pulls), [*leaves, *padded])
    return {n: found[n] for n in wanted if is_continuous(leaves[n])}


def _zeros_like(x: Tensor) -> Tensor:
    return x.new_zeros(()).expand_as(x)


def _only(mask: Tensor, x: Tensor) -> Tensor:
    return select(mask, x, _zeros_like(x))
