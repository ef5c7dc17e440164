"""The torch ops that carry a scan or reduction through tracing.

A combine is traced in line, on `element`s, and `open_fold` names its inputs and outputs. That way it is
functionalized with everything else, and what it computes from captured values alone stays outside it.
`passes.outline_combines` then moves it to a module of its own, and leaves a `fold`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import fx


@dataclass(frozen=True, eq=False)
class Fold:
    """A scan or reduction over leaves of one shape, along a dim that is not empty."""

    combine: fx.GraphModule  # takes left leaves, right leaves, captured tensors, then captured numbers
    name: str
    identity: int | None
    rank: int | None  # how many dims come before the elements', unless all elements are scalars
    dim: int
    reduces: bool
    reverse: bool
    exclusive: bool  # the first position is undefined


# An op's arguments cannot be Python objects, so `fold` takes a key. The module that calls it owns the Fold.
FOLDS: WeakValueDictionary[int, Fold] = WeakValueDictionary()

LIBRARY = torch.library.Library("tracekern", "FRAGMENT")
LIBRARY.define("element(Tensor leaf, int? rank) -> Tensor")
LIBRARY.define(
    "open_fold(Tensor[] leaves, Tensor[] elements, Tensor[] combined, str name, int? identity, int? rank, int dim, "
    "bool reduces, bool reverse, bool exclusive) -> Tensor[]"
)
LIBRARY.define("fold(Tensor[] leaves, Tensor[] captured, Scalar[] numbers, int key) -> Tensor[]")
LIBRARY.define("segment_ends(Tensor[] states, Tensor ids, Tensor[] fills, bool mean) -> Tensor[]")
ELEMENT = torch.ops.tracekern.element.default
OPEN_FOLD = torch.ops.tracekern.open_fold.default
FOLD = torch.ops.tracekern.fold.default
SEGMENT_ENDS = torch.ops.tracekern.segment_ends.default  # of a scan that restarts with each id: see `ref.segments`


@torch.library.register_fake(ELEMENT, lib=LIBRARY)
def _element(leaf: torch.Tensor, rank: int | None) -> torch.Tensor:
    return leaf.new_empty([1] if rank is None else leaf.shape[rank:])


@torch.library.register_fake(OPEN_FOLD, lib=LIBRARY)
def _open_fold(leaves: Sequence[torch.Tensor], *others: Any) -> list[torch.Tensor]:
    *_, dim, reduces, _, _ = others
    return [x.new_empty([size for d, size in enumerate(x.shape) if not (reduces and d == dim)]) for x in leaves]


@torch.library.register_fake(SEGMENT_ENDS, lib=LIBRARY)
def _segment_ends(states: Any, ids: torch.Tensor, fills: Sequence[torch.Tensor], mean: bool) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for x in fills]


def _refuse_backward(context: Any, *gradients: Any) -> None:
    raise NotImplementedError("a gradient through a scan cannot be taken inside `jit`: take it outside")


# With these, a traced result requires a gradient exactly when the real one would.
for _op in (ELEMENT, OPEN_FOLD, SEGMENT_ENDS):
    torch.library.register_autograd(_op, _refuse_backward, lib=LIBRARY)
