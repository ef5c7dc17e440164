"""A one-dimensional grid of tiles over some of a kernel's axes."""

from collections.abc import Iterable

import sympy

from tracekern.facts import product
from tracekern.fuse.index import Axis
from tracekern.graph import Size
from tracekern.lower.builder import Builder, named
from tracekern.lower.program import Value
from tracekern.torch_internals import FloorDiv


def tile_count(b: Builder, axis: Axis) -> Size:
    extent = b.plan.dims[axis].extent
    return axis.size if extent == 1 else FloorDiv(axis.size + extent - 1, sympy.Integer(extent), evaluate=False)


def tiles_along(b: Builder, axis: Axis) -> Value:
    return b.size(tile_count(b, axis), f"{b.plan.dims[axis].name}_tiles")


class Grid:
    """Neighbours in memory get neighbouring ids. An axis that fits one tile takes no part."""

    def __init__(self, builder: Builder, axes: Iterable[Axis], always: Axis | None = None) -> None:
        self._builder = builder
        dims, facts = builder.plan.dims, builder.facts
        self.axes = [axis for axis in axes if axis is always or not facts.at_least(dims[axis].extent, axis.size)]
        self.size = product(tile_count(builder, axis) for axis in self.axes)

    def numbers(self, tile_id: Value) -> dict[Axis, Value]:
        b, numbers = self._builder, {}
        for axis in reversed(self.axes):
            number = tile_id if axis is self.axes[0] else b.op("rem", tile_id, tiles_along(b, axis))
            numbers[axis] = named(number, f"{b.plan.dims[axis].name}_tile")
            tile_id = b.op("quot", tile_id, tiles_along(b, axis))
        return numbers
