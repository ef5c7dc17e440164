"""The default tile for each kind of plan."""

from math import prod

from tracekern.schedule import shapes
from tracekern.schedule.plan import WARP, Plan
from tracekern.schedule.tiling import Tiler
from tracekern.schedule.work import leaf_bytes


def persistent(tiler: Tiler) -> Plan:
    room = max(1, tiler.capacity(shapes.LONGEST_PERSISTENT) // prod(tiler.work.held.values()))
    shape = shapes.BULKY if tiler.work.is_bulky else shapes.PERSISTENT
    return tiler.persistent(shape, min(tiler.width(shapes.SPLIT_COLUMNS), room))


def looped(tiler: Tiler) -> Plan:
    work, width, vector, shape = tiler.work, tiler.width(shapes.COLUMNS), None, tiler.work.serial_shape
    if shape is shapes.EXPANDING:
        # Where narrow values are rearranged for each tile, a long tile beats a wide one.
        sharing = shapes.SHARING_ROWS[-1:] if work.limits.rearranges else shapes.SHARING_ROWS
        width = next((n for n in sharing if work.fills(n, times=8)), 1)
    elif shape is shapes.COSTLY_COMBINE:
        vector, is_long = shape.elements, work.length >= 8 * tiler.capacity(shapes.COSTLY_LONG_ROWS)
        shape = shapes.COSTLY_LONG_ROWS if is_long else shape
    elif work.is_down_columns:
        return _looped_down_columns(tiler)
    elif not work.is_along_rows and work.whole <= shapes.COLUMNS:
        shape = shapes.LOOPED_FOLDED_COLUMNS
    elif shape is None:
        shape = shapes.LOOPED if work.fills(width, times=4) else shapes.LOOPED_FEW_ROWS
    return tiler.looped(shape, width, vector)


def _looped_down_columns(tiler: Tiler) -> Plan:
    work, width, wide = tiler.work, tiler.width(shapes.COLUMNS), tiler.width(shapes.WIDE_COLUMNS)
    is_plain = not work.traffic.is_scalar and not work.is_crosswise and width > 8
    has_bytes = min(work.traffic.itemsizes) == 1 and work.element_bytes <= 5
    if work.has_many_columns:
        shape, width = shapes.OWN_LANES, wide
    elif is_plain and has_bytes and wide == shapes.WIDE_COLUMNS and work.fills(wide):
        width = wide  # whose rows then fill a line
        shape = shapes.LOOPED_BYTE_COLUMNS if work.limits.is_slow_across_warps else shapes.LOOPED_BYTE_COLUMNS_BY_WARPS
    else:
        is_light = shapes.LOOPED_COLUMNS.per_thread(work.element_bytes) == shapes.LOOPED_COLUMNS.elements
        shape = shapes.LOOPED_COLUMNS if is_light and is_plain else shapes.LOOPED_HEAVY_COLUMNS
        width = next(filter(work.fills, [wide] * work.is_ragged + [width]), tiler.width(shapes.COLUMNS // 2))
    vector = min(tiler.run(), width // WARP) or None  # a warp lies across the columns
    if shape is shapes.LOOPED_COLUMNS and (vector or 1) * min(work.traffic.itemsizes) < 4:
        shape = shapes.OWN_LANES  # each element takes a whole register
    return tiler.looped(shape, width, vector)


def split(tiler: Tiler) -> Plan:
    work, width, vector = tiler.work, tiler.width(shapes.SPLIT_COLUMNS), None
    holds, is_line = work.is_single_pass and not work.is_bulky, width * work.whole == 1
    shape = shapes.SPLIT if not holds else shapes.SPLIT_HOLDING if is_line else shapes.SPLIT_HOLDING_COLUMNS
    if holds and (sum(map(leaf_bytes, work.scans)) * shape.elements > shape.bytes or work.is_crosswise):
        shape, width = shapes.SPLIT_HOLDING_HEAVY, tiler.width(shapes.SPLIT_COLUMNS // 2)
        vector = None if is_line else min(tiler.run(), shapes.SHORTEST_RUN)
    if width * work.whole <= shapes.NARROW and work.traffic.is_scalar:
        shape = shapes.SPLIT_HOLDING_HEAVY if holds else shapes.SCALAR_SPLIT
    elif is_line and work.cost >= shapes.COSTLY_COST:
        vector = shapes.COSTLY_RUN
    elif shape is shapes.SPLIT_HOLDING_HEAVY and work.is_ragged and work.neighbours >= 512:
        shape, width = shapes.SPLIT_HOLDING_WIDE, tiler.width(shapes.WIDE_COLUMNS)
    elif shape is shapes.SPLIT_HOLDING_HEAVY and not is_line and sum(map(leaf_bytes, work.scans)) > 12:
        shape = shapes.SPLIT_HOLDING_MANY_LEAVES
    if is_line and holds and work.scans:
        has_leaves = len(work.scans[0].operands) > 1 and max(work.traffic.itemsizes) <= 4
        if work.traffic.loaded_bytes >= 16:
            shape = shapes.SPLIT_HOLDING_LARGE
        elif work.mostly_stores:
            shape = shapes.SPLIT_HOLDING_STORES if work.fills(1) else shapes.SPLIT_HOLDING_HEAVY
        elif has_leaves and not work.limits.is_slow_across_warps:
            vector = max(tiler.run(), shapes.COSTLY_RUN)
    return tiler.split(shape, width, vector, holds)
