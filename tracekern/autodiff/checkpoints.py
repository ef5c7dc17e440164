"""Decides which states a forward saves: those that spare its backward a pass, and are no larger than the inputs."""

from collections.abc import Callable, Container, Iterator, Sequence
from math import prod

from torch import Tensor

from tracekern.facts import Facts, product
from tracekern.fuse.checkpoints import Kept, Leaf, WholeScan, resumed, savable
from tracekern.fuse.kernel import Checkpoints
from tracekern.lowered import Lowered
from tracekern.schedule.checkpoints import stretched, tile_along
from tracekern.schedule.passes import passes

_STRETCHES = (1, 2)  # how many of the backward's usual tiles a period may span


def worth_keeping(
    forward: tuple[Lowered, Facts], backward: Callable[[], tuple[Lowered, Facts] | None], inputs: Sequence[Tensor]
) -> tuple[Kept, ...]:
    """It asks for the backward only if the forward has something to offer."""
    lowered, facts = forward
    large = (launch.kernel for launch in lowered.kernels if not launch.plan.is_small)
    offered = {leaf: scan for kernel in large for leaf, scan in savable(kernel, facts).items()}
    if not offered or (planned := backward()) is None:
        return ()
    room = sum(map(_bytes, inputs))
    for stretch in _STRETCHES:
        # Where two kernels want a leaf, the shorter period serves both.
        periods = dict(sorted(_wanted(*planned, offered, stretch), key=lambda each: -each.period))
        kept = tuple(Kept(*each) for each in periods.items())
        buffers = (offered[each.leaf].buffer(0, each) for each in kept)
        if facts.at_least(room, sum(product(x.shape) * x.dtype.itemsize for x in buffers)):
            return kept
    return ()


def _wanted(backward: Lowered, facts: Facts, offered: Container[Leaf], stretch: int) -> Iterator[Kept]:
    """A kernel wants a checkpoint for each of the tiles that it would have if it could start anywhere."""
    used: list[tuple[WholeScan, Leaf]] = []

    def anywhere(scan: WholeScan, leaf: Leaf) -> Checkpoints:
        used.append((scan, leaf))
        return scan.buffer(0, Kept(leaf, 1))

    for launch in backward.kernels:
        axis = launch.plan.walked
        if axis is None or launch.plan.kind == "persistent":
            continue
        used.clear()
        kernel = resumed(launch.kernel, offered, anywhere, facts)
        before, after = (len(passes(each, axis, scans_are_immediate=True)) for each in (launch.kernel, kernel))
        context = kernel, facts, backward.limits, launch.schedule
        tile = after < before and tile_along(stretched(*context, 1), axis)
        if period := tile and tile_along(stretched(*context, tile * stretch), axis):
            for scan, leaf in used:
                if scan.node.detail.axis is axis and facts.at_least(scan.length, period + 1):
                    yield Kept(leaf, period)


def _bytes(x: Tensor) -> int:
    return x.itemsize * prod(size for size, stride in zip(x.shape, x.stride()) if stride)
