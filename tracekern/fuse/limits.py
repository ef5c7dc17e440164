"""Says whether fused work runs well as one kernel."""

from tracekern.facts import Facts, product
from tracekern.fuse.index import Axis
from tracekern.fuse.kernel import Kernel, Node

MOST_HELD_WHOLE = 2048  # elements across the folded axes that a block does not walk
MOST_HELD_BY_LOOPS = 16384  # a kernel with a loop of the user's walks no axis
MOST_IDLE_FACTOR = 4  # how much larger than its largest value an iteration space may be
SMALL_SPACE = 4096


def longest(axes: list[Axis], facts: Facts) -> Axis:
    return max(axes, key=lambda axis: facts.bucket(axis.size))


def obstacle(kernel: Kernel, facts: Facts) -> tuple[Node, str] | None:
    """A fold or a loop that should get a kernel of its own, and why."""
    if not kernel.folds:
        return None
    held = product(facts.bucket(axis.size) for axis in kernel.fold_axes)
    if kernel.has_loops:
        outermost = [node for node in kernel.nodes if (node.is_fold or node.op == "loop") and not node.loops]
        if held > MOST_HELD_BY_LOOPS and len(outermost) > 1:
            return outermost[0], "a kernel with a loop holds each folded axis whole, and these are too long"
        return None
    last = kernel.folds[-1]
    if held > MOST_HELD_WHOLE * facts.bucket(longest(kernel.fold_axes, facts).size):
        fold = next(fold for fold in reversed(kernel.folds) if fold.detail.axis is not last.detail.axis)
        return fold, "what follows scans or reduces another long axis"
    space = product(axis.size for axis in kernel.axes)
    spans = dict.fromkeys(node.span for node in kernel.nodes)
    if facts.at_least(SMALL_SPACE, space) or any(
        facts.at_least(MOST_IDLE_FACTOR, product(axis.size for axis in kernel.axes if axis not in span))
        for span in spans
    ):
        return None
    apart = [fold for fold in kernel.folds if not fold.span >= last.span]
    return (apart or [last])[-1], "every block would compute it again"
