"""Runs a combine once on stand-ins, to learn what it returns and to refuse one that looks across elements."""

from collections.abc import Sequence
from typing import Any

import torch

from tracekern.errors import ArgumentError, UnsupportedError, value_dependence
from tracekern.tensors import fits, shown
from tracekern.torch_internals import TorchDispatchMode, pytree, set_forward_grad_enabled

_UNTAGGED_POINTWISE = frozenset(
    """_to_copy alias clone copy detach fill zero empty_like full_like ones_like zeros_like new_full new_ones new_zeros
    floor_divide hardswish leaky_relu log_sigmoid_forward masked_fill rsub special_ndtr ilshift irshift
    _conj _neg_view complex polar view_as_real""".split()  # noqa: SIM905
)


class OnStandIns(TorchDispatchMode):
    """Runs a combine on elements whose values mean nothing, so that a singular matrix is no error."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._linalg_check_errors.default:
            return None
        return op(*args, **(kwargs or {}))


def probe_elements(
    elements: Sequence[Sequence[int]], flat: Any, dtypes: Sequence[torch.dtype], device: torch.device
) -> list[Any]:
    def ones() -> list[torch.Tensor]:
        return [torch.ones(element, dtype=dtype, device=device) for element, dtype in zip(elements, dtypes)]

    with OnStandIns():
        results = flat(ones(), ones())
    for x, element in zip(results, elements):
        if isinstance(x, torch.Tensor) and not fits(x.shape, element):
            raise ArgumentError(f"the combine returns shape {shown(x.shape)} for an element of shape {element}")
    return results


def probe_scalars(
    slice_shape: Sequence[int], flat: Any, dtypes: Sequence[torch.dtype], device: torch.device
) -> list[Any]:
    """What the combine returns for one element. Its one dim makes it promote as a tensor, not as a number."""
    with torch.inference_mode(False), set_forward_grad_enabled(False):  # each would change which ops are seen
        left, right = ([torch.ones(1, dtype=dtype, device=device) for dtype in dtypes] for _ in range(2))
        with _PointwiseOnly([*left, *right]):
            results = flat(left, right)
    for x in results:
        if isinstance(x, torch.Tensor) and not fits(x.shape, slice_shape or (1,)):
            raise ArgumentError(
                f"the combine returns shape {shown(x.shape)} for one element: a tensor that it captures must "
                f"broadcast to a slice, {shown(slice_shape)}"
            )
    return results


class _PointwiseOnly(TorchDispatchMode):
    """Backends run a combine on many elements at once, which is right only if it never looks across them."""

    def __init__(self, elements: Sequence[torch.Tensor]) -> None:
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
