"""Finds an iteration space in which one kernel can compute a variable, and says when there is none."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeAlias

from tracekern.facts import Facts, product
from tracekern.fuse import index
from tracekern.fuse.index import Axis, Index, Point, replaced
from tracekern.fuse.kernel import Buffer, Kernel, Node
from tracekern.fuse.pull import Context, Cut, Puller
from tracekern.graph import Eqn, Var
from tracekern.graph.ops import OPS

MOST_HELD_WHOLE = 2048  # elements across the folded axes that a block does not walk
MOST_IDLE_FACTOR = 4  # how much larger than its largest value an iteration space may be
SMALL_SPACE = 4096
MOST_ANCHORS = 8

Path: TypeAlias = tuple[tuple[Var, Eqn], ...]  # each equation with the operand that the path enters it by


def longest(axes: list[Axis], facts: Facts) -> Axis:
    return max(axes, key=lambda axis: facts.bucket(axis.size))


def obstacle(kernel: Kernel, facts: Facts) -> tuple[Node, str] | None:
    """A fold that keeps `kernel` from running well as one, and why."""
    if not kernel.folds:
        return None
    last = kernel.folds[-1]
    walked = longest(kernel.fold_axes, facts)
    if product(facts.bucket(axis.size) for axis in kernel.fold_axes if axis is not walked) > MOST_HELD_WHOLE:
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


class StoreFinder:
    def __init__(self, context: Context, buffer_of: Callable[[Var], Buffer | None], var: Var, buffer: Buffer) -> None:
        self._context, self._facts, self._buffer_of = context, context.facts, buffer_of
        self._var, self._buffer = var, buffer
        self._folded: list[Axis] = []

    def find(self) -> Node:
        """The store of the whole variable. Raises `Cut` if something before it has to be stored first."""
        own = self._context.axes.point(self._var)
        try:
            return self._store(self._var, own)
        except Cut as cut:
            attempts = [
                *((anchor, self._context.axes.point(anchor), path, False) for anchor, path in self._anchors()),
                *((self._var, point, (), False) for point in self._merged_points(own)),
                (self._var, own, (), True),
            ]
            for attempt in attempts:
                try:
                    return self._store(*attempt)
                except Cut:
                    continue
            raise cut

    def _anchors(self) -> list[tuple[Var, Path]]:
        """Operands of views, from which every element of the variable follows one for one."""

        def search() -> Iterator[tuple[Var, Path]]:
            queue: list[tuple[Var, Path]] = [(self._var, ())]
            seen = set()
            for var, path in queue:
                if var in seen or self._buffer_of(var) is not None:
                    continue
                seen.add(var)
                if path and path[0][1].primitive in ("reshape", "slice"):
                    yield var, path
                eqn = self._context.producers[var]
                operands = [atom for atom in eqn.inputs if isinstance(atom, Var)]
                if eqn.primitive == "broadcast":
                    operands = [each for each in operands if self._facts.equal(product(each.shape), product(var.shape))]
                elif eqn.primitive not in (*OPS, "reshape", "slice"):
                    continue
                queue += [(operand, ((operand, eqn), *path)) for operand in operands]

        return list(islice(search(), MOST_ANCHORS))

    def _merged_points(self, own: Point) -> Iterator[Point]:
        """Points in which one reduced axis runs over several dims, as in `x - x.mean((1, 2), keepdim=True)`."""
        shape = self._var.shape
        for axis in dict.fromkeys(self._folded):
            for first in range(len(shape)):
                for end in range(first + 2, len(shape) + 1):
                    rest = (*own[:first], *own[end:])
                    is_free = not any(axis in each.axes for each in rest)
                    if is_free and self._facts.equal(product(shape[first:end]), axis.size):
                        yield (
                            *own[:first],
                            *index.unflatten(Index.of(axis), shape[first:end], self._facts),
                            *own[end:],
                        )

    def _store(self, anchor: Var, point: Point, path: Path = (), may_pick: bool = False) -> Node:
        """Runs over `anchor`, and carries each element forward along `path` to its place in the variable."""
        puller = Puller(self._context, self._buffer_of, may_pick)
        value, conditions = puller.pull(anchor, point), list[Index]()
        for operand, eqn in path:
            result, params = eqn.outputs[0], eqn.params
            if eqn.primitive == "reshape":
                point = index.reshape(point, operand.shape, result.shape, self._facts)
            elif eqn.primitive == "broadcast":
                placed = dict(zip(params["dims"], point))
                point = tuple(placed.get(dim, Index()) for dim in range(len(result.shape)))
            elif eqn.primitive == "slice":
                dim, step = params["dim"], params["step"]
                distance = (point[dim] - params["start"]) * (1 if self._facts.at_least(step, 0) else -1)
                at, between = index.divide(distance, abs(step), self._facts)
                conditions += [distance, -between, at.mirrored(result.shape[dim])]
                point = replaced(point, dim, Index() if self._facts.equal(result.shape[dim], 1) else at)
            else:
                operands = [value if atom is operand else puller.pull(atom, point) for atom in eqn.inputs]
                value = puller.make(eqn.primitive, result.dtype, operands)
        indices = (index.flatten(point, self._buffer.strides, self._facts), *index.undecided(conditions, self._facts))
        store = puller.make("store", value.dtype, [value], indices, self._buffer)
        kernel = Kernel((store,))
        if (found := obstacle(kernel, self._facts)) is not None:
            self._folded += kernel.fold_axes
            raise Cut(self._context.origins[found[0]], found[1])
        return store
