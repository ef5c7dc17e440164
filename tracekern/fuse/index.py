"""Index arithmetic: linear forms over a kernel's axes, with symbolic sizes as coefficients."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import sympy

from tracekern.facts import Facts, product
from tracekern.graph import Shape, Size
from tracekern.torch_internals import FloorDiv

if TYPE_CHECKING:
    from tracekern.fuse.kernel import Node


@dataclass(frozen=True, eq=False)
class Axis:
    size: Size
    number: int  # orders axes the same way in every process


@dataclass(frozen=True)
class Quotient:
    index: Index
    divisor: Size


@dataclass(frozen=True)
class Remainder:
    index: Index
    divisor: Size


@dataclass(frozen=True)
class Lookup:
    """A position that comes from data, and is known to lie in [0, size)."""

    node: Node
    size: Size


type Term = Axis | Quotient | Remainder | Lookup


class Index:
    """`offset + sum(step * term)`. Used as a condition, it means `index >= 0`."""

    def __init__(self, terms: Mapping[Term, Size] | None = None, offset: Size | int = 0) -> None:
        self.terms = {term: step for term, step in (terms or {}).items() if step != 0}
        self.offset: Size = sympy.sympify(offset)
        self._key = (frozenset(self.terms.items()), self.offset)

    @staticmethod
    def of(term: Term) -> Index:
        return Index({term: sympy.S.One})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __add__(self, other: Index | Size | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.offset + other)
        terms = self.terms | {term: self.terms.get(term, 0) + step for term, step in other.terms.items()}
        return Index(terms, self.offset + other.offset)

    def __mul__(self, factor: Size | int) -> Index:
        return Index({term: step * factor for term, step in self.terms.items()}, self.offset * factor)

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | Size | int) -> Index:
        return self + -other

    def mirrored(self, size: Size) -> Index:
        return -self + (size - 1)

    def step(self, term: Term) -> Size:
        return self.terms.get(term, sympy.S.Zero)

    def parts(self) -> Iterator[Index]:
        """This index and those nested in it."""
        yield self
        for term in self.terms:
            if isinstance(term, Quotient | Remainder):
                yield from term.index.parts()

    @cached_property
    def lookups(self) -> tuple[Node, ...]:
        return tuple(term.node for part in self.parts() for term in part.terms if isinstance(term, Lookup))

    @cached_property
    def axes(self) -> frozenset[Axis]:
        direct = frozenset(term for part in self.parts() for term in part.terms if isinstance(term, Axis))
        return direct.union(*(node.axes for node in self.lookups))

    def substitute(self, axes: Mapping[Axis, Index], node: Callable[[Node], Node]) -> Index:
        result = Index(offset=self.offset)
        for term, step in self.terms.items():
            if isinstance(term, Axis):
                result += axes.get(term, Index.of(term)) * step
            elif isinstance(term, Lookup):
                result += Index({Lookup(node(term.node), term.size): step})
            else:
                result += Index({type(term)(term.index.substitute(axes, node), term.divisor): step})
        return result


type Point = tuple[Index, ...]  # one index for each dim of a tensor


def axes_of(point: Point) -> frozenset[Axis]:
    return frozenset[Axis]().union(*(index.axes for index in point))


def extremes(index: Index, facts: Facts) -> tuple[Size, Size]:
    """Bounds on the lowest and the highest value."""
    low = high = index.offset
    for term, step in index.terms.items():
        least, most = _term_extremes(term, facts)
        if not facts.at_least(step, 0):
            least, most = most, least
        low, high = low + least * step, high + most * step
    return low, high


def _term_extremes(term: Term, facts: Facts) -> tuple[Size, Size]:
    if isinstance(term, Axis | Lookup):
        return sympy.S.Zero, term.size - 1
    low, high = extremes(term.index, facts)
    is_natural = facts.at_least(low, 0)
    if isinstance(term, Remainder):
        return sympy.S.Zero if is_natural else 1 - term.divisor, term.divisor - 1
    # Division rounds towards zero, so a negative index gives at most 0.
    most = FloorDiv(high, term.divisor, evaluate=False) if facts.at_least(high, 0) else sympy.S.Zero
    return sympy.S.Zero if is_natural else low, most


def undecided(conditions: Sequence[Index], facts: Facts) -> tuple[Index, ...]:
    """Drops the conditions that always hold."""
    return tuple(dict.fromkeys(each for each in conditions if not facts.at_least(extremes(each, facts)[0], 0)))


def inside(point: Point, shape: Shape, facts: Facts) -> tuple[Index, ...]:
    """The conditions for `point` to lie in `shape`."""
    return undecided([each for index, size in zip(point, shape) for each in (index, index.mirrored(size))], facts)


def is_whole(ratio: Size) -> bool:
    """For all sizes. `sympy.denom` would miss the half in `n - 1/2`, which is what `(2*n - 1) / 2` becomes."""
    return ratio.as_numer_denom()[1] == 1


def divide(index: Index, divisor: Size, facts: Facts) -> tuple[Index, Index]:
    """The quotient and the remainder, without a division where the terms already fall on either side."""
    quotient, rest = Index(), Index()
    for part, step in [
        *((Index.of(term), step) for term, step in index.terms.items()),
        (Index(offset=1), index.offset),
    ]:
        ratio = sympy.S.One if facts.equal(step, divisor) else step / divisor
        if is_whole(ratio):
            quotient += part * ratio
        else:
            rest += part * step
    low, high = extremes(rest, facts)
    if facts.at_least(low, 0) and facts.at_least(divisor - 1, high):
        return quotient, rest
    return Index.of(Quotient(index, divisor)), Index.of(Remainder(index, divisor))


def flatten(point: Point, strides: Shape, facts: Facts) -> Index:
    """`sum(point * strides)`, with quotients and remainders put back together where they can be."""
    flat = sum((index * stride for index, stride in zip(point, strides)), Index())
    while True:
        for term, step in flat.terms.items():
            if isinstance(term, Remainder):
                partner = Quotient(term.index, term.divisor)
                if partner in flat.terms and facts.equal(flat.terms[partner], step * term.divisor):
                    flat = flat - Index({term: step, partner: flat.terms[partner]}) + term.index * step
                    break
        else:
            return flat


def unflatten(flat: Index, shape: Shape, facts: Facts) -> Point:
    point: list[Index] = []
    for size in reversed(shape[1:]):
        flat, index = divide(flat, size, facts)
        point.insert(0, index)
    return (flat, *point)


def row_major(shape: Shape) -> Shape:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


def real_strides(strides: Shape) -> Shape:
    """Those of a complex tensor, seen as pairs of reals."""
    return (*(2 * stride for stride in strides), sympy.S.One)


def reshape_groups(old: Shape, new: Shape, facts: Facts) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of dims that hold the same elements before and after a reshape. Dims of 1 are in none."""
    olds, news = ([dim for dim, size in enumerate(shape) if not facts.equal(size, 1)] for shape in (old, new))
    while olds:
        before, after = [olds.pop(0)], [news.pop(0)]
        while not facts.equal(held := product(old[dim] for dim in before), wanted := product(new[d] for d in after)):
            if facts.at_least(held, wanted):
                after.append(news.pop(0))
            else:
                before.append(olds.pop(0))
        yield before, after


def reshape(point: Point, old: Shape, new: Shape, facts: Facts) -> Point:
    """Where the element at `point` of `old` lies in `new`."""
    result = [Index()] * len(new)
    for before, after in reshape_groups(old, new, facts):
        flat = flatten(tuple(point[dim] for dim in before), row_major(tuple(old[dim] for dim in before)), facts)
        for dim, index in zip(after, unflatten(flat, tuple(new[dim] for dim in after), facts)):
            result[dim] = index
    return tuple(result)


def replaced(point: Point, dim: int, index: Index) -> Point:
    return (*point[:dim], index, *point[dim + 1 :])
