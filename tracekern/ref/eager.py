"""The `eager` backend: the traced ops, run one by one in PyTorch, where autograd sees them as usual."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import sympy
import torch
from torch import fx

from tracekern.autodiff.folds import aligned
from tracekern.autodiff.products import vjp
from tracekern.backends import Runner
from tracekern.elements import mapped
from tracekern.errors import explained
from tracekern.operands import Leaves
from tracekern.ref import log_depth
from tracekern.ref.cumulative import ACCUMULATING, repeatable
from tracekern.ref.scatters import LAST_WRITE_WINS
from tracekern.ref.segments import segment_ends
from tracekern.schedule.planning import Planning
from tracekern.tiles.eager import run_tiles
from tracekern.tiles.primitives import TAKE, TILES
from tracekern.torch_internals import nodes_by_line, suspend_saved_tensor_hooks
from tracekern.trace import Trace
from tracekern.trace.primitives import FOLD, FOLD_VJP, FOLDS, LIBRARY, SEGMENT_ENDS

_aten = torch.ops.aten
_CUMULATIVE = {0: _aten.cumsum.default, 1: _aten.cumprod.default}  # by identity


def _fold(leaves: Leaves, captured: Leaves, numbers: Sequence[Any], key: int) -> list[torch.Tensor]:
    fold = FOLDS[key]
    dim, rank = fold.dim, leaves[0].ndim
    if fold.rank is None:
        captured = [aligned(fold, x, rank) for x in captured]
    program = program_for(fold.combine)

    def single(left: Leaves, right: Leaves) -> list[torch.Tensor]:
        return [y.expand_as(x) for x, y in zip(right, program(*left, *right, *captured, *numbers))]

    combine = single if fold.rank is None else partial(mapped, single, fold.rank)

    leaves = [x.flip(dim) for x in leaves] if fold.reverse else leaves
    if fold.reduces:
        results = [x.squeeze(dim) for x in log_depth.reduce(combine, leaves, dim)]
    elif fold.identity is not None:
        results = [repeatable(_CUMULATIVE[fold.identity], leaves[0], dim)]
    else:
        results = list(log_depth.scan(combine, leaves, dim))
    if fold.exclusive:
        results = [x.roll(1, dim) for x in results]
    results = [x.flip(dim) for x in results] if fold.reverse else results
    alone = leaves[0].shape[dim] == 1  # then the results are views of the leaves
    return [(x.clone() if alone else x).contiguous() for x in results]


def _fold_vjp(leaves: Leaves, captured: Leaves, numbers: Sequence[Any], key: int) -> list[torch.Tensor]:
    """Differentiates the tree itself."""

    def pulled(pulls: Sequence[int], *leaves: torch.Tensor) -> list[torch.Tensor]:
        if not pulls:
            return _fold(leaves, captured, numbers, key)
        half = len(leaves) // 2
        cotangents = {n: x for n, x in enumerate(leaves[half:]) if pulls[-1] >> n & 1}
        found = vjp(partial(pulled, pulls[:-1]), leaves[:half], range(half), cotangents)
        return [found[n].contiguous() if n in found else x.new_zeros(x.shape) for n, x in enumerate(leaves)]

    with suspend_saved_tensor_hooks():
        return pulled(FOLDS[key].pulls, *leaves)


def _tiles(*arguments: Any) -> list[torch.Tensor]:
    return run_tiles(program_for, *arguments)


def _slice_scatter(
    x: torch.Tensor, new: torch.Tensor, dim: int = 0, start: Any = 0, end: Any = None, step: int = 1
) -> Any:
    return _aten.slice_scatter(x, new, dim, *slice(start, end, step).indices(x.shape[dim]))


def _copy(destination: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    return source.to(destination.dtype).expand_as(destination).clone()


def _fused_rms_norm(x: torch.Tensor, normalized_shape: Sequence[int], *others: Any) -> Any:
    """The trace holds garbage for symbolic sizes, as the op declares them plain ints. Only their count is right."""
    return _aten._fused_rms_norm(x, x.shape[-len(normalized_shape) :], *others)


# A GPU backend also comes here, for a fold that cannot be unrolled into scalars.
LIBRARY.impl("fold", _fold, "CompositeExplicitAutograd")
LIBRARY.impl("fold_vjp", _fold_vjp, "CompositeExplicitAutograd")
LIBRARY.impl("tiles", _tiles, "CompositeExplicitAutograd")
LIBRARY.impl("segment_ends", segment_ends, "CompositeExplicitAutograd")

# A trace's ops, where they must also take tensors that are batched, need gradients, or have other strides.
FOR_ANY_TENSOR: dict[Any, Callable[..., Any]] = {
    _aten.sym_size.int: torch.Tensor.size,  # which has no rule for vmap
    _aten.sym_numel.default: torch.Tensor.numel,
    _aten.copy.default: _copy,  # which has no derivative
    _aten.view.default: torch.reshape,
    _aten._unsafe_view.default: torch.reshape,
}
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **FOR_ANY_TENSOR,
    FOLD: _fold,
    FOLD_VJP: _fold_vjp,
    TILES: _tiles,
    TAKE: torch.index_select,
    SEGMENT_ENDS: segment_ends,
    **LAST_WRITE_WINS,
    _aten.slice_scatter.default: _slice_scatter,  # whose rule for vmap does not clamp the bounds
    _aten._fused_rms_norm.default: _fused_rms_norm,
    **{op: partial(repeatable, op) for op in ACCUMULATING},
}


class _Program:
    """Runs a module's nodes in order, and drops each value after its last use."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.graph = fx.Graph()
        self.graph.output(self.graph.graph_copy(module.graph, {}))
        for node in self.graph.nodes:
            if replacement := _REPLACEMENTS.get(node.target):
                node.target = _named(replacement)
        code = self.graph.python_code("self")
        self.nodes, self.node_at_line = list(self.graph.nodes), nodes_by_line(code)
        namespace = dict(code.globals)
        exec(compile(code.src, "<eval_with_key>", "exec"), namespace)
        self.forward = namespace["forward"]

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        try:
            return self.forward(None, *inputs)
        except Exception as error:
            frame: Any = error.__traceback__.tb_next  # type: ignore[union-attr]
            index = self.node_at_line.get(frame.tb_lineno)
            raise explained(error, None if index is None else self.nodes[index].meta.get("location"))  # noqa: B904


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """fx can call only what has a name."""

    def replaced(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return replaced


_PROGRAMS: WeakKeyDictionary[fx.GraphModule, _Program] = WeakKeyDictionary()


def program_for(module: fx.GraphModule) -> _Program:
    if module not in _PROGRAMS:
        _PROGRAMS[module] = _Program(module)
    return _PROGRAMS[module]


class Eager:
    name = "eager"
    differentiable = True

    def why_not(self, device: torch.device) -> str | None:
        return None

    def bind(
        self, trace: Trace, sizes: Mapping[sympy.Symbol, int], tensors: Sequence[torch.Tensor], planning: Planning
    ) -> Runner:
        program, kind = program_for(trace.module), trace.device.type
        # The trace already holds autocast's casts. Its state is the same on every call of this runner.
        autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)

        def run(tensors: Sequence[torch.Tensor], floats: Sequence[float]) -> Sequence[torch.Tensor]:
            with torch.autocast(kind, enabled=False) if autocast else nullcontext():
                return program(*tensors, *floats)

        return run


BACKEND = Eager()
