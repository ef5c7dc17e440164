"""The rule for `segment_reduce`, which cuts its scan into tiles of rows so that the data is read once.

One kernel scans each tile and stores the segments that lie inside it. It leaves two states a tile: the head, at the
end of a segment that began in an earlier tile, and the tail, at the tile's last row. A second kernel scans the tails
and completes the heads. Every tile does the same work, however the rows are shared among the segments.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tracekern.graph import Atom, Combine, Eqn, Literal
from tracekern.ref.segments import BAD_IDS
from tracekern.trace.primitives import SEGMENT_ENDS
from tracekern.translate.complexes import Numeric, from_parts, parts
from tracekern.translate.rules import COMPLEX_RULES, Site, rule
from tracekern.translate.sizes import Int
from tracekern.translate.value import Value

TILE_ELEMENTS = 4096
FEWEST_ROWS, MOST_ROWS = 128, 2048
PADDING = (1 << 63) - 1


def _rows_per_tile(width: Int) -> int:
    rows = MOST_ROWS
    while rows > FEWEST_ROWS and rows * width > TILE_ELEMENTS:
        rows //= 2
    return rows


def _inlined(combine: Combine, left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
    builder = left[0].builder
    values: dict[Atom, Value] = dict(zip(combine.inputs, (*left, *right), strict=True))

    def read(atom: Atom) -> Value:
        return Value(builder, atom, ()) if isinstance(atom, Literal) else values[atom]

    for eqn in combine.eqns:
        values[eqn.outputs[0]] = builder.pointwise(eqn.primitive, [*map(read, eqn.inputs)], eqn.outputs[0].dtype)
    return [*map(read, combine.outputs)]


class _Tiling:
    """The last tile is all padding, so that no kernel's bounds checks depend on where in a tile the rows end."""

    def __init__(self, shape: Sequence[Int]) -> None:
        rows, *self.row_shape = shape
        self.size = _rows_per_tile(math.prod(self.row_shape))
        self.count = rows // self.size + 2

    def tiled(self, x: Value, padding: Any) -> Value:
        """`x` as (tiles, rows of a tile, ...). A 1-D `x` gets dims of 1, to broadcast against the data."""
        rest = x.shape[1:]
        filler = x.builder.full((self.count * self.size - x.shape[0], *rest), padding, x.dtype)
        tiles = x.builder.concat([x, filler], 0).reshape((self.count, self.size, *rest))
        return tiles if rest else tiles.reshape((*tiles.shape, *(1 for _ in self.row_shape)))

    def put(self, base: Value, values: Value, index: Value, mask: Value) -> Value:
        """Sets rows of `base`."""
        dims = [None, *range(index.ndim - len(self.row_shape), index.ndim)]
        return base.builder.scatter(base, values, [index], dims, mode="set", message=BAD_IDS, mask=mask)


@rule(SEGMENT_ENDS)
@rule(SEGMENT_ENDS, table=COMPLEX_RULES)
def _segment_ends(site: Site, states: list[Numeric], ids: Value, fills: list[Numeric], mean: bool) -> list[Numeric]:
    real_states, real_fills = ([part for x in each for part in parts(x)] for each in (states, fills))
    scan = next((eqn for eqn in site.builder.eqns if real_states[0].atom in eqn.outputs), None)
    if scan is None or scan.primitive != "scan":  # PyTorch runs the scan
        return NotImplemented
    results = iter(_in_tiles(scan, real_states, ids, real_fills, mean))
    return [from_parts([next(results) for _ in parts(x)]) for x in fills]


def _in_tiles(scan: Eqn, states: Sequence[Value], ids: Value, fills: Sequence[Value], mean: bool) -> list[Value]:
    """The scan's leaves are the states, then the flag that a span holds a segment's start, then captured values."""
    builder, shape, flag = ids.builder, states[0].shape, len(states)
    combine, name, tiling = partial(_inlined, scan.params["combine"]), scan.params["combine"].name, _Tiling(shape)

    def store(bases: Sequence[Value], totals: Sequence[Value], index: Value, mask: Value) -> list[Value]:
        totals = [x / totals[flag - 1].to(x.dtype) for x in totals[: flag - 1]] if mean else totals
        return [tiling.put(base, x, index, mask) for base, x in zip(bases, totals)]

    # Padding has an id of its own, above the rest, so it is a segment that never ends.
    ids = ids.to(torch.int64).minimum(PADDING - 1)
    index = tiling.tiled(ids, PADDING)
    following = tiling.tiled(ids.slice(0, 1, shape[0] - 1), PADDING)
    previous = tiling.tiled(builder.concat([builder.full((1,), -PADDING, torch.int64), ids], 0), PADDING)
    starts, ends, falls = index.ne(previous), index.ne(following), index > following
    began_here = index.ne(previous.slice(1, 0, 1))

    leaves = [Value(builder, x, shape) for x in scan.inputs]
    captured = [x.at(0, 0) for x in leaves[flag + 1 :]]
    local = builder.scan(combine, [*(tiling.tiled(x, 0) for x in leaves[:flag]), starts, *captured], 1, name=name)
    # The scatter's own check of its index reports ids that decrease.
    results = store(fills, local, falls.select(-1, index), (ends & began_here) | falls)

    tails, restarts = [x.at(1, tiling.size - 1) for x in local[:flag]], began_here.at(1, tiling.size - 1)
    tile, blank = builder.iota(starts.shape), partial(builder.full, tails[0].shape, 0)
    heads = [tiling.put(blank(x.dtype), x, tile, ends & ~began_here) for x in local[:flag]]
    before = builder.scan(combine, [*tails, restarts, *captured], 0, exclusive=True, name=name)
    totals = combine(before, [*heads, blank(torch.bool), *captured])
    has_head = ~starts.at(1, 0) & (restarts | ends.at(1, tiling.size - 1))
    return store(results, totals, index.at(1, 0), has_head)
