"""Scans and reductions by pairing neighbours: linear work in a logarithmic number of torch ops."""

import torch

from tracekern.operands import FlatCombine, Leaves


def _take(leaves: Leaves, dim: int, start: int | None, stop: int | None, step: int = 1) -> list[torch.Tensor]:
    return [x[(*[slice(None)] * dim, slice(start, stop, step))] for x in leaves]


def _pairs(combine: FlatCombine, leaves: Leaves, dim: int) -> list[torch.Tensor]:
    return combine(_take(leaves, dim, 0, -1, 2), _take(leaves, dim, 1, None, 2))


def scan(combine: FlatCombine, leaves: Leaves, dim: int) -> Leaves:
    """The inclusive scan along a `dim` that is not empty. `combine` must keep its operands' shape."""
    length = leaves[0].shape[dim]
    if length == 1:
        return leaves
    odds = scan(combine, _pairs(combine, leaves, dim), dim)
    inner = (length - 1) // 2
    paired_odds = _take(odds, dim, 0, inner)
    evens = combine(paired_odds, _take(leaves, dim, 2, None, 2))
    middles = [torch.stack(pair, dim + 1).flatten(dim, dim + 1) for pair in zip(paired_odds, evens)]
    return [torch.cat(pieces, dim) for pieces in zip(_take(leaves, dim, 0, 1), middles, _take(odds, dim, inner, None))]


def reduce(combine: FlatCombine, leaves: Leaves, dim: int) -> Leaves:
    """The last position of `scan`, which keeps `dim`."""
    length = leaves[0].shape[dim]
    if length == 1:
        return leaves
    totals = reduce(combine, _pairs(combine, leaves, dim), dim)
    return combine(totals, _take(leaves, dim, -1, None)) if length % 2 else totals
