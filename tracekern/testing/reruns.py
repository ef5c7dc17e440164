"""Other ways to run the reference: with scans as trees, in float64, and with its roundings watched."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tracekern.context import ACTIVE, Evaluator
from tracekern.elements import select
from tracekern.operands import Leaves, Operands
from tracekern.ref import log_depth
from tracekern.tensors import is_continuous, storage_id, tensors_in
from tracekern.testing.values import EPS, CheckError, argmax, finite, widened
from tracekern.torch_internals import TorchDispatchMode, pytree

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
aten = torch.ops.aten


def with_scan(scan: Callable[[Operands, bool, bool], Leaves], fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, for the oracle to run with `scan` in place of its loop."""

    def reduce(operands: Operands) -> Leaves:
        return [x.select(operands.dim, -1).clone() for x in scan(operands, False, False)]

    def run(*args: Any, **kwargs: Any) -> Any:
        token = ACTIVE.set(Evaluator(scan, reduce))
        try:
            return fn(*args, **kwargs)
        finally:
            ACTIVE.reset(token)

    return run


def _in_scan_order(operands: Operands, reverse: bool) -> list[Tensor]:
    """The reset flags and then the leaves, with the scan along dim 0."""
    reset = operands.leaves[0].new_zeros(operands.shape, dtype=torch.bool) if operands.reset is None else operands.reset
    columns = [x.movedim(operands.dim, 0) for x in (reset, *operands.leaves)]
    return [x.flip(0) for x in columns] if reverse else columns


def tree_scan(operands: Operands, reverse: bool, exclusive: bool) -> Leaves:
    def combine(left: Leaves, right: Leaves) -> list[Tensor]:
        combined = operands.batched(left[1:], right[1:])
        return [left[0] | right[0], *(select(right[0], x, y) for x, y in zip(right[1:], combined))]

    reset, *_ = columns = _in_scan_order(operands, reverse)
    if operands.init is not None:
        columns = [torch.cat([first[None], x]) for first, x in zip((reset[0], *operands.init), columns)]
    _, *states = log_depth.scan(combine, columns, 0)
    if operands.init is not None:
        states = [select(reset, first, x[:-1]) if exclusive else x[1:] for first, x in zip(operands.init, states)]
    return [(x.flip(0) if reverse else x.clone()).movedim(0, operands.dim) for x in states]


def checked_tree_scan(operands: Operands, reverse: bool, exclusive: bool) -> Leaves:
    """Tries both bracketings of each two neighbours, after the element and after the state that comes before them.

    Some combines are associative on ordered data only, and some are not once the state has grown.
    """
    results = tree_scan(operands, reverse, False)
    reset, *leaves = _in_scan_order(operands, reverse)
    _, *states = _in_scan_order(replace(operands, leaves=results), reverse)
    b, c = ([x[part] for x in leaves] for part in (slice(1, -1), slice(2, None)))
    for a in ([x[:-2] for x in before] for before in (leaves, states)):
        left, right = operands.batched(operands.batched(a, b), c), operands.batched(a, operands.batched(b, c))
        for values in zip(left, right, a, b, c):
            x, y, *elements = (value[..., None].flatten(reset.ndim) for value in values)  # each element's entries
            differs = x != y
            if is_continuous(x) and x.numel():  # this runs in float64, where float32's error is no rounding error
                scale = torch.stack([value.abs() for value in (x, *elements)]).amax((0, -1))[..., None]
                differs = x.isfinite() & y.isfinite() & ((x - y).abs() > EPS * scale)
            _CounterExample.apply(differs.any(-1) & ~reset[1:-1] & ~reset[2:], *a, *b, *c, *left, *right)
    return tree_scan(operands, reverse, True) if exclusive else results


class _CounterExample(torch.autograd.Function):
    """Raises the first, if there is one. It is a Function so as to see the values under `vmap`."""

    @staticmethod
    def forward(differs: Tensor, *leaves: Tensor) -> None:
        if differs.any():
            at, count = argmax(differs), len(leaves) // 5
            shown = [", ".join(_show(x[at]) for x in leaves[n : n + count]) for n in range(0, len(leaves), count)]
            raise CheckError(
                "the combine is not associative: for a = ({}), b = ({}) and c = ({}), combine(combine(a, b), c) is"
                " ({}) but combine(a, combine(b, c)) is ({})".format(*shown)
            )

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: None) -> None:
        pass

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dims: Any, *tensors: Tensor) -> tuple[None, None]:
        size = info.batch_size
        return _CounterExample.apply(
            *(x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, dims))
        ), None


def _show(element: Tensor) -> str:
    return f"[{', '.join(map(_show, element))}]" if element.ndim else f"{element.item():.9g}"


def _widen(x: Any) -> Any:
    if isinstance(x, Tensor) and x.dtype in _WIDER:
        return widened(x)
    return _WIDER.get(x, x) if isinstance(x, torch.dtype) else x


class Float64(TorchDispatchMode):
    """Computes in float64 whatever is float32. Rounding to a half is part of a function's meaning, and stays."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.view.dtype:  # the bits are still those of a float32
            x, dtype = args
            return _widen(op(x.float() if x.dtype == torch.float64 and dtype.itemsize == 4 else x, dtype))
        args, kwargs = pytree.tree_map(_widen, (args, kwargs or {}))
        return pytree.tree_map(_widen, op(*args, **kwargs))


class MixedAsFloat64(TorchFunctionMode):
    """A convolution or attention refuses float64 beside float32 before it reaches `Float64`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if {torch.float32, torch.float64} <= {x.dtype for x in tensors_in((args, kwargs))}:
            args, kwargs = pytree.tree_map_only(Tensor, _widen, (args, kwargs))
        return func(*args, **(kwargs or {}))


class Rounding(TorchDispatchMode):
    """Notes the coarsest intermediate behind each tensor, and shows the error that torch's own sums can have."""

    def __init__(self) -> None:
        super().__init__()
        self._epsilons: dict[int, float] = {}  # by storage, which views share; arguments have no entry

    def coarsest(self, x: Tensor) -> float:
        return self._epsilons.get(storage_id(x), 0.0)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        computed = [x for x in tensors_in((args, kwargs)) if storage_id(x) in self._epsilons]
        inherited = [max(self.coarsest(x), torch.finfo(x.dtype).eps) for x in computed if is_continuous(x)]
        if op.overloadpacket in (aten.sum, aten.mean, aten.dot) and args[0].dtype in (*_WIDER, *_WIDER.values()):
            x = args[0]  # no hook can bracket these differently, so move each term by a rounding error instead
            jitter = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
            args = (x + finite(x).to(x) * jitter * torch.finfo(x.dtype).eps, *args[1:])
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            for x in tensors_in(result):
                self._epsilons[storage_id(x)] = max(inherited, default=0.0)
        return result
