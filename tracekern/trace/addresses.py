"""Ops that address a tensor's storage. A functional graph has none, and a write may change a tensor's strides there."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tracekern.errors import TraceError
from tracekern.torch_internals import view_base

_aten = torch.ops.aten
_RESTRIDING = (_aten.resize_, _aten.resize_as_, _aten.as_strided_)


def check_restriding(op: Any, x: torch.Tensor, args: Sequence[Any]) -> None:
    """Refuses to move `x` within its storage, as a functional graph has none."""
    if op.overloadpacket in (_aten.resize_, _aten.resize_as_):
        shape = args[1].shape if isinstance(args[1], torch.Tensor) else args[1]
        stays = (x.numel() == 0 and view_base(x) is x) or list(x.shape) == list(shape)
    elif op.overloadpacket is _aten.as_strided_:  # pooling uses it to choose the strides of dims of size 1
        same_strides = all(size == 1 or old == new for size, old, new in zip(x.shape, x.stride(), args[2]))
        stays = list(x.shape) == list(args[1]) and same_strides and all(at == x.storage_offset() for at in args[3:])
    else:
        return
    if not stays:
        raise TraceError(
            f"`{op.overloadpacket.__name__}` cannot be traced here: use `reshape`, a slice or `as_strided`"
        )


def restrides_nothing(node: fx.Node, values: Mapping[Any, Any]) -> bool:
    """Whether it is one that `check_restriding` let pass as a no-op. Functionalized, it would lose the offset."""
    return getattr(node.target, "overloadpacket", None) in _RESTRIDING and values[node.args[0]].numel() != 0


def addresses_storage(module: fx.GraphModule) -> bool:
    return any(getattr(node.target, "__name__", "").startswith("as_strided") for node in module.graph.nodes)


def _orders(x: torch.Tensor) -> tuple[list[int], list[int]]:
    """The permutation that puts the dims in memory's order, and its inverse."""
    order = sorted(range(x.ndim), key=x.stride, reverse=True)
    return order, [order.index(dim) for dim in range(x.ndim)]


def laid_out_as(model: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    order, inverse = _orders(model)
    return x.permute(order).contiguous().permute(inverse)


def scatter_by_address(
    x: torch.Tensor, new: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> torch.Tensor:
    """`as_strided_scatter` by index. torch's own has a wrong gradient, and needs `x` to lie as it did in the trace."""
    order, inverse = _orders(x)
    if not (ordered := x.permute(order)).is_contiguous() or x.storage_offset() != 0:
        raise TraceError("`as_strided_scatter` needs a tensor that fills its storage: `.clone()` it first")
    places = torch.arange(x.numel(), device=x.device).as_strided(shape, strides, offset)
    return ordered.reshape(-1).index_put((places,), new.to(x.dtype)).reshape(ordered.shape).permute(inverse)
