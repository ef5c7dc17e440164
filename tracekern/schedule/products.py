"""Finds the sums of products, over blocks of a fixed size, that a GPU's matrix units can do."""

import torch

from tracekern.fuse.index import Axis
from tracekern.fuse.kernel import Kernel, Node
from tracekern.graph.ops import HALVES

SIDES = range(16, 129)


def _narrowest(factor: Node) -> torch.dtype:
    """A dtype that holds the factor exactly."""
    while factor.op == "where" and factor.operands[2].op == "constant" and factor.operands[2].detail == 0:
        factor = factor.operands[1]
    return factor.operands[0].dtype if factor.op == "cast" and factor.operands[0].dtype in HALVES else factor.dtype


def _sides(fold: Node) -> list[Axis] | None:
    """The axes of the result's rows and columns."""
    combine, leaf = fold.detail.combine, fold.operands[0]
    is_sum = fold.op == "reduce" and combine.commutative and [eqn.primitive for eqn in combine.eqns] == ["add"]
    if not (is_sum and len(fold.operands) == 1 and leaf.op == "mul" and leaf.dtype == torch.float32):
        return None
    first, second = (factor.axes for factor in leaf.operands)
    sides = [
        [axis for axis in axes if axis.size.is_Integer and int(axis.size) in SIDES]
        for axes in (first - second, second - first, first & second & {fold.detail.axis})
    ]
    return [max(axes, key=lambda axis: (axis.size, axis.number)) for axes in sides[:2]] if all(sides) else None


def matrix_products(kernel: Kernel) -> tuple[dict[Node, torch.dtype], list[Axis]]:
    """Each product with the dtype of its factors, and the axes that the tile has to span for them."""
    products, spanned = {}, dict[Axis, None]()
    for fold in kernel.folds:
        if (sides := _sides(fold)) is not None:
            first, second = map(_narrowest, fold.operands[0].operands)
            products[fold] = first if first == second else torch.float32
            spanned |= dict.fromkeys(sides)
    # `tl.dot` takes plain matrices, so no product may vary along a further side of the tile.
    tiled = {*spanned, *kernel.fold_axes}
    products = {fold: dtype for fold, dtype in products.items() if len(fold.span & tiled) == 3}
    return products, list(spanned) if products else []
