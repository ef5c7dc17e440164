"""The exchange of totals, and what keeps the ranks' backward passes in step.

A rank that skipped a collective would hang the others, so the same tensors must get gradients on every rank, even on
one whose shard is empty or whose results depend on no other rank.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from tracekern.errors import UnsupportedError


class Gather(torch.autograd.Function):
    """Stacks each tensor over the group's ranks, in one collective each way whatever the dtypes.

    It uses plain `all_gather` and `all_reduce`: DTensor's own gather crashes on CUDA tensors under gloo.
    """

    @staticmethod
    def forward(ctx: Any, group: dist.ProcessGroup, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group, ranks = group, group.size()
        parts = [_bytes(x.clone(memory_format=torch.contiguous_format)) for x in tensors]
        sent = torch.cat(parts)
        received = sent.new_empty(ranks, len(sent))
        dist.all_gather(list(received), sent, group=group)
        results = tuple(x.new_empty(ranks, *x.shape) for x in tensors)
        for result, part in zip(results, received.split([len(x) for x in parts], 1)):
            _bytes(result).view(part.shape).copy_(part)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("a scan or reduction along a sharded dim has no second derivative")
        wanted = {i: x for i, x in enumerate(gradients) if ctx.needs_input_grad[1 + i]}
        dtype = reduce(torch.promote_types, (x.dtype for x in wanted.values()))
        sums = torch.cat([x.flatten().to(dtype) for x in wanted.values()])
        dist.all_reduce(sums, group=ctx.group)
        ours = {
            i: (part if x.is_complex() else part.real).view(x.shape)[ctx.group.rank()].to(x.dtype)
            for (i, x), part in zip(wanted.items(), sums.split([x.numel() for x in wanted.values()]))
        }
        return None, *map(ours.get, range(len(gradients)))


def _bytes(x: Tensor) -> Tensor:
    return x.as_strided([x.numel()], [1]).view(torch.uint8)


def from_local(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    """Contiguous. DTensor would infer strides from each rank's own shard, and then take other paths on other ranks."""
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(local.contiguous(), mesh, placements, shape=whole.shape, stride=whole.stride())


class ToLocal(torch.autograd.Function):
    """`to_local`, whose gradient looks alike on every rank. It is zeros where autograd would have none."""

    @staticmethod
    def forward(ctx: Any, x: DTensor, gradient_placements: Sequence[Placement]) -> Tensor:
        ctx.layout = x.device_mesh, gradient_placements, x.shape
        return x.to_local().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[DTensor, None]:
        return from_local(gradient, *ctx.layout), None


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.others = len(tensors) - count
        ctx.set_materialize_grads(False)
        return tensors[:count]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *gradients, *[None] * ctx.others


def after(others: Sequence[Tensor], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """`tensors`, such that a backward pass through one of them goes on through all `others`."""
    return _After.apply(len(tensors), *tensors, *others)
