"""Sizes during translation. They are ints and SymInts, so that a branch on one is recorded as a guard."""

from collections.abc import Sequence
from functools import cmp_to_key
from typing import Any

import sympy
import torch

from tracekern.torch_internals import expression

type Int = Any  # int or torch.SymInt, which torch's own annotations do not let mix


def same(a: Int, b: Int) -> bool:
    """Whether two numbers are one expression. It adds no guard, so it may only choose a shortcut."""
    return expression(a) == expression(b)


def same_shape(a: Sequence[Int], b: Sequence[Int]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_empty(shape: Sequence[Int]) -> bool:
    return any(size == 0 for size in shape)


def broadcast_shapes(shapes: Sequence[Sequence[Int]]) -> tuple[Int, ...]:
    """The common shape of shapes that are known to broadcast."""
    result: list[Int] = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim in range(-len(shape), 0):
            known, size = result[dim], shape[dim]
            if same(known, 1) or not (same(size, known) or same(size, 1) or known != 1):
                result[dim] = size
    return tuple(result)


def replaced(items: Sequence[Any], index: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:index], *new, *items[index + 1 :])


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The dims from the largest stride to the smallest. One that takes up no memory keeps its place."""
    strides = tensor.stride()

    def compare(a: int, b: int) -> int:
        numerator, denominator = (expression(strides[a]) / expression(strides[b])).as_numer_denom()
        if numerator == 1 or denominator == 1:  # one stride is a multiple of the other: no guard is needed
            return int(numerator == 1) - int(denominator == 1)
        return 1 if strides[a] < strides[b] else -1

    moving = [dim for dim in range(tensor.ndim) if not (same(tensor.shape[dim], 1) or same(strides[dim], 0))]
    ordered = iter(sorted(moving, key=cmp_to_key(compare)))
    return tuple(next(ordered) if dim in moving else dim for dim in range(tensor.ndim))


def _unclamped(stride: sympy.Expr) -> sympy.Expr:
    """In a stride, torch writes `Max(1, size)` for a size that may be zero."""
    return stride.replace(lambda x: type(x).__name__ == "Max" and x.args[:-1] == (1,), lambda x: x.args[-1])


def is_row_major(tensor: torch.Tensor) -> bool:
    """Whether it is contiguous at any sizes. It adds no guard."""
    sizes, strides = ([_unclamped(expression(n)) for n in each] for each in (tensor.shape, tensor.stride()))
    return all(n == 1 or (strides[dim] - sympy.Mul(*sizes[dim + 1 :])).expand() == 0 for dim, n in enumerate(sizes))


def dense_strides(tensor: torch.Tensor) -> tuple[sympy.Expr, ...] | None:
    """The strides of a dense tensor with `tensor`'s order of dims, or None where that is row-major."""
    order = memory_order(tensor)
    if order == tuple(range(tensor.ndim)):
        return None
    sizes = [expression(tensor.shape[dim]) for dim in order]
    return tuple(sympy.Mul(*sizes[order.index(dim) + 1 :]) for dim in range(tensor.ndim))
