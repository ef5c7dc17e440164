"""Checks the arguments of a scan or reduction, and settles their shapes and dtypes, for every backend."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch

from tracekern.elements import element_shape, mapped
from tracekern.errors import ArgumentError
from tracekern.graph.ops import accumulator
from tracekern.probes import probe_elements, probe_scalars
from tracekern.size_limits import check_leaf_count
from tracekern.tensors import NUMBERS, as_tensor, fits, shown
from tracekern.torch_internals import pytree

type Leaves = Sequence[torch.Tensor]
type FlatCombine = Callable[[Leaves, Leaves], list[torch.Tensor]]


@dataclass(frozen=True)
class Operands:
    """Tensors are on one device, in accumulator dtypes. `combine` works on any that end in a slice's shape.

    Where elements are not scalars, each leaf and `init` has its element's dims besides, and `combine` takes single
    elements: `batched` takes many.
    """

    combine: FlatCombine
    leaves: Leaves  # of one shape, which `reset` has too
    dim: int  # not negative
    init: Leaves | None  # in a slice's shape
    reset: torch.Tensor | None
    dtypes: Sequence[torch.dtype]  # of the results
    structure: Any
    name: str
    identity: int | None = None  # of a sum or product, which commute
    rank: int | None = None  # how many dims come before the elements', unless all elements are scalars

    @property
    def shape(self) -> Sequence[int]:
        return self.leaves[0].shape[: self.rank]

    def batched(self, left: Leaves, right: Leaves) -> list[torch.Tensor]:
        """The combine of leaves that have the scan's rank."""
        left, right = ([x.clone() for x in side] for side in (left, right))  # it may work in place
        results = self.combine(left, right) if self.rank is None else mapped(self.combine, self.rank, left, right)
        return [y.expand_as(x) for x, y in zip(right, results)]

    def results(self, leaves: Leaves) -> Any:
        return self.structure.unflatten([x.to(dtype).contiguous() for x, dtype in zip(leaves, self.dtypes)])


def prepare(combine: Any, xs: Any, dim: Any, init: Any = None, reset: Any = None, element_ndim: Any = 0) -> Operands:
    leaves, structure = pytree.tree_flatten(xs)
    check_leaf_count(len(leaves))
    _check_leaves(leaves, "xs")
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    elements = _element_shapes(leaves, structure, element_ndim)
    outer = [x.shape[: x.ndim - len(element)] for x, element in zip(leaves, elements) if isinstance(x, torch.Tensor)]
    shape, dim = _shape_and_dim(outer, dim)
    slice_shape = (*shape[:dim], *shape[dim + 1 :])
    inits = None if init is None else flatten_like(structure, init, "init")
    slices = [(*slice_shape, *element) for element in elements]
    for x, target in zip(inits or (), slices):
        if isinstance(x, torch.Tensor) and not fits(x.shape, target):
            raise ArgumentError(f"init has shape {shown(x.shape)}, but must broadcast to a slice, {shown(target)}")
    if reset is not None:
        _check_reset(reset, shape)
    device = _common_device([x for x in (*leaves, *(inits or ()), reset) if isinstance(x, torch.Tensor)])

    flat = _flatten_combine(combine, structure)
    dtypes = [_own_dtype(x, tensors) for x in leaves]
    dtypes = list(map(_promoted, dtypes, inits)) if inits else dtypes
    probe = partial(probe_elements, elements) if any(elements) else partial(probe_scalars, slice_shape)
    while dtypes != (wider := list(map(_promoted, dtypes, probe(flat, dtypes, device)))):
        dtypes = wider

    def accumulators(values: Sequence[Any]) -> list[torch.Tensor]:
        return [as_tensor(x, device, accumulator(dtype)) for x, dtype in zip(values, dtypes)]

    def combined(left: Leaves, right: Leaves) -> list[torch.Tensor]:
        results = accumulators(flat(left, right))
        return [x.expand(element) for x, element in zip(results, elements)] if any(elements) else results

    return Operands(
        combine=combined,
        leaves=[x.expand(*shape, *element) for x, element in zip(accumulators(leaves), elements)],
        dim=dim,
        init=None if inits is None else [x.expand(target) for x, target in zip(accumulators(inits), slices)],
        reset=None if reset is None else reset.expand(shape),
        dtypes=dtypes,
        structure=structure,
        name=name if (name := getattr(combine, "__name__", "")).isidentifier() else "combine",
        rank=len(shape) if any(elements) else None,
    )


def _element_shapes(leaves: Sequence[Any], structure: Any, element_ndim: Any) -> list[tuple[int, ...]]:
    if pytree.tree_is_leaf(element_ndim):
        return [element_shape(x, element_ndim) for x in leaves]
    is_flat = isinstance(element_ndim, tuple | list) and list(element_ndim) == pytree.tree_leaves(element_ndim)
    one_each = is_flat and len(element_ndim) == len(leaves)
    ndims = element_ndim if one_each else flatten_like(structure, element_ndim, "element_ndim")
    return list(map(element_shape, leaves, ndims))


def _check_leaves(leaves: Sequence[Any], what: str) -> None:
    for leaf in leaves:
        if not isinstance(leaf, (torch.Tensor, *NUMBERS)):
            raise ArgumentError(f"{what} must hold tensors and numbers, but holds a {type(leaf).__name__}")


def _check_reset(reset: Any, shape: Sequence[int]) -> None:
    if not isinstance(reset, torch.Tensor) or reset.dtype != torch.bool:
        raise ArgumentError(f"reset must be a bool tensor, not {getattr(reset, 'dtype', type(reset).__name__)}")
    if reset.ndim != len(shape) or not fits(reset.shape, shape):
        raise ArgumentError(
            f"reset has shape {shown(reset.shape)}, but needs the scan's full rank and must broadcast to "
            f"{shown(shape)}: add the missing dims, as in `reset[:, None]`"
        )


def _shape_and_dim(shapes: Sequence[Sequence[int]], dim: Any) -> tuple[Sequence[int], int]:
    if not shapes:
        raise ArgumentError("xs must hold at least one tensor")
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise ArgumentError(f"dim must be an int, not {type(dim).__name__}")
    ranks = set(map(len, shapes)) - {0}
    rank = max(ranks, default=0)
    if not -rank <= dim < rank:
        raise ArgumentError(f"dim {dim} is out of range for xs of rank {rank}")
    if len(ranks) > 1 and dim >= 0:
        raise ArgumentError(
            f"dim {dim} is ambiguous for leaves of shapes {list(map(shown, shapes))}: give them one rank, "
            "as in `ids[:, None]`, or use a negative dim to line up their last dims"
        )
    try:
        return torch.broadcast_shapes(*shapes), dim % rank
    except (RuntimeError, ValueError):
        raise ArgumentError(f"leaves of shapes {list(map(shown, shapes))} do not broadcast") from None


def _common_device(tensors: Leaves) -> torch.device:
    devices = {x.device for x in tensors if x.ndim or x.device.type != "cpu"}
    if len(devices) > 1:
        raise ArgumentError(f"tensors are on different devices, {' and '.join(sorted(map(str, devices)))}")
    return devices.pop()


def _own_dtype(leaf: Any, tensors: Leaves) -> torch.dtype:
    """A float has the precision of the tensors beside it, so that it neither widens them nor loses digits."""
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype
    floating = [x.dtype.to_real() for x in tensors if x.is_floating_point() or x.is_complex()]
    if floating and isinstance(leaf, float | complex | torch.SymFloat):
        return _promoted(reduce(torch.promote_types, floating), leaf)
    return _promoted(torch.bool, leaf)


def _promoted(dtype: torch.dtype, value: Any) -> torch.dtype:
    if isinstance(value, torch.Tensor):
        return torch.promote_types(dtype, value.dtype)
    if isinstance(value, complex):
        return torch.promote_types(_promoted(dtype, 0.0), torch.complex64)
    if isinstance(value, float | torch.SymFloat):
        return dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()
    return torch.int64 if dtype == torch.bool and not isinstance(value, bool | torch.SymBool) else dtype


def flatten_like(structure: Any, tree: Any, what: str, model: str = "xs") -> list[Any]:
    if isinstance(tree, tuple | list) and structure.type in (tuple, list):
        tree = structure.type(tree)
    try:
        leaves = structure.flatten_up_to(tree)
    except ValueError:
        leaves = None
    if leaves is None or any(isinstance(leaf, tuple | list | dict) for leaf in leaves):
        expected, found = (pytree.treespec_pprint(x) for x in (structure, pytree.tree_structure(tree)))
        raise ArgumentError(f"{what} must have the structure of {model}, {expected}, but has {found}")
    _check_leaves(leaves, what)
    return leaves


def accepts(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a builtin that does not tell
        pass
    return True


def _flatten_combine(combine: Any, structure: Any) -> Callable[[Leaves, Leaves], list[Any]]:
    if not callable(combine):
        raise ArgumentError(f"the combine must be a function, not {type(combine).__name__}; it comes before xs")
    count = structure.num_leaves
    is_flat = structure.type in (tuple, list) and structure == pytree.tree_structure(structure.type(range(count)))
    packed = accepts(combine, 2)
    if not packed and not (is_flat and accepts(combine, 2 * count)):
        unpacked = f", or {2 * count} (the left leaves, then the right ones)" if is_flat else ""
        raise ArgumentError(
            f"the combine must take 2 arguments (left, right){unpacked}, but takes {inspect.signature(combine)}"
        )

    def flat(left: Leaves, right: Leaves) -> list[Any]:
        arguments = map(structure.unflatten, (left, right)) if packed else (*left, *right)
        return flatten_like(structure, combine(*arguments), "the combine's result")

    return flat
