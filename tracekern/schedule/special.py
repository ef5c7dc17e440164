"""Work that has a plan of its own. Each function gives None for any other."""

from dataclasses import replace
from math import prod

from tracekern.facts import product
from tracekern.fuse import chunks
from tracekern.schedule import shapes
from tracekern.schedule.plan import REGISTERS, WARP, Plan
from tracekern.schedule.products import matrix_products
from tracekern.schedule.tiling import Tiler


def on_matrix_units(tiler: Tiler) -> Plan | None:
    work = tiler.work
    if not work.limits.has_dot or not (work.kernel.has_loops or prod(work.held.values()) <= 128):
        return None
    products, sides = matrix_products(work.kernel)
    if not products:
        return None
    extents = {axis: work.bucket(axis) if axis in sides else 1 for axis in work.parallel}
    plan = tiler.laid_out("persistent", None, extents | work.held, shapes.MATRIX, shapes.MATRIX.warps)
    return replace(plan, products=products)


def single_steps(tiler: Tiler) -> Plan | None:
    """Each lane folds alone, an element at a time, so that the kernel has one copy of a bulky combine."""
    work, rows = tiler.work, product(axis.size for axis in tiler.work.parallel)
    if not work.is_bulky or work.whole > 1 or tiler.options.tile is not None:
        return None
    if work.length > chunks.LONGEST_SERIAL and not work.facts.at_least(rows, chunks.ENOUGH_LANES):
        return None
    extents = tiler.spread(WARP) | {work.walked: 1}
    return tiler.laid_out("looped", work.walked, extents, shapes.BULKY, warps=1, vector=1)


def own_lanes(tiler: Tiler) -> Plan | None:
    """Each lane folds alone, where columns are many and are short, ragged or have much work in common."""
    work, shape = tiler.work, shapes.OWN_LANES
    if work.is_along_rows or work.whole > 1 or work.is_bulky:
        return None
    vector = min(tiler.run(), 2) if work.traffic.is_partly_scalar and not work.has_trees else tiler.run()
    width, order = shape.warps * WARP * vector, [*work.parallel, work.walked]
    is_plain = not work.is_transposing and work.neighbours >= WARP and work.fills(width, times=4)
    if is_plain and work.length * width <= max(tiler.capacity(shape), 4 * width) and not tiler.options.tile:
        extents = work.held | tiler.spread(max(width, tiler.capacity(shape) // work.length))
        return tiler.laid_out("persistent", work.walked, extents, shape, shape.warps, vector, order)
    if not work.is_single_pass:
        return None
    is_short = is_plain and work.length <= shapes.SHORT_COLUMN
    is_wide = work.bucket(work.order[0]) >= 8 and not work.has_trees
    shares_work = work.row_work >= shapes.COSTLY_COST and is_wide and work.fills(2048)
    is_ragged = work.is_ragged and not work.is_transposing and work.neighbours >= 4 * WARP and work.fills(8 * WARP)
    if work.is_ragged and work.neighbours >= 2 * width and work.fills(2 * width, times=2):
        width *= 2  # fewer sectors are shared with other blocks
    return tiler.looped(shape, width, vector, order) if is_short or shares_work or is_ragged else None


def trees(tiler: Tiler) -> Plan | None:
    """Each round of a tree repeats the steps between threads, so a thread gets one long run, and few warps."""
    work, vector = tiler.work, None
    if not work.has_trees or work.is_bulky:
        return None
    width, largest = tiler.width(shapes.COLUMNS), shapes.LONGEST_TREE
    if work.is_along_rows:
        shape, largest = (shapes.TREE_EXPANDING,) * 2 if work.whole > 1 else (shapes.TREE_ROWS, largest)
    elif work.fills(min(width, WARP), times=16):
        shape, width = shapes.TREE_ONE_WARP, min(width, WARP)
        is_slow = work.limits.is_slow_across_warps and work.has_reverse_scans
        largest = shape if is_slow else shapes.LONGEST_TREE_COLUMNS
    else:
        shape, width = shapes.TREE_COLUMNS, width if work.fills(width) else tiler.width(shapes.COLUMNS // 2)
        vector = min(tiler.run(), width // WARP) or None
        # A lone block on each multiprocessor has to keep more loads in flight, if its registers allow.
        if not work.fills(width, times=1.12) and not work.traffic.is_scalar and work.element_bytes <= 32:
            shape = shapes.TREE_FEW_COLUMNS
    elements = work.length * work.whole * width
    if work.length <= tiler.options.tile if tiler.options.tile else elements <= tiler.capacity(largest):
        is_full = largest is shapes.LONGEST_TREE_COLUMNS and elements == tiler.capacity(largest)
        if is_full and work.scatters and work.element_bytes <= 4 and not work.limits.rearranges:
            largest = shapes.LONGEST_SCATTERING_TREE  # the same tile, with one step less between warps
        plan = tiler.persistent(replace(largest, warps=shape.warps), width)
        # Two blocks on a multiprocessor take turns at loading and computing.
        is_light = work.element_bytes * prod(dim.extent for dim in plan.dims.values()) <= shapes.HALF_RESIDENT_BYTES
        return replace(plan, registers=REGISTERS // (2 * plan.threads)) if plan.warps == 16 and is_light else plan
    is_long = elements > shapes.MOST_STEPS_BEFORE_SPLIT * tiler.capacity(shape)
    if is_long and not work.fills(width, times=2 if work.is_along_rows else 1):
        return _split_trees(tiler)
    return tiler.looped(shape, width, vector)


def _split_trees(tiler: Tiler) -> Plan:
    work, holds = tiler.work, tiler.work.is_single_pass
    vector = 1 if work.is_down_columns else None  # each column of a vector would repeat the steps between threads
    if not work.facts.at_least(shapes.BRIEF, product(axis.size for axis in work.kernel.axes)):
        words = work.traffic.loaded_words * shapes.TREE_SPLIT_COLUMNS.per_thread(work.element_bytes)
        would_spill = work.limits.rearranges and words > shapes.MOST_REARRANGED_WORDS
        shape = shapes.TREE_SPLIT_COLUMNS if work.is_down_columns and not would_spill else shapes.TREE_SPLIT
        return tiler.split(shape, tiler.width(shapes.SPLIT_COLUMNS // 2), vector, holds)
    return tiler.split(shapes.TREE_SPLIT_BRIEF, tiler.width(shapes.BRIEF_COLUMNS), vector, holds, shapes.BRIEF_RADIX)
