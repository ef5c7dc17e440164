"""The default schedule: a pure function of the kernel, its size buckets and the device's limits."""

from dataclasses import replace

from tracekern.facts import Facts, product
from tracekern.fuse.kernel import Kernel
from tracekern.schedule import kinds, shapes, special
from tracekern.schedule.compact import compacted
from tracekern.schedule.options import Kind, Schedule
from tracekern.schedule.plan import REGISTERS, Limits, Plan
from tracekern.schedule.shares import shared_stores
from tracekern.schedule.tiling import Tiler
from tracekern.schedule.work import Work, leaf_bytes

_OF_KIND = {"persistent": kinds.persistent, "looped": kinds.looped, "split": kinds.split}


def schedule(kernel: Kernel, facts: Facts, limits: Limits, options: Schedule) -> Plan:
    is_small = options == Schedule() and facts.at_least(shapes.SMALL, product(axis.size for axis in kernel.axes))
    work = Work(kernel, facts.without_divisors() if is_small else facts, limits, is_small)
    plan = compacted(work, _plan(Tiler(work, options)))
    registers = options.registers or plan.registers
    registers = registers and min(registers, REGISTERS // plan.threads)
    return replace(
        plan, is_small=is_small, registers=registers, streams=work.streams, shares=dict(shared_stores(kernel, plan))
    )


def _plan(tiler: Tiler) -> Plan:
    work = tiler.work
    if plan := special.on_matrix_units(tiler):
        return plan
    if not work.kernel.folds:
        return tiler.laid_out("pointwise", None, tiler.spread(tiler.capacity(shapes.POINTWISE)), shapes.POINTWISE)
    if work.kernel.has_loops:
        return kinds.persistent(tiler)
    if tiler.options.kind:
        return _OF_KIND[tiler.options.kind](tiler)
    plan = special.single_steps(tiler) or special.own_lanes(tiler) or special.trees(tiler)
    plan = plan or _OF_KIND[_kind(tiler)](tiler)
    if plan.kind == "split" and tiler.polled_words(plan, plan.radix) >= shapes.LARGEST_POLL:
        return kinds.looped(tiler)
    return plan


def _kind(tiler: Tiler) -> Kind:
    work, capacity = tiler.work, tiler.capacity
    if tiler.options.tile is not None and work.length <= tiler.options.tile:
        return "persistent"
    if work.is_bulky and tiler.options.tile is None:
        tiles = work.length * work.whole * tiler.width(shapes.COLUMNS) // capacity(shapes.BULKY)
        return "persistent" if tiles <= 1 else "looped" if tiles <= 16 or work.fills(1, times=4) else "split"
    # Holding the axis saves a second read, which is worth a narrower tile.
    elements = work.length * work.whole * tiler.width(shapes.SPLIT_COLUMNS if work.is_single_pass else 8)
    largest = shapes.LONGEST_SINGLE_PASS if work.is_single_pass and work.scans else shapes.LONGEST_PERSISTENT
    if largest is shapes.LONGEST_SINGLE_PASS and work.traffic.is_scalar and work.is_along_rows:
        largest = shapes.LONGEST_SCALAR_SINGLE_PASS
    if work.has_many_columns:
        largest = shapes.PERSISTENT
    serial = work.serial_shape if work.is_single_pass else None
    if tiler.options.tile is None and elements <= capacity(serial or largest):
        return "persistent"
    is_line = work.is_along_rows and work.neighbours * work.whole == 1
    if not serial and is_line and work.is_single_pass and work.mostly_stores and not work.traffic.is_scalar:
        return "split"  # whose blocks write memory in order
    if serial or elements <= shapes.MOST_STEPS_BEFORE_SPLIT * capacity(shapes.LOOPED_FEW_ROWS):
        is_reread = not work.is_single_pass and work.fills(1)
    else:
        # Splitting costs a lone reduction of a small state next to nothing.
        is_cheap = work.is_single_pass and not work.scans and max(map(leaf_bytes, work.kernel.folds)) <= 16
        is_awkward = work.is_down_columns and work.traffic.is_scalar  # for a split kernel most of all
        if not work.fills(tiler.width(shapes.COLUMNS // 2), times=4 if is_cheap else 0.45 if is_awkward else 1):
            return "split"
        is_reread = not work.is_single_pass
    # Split passes follow each other closely enough to find a row still in the cache.
    fits_cache = work.is_along_rows and elements * work.element_bytes <= shapes.LONGEST_CACHED_ROW
    return "split" if is_reread and fits_cache and work.whole == 1 else "looped"
