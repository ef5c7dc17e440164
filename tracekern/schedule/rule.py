"""The default schedule: a pure function of the kernel, its size buckets and the device's limits."""

from dataclasses import dataclass
from itertools import count
from math import prod
from string import ascii_lowercase

from tracekern.errors import ArgumentError
from tracekern.facts import Facts, next_power_of_two, product
from tracekern.fuse.index import Axis
from tracekern.fuse.kernel import Kernel
from tracekern.fuse.stores import longest
from tracekern.schedule.options import Kind, Schedule
from tracekern.schedule.passes import passes
from tracekern.schedule.plan import VECTOR_BYTES, WARP, Dim, Limits, Plan
from tracekern.schedule.traffic import Traffic

LARGEST_TILE = 1 << 17
CACHE_LINE = 128


@dataclass(frozen=True)
class Shape:
    """A block's warps, and the 32-bit words of data that each thread holds."""

    warps: int
    words: int


POINTWISE = Shape(warps=4, words=16)
PERSISTENT = Shape(warps=4, words=16)
LARGEST_PERSISTENT = Shape(warps=8, words=32)
LARGEST_PERSISTENT_MULTIPASS = Shape(warps=32, words=32)
LOOPED = Shape(warps=4, words=16)
LOOPED_FEW_BLOCKS = Shape(warps=8, words=64)
SPLIT = Shape(warps=4, words=64)
MOST_ELEMENTS_A_THREAD = 32
MOST_STEPS_BEFORE_SPLIT = 8
LEAD_BYTES = 6 << 20  # far enough for a prefix to be ready, and near enough for the data to still be in L2


def _floor_power_of_two(value: int) -> int:
    return 1 << (max(value, 1).bit_length() - 1)


def schedule(kernel: Kernel, facts: Facts, limits: Limits, options: Schedule) -> Plan:
    return _Scheduler(kernel, facts, limits, options).plan()


class _Scheduler:
    def __init__(self, kernel: Kernel, facts: Facts, limits: Limits, options: Schedule) -> None:
        self.kernel, self.facts, self.limits, self.options = kernel, facts, limits, options
        self.traffic = Traffic(kernel, facts)
        self.order = self.traffic.fastest_first
        self.parallel = [axis for axis in self.order if axis not in kernel.fold_axes]
        leaf_words = [sum(leaf.dtype.itemsize // 4 for leaf in fold.operands) for fold in kernel.folds]
        self.words = max(1, self.traffic.loaded_words, *leaf_words)

    def _bucket(self, axis: Axis) -> int:
        return self.facts.bucket(axis.size)

    def _per_thread(self, shape: Shape) -> int:
        return min(MOST_ELEMENTS_A_THREAD, _floor_power_of_two(shape.words // self.words))

    def _capacity(self, shape: Shape) -> int:
        return (self.options.warps or shape.warps) * WARP * self._per_thread(shape)

    def _spread(self, width: int) -> dict[Axis, int]:
        """Shares `width` among the parallel axes, fastest first, leaving some for every contiguous one."""
        extents = {}
        for axis in self.parallel:
            waiting = [each for each in self.traffic.contiguous if each in self.parallel and each not in extents]
            share = 1 << (width.bit_length() // 2) if len(waiting) > 1 else width
            room = prod(self._bucket(each) for each in waiting[1:])
            extents[axis] = min(self._bucket(axis), max(share, width // room))
            width //= extents[axis]
        return extents

    def plan(self) -> Plan:
        if not self.kernel.folds:
            extents = self._spread(self.options.width or self._capacity(POINTWISE))
            return Plan("pointwise", *self._dims(extents, None, POINTWISE))

        walked = longest(self.kernel.fold_axes, self.facts)
        length = self._bucket(walked)
        extents = {axis: self._bucket(axis) for axis in self.kernel.fold_axes if axis is not walked}
        whole = prod(extents.values())
        width = self.options.width or self._least_width(walked, whole)
        blocks = -(-self.facts.bucket(product(axis.size for axis in self.parallel)) // width)
        kind = self.options.kind or self._kind(walked, length, whole * width, blocks)

        if kind == "persistent":
            shape, tile = PERSISTENT, length
            width = self.options.width or min(width, max(1, self._capacity(LARGEST_PERSISTENT_MULTIPASS) // tile))
        else:
            has_few_blocks = blocks < 16 * self.limits.multiprocessors
            shape = SPLIT if kind == "split" else LOOPED_FEW_BLOCKS if has_few_blocks else LOOPED
            tile = self.options.tile or min(length, max(2, self._capacity(shape) // (whole * width)))
        if kind == "persistent" and self.options.width is None:
            width = max(width, self._capacity(shape) // (whole * tile))
        extents |= {walked: tile} | self._spread(width)
        if (elements := prod(extents.values())) > LARGEST_TILE:
            raise ArgumentError(f"this {kind} schedule needs a tile of {elements} elements; the most is {LARGEST_TILE}")
        layout = self._dims(extents, walked, shape)
        if kind != "split":
            return Plan(kind, *layout, prefetch=kind == "looped" and bool(self.options.prefetch))

        radix = self.options.radix or (32 if elements == tile else 4)
        # A count of up to `tiles` has to fit the levels' digits.
        levels = next(levels for levels in count(1) if radix**levels > length // tile)
        lead = self.options.lead
        if lead is None:
            lead = LEAD_BYTES // (elements * 4 * max(1, self.traffic.loaded_words))
        return Plan(kind, *layout, radix=radix, levels=levels, lead=lead)

    def _least_width(self, walked: Axis, whole: int) -> int:
        """Enough neighbours along contiguous parallel axes to use whole cache lines."""
        neighbours = prod(self._bucket(axis) for axis in self.traffic.contiguous if axis in self.parallel)
        line = CACHE_LINE // max(self.traffic.itemsizes)
        return min(neighbours, line if self.order[0] in self.parallel else line // 4, max(1, 256 // whole))

    def _kind(self, walked: Axis, length: int, across: int, blocks: int) -> Kind:
        is_multipass = len(passes(self.kernel, walked, scans_are_immediate=True)) > 1
        largest = self._capacity(LARGEST_PERSISTENT_MULTIPASS if is_multipass else LARGEST_PERSISTENT)
        if length <= (self.options.tile or largest // across):
            return "persistent"
        is_short = length * across <= MOST_STEPS_BEFORE_SPLIT * self._capacity(LOOPED_FEW_BLOCKS)
        return "looped" if is_short or blocks >= self.limits.multiprocessors else "split"

    def _dims(
        self, extents: dict[Axis, int], walked: Axis | None, shape: Shape
    ) -> tuple[dict[Axis, Dim], Axis | None, int]:
        """Hands out lanes, then warps, to the fastest axes first. Each thread holds what remains."""
        elements = prod(extents.values())
        per_thread = self._per_thread(shape)
        if elements > self._capacity(shape):
            per_thread = self._per_thread(LARGEST_PERSISTENT)
        warps = min(self.options.warps or min(32, elements // (WARP * per_thread)), elements // WARP) or 1
        vector = self.options.vector or VECTOR_BYTES // max(self.traffic.itemsizes)
        vector = min(vector, next_power_of_two(elements // (warps * WARP)))

        tiled = [axis for axis in self.order if extents[axis] > 1 or axis in self.kernel.fold_axes]
        letters = (f"{letter}{n or ''}" for n in count() for letter in ascii_lowercase[8:18])
        names = {axis: "t" if axis is walked else next(letters) for axis in reversed(self.order)}
        dims = {axis: Dim(name) for axis, name in names.items()}
        lanes_used = warps_used = 1
        for place, axis in enumerate(tiled):
            run = min(vector, extents[axis]) if place == 0 else 1
            lanes = min(WARP // lanes_used, extents[axis] // run)
            across = min(warps // warps_used, extents[axis] // (run * lanes))
            rest = extents[axis] // (run * lanes * across)
            run, rounds = (run, rest) if place == 0 else (rest, 1)
            where = len(tiled) - 1 - place
            dims[axis] = Dim(names[axis], where, run, lanes, rounds, across, lanes_used, warps_used * WARP)
            lanes_used, warps_used = lanes_used * lanes, warps_used * across
        return dims, walked, warps_used
