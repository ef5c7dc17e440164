"""The rule for `segment_reduce`, which cuts its scan into tiles of rows so that the data is read once.

One kernel scans each tile and stores the segments that lie inside it. It leaves two states a tile: the head, at the
end of a segment that began in an earlier tile, and the tail, at the tile's last row. A second kernel scans the tails
and completes the heads. Every tile does the same work, however the rows are shared among the segments.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch

from tracekern.graph import Atom, Combine, Eqn, Literal
from tracekern.ref.segments import BAD_IDS
from tracekern.trace.primitives import SEGMENT_ENDS
from tracekern.translate.builder import Builder
from tracekern.translate.complexes import Numeric, from_parts, parts
from tracekern.translate.rules import COMPLEX_RULES, Site, rule
from tracekern.translate.sizes import Int
from tracekern.translate.value import Value

TILE_ELEMENTS = 4096
FEWEST_ROWS, MOST_ROWS = 128, 2048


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

    def __init__(self, builder: Builder, shape: Sequence[Int]) -> None:
        rows, *self.row_shape = shape
        self.size = _rows_per_tile(math.prod(self.row_shape))
        count, ones = rows // self.size + 2, [1] * len(self.row_shape)
        self.tile = builder.iota((count, 1, *ones))
        self.first_row = self.tile * self.size
        self.row = self.first_row + builder.iota((self.size, *ones)).unsqueeze(0)

    def rows_of(self, x: Value, rows: Value) -> Value:
        """Undefined for a row that doesn't exist. A 1-D `x` gets dims of 1, to broadcast against the data."""
        shape = (*rows.shape[:2], *x.shape[1:]) if x.ndim > 1 else rows.shape
        return x.builder.gather(x, [rows], [None, *range(2, x.ndim + 1)], shape, checked=False)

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
    combine, name, tiling = (
        partial(_inlined, scan.params["combine"]),
        scan.params["combine"].name,
        _Tiling(builder, shape),
    )

    def store(bases: Sequence[Value], totals: Sequence[Value], index: Value, mask: Value) -> list[Value]:
        totals = [x / totals[flag - 1].to(x.dtype) for x in totals[: flag - 1]] if mean else totals
        return [tiling.put(base, x, index, mask) for base, x in zip(bases, totals)]

    row, first_row, last = tiling.row, tiling.first_row, shape[0] - 1
    previous, index, following = (tiling.rows_of(ids, row + step) for step in (-1, 0, 1))
    before_tile, first, last_of_tile, after_tile = (
        tiling.rows_of(ids, first_row + step) for step in (-1, 0, tiling.size - 1, tiling.size)
    )
    has_next, is_first_tile = row < last, tiling.tile.eq(0)
    ends = (has_next & index.ne(following)) | row.eq(last)
    began_here = index.ne(before_tile) | is_first_tile

    leaves = [Value(builder, x, shape) for x in scan.inputs]
    captured = [x.at(0, 0) for x in leaves[flag + 1 :]]
    rows = [tiling.rows_of(x, row) for x in leaves[:flag]]
    local = builder.scan(combine, [*rows, index.ne(previous), *captured], 1, name=name)
    # The scatter's own check of its index reports ids that decrease.
    falls = has_next & (index > following)
    results = store(fills, local, falls.select(-1, index), (ends & began_here) | falls)

    tails = [x.at(1, tiling.size - 1) for x in local[:flag]]
    blank = partial(builder.full, tails[0].shape, 0)
    heads = [tiling.put(blank(x.dtype), x, tiling.tile, ends & ~began_here) for x in local[:flag]]
    restarts = (last_of_tile.ne(before_tile) | is_first_tile).at(1, 0)
    before = builder.scan(combine, [*tails, restarts, *captured], 0, exclusive=True, name=name)
    totals = combine(before, [*heads, blank(torch.bool), *captured])
    continues = first.eq(before_tile) & ~is_first_tile & (first_row <= last)
    has_head = continues & (first.ne(after_tile) | (first_row + tiling.size > last))
    return store(results, totals, first.at(1, 0), has_head.at(1, 0))
