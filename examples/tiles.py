"""Four kernels written by hand, over tiles that divide none of their sizes. Runs with or without a GPU."""

import torch

import tracekern as tk


def segment_sum(values, ids, segments):
    """Sums runs of equal ids inside each tile, so that only the end of a run needs an atomic add."""

    def add_within_run(left, right):
        (total0, id0), (total1, id1) = left, right
        return torch.where(id0 == id1, total0 + total1, total1), id1

    def body(rows, cols):
        here, has_next = ids[rows], rows.index + 1 < ids.shape[0]
        following = tk.load(ids, rows.index + 1, mask=has_next)
        totals, _ = tk.associative_scan(add_within_run, (values[rows, cols], here[:, None]), dim=0)
        ends = (here != following) | ~has_next | (rows.index % rows.block_size == rows.block_size - 1)
        return tk.scatter_add((here, cols), totals, mask=ends[:, None])

    return tk.tile_map(body, values.shape, out_shape=(segments, values.shape[1]))


def row_sums_and_column_peaks(x):
    sums = tk.tile_map(lambda rows: x[rows, :].sum(-1), x.shape[0], block=16)
    peaks = tk.tile_map(lambda _, cols: x[:, cols].amax(0, keepdim=True), (1, x.shape[1]), block=16)
    return sums, peaks


def last_state(a, b):
    """Where `h = a * h + b` ends up along each row."""

    def compose(left, right):
        return left[0] * right[0], left[1] * right[0] + right[1]

    def body(rows):
        def step(h, times):
            gain, offset = tk.associative_scan(compose, (a[rows, times], b[rows, times]), dim=1)
            return gain[:, -1] * h + offset[:, -1]

        return tk.tile_loop(step, a.shape[1], 0.0)

    return tk.tile_map(body, a.shape[0], block=4)


def matmul(a, b, epilogue):
    def body(rows, cols):
        total = tk.tile_loop(lambda total, k: total + a[rows, k].float() @ b[k, cols].float(), a.shape[1], 0.0)
        return epilogue(total, rows, cols).to(a.dtype)

    return tk.tile_map(body, (a.shape[0], b.shape[1]))


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        values, ids = torch.randn(1100, 3), torch.randint(20, (1100,)).sort().values
        x, decay = torch.randn(7, 70), torch.rand(7, 70)
        a, b, bias = torch.randn(70, 45), torch.randn(45, 67), torch.randn(67)
        sums, h = torch.zeros(20, 3).index_add(0, ids, values), torch.zeros(7)
    for time in range(70):
        h = decay[:, time] * h + x[:, time]

    for fn, arguments, expected in [
        (segment_sum, (values, ids, 20), sums),
        (row_sums_and_column_peaks, (a,), (a.sum(-1), a.amax(0, keepdim=True))),
        (last_state, (decay, x), h),
        (matmul, (a, b, lambda total, rows, cols: (total + bias[cols]).relu()), (a @ b + bias).relu()),
    ]:
        fast = tk.jit(fn)
        torch.testing.assert_close(fast(*arguments), expected, rtol=1e-4, atol=1e-4)
        print(fast.lower(*arguments, backend="triton"), end="\n\n")
    print(tk.testing.check(last_state, decay, x))
