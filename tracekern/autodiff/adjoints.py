"""The cotangent `s[i]` that the state before element `i` has from step `i` onwards, by a scan the other way."""

import math
import operator
from collections.abc import Callable, Container, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from tracekern.autodiff.folds import sides
from tracekern.autodiff.products import Sparse, added
from tracekern.autodiff.steps import Steps
from tracekern.probes import OnStandIns
from tracekern.tensors import is_continuous
from tracekern.torch_internals import TorchDispatchMode, pytree

type Part = tuple[int, int]  # a leaf, and 0 for its real part (or all of it) or 1 for its imaginary part

MOST_SMOOTH_ENTRIES, MOST_JACOBIAN_SIDE = 24, 64  # of an element

_SMOOTH = frozenset(
    """add sub rsub mul div neg reciprocal pow sqrt rsqrt exp expm1 log log1p logaddexp logsumexp sin cos tanh sigmoid
    mm bmm mv dot addmm addmv baddbmm linalg_cross linalg_inv_ex _linalg_solve_ex sum mean
    _softmax _log_softmax where masked_fill _conj _neg_view complex view_as_real view_as_complex
    alias clone copy _to_copy view _unsafe_view expand squeeze unsqueeze permute transpose t select slice split
    split_with_sizes unbind cat stack flip roll diagonal diag_embed tril triu gather index index_select
    select_scatter slice_scatter constant_pad_nd zeros_like ones_like full_like new_zeros new_ones new_full
    detach""".split()  # noqa: SIM905
)
_HOLOMORPHIC = frozenset(
    """add sub rsub mul div neg reciprocal exp log where masked_fill
    alias clone _to_copy expand view unsqueeze zeros_like ones_like full_like""".split()  # noqa: SIM905
)


def are_within_reach(steps: Steps) -> bool:
    """Past these sizes, the scan of a smooth combine takes minutes to compile, and a Jacobian too much memory."""
    if steps.how.rank is None:
        return True
    leaves = [x for x in steps.elements if is_continuous(x)]
    entries = sum(math.prod(x.shape[steps.how.rank :]) * (1 + x.is_complex()) for x in leaves)
    return entries <= MOST_SMOOTH_ENTRIES or (entries <= MOST_JACOBIAN_SIDE and not _is_smooth(steps))


def adjoints(steps: Steps, cotangents: Sparse) -> Sparse:
    """Only for the leaves that a cotangent can reach. Position 0 of the scan is undefined."""
    own = cotangents if steps.how.exclusive else steps.to_left(cotangents)
    if not own:
        return {}
    if steps.how.rank is None:
        return _by_entries(steps, own)
    live = sorted(own)
    while (more := sorted({*live, *steps.reached(range(len(steps.elements)), live)})) != live:
        live = more
    own = {n: own[n] if n in own else torch.zeros_like(steps.elements[n]) for n in live}
    return _by_spans(steps, own) if _is_smooth(steps) else _by_matrices(steps, own)


def _parts(values: Sparse, whole: bool) -> dict[Part, Tensor]:
    pairs = {n: (x.real, x.imag) if x.is_complex() and not whole else (x,) for n, x in values.items()}
    return {(n, which): part for n, pair in pairs.items() for which, part in enumerate(pair)}


def _jacobian(steps: Steps, own: Sparse, whole: bool) -> tuple[dict[tuple[Part, Part], Tensor], list[Part]]:
    """The entries that are not always zero, and the parts that a cotangent reaches."""
    matrix, columns = {}, list(_parts(own, whole))
    for column in columns:  # which grows
        unit = torch.full_like(steps.elements[column[0]], 1j if column[1] else 1)
        for row, entry in _parts(steps.to_left({column[0]: unit}), whole).items():
            matrix[row, column] = entry
            columns += [row] * (row not in columns)
    return matrix, columns


def _is_complex_linear(steps: Steps, own: Sparse) -> bool:
    """Then one complex entry stands for four real ones."""
    if not all(x.is_complex() for x in own.values()) or not _uses_only(_HOLOMORPHIC, Tensor.is_complex, steps):
        return False
    return all(steps.elements[n].is_complex() for n, _ in _jacobian(steps, own, whole=True)[1])


def _by_entries(steps: Steps, own: Sparse) -> Sparse:
    """Scans the affine maps `s -> own + matrix @ s`, with a leaf for each entry that is not always zero."""
    whole = _is_complex_linear(steps, own)
    offsets, (matrix, columns) = _parts(own, whole), _jacobian(steps, own, whole)
    # Products of these matrices can have entries that no single one has.
    filled = set(matrix)
    for middle in columns:
        filled |= {(row, end) for row in columns for end in columns if {(row, middle), (middle, end)} <= filled}
    keys: list[Any] = [*sorted(filled), *((row, None) for row in columns)]
    known = matrix | {(row, None): x for row, x in offsets.items()}

    def compose(*arguments: Tensor) -> list[Tensor]:
        later, step, _ = (dict(zip(keys, side)) for side in sides(arguments, len(keys)))
        results = []
        for row, end in keys:
            terms = [step[row, k] * later[k, end] for k in columns if (row, k) in step and (k, end) in later]
            terms += [step[row, end]] * (end is None)
            results.append(reduce(operator.add, terms or [torch.zeros_like(step[row, end])]).to(step[row, end].dtype))
        return results

    def leaf(key: Any) -> Tensor:
        like = steps.elements[key[0][0]]
        return known[key] if key in known else torch.zeros_like(like if whole else like.real)

    totals = dict(zip(columns, steps.backwards(compose, [*map(leaf, keys)])[len(filled) :]))
    return {
        n: torch.complex(x, totals[n, 1]) if (n, 1) in totals else x for (n, which), x in totals.items() if not which
    }


def _by_spans(steps: Steps, own: Sparse) -> Sparse:
    """Needs no Jacobian: a cotangent crosses a whole span by one vjp, at the state before it and at its total.

    That equals the steps' vjps in turn only where the combine has a derivative, and so not at a tie.
    """
    count, live = len(steps.elements), list(own)

    def join(*arguments: Tensor) -> list[Tensor]:
        later, earlier, captured = sides(arguments, 2 * count + len(live))
        (_, rest, arrived), (before, span, offsets) = sides(later, count), sides(earlier, count)
        crossed = steps.pull([*before, *span, *captured], live, dict(zip(live, arrived)))
        totals = added(dict(zip(live, offsets)), crossed)
        return [*before, *steps.how.combine(*span, *rest, *captured), *(totals[n] for n in live)]

    leaves = [*steps.before, *steps.elements, *own.values()]
    return dict(zip(live, steps.backwards(join, leaves, steps.captured)[2 * count :]))


def _by_matrices(steps: Steps, own: Sparse) -> Sparse:
    """Scans the affine maps `s -> own + matrix @ s`, where `s` is a vector of all the live entries."""
    live, rank = list(own), steps.how.rank or 0
    real = reduce(torch.promote_types, [x.dtype.to_real() for x in own.values()])
    shapes = {n: (*map(int, x.shape[rank:]), *[2] * x.is_complex()) for n, x in own.items()}

    def packed(values: Sparse, batch: Sequence[int]) -> Tensor:
        pairs = [torch.stack([x.real, x.imag], -1) if x.is_complex() else x for x in map(values.__getitem__, live)]
        return torch.cat([x.reshape(*batch, -1).to(real) for x in pairs], -1)

    def unpacked(vector: Tensor) -> Sparse:
        pieces = vector.split([math.prod(shape) for shape in shapes.values()], -1)
        pairs = {n: x.reshape((*x.shape[:-1], *shapes[n])).to(own[n].dtype.to_real()) for n, x in zip(live, pieces)}
        return {n: torch.complex(*x.unbind(-1)) if own[n].is_complex() else x for n, x in pairs.items()}

    def jacobian(*arguments: Tensor) -> list[Tensor]:
        def column(unit: Tensor) -> Tensor:
            zeros = {n: torch.zeros_like(arguments[n]) for n in live}
            return packed(zeros | steps.pull(arguments, live, unpacked(unit)), ())

        return [torch.vmap(column, out_dims=1)(torch.eye(size, dtype=real, device=offsets.device))]

    def compose(later: Tensor, arrived: Tensor, step: Tensor, offset: Tensor) -> list[Tensor]:
        return [step @ later, step @ arrived + offset]

    offsets = packed(own, steps.elements[0].shape[:rank])
    size = sum(map(math.prod, shapes.values()))
    like = offsets[..., None].expand(*offsets.shape, size)
    (matrices,) = steps.each(jacobian, [*steps.before, *steps.elements], [like])
    return unpacked(steps.backwards(compose, [matrices, offsets])[1])


def _is_smooth(steps: Steps) -> bool:
    """Whether no op on floats may choose between them, as `maximum` and comparisons do."""
    return _uses_only(_SMOOTH, is_continuous, steps)


def _uses_only(names: Container[str], matters: Callable[[Tensor], bool], steps: Steps) -> bool:
    """Whether each of the combine's ops on a tensor that `matters` is one of `names`, and gives such a tensor."""
    arguments = steps.stand_ins
    with OnStandIns(), _OtherOps(names, matters) as others:
        steps.how.combine(*arguments)
    return not others.found


class _OtherOps(TorchDispatchMode):
    def __init__(self, names: Container[str], matters: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._names, self._matters, self.found = names, matters, False

    def _has_any(self, tree: Any) -> bool:
        return any(isinstance(x, Tensor) and self._matters(x) for x in pytree.tree_leaves(tree))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **(kwargs or {}))
        if self._has_any(args) and op.namespace != "prim":
            self.found |= op.overloadpacket.__name__ not in self._names or not self._has_any(results)
        return results
