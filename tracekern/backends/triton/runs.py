"""For generated Triton kernels: rearranges the runs of neighbours that each thread holds.

Splits and joins of pairs only rename registers, so no data moves between threads.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _scaled(shape: list[int], axis: int, times: int, over: int) -> list[int]:
    sides = list(shape)
    sides[axis] = sides[axis] * times // over
    return sides


@triton.constexpr_function
def _with_pairs(shape: list[int]) -> list[int]:
    return [*shape, 2]


@triton.jit
def deinterleave(x: tl.tensor, axis: tl.constexpr = -1, apart: tl.constexpr = 1) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd positions of each run. Along an outer axis, neighbours are `apart` elements apart."""
    pairs = tl.permute(tl.reshape(x, [x.numel // (2 * apart), 2, apart]), 0, 2, 1) if apart > 1 else x
    return tl.split(tl.reshape(pairs, _with_pairs(_scaled(x.shape, axis, 1, 2))))


@triton.jit
def interleave(even: tl.tensor, odd: tl.tensor, axis: tl.constexpr = -1, apart: tl.constexpr = 1) -> tl.tensor:
    pairs = tl.join(even, odd)
    if apart > 1:
        pairs = tl.permute(tl.reshape(pairs, [even.numel // apart, apart, 2]), 0, 2, 1)
    return tl.reshape(pairs, _scaled(even.shape, axis, 2, 1))


@triton.jit
def flip(x: tl.tensor, run: tl.constexpr) -> tl.tensor:
    """Reverses each run."""
    if run > 1:
        even, odd = deinterleave(x)
        x = interleave(flip(odd, run // 2), flip(even, run // 2))
    return x


@triton.jit
def _halve(x: tl.tensor, run: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first halves of the runs, and the second halves."""
    first, second = deinterleave(x)
    if run > 2:
        even_first, even_second = _halve(first, run // 2)
        odd_first, odd_second = _halve(second, run // 2)
        first, second = interleave(even_first, odd_first), interleave(even_second, odd_second)
    return first, second


@triton.jit
def _unhalve(first: tl.tensor, second: tl.tensor, run: tl.constexpr) -> tl.tensor:
    if run > 2:
        even_first, odd_first = deinterleave(first)
        even_second, odd_second = deinterleave(second)
        first, second = _unhalve(even_first, even_second, run // 2), _unhalve(odd_first, odd_second, run // 2)
    return interleave(first, second)


@triton.jit
def _firsts(x: tl.tensor, run: tl.constexpr) -> tl.tensor:
    """The first of each run, as a column."""
    return _firsts(deinterleave(x)[0], run // 2) if run > 1 else tl.reshape(x, [x.numel, 1])


@triton.jit
def load(pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor, run: tl.constexpr, vector: tl.constexpr) -> tl.tensor:
    """Gives each thread runs of several vectors. A plain load would give it one, and a scan more to shuffle."""
    if run == 1:  # flat, or Triton would deal its lanes out along the first dim
        flat = tl.load(pointer + tl.reshape(offsets, [offsets.numel]), tl.reshape(mask, [mask.numel]))
        values = tl.reshape(flat, offsets.shape)
    elif run == vector:  # Triton loses track of vectors at a split, so each is spelled out again
        vectors = _firsts(offsets, vector) // vector * vector + tl.arange(0, vector)
        values = tl.reshape(tl.load(pointer + vectors, _firsts(mask, vector)), offsets.shape)
    else:
        at, wanted = _halve(offsets, run), _halve(mask, run)
        first = load(pointer, at[0], wanted[0], run // 2, vector)
        values = _unhalve(first, load(pointer, at[1], wanted[1], run // 2, vector), run)
    return values


@triton.jit
def _transposed(x: tl.tensor, columns: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.trans(tl.reshape(x, [x.numel // columns, columns])), [x.numel])


@triton.jit
def load_scalars(pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor, run: tl.constexpr) -> tl.tensor:
    """The same without vectors, in one load, which compiles far sooner. Triton's own scan can't take its layout."""
    values = tl.load(pointer + _transposed(offsets, run), _transposed(mask, run))
    return tl.reshape(_transposed(values, offsets.numel // run), offsets.shape)


@triton.jit
def undeal(x: tl.tensor, run: tl.constexpr, runs: tl.constexpr, apart: tl.constexpr) -> tl.tensor:
    """Puts an outer dim whose runs are dealt out to threads in the order of its positions."""
    dealt = tl.reshape(x, [x.numel // (run * runs * apart), run, runs, apart])
    return tl.reshape(tl.permute(dealt, 0, 2, 1, 3), x.shape)


@triton.jit
def _parts(x: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """Takes apart each group of `count` neighbours, with the last one last."""
    if count == 1:
        parts = (x,)
    else:
        even, odd = deinterleave(x)
        parts = _parts(even, count // 2) + _parts(odd, count // 2)
    return parts


@triton.jit
def of_each_warp(x: tl.tensor, axis: tl.constexpr, apart: tl.constexpr, run: tl.constexpr) -> tl.tuple:
    """The slices of `x` along an axis across warps. Triton's own way there puts all the lanes' runs in one bank."""
    warps: tl.constexpr = x.shape[axis]
    lanes: tl.constexpr = x.numel // (warps * run)
    by_lanes = tl.permute(tl.reshape(x, [x.numel // (warps * apart), warps, apart // run, run]), 1, 3, 0, 2)
    at = tl.arange(0, x.numel)
    sources = (at % warps * run + at // warps % run) * lanes + at // (warps * run)
    gathered = tl.gather(tl.reshape(by_lanes, [x.numel]), sources, 0)
    return _parts(tl.reshape(gathered, _scaled(_scaled(x.shape, axis, 1, warps), -1, warps, 1)), warps)
