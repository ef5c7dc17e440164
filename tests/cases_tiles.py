"""Tiles, on sizes that no block divides. Sums by atomic ops are of whole numbers, which no order can change."""

import torch
from cases import Case, modular

import tracekern as tk
from examples.tiles import last_state, matmul, row_sums_and_column_peaks, segment_sum

ON_GPU = torch.cuda.is_available()


def size(draw, odd, even):
    """An even size takes the vector path."""
    return even if draw.length % 2 == 0 else odd


def draw_segments(draw):
    rows, width = 20_011 if ON_GPU else 150, size(draw, 17, 48)
    return draw.ints(-9, 9, (rows, width), torch.float32), draw.ints(0, 40, (rows,)).sort().values, 41


def draw_matmul(draw, dtype):
    rows, inner, columns = 70, size(draw, 45, 80), size(draw, 67, 80)
    bias = draw.normal((columns,))
    a, b = draw.normal((rows, inner), dtype), draw.normal((inner, columns), dtype)
    return a, b, lambda total, rows, cols: (total + bias[cols]).relu()


def edges(x):
    """Everything here reads, or counts, what lies at a tile's far end."""

    def body(rows, cols):
        block = x[rows, cols]
        suffix = tk.associative_scan(lambda left, right: torch.maximum(left, right), -block.abs(), 1, reverse=True)
        return suffix + block.mean(1, keepdim=True) + block.cumsum(1)[:, -1:] + block.flip(0) + (cols.end - rows.begin)

    return tk.tile_map(body, x.shape, block=(4, 10))


def ordered_loop(a, b):
    def step(carry, tile):
        return modular(carry, tk.reduce(modular, (a[:, tile], b[:, tile]), 1))

    return tk.tile_loop(step, a.shape[1], (1, 0), block=10)


def tiled(fn, draw, kernels=1):
    """The blocks fix the plan, so one schedule is enough."""
    return Case(fn, draw, kernels, folds=False)


CASES = {
    "tile_segment_sum": tiled(segment_sum, draw_segments, kernels=2),
    "tile_rows_and_columns": tiled(row_sums_and_column_peaks, lambda d: (d.normal((35, size(d, 37, 40))) - 9,), 2),
    "tile_last_state": tiled(last_state, lambda d: (d.decay((6, size(d, 75, 80))), d.normal((6, size(d, 75, 80))))),
    "tile_matmul": tiled(matmul, lambda d: draw_matmul(d, torch.float32)),
    "tile_matmul_bfloat16": tiled(matmul, lambda d: draw_matmul(d, torch.bfloat16)),
    "tile_edges": tiled(edges, lambda d: (d.normal((7, d.length)),)),
    "tile_ordered_loop": tiled(ordered_loop, lambda d: (d.ints(1, 99, (3, d.length)), d.ints(0, 99, (3, d.length)))),
}
