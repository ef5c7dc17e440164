"""Finds an iteration space in which one kernel can compute a variable, and says when there is none."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import sympy

from tracekern.facts import product
from tracekern.fuse import index
from tracekern.fuse.index import Axis, Index, Point, replaced
from tracekern.fuse.kernel import SCATTERS, Buffer, Kernel, Node
from tracekern.fuse.limits import obstacle
from tracekern.fuse.pull import Context, Cut, Puller
from tracekern.fuse.stages import operands_of
from tracekern.graph import Eqn, Var
from tracekern.graph.ops import OPS

MOST_ANCHORS = 8
MOST_UNROLLED = 128

type Path = tuple[tuple[Var, Eqn], ...]  # each equation with the operand that the path enters it by


@dataclass(frozen=True)
class Space:
    """Runs over `anchor` by `point`, and carries each element along `path` to its place in the result."""

    anchor: Var
    point: Point
    path: Path = ()
    may_pick: bool = False


class StoreFinder:
    """Its methods raise `Cut` if something has to be stored first."""

    def __init__(
        self, context: Context, buffer_of: Callable[[Var], Buffer | None], buffer: Buffer, folds: dict[Hashable, Node]
    ) -> None:
        self._puller = partial(Puller, context, buffer_of, folds=folds)
        self._context, self._facts, self._buffer_of = context, context.facts, buffer_of
        self._buffer, self._strides = buffer, buffer.strides
        self._folded: list[Axis] = []

    def store(self, var: Var) -> Kernel:
        eqn = self._context.producers.get(var)
        if self._facts.equal(product(var.shape), 0) or (eqn and eqn.primitive == "blank"):
            return Kernel(())
        if eqn and eqn.primitive == "as_complex" and self._buffer_of(var) is None:
            var, self._strides = operands_of(eqn)[0], index.real_strides(self._strides)
        return self._first(eqn, (partial(self._unrolled, space) for space in self._spaces(var)))

    def scatter(self, eqn: Eqn) -> Kernel:
        updates = operands_of(eqn)[-1]
        if self._facts.equal(product(updates.shape), 0):
            return Kernel(())
        point = self._context.axes.point(updates)
        return self._first(eqn, (partial(self._scatter, eqn, point, may_pick) for may_pick in (False, True)))

    def _first(self, root: Eqn | None, attempts: Iterable[Callable[[], Kernel]]) -> Kernel:
        cuts = []
        for attempt in attempts:
            try:
                kernel = attempt()
            except Cut as cut:
                cuts.append(cut)
                continue
            found = obstacle(kernel, self._facts)
            # A fold of a broadcast repeats itself even in a kernel of its own.
            if found is None or root in (fold := self._context.origins[found[0]], eqn := self._context.ending(fold)):
                return kernel
            self._folded += kernel.fold_axes
            cuts.append(Cut(eqn.outputs, found[1], eqn.location))
        raise cuts[0]

    def _spaces(self, var: Var) -> Iterator[Space]:
        own, blocked = (self._context.axes.point(var, in_blocks) for in_blocks in (False, True))
        if blocked != own:
            yield Space(var, blocked)
        for space in itertools.islice(self._anchored(var, tiled_only=True), MOST_ANCHORS):
            yield from (space, replace(space, may_pick=True))
        for space in itertools.islice(self._anchored(var), 1):
            # A value flattened for a matmul keeps its axes, and so can share a kernel with what it is made from.
            if space.path[0][1].primitive == "reshape" and len(space.path) == 1 and len(space.point) > len(own):
                yield space
        yield Space(var, own)
        yield from itertools.islice(self._anchored(var), MOST_ANCHORS)
        yield from self._merged(var, own)
        yield Space(var, own, may_pick=True)

    def _anchored(self, result: Var, tiled_only: bool = False) -> Iterator[Space]:
        """Spaces of views' operands, from which every element of the result follows one for one."""
        queue: list[tuple[Var, Path]] = [(result, ())]
        seen = set()
        for var, path in queue:
            if var in seen or self._buffer_of(var) is not None:
                continue
            seen.add(var)
            if (
                path
                and path[0][1].primitive in ("reshape", "slice")
                and (not tiled_only or "tiled" in path[0][1].params)
            ):
                yield Space(var, self._context.axes.point(var), path)
            eqn = self._context.producers[var]
            operands = operands_of(eqn)
            if eqn.primitive == "broadcast":
                operands = [each for each in operands if self._facts.equal(product(each.shape), product(var.shape))]
            elif eqn.primitive not in (*OPS, "reshape", "slice") or "overhangs" in eqn.params:
                continue
            queue += [(operand, ((operand, eqn), *path)) for operand in operands]

    def _merged(self, var: Var, own: Point) -> Iterator[Space]:
        """Spaces in which one reduced axis runs over several dims, as in `x - x.mean((1, 2), keepdim=True)`."""
        for axis in dict.fromkeys(self._folded):
            for first, end in itertools.combinations(range(len(var.shape) + 1), 2):
                is_free = axis not in index.axes_of((*own[:first], *own[end:]))
                if end - first > 1 and is_free and self._facts.equal(product(var.shape[first:end]), axis.size):
                    merged = index.unflatten(Index.of(axis), var.shape[first:end], self._facts)
                    yield Space(var, (*own[:first], *merged, *own[end:]))

    def _unrolled(self, space: Space) -> Kernel:
        """A short axis that only chooses among stacked pieces becomes one store for each."""
        puller = partial(self._puller, space.may_pick)
        kernel = Kernel((self._store(puller(), space, space.point),))
        choosing = {each.axes for node in kernel.nodes if node.op == "holds" for each in node.indices}
        short = [
            axis for axis in kernel.axes if axis.size.is_Integer and {axis} in choosing and axis not in kernel.fold_axes
        ]
        if not short or product(axis.size for axis in short) > MOST_UNROLLED:
            return kernel
        stores = []
        for positions in itertools.product(*(range(axis.size) for axis in short)):
            fixed = {axis: Index(offset=position) for axis, position in zip(short, positions)}
            point = tuple(each.substitute(fixed, lambda node: node) for each in space.point)
            stores.append(self._store(puller(), space, point))
        return Kernel(tuple(stores))

    def _store(self, puller: Puller, space: Space, point: Point) -> Node:
        value, conditions = puller.pull(space.anchor, point), [*index.inside(point, space.anchor.shape, self._facts)]
        for operand, eqn in space.path:
            result, params = eqn.outputs[0], eqn.params
            if eqn.primitive == "reshape":
                point = index.reshape(point, operand.shape, result.shape, self._facts)
            elif eqn.primitive == "broadcast":
                placed = dict(zip(params["dims"], point))
                point = tuple(placed.get(dim, Index()) for dim in range(len(result.shape)))
            elif eqn.primitive == "slice":
                dim, step = params["dim"], sympy.sympify(params["step"])
                sign = 1 if self._facts.at_least(step, 0) else -1
                distance = (point[dim] - params["start"]) * sign
                at, between = index.divide(distance, step * sign, self._facts)
                conditions += [distance, -between, at.mirrored(result.shape[dim])]
                point = replaced(point, dim, Index() if self._facts.equal(result.shape[dim], 1) else at)
            else:
                operands = [value if atom is operand else puller.pull(atom, point) for atom in eqn.inputs]
                value = puller.make(eqn.primitive, result.dtype, operands)
        indices = (index.flatten(point, self._strides, self._facts), *index.undecided(conditions, self._facts))
        return puller.make("store", value.dtype, [value], indices, self._buffer)

    def _scatter(self, eqn: Eqn, point: Point, may_pick: bool) -> Kernel:
        puller, shape = self._puller(may_pick), self._buffer.shape
        value, mask, *positions = (puller.pull(atom, point) for atom in eqn.inputs[1:])
        masks = [] if mask.op == "constant" and mask.detail is True else [mask]
        target, checks = puller.looked_up(eqn, shape, point, positions, (), masks)
        value = puller.make("after", value.dtype, [value, *checks])
        offset = index.flatten(target, self._strides, self._facts)
        # An update counts once for each position, also along an axis on which nothing about it depends.
        idle = [each for each in point if not each.axes <= value.axes | mask.axes | offset.axes]
        has_room = index.undecided([Index(offset=product(shape) - 1)], self._facts)
        op = SCATTERS[eqn.params["mode"]]
        return Kernel((puller.make(op, value.dtype, [value, *masks], (offset, *idle, *has_room), self._buffer),))
