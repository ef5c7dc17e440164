"""Runs generated kernels on CPU tensors in Triton's interpreter, and stands in for what that gets wrong or lacks."""

import inspect
import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, ReduceOps, ScanOps, TensorHandle, interpreter_builder

from tracekern.backends.gpu import Launcher, load_module
from tracekern.backends.triton import runs, tiles
from tracekern.backends.triton.syntax import dtype_name
from tracekern.errors import BadIndexError, TracekernError
from tracekern.graph.ops import MATH_BINARY, MATH_UNARY
from tracekern.lowered import Launch

type Arrays = Sequence[np.ndarray]

_OPTIONS = replace(interpreter_builder.options, sanitize_overflow=False)
_RUNNING = threading.Lock()  # the interpreter patches `triton.language` while it runs


def _tensor(data: np.ndarray, dtype: Any, like: Any = None) -> Any:
    is_block = like is not None and like.type.is_block()
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, like.type.shape) if is_block else dtype)


def _with_torch(function: Callable[..., torch.Tensor], *operands: Any) -> Any:
    result = function(*(torch.tensor(operand.handle.data) for operand in operands)).numpy()
    blocks = [operand for operand in operands if operand.type.is_block()]
    dtype = operands[0].dtype
    return tl.tensor(TensorHandle(result, dtype), tl.block_type(dtype, list(result.shape)) if blocks else dtype)


def _to_bfloat16(x: Any) -> Any:
    return _tensor(torch.tensor(x.handle.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16, x)


def _from_bfloat16(x: Any) -> Any:
    return _tensor(torch.tensor(x.handle.data).view(torch.bfloat16).float().numpy(), tl.float32, x)


def _dot(x: Any, y: Any) -> Any:
    x, y = (_from_bfloat16(each) if each.dtype == tl.bfloat16 else each.to(tl.float32) for each in (x, y))
    return _with_torch(torch.matmul, x, y)


def _opaque(instruction: str, pointer: Any, mask: Any, value: Any, is_pure: bool = False) -> Any:
    return tl.store(pointer, value, mask) if instruction == "st" else tl.load(pointer, mask, value)


def _check(condition: Any, message: str) -> None:
    if not condition.handle.data.all():
        raise BadIndexError(message)


_LIBDEVICE = SimpleNamespace(
    **{name: partial(_with_torch, getattr(torch, name)) for name in MATH_UNARY + MATH_BINARY},
    mul_rn=operator.mul,
    rint=partial(_with_torch, torch.round),
    sqrt_rn=partial(_with_torch, torch.sqrt),
)


def _load(source: str, **replacements: Any) -> ModuleType:
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        return load_module(f"{source}# interpreted\n", **replacements)


@cache
def _tiles() -> ModuleType:
    casts = {"to_bfloat16": _to_bfloat16, "from_bfloat16": _from_bfloat16}
    return _load(inspect.getsource(tiles), check=_check, opaque=_opaque, dot=_dot, fast_exp2=_LIBDEVICE.exp2, **casts)


@cache
def _runs() -> ModuleType:
    return _load(inspect.getsource(runs))


def _splat(block_type: Any, scalar: Any) -> Any:
    """The interpreter labels a comparison with its operands' type, and would convert it to that here."""
    dtype = tl.int1 if scalar.data.dtype == bool else scalar.dtype.scalar
    return TensorHandle(np.full(block_type.shape, scalar.data.flat[0]), dtype)


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    """The interpreter would patch the language again for each helper that a kernel calls."""
    return function.rewrite()(*args, **kwargs)


def _combined(fold: Any, leaves: Any, left: Arrays, right: Arrays) -> Arrays:
    operands = [fold.to_tensor(x, leaf.dtype) for side in (left, right) for x, leaf in zip(side, leaves)]
    results = fold.combine_fn.fn(*operands)
    results = results if isinstance(results, tuple) else (results,)
    return [np.broadcast_to(y.handle.data, x.shape).astype(x.dtype) for x, y in zip(left, results)]


def _scan(fold: Any, leaves: Any) -> list[Any]:
    """The interpreter's own folds call the combine once for each element."""
    states = [leaf.handle.data for leaf in leaves]
    positions = np.indices(states[0].shape, sparse=True)[fold.axis]
    for level in range(positions.size.bit_length() - 1):
        joined = _combined(fold, leaves, [np.roll(x, 1 << level, fold.axis) for x in states], states)
        states = [np.where(positions >> level, new, old) for new, old in zip(joined, states)]
    return [fold.to_tensor(x, leaf.dtype) for x, leaf in zip(states, leaves)]


def _reduce(fold: Any, leaves: Any) -> list[Any]:
    """Out of order, as on a GPU."""
    axis, rank = fold.axis or 0, len(leaves[0].shape)
    totals = [leaf.handle.data.flatten() if fold.axis is None else leaf.handle.data for leaf in leaves]
    while totals[0].shape[axis] > 1:
        low, high = zip(*(np.split(x, 2, axis) for x in totals))
        totals = [*_combined(fold, leaves, high, low)]
    totals = [np.array(x, ndmin=rank) if fold.keep_dims else x.squeeze(axis) for x in totals]
    return [fold.to_tensor(x, leaf.dtype) for x, leaf in zip(totals, leaves)]


def interpreted(launch: Launch) -> Launcher:
    kernel = _load(launch.source, tiles=_tiles(), runs=_runs(), libdevice=_LIBDEVICE).KERNEL
    # Arguments go in with their types, or the interpreter would narrow each float to float32.
    types = [("uint64", tl.pointer_type(getattr(tl, dtype_name(each.value.dtype)))) for each in launch.program.pointers]
    types += [(name := dtype_name(each.value.dtype), getattr(tl, name)) for each in launch.program.scalars]

    def launcher(blocks: int, stream: int, *arguments: float) -> None:
        typed = [_tensor(np.array([value], stored), dtype) for value, (stored, dtype) in zip(arguments, types)]
        with (
            _RUNNING,
            np.errstate(all="ignore"),
            mock.patch.object(interpreter_builder, "create_splat", _splat),
            mock.patch.object(interpreter_builder, "options", _OPTIONS),
            mock.patch.object(InterpretedFunction, "__call__", _call),
            mock.patch.object(ScanOps, "generic_scan", _scan),
            mock.patch.object(ReduceOps, "generic_reduce", _reduce),
        ):
            try:
                kernel[(blocks,)](*typed)
            except triton.InterpreterError as error:
                if isinstance(error.__cause__, TracekernError):
                    raise type(error.__cause__)(error.__cause__.message) from None
                raise

    return launcher
