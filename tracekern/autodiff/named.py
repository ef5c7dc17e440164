"""Stand-ins for the ops whose own gradients divide, branch on values, or scatter. Each has its op's values and ties."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tracekern.autodiff.folds import fold
from tracekern.autodiff.steps import restarting
from tracekern.graph.ops import accumulator
from tracekern.tensors import is_continuous
from tracekern.trace.primitives import Fold

_aten = torch.ops.aten


def _by(op: Callable[..., Tensor], dim: int, identity: int | None = None, reduces: bool = False) -> Fold:
    return Fold(lambda left, right: [op(left, right)], op.__name__, identity, None, dim, reduces, False, False)


def _is_plain(x: Tensor) -> bool:
    return is_continuous(x) and x.ndim > 0 and all(size > 0 for size in x.shape)


def _folded(how: Fold, x: Tensor) -> Tensor:
    return fold(how, [x.to(accumulator(x.dtype))])[0].to(x.dtype)


def _positions(x: Tensor, dim: int) -> Tensor:
    return torch.arange(x.shape[dim], device=x.device)[(slice(None),) + (None,) * (x.ndim - 1 - dim % x.ndim)]


def cumprod(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    if not _is_plain(cast := x.to(dtype or x.dtype)):
        return _aten.cumprod(x, dim, dtype=dtype)
    return _folded(_by(torch.mul, dim % x.ndim, identity=1), cast)


def prod(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    if dim is None:
        return prod(x.reshape(math.prod(x.shape)), 0, dtype=dtype)
    if not _is_plain(cast := x.to(dtype or x.dtype)):
        return _aten.prod(x, dim, keepdim, dtype=dtype)
    result = _folded(_by(torch.mul, dim % x.ndim, reduces=True), cast)
    return result.unsqueeze(dim % x.ndim) if keepdim else result


def _add_scaled(peak0: Tensor, total0: Tensor, peak1: Tensor, total1: Tensor) -> list[Tensor]:
    peak0, peak1 = peak0.detach(), peak1.detach()
    ratio, rises = (-(peak0 - peak1).abs()).exp().masked_fill(peak0 == peak1, 1), peak0 < peak1
    return [peak0.maximum(peak1), total0.where(rises, total1) * ratio + total1.where(rises, total0)]


def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """As `exp(peak) * total`. The derivatives of `logaddexp` are each just under 1, and their long products drift."""
    if not _is_plain(x) or x.is_complex():
        return _aten.logcumsumexp(x, dim)
    wide = x.to(accumulator(x.dtype))
    leaves = [wide.detach(), (wide - wide.detach()).masked_fill(wide.isinf(), 0).exp()]
    peak, total = fold(replace(_by(torch.logaddexp, dim % x.ndim), combine=_add_scaled), leaves)
    return (peak.detach() + total.log()).to(x.dtype)


def _left(left: Tensor, right: Tensor) -> Tensor:
    return left


def running_extreme(op: Any, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Each record holds until the next one."""
    if not _is_plain(x):
        return op(x, dim)
    indices = op(x.detach(), dim)[1]
    leaves = [x.to(accumulator(x.dtype)), indices == _positions(x, dim)]
    return fold(restarting(_by(_left, dim % x.ndim), 1), leaves)[0].to(x.dtype), indices


def _extreme(op: Any, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    if not _is_plain(x):
        return op(x, dim, keepdim)
    indices = op(x.detach(), dim, True)[1]
    values = x.masked_fill(indices != _positions(x, dim), 0).sum(dim, keepdim)
    return values, indices if keepdim else indices.squeeze(dim)


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    return torch.where(torch.zeros_like(x, dtype=torch.bool).index_fill(dim, index, True), value.to(x.dtype), x)


def _spread(new: Tensor, dim: int, mask: Tensor) -> Tensor:
    """`new` with the mask's dims in place of `dim`, and its slices in order where the mask is true."""
    if (count := new.shape[dim]) <= 1:
        return new.sum(dim, keepdim=True).unflatten(dim, (1,) * mask.ndim)
    positions = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    positions = torch.where(mask.sum() == count, positions, count)  # a wrong count must still raise
    return new.index_select(dim, positions).unflatten(dim, mask.shape)


def _index_put(x: Tensor, indices: Any, new: Tensor, accumulate: bool = False) -> Tensor:
    """For `x[mask] = new`, torch's rule takes the selected gradients out, whose count depends on the mask."""
    masks = [index for index in indices if index is not None]
    if len(masks) != 1 or masks[0].dtype != torch.bool:
        return _aten.index_put(x, indices, new, accumulate)
    covered = next(dim for dim, index in enumerate(indices) if index is not None) + masks[0].ndim
    if (rows := new.ndim - 1 - (x.ndim - covered)) >= 0:
        new = _spread(new, rows, masks[0])
    return torch.where(masks[0][(..., *[None] * (x.ndim - covered))], x + new if accumulate else new, x)


def _rms_norm(x: Tensor, shape: Any, weight: Tensor | None, eps: Any) -> tuple[Tensor, Tensor]:
    """The trace holds garbage for the sizes in `shape`."""
    wide = x.to(accumulator(x.dtype))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    scale = (wide.square().mean(tuple(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (wide * scale if weight is None else wide * scale * weight).to(x.dtype), scale


def _lstm_layer(x: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    """The CPU's own backward reads a workspace, whose size no trace knows."""
    w_x, w_h, b_x, b_h, h, c, reverse, _, _, _, _, has_biases, *_ = arguments
    gates, states, step = F.linear(x, w_x, b_x + b_h if has_biases else None), [], -1 if reverse else 1
    for row in gates.unbind()[::step]:
        write, keep, new, read = (row + F.linear(h, w_h)).chunk(4, -1)
        c = keep.sigmoid() * c + write.sigmoid() * new.tanh()
        states.append(h := read.sigmoid() * c.tanh())
    return torch.stack(states[::step]).flatten(1, -2), h, c, None


STAND_INS: dict[Any, Callable[..., Any]] = {
    _aten.cumprod.default: cumprod,
    _aten.prod.default: prod,
    _aten.prod.dim_int: prod,
    _aten.logcumsumexp.default: logcumsumexp,
    **{op: partial(running_extreme, op) for op in (_aten.cummax.default, _aten.cummin.default)},
    **{op: partial(_extreme, op) for op in (_aten.max.dim, _aten.min.dim)},
    _aten.index_fill.int_Tensor: _index_fill,
    _aten.index_put.default: _index_put,
    _aten._fused_rms_norm.default: _rms_norm,
    _aten.mkldnn_rnn_layer.default: _lstm_layer,
}


def _as_named_tuple(name: str, x: Tensor, dim: int) -> Any:
    return getattr(torch.return_types, name)(running_extreme(getattr(_aten, name).default, x, dim))


_BY_NAME: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (cumprod, prod, logcumsumexp)},
    **{name: partial(_as_named_tuple, name) for name in ("cummax", "cummin")},
}
# A transform inside `jit` differentiates the user's own calls, before they are ops of a trace.
UNDER_TRANSFORMS = {getattr(owner, name): stand_in for name, stand_in in _BY_NAME.items() for owner in (torch, Tensor)}
UNDER_TRANSFORMS[F.rms_norm] = lambda x, shape, weight=None, eps=None: _rms_norm(x, shape, weight, eps)[0]
