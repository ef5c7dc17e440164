"""Works out how wide a load or a store can be."""

from collections.abc import Iterator

from tracekern.facts import Facts
from tracekern.fuse.index import Axis, Index, Lookup, Quotient, Remainder, extremes
from tracekern.fuse.kernel import Node
from tracekern.graph import Size
from tracekern.schedule.plan import VECTOR_BYTES


def _slope(index: Index, axis: Axis, width: int, facts: Facts) -> int | None:
    """Over `width` neighbours: 0 if the index is constant, +-1 if it covers one aligned group, otherwise None."""
    moving, still = [], []
    for term, step in index.terms.items():
        slope: int | None
        if isinstance(term, Axis):
            slope = int(term is axis)
        elif isinstance(term, Lookup):
            slope = None if axis in term.node.axes else 0
        else:
            slope = _slope(term.index, axis, width, facts)
            if slope:
                is_even = facts.divides(width, term.divisor) and facts.at_least(extremes(term.index, facts)[0], 0)
                slope = None if not is_even else 0 if isinstance(term, Quotient) else slope
        if slope is None or (slope and step not in (1, -1)) or (isinstance(term, Remainder) and slope * step == -1):
            return None
        if slope:
            moving.append(slope * int(step))
        else:
            still.append(step)
    if not moving:
        return 0
    is_aligned = all(facts.divides(width, each) for each in (*still, index.offset + int(moving[0] < 0)))
    return moving[0] if len(moving) == 1 and is_aligned else None


def vector_of(access: Node, axis: Axis, most: int, facts: Facts) -> int:
    """How many elements along `axis` one instruction can move; negative if they lie in descending order."""
    offset, *conditions = access.indices
    width = min(most, VECTOR_BYTES // access.dtype.itemsize)
    while width > 1 and not any(axis in mask.axes for mask in access.operands[1:]):
        if facts.divides(width, axis.size) and facts.divides(width * access.dtype.itemsize, access.detail.misalignment):
            slope = _slope(offset, axis, width, facts)
            if slope and all(_slope(each, axis, width, facts) is not None for each in conditions):
                return slope * width
        width //= 2
    return 1


def deciding_sizes(access: Node, axis: Axis, width: int) -> Iterator[Size]:
    """What a toolchain that works out vectors for itself has to know the divisors of, in every spelling."""
    offset, *conditions = access.indices
    yield axis.size
    for index in (offset, *(each for each in conditions if axis in each.axes)):
        for part in index.parts():
            divisors = (term.divisor for term in part.terms if isinstance(term, Quotient | Remainder))
            for size in (part.offset, part.offset + 1, part.offset + 1 - width, *part.terms.values(), *divisors):
                yield from (size, -size)
