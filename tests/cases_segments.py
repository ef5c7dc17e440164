"""Segments and scatters. They choose their own number of rows, since a tile of rows is longer than a layout.

Sums by atomic ops are of whole numbers, which come out the same in any order.
"""

from functools import partial

import torch
from cases import PRIME, Case, modular

import tracekern as tk

SEGMENTS = 40
ON_GPU = torch.cuda.is_available()


def rows_and_width(draw):
    """Three tiles for the interpreter, and many more on a GPU."""
    return 20_011 if ON_GPU else 200, 32 if draw.across % 2 == 0 else 17


def sorted_ids(draw, rows, dtype=torch.int64):
    """One segment holds two thirds of the rows, and the odd ones are empty."""
    ids = torch.where(draw.uniform((rows,)) < 2 / 3, 8, 2 * draw.ints(0, SEGMENTS // 2, (rows,)))
    return ids.sort().values.to(dtype)


def draw_neighbours(draw):
    rows, width = rows_and_width(draw)
    return draw.normal((50, width), torch.bfloat16), draw.ints(0, 50, (rows,)), sorted_ids(draw, rows, torch.int32)


def draw_maps(draw):
    rows = 20_011 if ON_GPU else 2100
    return *draw.maps((rows,)), sorted_ids(draw, rows).flip(0)


def draw_table(draw):
    rows, width = rows_and_width(draw)
    return draw.normal((rows, width)), sorted_ids(draw, rows)


def draw_writes(draw, dtype=torch.float32):
    """A base of 7 rows, more values than that, and an index for each of them."""
    return draw.ints(-9, 9, (7, draw.shape[1]), dtype), draw.ints(-9, 9, dtype=dtype), draw.ints(0, 7)


def draw_spoiled_writes(draw):
    base, _, index = draw_writes(draw)
    return base, draw.spoiled(torch.nan, torch.inf, -torch.inf), index


def put_rows(base, values, index):
    result = base.clone()
    result[index[:, 0] - 7] = values + 1
    return result


def index_add(base, values, index):
    return base.index_add(0, index[:, 0].int(), values * 2)


case = partial(Case, kernels=None, folds=False)

CASES = {
    "segment_sum": case(lambda x, ids: tk.segment_reduce("sum", x, ids, SEGMENTS), draw_table),
    "segment_mean_of_gather": case(
        lambda x, source, ids: tk.segment_reduce("mean", x[source], ids, SEGMENTS), draw_neighbours
    ),
    "segment_modular_unsorted": case(
        lambda a, b, ids: tk.segment_reduce(modular, (a, b), ids, SEGMENTS, init=(1, PRIME), sorted=False), draw_maps
    ),
    "index_add": case(index_add, draw_writes),
    "scatter_add_of_scan": case(
        lambda base, values, index: base.scatter_add(0, index, values.cumsum(1)),
        partial(draw_writes, dtype=torch.int64),
    ),
    "scatter_amin": case(
        lambda base, values, index: base.scatter_reduce(0, index, values, "amin"), draw_spoiled_writes
    ),
    "index_put": case(put_rows, draw_writes),
}
