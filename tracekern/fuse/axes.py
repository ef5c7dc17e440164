"""Gives one axis to all the dims that a graph walks together, so that separate results can share a kernel."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from tracekern.facts import Facts, product
from tracekern.fuse.index import Axis, Index, Point, reshape_groups
from tracekern.graph import Atom, Eqn, Var

type Dim = tuple[Var, int]


@dataclass(frozen=True)
class Blocking:
    """`blocked` is `whole` with one dim split in two, and perhaps padded at its end."""

    whole: Var
    blocked: Var
    dim: int


def _linked_dims(eqn: Eqn, operand: Var, facts: Facts) -> Iterator[tuple[int, int]]:
    """Pairs of a dim of the operand and the dim of the result that runs with it."""
    result, dims = eqn.outputs[0], range(len(operand.shape))
    match eqn.primitive:
        case "broadcast":
            yield from enumerate(eqn.params["dims"])
        case "gather" if operand is eqn.inputs[0]:
            yield from ((dim, to) for dim, to in enumerate(eqn.params["dims"]) if to is not None)
        case "reshape":
            if not facts.equal(product(result.shape), 0):
                groups = reshape_groups(operand.shape, result.shape, facts)
                yield from ((before[0], after[0]) for before, after in groups if len(before) == len(after) == 1)
        case "reduce":
            yield from zip((dim for dim in dims if dim != eqn.params["dim"]), dims)
        case _:
            yield from zip(dims, range(len(result.shape)))


class Axes:
    def __init__(self, eqns: Iterable[Eqn], facts: Facts, blockings: Iterable[Blocking] = ()) -> None:
        self._facts = facts
        self._parent: dict[Dim, Dim] = {}
        self._axes: dict[tuple[Dim, int], Axis] = {}
        for eqn in eqns:
            if eqn.primitive == "loop":
                body = eqn.params["body"]
                pairs = (*zip(eqn.inputs, body.inputs[1:]), *zip(eqn.outputs, body.inputs[1:]))
                for outer, inner in (*pairs, *zip(eqn.outputs, body.outputs)):
                    self._join_all(outer, inner)
            elif eqn.primitive not in ("call", "scatter"):
                for operand in (atom for atom in eqn.inputs if isinstance(atom, Var)):
                    for dim, to in _linked_dims(eqn, operand, facts):
                        for result in eqn.outputs:
                            self._join((operand, dim), (result, to))
            if eqn.primitive in ("reduce", "scatter"):
                together = [atom for atom in eqn.inputs[eqn.primitive == "scatter" :] if isinstance(atom, Var)]
                for operand in together:
                    self._join_all(operand, together[0])
        self._blockings: dict[Dim, Blocking] = {}
        for each in blockings:
            first = self._blockings.setdefault(self.root(each.whole, each.dim), each)
            for part in range(2):
                self._join((first.blocked, first.dim + part), (each.blocked, each.dim + part))

    def _join_all(self, first: Atom, second: Atom) -> None:
        if isinstance(first, Var) and isinstance(second, Var):
            for dim in range(len(first.shape)):
                self._join((first, dim), (second, dim))

    def root(self, var: Var, dim: int) -> Dim:
        """The same for all the dims that run together."""
        found = var, dim
        while found in self._parent:
            found = self._parent[found]
        return found

    def _join(self, first: Dim, second: Dim) -> None:
        first, second = self.root(*first), self.root(*second)
        if first != second and self._facts.equal(first[0].shape[first[1]], second[0].shape[second[1]]):
            self._parent[second] = first

    def along(self, var: Var, dim: int, taken: Container[Axis]) -> Axis:
        """The dim's axis, or a twin of it where that is taken, as in `x + x.T`."""
        root = self.root(var, dim)
        twins = (self._axes.setdefault((root, n), Axis(var.shape[dim], len(self._axes))) for n in count())
        return next(axis for axis in twins if axis not in taken)

    def point(self, var: Var, in_blocks: bool = False) -> Point:
        """A point that runs over all of `var`. In blocks, it runs over their padding too."""
        taken: list[Axis] = []
        point = []
        for dim, size in enumerate(var.shape):
            if self._facts.equal(size, 1):
                point.append(Index())
            elif in_blocks and (split := self._blockings.get(self.root(var, dim))):
                taken += [self.along(split.blocked, split.dim + part, taken) for part in range(2)]
                point.append(Index.of(taken[-2]) * taken[-1].size + Index.of(taken[-1]))
            else:
                taken.append(self.along(var, dim, taken))
                point.append(Index.of(taken[-1]))
        return tuple(point)
