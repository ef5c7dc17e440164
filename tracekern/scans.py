"""Scans and reductions with any associative combine. Outside `jit`, each call is compiled on its own."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from tracekern.context import ACTIVE, Evaluator
from tracekern.errors import ArgumentError
from tracekern.jitted import jit
from tracekern.operands import Operands, prepare


def associative_scan(
    combine: Callable[..., Any],
    xs: Any,
    dim: int,
    reverse: bool = False,
    *,
    init: Any = None,
    exclusive: bool = False,
    reset: torch.Tensor | None = None,
    element_ndim: Any = 0,
) -> Any:
    """The running `combine(left, right)` of `xs` along `dim`, where `left` is what has accumulated so far.

    xs:        a tensor, or a pytree of tensors and numbers that broadcast together.
    reverse:   accumulate from the last index towards the first.
    init:      the state before the first element, structured like `xs`.
    exclusive: give each position the state before its own element. It needs `init`.
    reset:     a bool tensor that is true wherever the scan starts again from that element alone.
    element_ndim: how many last dims form one element, for all leaves or for each. `dim` counts the other dims.
    """
    return _associative_scan(combine, xs, dim, reverse, init, exclusive, reset, element_ndim)


def cumsum(x: torch.Tensor, dim: int, reverse: bool = False, *, exclusive: bool = False) -> torch.Tensor:
    """`torch.cumsum`, in either direction. With `exclusive`, a position leaves out its own element."""
    return _cumulative("add", x, dim, reverse, exclusive)


def cumprod(x: torch.Tensor, dim: int, reverse: bool = False, *, exclusive: bool = False) -> torch.Tensor:
    """`torch.cumprod`, in either direction. With `exclusive`, a position leaves out its own element."""
    return _cumulative("mul", x, dim, reverse, exclusive)


def reduce(
    combine: Callable[..., Any], xs: Any, dim: int, keepdim: bool = False, *, init: Any = None, element_ndim: Any = 0
) -> Any:
    """The last state of `associative_scan(combine, xs, dim, init=init)`. Over an empty `dim` it is `init`."""
    return _reduce(combine, xs, dim, keepdim, init, element_ndim)


@jit
def _associative_scan(
    combine: Any, xs: Any, dim: int, reverse: bool, init: Any, exclusive: bool, reset: Any, element_ndim: Any
) -> Any:
    check_flags(reverse=reverse, exclusive=exclusive)
    if exclusive and init is None:
        raise ArgumentError("exclusive=True needs `init`, which the first position holds")
    if folds := _sharded_folds():
        return folds.scan_shards((combine, xs, dim, init, reset, element_ndim), reverse, exclusive)
    return _scan(prepare(combine, xs, dim, init, reset, element_ndim), reverse, exclusive)


@jit
def _cumulative(name: str, x: torch.Tensor, dim: int, reverse: bool, exclusive: bool) -> torch.Tensor:
    check_flags(reverse=reverse, exclusive=exclusive)
    if not isinstance(x, torch.Tensor):
        raise ArgumentError(f"x must be a tensor, not a {type(x).__name__}")
    combine, identity = {"add": (torch.add, 0), "mul": (torch.mul, 1)}[name]
    leaf = x if x.is_floating_point() or x.is_complex() else x.long()
    arguments = combine, leaf if x.ndim else leaf[None], dim, identity if exclusive else None
    if folds := _sharded_folds():
        result = folds.scan_shards(arguments, reverse, exclusive)
    else:
        result = _scan(replace(prepare(*arguments), name=name, identity=identity), reverse, exclusive)
    return result if x.ndim else result[0]


@jit
def _reduce(combine: Any, xs: Any, dim: int, keepdim: bool, init: Any, element_ndim: Any) -> Any:
    check_flags(keepdim=keepdim)
    arguments = combine, xs, dim, init, None, element_ndim
    if folds := _sharded_folds():
        return folds.reduce_shards(arguments, keepdim)
    return reduced(prepare(*arguments), keepdim)


def reduced(operands: Operands, keepdim: bool) -> Any:
    if operands.leaves[0].shape[operands.dim] != 0:
        leaves = active_evaluator().reduce(operands)
    elif operands.init is not None:
        leaves = [x.clone() for x in operands.init]
    else:
        raise ArgumentError(f"dim {operands.dim} is empty, and a reduction over no elements needs `init`")
    return operands.results([x.unsqueeze(operands.dim) if keepdim else x for x in leaves])


def _scan(operands: Operands, reverse: bool, exclusive: bool) -> Any:
    if any(size == 0 for size in operands.shape):
        return operands.results([x.clone() for x in operands.leaves])
    return operands.results(active_evaluator().scan(operands, reverse, exclusive))


def _sharded_folds() -> ModuleType | None:
    """A jitted function runs with no evaluator only when it has reached a DTensor."""
    return importlib.import_module("tracekern.sharded.folds") if ACTIVE.get() is None else None


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise ArgumentError(f"{name} must be True or False, not a {type(value).__name__}")


def active_evaluator() -> Evaluator:
    evaluator = ACTIVE.get()
    assert evaluator is not None, "every caller is jitted"
    return evaluator
