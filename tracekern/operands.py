"""Checks the arguments of a scan or reduction, and settles their shapes and dtypes, for every backend."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, TypeAlias

import torch

from tracekern.context import value_dependence
from tracekern.elements import OnStandIns, element_shape, mapped
from tracekern.errors import ArgumentError, UnsupportedError
from tracekern.graph.ops import HALVES
from tracekern.size_limits import check_leaf_count
from tracekern.torch_internals import TorchDispatchMode, pytree, set_forward_grad_enabled

Leaves: TypeAlias = Sequence[torch.Tensor]
FlatCombine: TypeAlias = Callable[[Leaves, Leaves], list[torch.Tensor]]

_NUMBERS = (bool, int, float, complex, torch.SymBool, torch.SymInt, torch.SymFloat)
_UNTAGGED_POINTWISE = frozenset(
    """_to_copy alias clone copy detach fill zero empty_like full_like ones_like zeros_like new_full new_ones new_zeros
    floor_divide hardswish leaky_relu log_sigmoid_forward masked_fill rsub special_ndtr ilshift irshift
    _conj _neg_view complex polar view_as_real""".split()  # noqa: SIM905
)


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


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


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
            raise ArgumentError(f"init has shape {_show(x.shape)}, but must broadcast to a slice, {_show(target)}")
    if reset is not None:
        _check_reset(reset, shape)
    device = _common_device([x for x in (*leaves, *(inits or ()), reset) if isinstance(x, torch.Tensor)])

    flat = _flatten_combine(combine, structure)
    dtypes = [_own_dtype(x, tensors) for x in leaves]
    dtypes = list(map(_promoted, dtypes, inits)) if inits else dtypes
    probe = partial(_probe_elements, elements) if any(elements) else partial(_probe, slice_shape)
    while dtypes != (wider := list(map(_promoted, dtypes, probe(flat, dtypes, device)))):
        dtypes = wider

    def accumulators(values: Sequence[Any]) -> list[torch.Tensor]:
        return [_as_tensor(x, accumulator(dtype), device) for x, dtype in zip(values, dtypes)]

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


def _show(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, shape))


def fits(shape: Sequence[int], target: Sequence[int]) -> bool:
    return len(shape) <= len(target) and all(a == 1 or a == b for a, b in zip(reversed(shape), reversed(target)))


def _check_leaves(leaves: Sequence[Any], what: str) -> None:
    for leaf in leaves:
        if not isinstance(leaf, (torch.Tensor, *_NUMBERS)):
            raise ArgumentError(f"{what} must hold tensors and numbers, but holds a {type(leaf).__name__}")


def _check_reset(reset: Any, shape: Sequence[int]) -> None:
    if not isinstance(reset, torch.Tensor) or reset.dtype != torch.bool:
        raise ArgumentError(f"reset must be a bool tensor, not {getattr(reset, 'dtype', type(reset).__name__)}")
    if reset.ndim != len(shape) or not fits(reset.shape, shape):
        raise ArgumentError(
            f"reset has shape {_show(reset.shape)}, but needs the scan's full rank and must broadcast to "
            f"{_show(shape)}: add the missing dims, as in `reset[:, None]`"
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
            f"dim {dim} is ambiguous for leaves of shapes {list(map(_show, shapes))}: give them one rank, "
            "as in `ids[:, None]`, or use a negative dim to line up their last dims"
        )
    try:
        return torch.broadcast_shapes(*shapes), dim % rank
    except (RuntimeError, ValueError):
        raise ArgumentError(f"leaves of shapes {list(map(_show, shapes))} do not broadcast") from None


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


def _as_tensor(value: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return torch.full((), value, dtype=dtype, device=device)
    return value.to(device, dtype)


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


def _probe_elements(
    elements: Sequence[Sequence[int]], flat: Any, dtypes: Sequence[torch.dtype], device: torch.device
) -> list[Any]:
    def ones() -> list[torch.Tensor]:
        return [torch.ones(element, dtype=dtype, device=device) for element, dtype in zip(elements, dtypes)]

    with OnStandIns():
        results = flat(ones(), ones())
    for x, element in zip(results, elements):
        if isinstance(x, torch.Tensor) and not fits(x.shape, element):
            raise ArgumentError(f"the combine returns shape {_show(x.shape)} for an element of shape {element}")
    return results


def _probe(slice_shape: Sequence[int], flat: Any, dtypes: Sequence[torch.dtype], device: torch.device) -> list[Any]:
    """What the combine returns for one element. Its one dim makes it promote as a tensor, not as a number."""
    with torch.inference_mode(False), set_forward_grad_enabled(False):  # each would change which ops are seen
        left, right = ([torch.ones(1, dtype=dtype, device=device) for dtype in dtypes] for _ in range(2))
        with _PointwiseOnly([*left, *right]):
            results = flat(left, right)
    for x in results:
        if isinstance(x, torch.Tensor) and not fits(x.shape, slice_shape or (1,)):
            raise ArgumentError(
                f"the combine returns shape {_show(x.shape)} for one element: a tensor that it captures must "
                f"broadcast to a slice, {_show(slice_shape)}"
            )
    return results


class _PointwiseOnly(TorchDispatchMode):
    """Backends run a combine on many elements at once, which is right only if it never looks across them."""

    def __init__(self, elements: Leaves) -> None:
        super().__init__()
        self.elements = {id(x): x for x in elements}
        self.pairs: set[int] = set()  # `.real` and `.imag` select from these

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or not any(id(x) in self.elements for x in pytree.tree_leaves((args, kwargs))):
            return op(*args, **kwargs)
        if torch.Tag.data_dependent_output in op.tags:
            raise value_dependence()
        name = op.overloadpacket.__name__.strip("_")
        untagged = name in _UNTAGGED_POINTWISE or f"_{name}" in _UNTAGGED_POINTWISE or op is torch.ops.aten.view.dtype
        is_part = op is torch.ops.aten.select.int and id(args[0]) in self.pairs and args[1] in (-1, args[0].ndim - 1)
        if not (untagged or is_part or torch.Tag.pointwise in op.tags):
            raise UnsupportedError(
                f"a combine works on single numbers with pointwise ops, but this uses `{name}`: "
                "pass `element_ndim` for vectors and matrices, or do this before or after the scan"
            )
        result = op(*args, **kwargs)
        if name == "view_as_real" or (name == "neg_view" and id(args[0]) in self.pairs):
            self.pairs.add(id(result))
        self.elements.update({id(x): x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)})
        return result
