"""The block shapes that the default schedule picks from. They were chosen from timings on an H100."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    """A block's warps, and the most bytes and elements that each thread holds. Small elements still fill `least`."""

    warps: int
    bytes: int
    elements: int
    least: int = 0

    def per_thread(self, element_bytes: int) -> int:
        fitting = max(1, min(self.bytes, max(self.elements * element_bytes, self.least)) // element_bytes)
        return 1 << fitting.bit_length() - 1


POINTWISE = Shape(4, 128, 16)
MATRIX = Shape(4, 128, 32)
PERSISTENT = Shape(4, 128, 16, least=64)
LONGEST_SINGLE_PASS = Shape(16, 64, 16)  # beyond this, a scan that reads its data once is better off looped
LONGEST_PERSISTENT = Shape(32, 128, 32)
LOOPED = Shape(8, 64, 8, least=32)
LOOPED_FEW_ROWS = Shape(16, 64, 16, least=64)
LOOPED_COLUMNS = Shape(4, 256, 64)
LOOPED_BYTE_COLUMNS = Shape(4, 320, 64)
LOOPED_BYTE_COLUMNS_BY_WARPS = Shape(16, 320, 16)
LOOPED_HEAVY_COLUMNS = Shape(8, 160, 32)
LOOPED_FOLDED_COLUMNS = Shape(2, 128, 32)
OWN_LANES = Shape(4, 128, 32)
# Where arithmetic is the limit, one warp has no barriers, and long runs leave few combines between lanes.
COSTLY_COMBINE = Shape(1, 128, 16)
COSTLY_LONG_ROWS = Shape(2, 128, 16)
EXPANDING = Shape(1, 256, 64)
SPLIT = Shape(4, 256, 64)
SPLIT_HOLDING = Shape(4, 512, 64)
SPLIT_HOLDING_COLUMNS = Shape(8, 256, 64)
SPLIT_HOLDING_HEAVY = Shape(4, 384, 32)
SPLIT_HOLDING_STORES = Shape(4, 256, 16)
SPLIT_HOLDING_MANY_LEAVES = Shape(8, 384, 16)
SPLIT_HOLDING_LARGE = Shape(8, 640, 32)
SPLIT_HOLDING_WIDE = Shape(8, 256, 32)
# Without vectors, each element costs an address and a mask.
LONGEST_SCALAR_SINGLE_PASS = Shape(8, 64, 8)
RAGGED_ROWS = Shape(1, 128, 8)
SCALAR_SPLIT = Shape(8, 128, 16)
TREE_ROWS = Shape(4, 256, 8)
TREE_COLUMNS = Shape(8, 192, 8)
TREE_FEW_COLUMNS = Shape(8, 384, 16)
TREE_ONE_WARP = Shape(1, 256, 16)
TREE_EXPANDING = Shape(2, 512, 32)
TREE_SPLIT = Shape(4, 384, 32)
TREE_SPLIT_COLUMNS = Shape(4, 768, 32)
TREE_SPLIT_BRIEF = Shape(4, 384, 16)
LONGEST_TREE = Shape(16, 256, 8)
LONGEST_TREE_COLUMNS = Shape(8, 256, 32)
LONGEST_SCATTERING_TREE = Shape(4, 512, 64)
# Every step of a fold is another inlined copy of the combine, so a large one gets the tile with the fewest steps.
BULKY = Shape(1, 1 << 16, 2)

COSTLY_COST = 16  # of a kernel's combines, in simple ops
SHORTEST_RUN, COSTLY_RUN, TREE_RUN = 4, 8, 8  # of a lane along a scan
COLUMNS = 64  # of a looped tile across an outer axis, or half as many where that is needed to fill the GPU
SPLIT_COLUMNS, WIDE_COLUMNS, CROSSWISE_COLUMNS, NARROW = 32, 128, 8, 4
FEWEST_PREFIXED = 4  # lanes along a tree, below which a butterfly is shorter
SHORT_COLUMN = 64
SHORT_ROWS = range(8, 129)  # whose reductions would otherwise be mostly shuffles
THREE_BLOCKS, TWO_LARGE_BLOCKS = 168, 128  # the registers that allow so many, of four warps and of eight
SHARING_ROWS = (8, 4, 2)  # of an expanding tile, which share the loads that don't vary across them
MOST_STEPS_BEFORE_SPLIT = 8
MOST_REARRANGED_WORDS = 96  # that a thread loads, if changes of layout need registers too
MOST_POLLED_WORDS = 64  # by a thread of a split kernel. Each has code of its own, and hundreds take minutes to compile
LARGEST_POLL = 1 << 15  # in words. Folding so many may take more shared memory than there is
LEAD_BYTES = 4 << 20  # far enough for a prefix to be ready, and near enough for the data to still be in L2
LONGEST_CACHED_ROW = 4 << 20
SMALL = 1 << 17  # elements, which take less time than a launch
BRIEF = 1 << 20  # elements, whose time is that of one block's instructions and waits
BRIEF_COLUMNS, BRIEF_RADIX = 8, 64
HALF_RESIDENT_BYTES = 64 << 10  # of a tile, for a block that has half of a multiprocessor's registers
