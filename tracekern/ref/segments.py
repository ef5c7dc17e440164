"""The last step of a segmented reduction, in plain torch ops."""

from collections.abc import Sequence

import torch

from tracekern.errors import BadIndexError
from tracekern.tensors import unwrapped
from tracekern.torch_internals import assert_on_device

BAD_IDS = "a segment id is outside [0, num_segments), or the ids decrease: if they are not sorted, pass sorted=False"


def segment_ends(
    states: Sequence[torch.Tensor], ids: torch.Tensor, fills: Sequence[torch.Tensor], mean: bool
) -> list[torch.Tensor]:
    """`fills`, with the state at each segment's last row in that segment's place. A mean's last state is its count."""
    count = len(fills[0])
    are_good = unwrapped((ids[:-1] <= ids[1:]).all() & (ids[0] >= 0) & (ids[-1].long() < count)).all()
    if not ids.is_cpu:
        assert_on_device(are_good, BAD_IDS)
    elif not are_good:
        raise BadIndexError(BAD_IDS)
    segments = torch.arange(count, device=ids.device)
    last = (torch.searchsorted(ids.long().contiguous(), segments, right=True) - 1).clamp(min=0)
    has_rows = (ids[last] == segments).reshape(count, *[1] * (fills[0].ndim - 1))
    totals = [x.index_select(0, last) for x in states]
    if mean:
        totals = [x / totals[-1] for x in totals[:-1]]
    return [torch.where(has_rows, x.to(fill.dtype), fill).contiguous() for x, fill in zip(totals, fills)]
