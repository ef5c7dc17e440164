"""The last step of a segmented reduction, for autograd and torch.func. Its gradient is a gather by the ids."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracekern.autodiff.folds import batch_at
from tracekern.autodiff.products import dense, jvp, primals, sparse
from tracekern.torch_internals import set_forward_grad_enabled
from tracekern.trace.primitives import SEGMENT_ENDS


def segment_ends(states: Sequence[Tensor], ids: Tensor, fills: Sequence[Tensor], mean: bool) -> list[Tensor]:
    return list(_Ends.apply(mean, torch.is_grad_enabled(), len(states), ids, *states, *fills))


def _as_column(x: Tensor, like: Tensor) -> Tensor:
    return x[(slice(None),) + (None,) * (like.ndim - 1)]


class _Ends(torch.autograd.Function):
    @staticmethod
    def forward(mean: bool, grad_enabled: bool, count: int, ids: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        with torch.set_grad_enabled(grad_enabled), set_forward_grad_enabled(True):
            return tuple(SEGMENT_ENDS(list(tensors[:count]), ids, list(tensors[count:]), mean))

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        context.mean, _, context.count, *tensors = inputs
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors)
        context.save_for_forward(*tensors)

    @staticmethod
    def backward(context: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (ids, *tensors), count, needed = context.saved_tensors, context.count, context.needs_input_grad[4:]
        ends, found = ids != torch.constant_pad_nd(ids, (0, 1), -1)[1:], {}
        for n, cotangent in sparse(cotangents).items():
            if needed[n]:
                rows = cotangent.to(tensors[n].dtype).index_select(0, ids)
                found[n] = torch.where(_as_column(ends, rows), rows / tensors[count - 1] if context.mean else rows, 0)
            if needed[count + n]:
                has_rows = ends.new_zeros(cotangent.shape[0]).index_fill(0, ids.long(), True)
                found[count + n] = torch.where(_as_column(has_rows, cotangent), 0, cotangent)
        return None, None, None, None, *dense(found, len(tensors))

    @staticmethod
    def jvp(context: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (ids, *tensors), count = primals(context), context.count

        def function(*tensors: Tensor) -> list[Tensor]:
            return segment_ends(tensors[:count], ids, tensors[count:], context.mean)

        return dense(jvp(function, tensors, sparse(tangents[4:])), len(tensors) - count)

    @staticmethod
    def vmap(info: Any, dims: Any, mean: bool, grad_enabled: bool, count: int, ids: Tensor, *tensors: Tensor) -> Any:
        size, position = info.batch_size, int(dims[3] is None)
        batched = [batch_at(position, x, dim, size) for x, dim in zip(tensors, dims[4:])]
        if dims[3] is None:
            results = segment_ends(batched[:count], ids, batched[count:], mean)
            return tuple(results), (1,) * len(results)
        # Each example gets segments of its own. An id that is out of range must stay so.
        ids, segments = ids.movedim(dims[3], 0), batched[count].shape[1]
        offsets = torch.arange(size, device=ids.device)[:, None] * segments
        ids = torch.where((ids >= 0) & (ids < segments), ids + offsets, -1)
        rows = [x.flatten(0, 1) for x in batched]
        results = segment_ends(rows[:count], ids.flatten(), rows[count:], mean)
        return tuple(x.unflatten(0, (size, segments)) for x in results), (0,) * len(results)
