"""The torch ops that carry a scan or reduction through tracing.

A combine is traced in line, on `element`s, and `open_fold` names its inputs and outputs. That way it is
functionalized with everything else, and what it computes from captured values alone stays outside it.
`passes.outline_combines` then moves it to a module of its own, and leaves a `fold`.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch

from tracekern.probes import OnStandIns


@dataclass(frozen=True, eq=False)
class Fold:
    """A scan or reduction over leaves of one shape, along a dim that is not empty."""

    combine: Any  # in a trace, a module that takes left leaves, right leaves, captured tensors, then captured numbers
    name: str
    identity: int | None
    rank: int | None  # how many dims come before the elements', unless all elements are scalars
    dim: int
    reduces: bool
    reverse: bool
    exclusive: bool  # the first position is undefined
    segmented: bool = False  # the last leaf is true where the combine returns its right side
    # With any of these, it is the vjp of the fold that has one fewer. The first half of its leaves are that fold's, and
    # the rest are its cotangents, of which the bits of the last entry say which count. Its results are padded to match.
    pulls: Sequence[int] = ()
    origin: int | None = None  # in a trace, a number that it shares only with its replays, which have the same states


# An op's arguments cannot be Python objects, so `fold` takes a key. The module that calls it owns the Fold.
FOLDS: WeakValueDictionary[int, Fold] = WeakValueDictionary()
_ORIGINS = count(1)

LIBRARY = torch.library.Library("tracekern", "FRAGMENT")
LIBRARY.define("element(Tensor leaf, int? rank) -> Tensor")
LIBRARY.define(
    "open_fold(Tensor[] leaves, Tensor[] elements, Tensor[] combined, str name, int? identity, int? rank, int dim, "
    "bool reduces, bool reverse, bool exclusive, bool segmented, int[] pulls, int origin) -> Tensor[]"
)
LIBRARY.define("fold(Tensor[] leaves, Tensor[] captured, Scalar[] numbers, int key) -> Tensor[]")
LIBRARY.define("fold_vjp(Tensor[] leaves, Tensor[] captured, Scalar[] numbers, int key) -> Tensor[]")
LIBRARY.define("segment_ends(Tensor[] states, Tensor ids, Tensor[] fills, bool mean) -> Tensor[]")
ELEMENT = torch.ops.tracekern.element.default
OPEN_FOLD = torch.ops.tracekern.open_fold.default
FOLD = torch.ops.tracekern.fold.default
FOLD_VJP = torch.ops.tracekern.fold_vjp.default  # of a fold with `pulls`, which always runs in PyTorch
SEGMENT_ENDS = torch.ops.tracekern.segment_ends.default  # of a scan that restarts with each id: see `ref.segments`


def record_fold(how: Fold, leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Adds a fold to the trace. Its combine is a function of the left leaves and the right ones."""
    elements = [ELEMENT(x, how.rank) for x in [*leaves[: len(leaves) >> len(how.pulls)]] * 2]
    with nullcontext() if how.rank is None else OnStandIns():
        combined = how.combine(*[x.clone() for x in elements])  # it may work in place
    options = how.name, how.identity, how.rank, how.dim, how.reduces, how.reverse, how.exclusive, how.segmented
    return OPEN_FOLD(list(leaves), elements, list(combined), *options, list(how.pulls), how.origin or next(_ORIGINS))


@torch.library.register_fake(ELEMENT, lib=LIBRARY)
def _element(leaf: torch.Tensor, rank: int | None) -> torch.Tensor:
    return leaf.new_empty([1] if rank is None else leaf.shape[rank:])


@torch.library.register_fake(OPEN_FOLD, lib=LIBRARY)
def _open_fold(leaves: Sequence[torch.Tensor], *others: Any) -> list[torch.Tensor]:
    *_, dim, reduces, _, _, _, _, _ = others
    return [x.new_empty([size for d, size in enumerate(x.shape) if not (reduces and d == dim)]) for x in leaves]


@torch.library.register_fake(SEGMENT_ENDS, lib=LIBRARY)
def _segment_ends(states: Any, ids: torch.Tensor, fills: Sequence[torch.Tensor], mean: bool) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for x in fills]


def _refuse_backward(context: Any, *gradients: Any) -> None:
    raise NotImplementedError("inside `jit`, only torch.func can take a gradient through a scan: use `torch.func.grad`")


# With these, a traced result requires a gradient exactly when the real one would.
for _op in (ELEMENT, OPEN_FOLD, SEGMENT_ENDS):
    torch.library.register_autograd(_op, _refuse_backward, lib=LIBRARY)
