"""The table of cases that every backend must agree on. A new feature adds rows here.

A case draws its arguments from a `Draw`, whose `shape` has the axis under test at `dim`. The tests vary both, so
one row covers inner and outer axes, and sizes that do and do not divide into tiles and vectors.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch._higher_order_ops import associative_scan as torch_scan

import tracekern as tk
from tracekern import associative_scan as scan
from tracekern.graph.ops import DTYPES, FLOATS, HALVES, INTS


@dataclass(frozen=True)
class Case:
    fn: Callable
    draw: Callable  # from a Draw to fn's arguments
    kernels: int | None = 1  # launches under the default schedule; one launch and no calls means no intermediate
    calls: tuple[str, ...] = ()  # the ops that run through PyTorch
    folds: bool = True  # it scans or reduces, so schedules matter
    thorough: bool = False  # a lone scan or reduction, worth running on every layout under every schedule
    long: bool = False  # also run along tens of thousands of elements, on a GPU
    cpu_fn: Callable | None = None  # the same function, where `fn` takes CUDA tensors only


class Draw:
    """Seeded tensors that have the same values on every device."""

    def __init__(self, shape, dim, device):
        self.shape, self.dim, self.device = shape, dim, device
        self.length, self.across = shape[dim], shape[dim + 1]
        self.generator = torch.Generator().manual_seed(0)

    def _sample(self, sampler, shape, dtype):
        return sampler(self.shape if shape is None else shape, generator=self.generator).to(self.device, dtype)

    def normal(self, shape=None, dtype=torch.float32):
        return self._sample(torch.randn, shape, dtype)

    def uniform(self, shape=None):
        return self._sample(torch.rand, shape, torch.float32)

    def ints(self, low, high, shape=None, dtype=torch.int64):
        return self._sample(partial(torch.randint, low, high), shape, dtype)

    def flags(self, per_line, shape=None):
        return self.uniform(shape) < per_line / self.length

    def decay(self, shape=None):
        """So near 1 that the last position still depends on the first."""
        return 1 - self.uniform(shape) * (2 / self.length)

    def of(self, dtype):
        if dtype.is_floating_point:
            return self.normal(dtype=dtype)
        return self.ints(-100 if dtype.is_signed else 0, 2 if dtype == torch.bool else 100, dtype=dtype)

    def spoiled(self, *values):
        """Many ties, and each of `values` about once in a line."""
        x = self.ints(-4, 5, dtype=torch.float32)
        for value in values:
            x[self.flags(1)] = value
        return x

    def maps(self, shape=None):
        return self.ints(1, PRIME, shape, torch.int32), self.ints(0, PRIME, shape, torch.int32)

    def matrices(self):
        """Invertible, so that no product forgets a factor."""
        a, b = self.ints(0, 100, dtype=torch.int32), self.ints(0, 100, dtype=torch.int32)
        return a * b + 1, a, b, torch.ones_like(a)


PRIME = 10007


def affine(left, right):
    (a0, b0), (a1, b1) = left, right
    return a0 * a1, b0 * a1 + b1


def modular(left, right):
    """Exact and not commutative: any misordering changes the result."""
    return tuple(x % PRIME for x in affine(left, right))


def matmul_2x2(a0, b0, c0, d0, a1, b1, c1, d1):
    return tuple(x & 0x3FFF for x in (a0 * a1 + b0 * c1, a0 * b1 + b0 * d1, c0 * a1 + d0 * c1, c0 * b1 + d0 * d1))


def statistics(left, right):
    (peak0, at0), (peak1, at1) = left["peak"], right["peak"]
    later = peak1 > peak0
    return {
        "peak": (torch.where(later, peak1, peak0), torch.where(later, at1, at0)),
        "total": left["total"] + right["total"],
        "seen": left["seen"] | right["seen"],
    }


def running_statistics(x, at, weight, flag, dim):
    return scan(statistics, {"peak": (x, at), "total": weight, "seen": flag}, dim)


def ema(a, b, dim):
    return scan(affine, (a, b), dim)[1]


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def mingru(z, h, dim):
    gate = torch.sigmoid(widened(z) - 3)
    return ema(1 - gate, gate * h, dim).to(h.dtype)


def nerf(density, colour, dim):
    alpha = 1 - torch.exp(-density)
    weight = alpha * tk.cumprod(1 - alpha, dim, exclusive=True)
    return (weight[..., None] * colour).sum(dim % density.ndim)


def selective_scan(u, dt, A, B, C):
    step = F.softplus(widened(dt) - 3)[:, :, None]
    state = ema(torch.exp(step * A[..., None]), step * u[:, :, None] * B[:, None], -1)
    return (state * C[:, None]).sum(2).to(u.dtype)


def selective_scan_inputs(d, dtype=torch.float32):
    u, dt, B, C = (d.normal((2, size, d.length), dtype) for size in (2, 2, 3, 3))
    return u, dt, -d.uniform((2, 3)), B, C


def top_p(logits, p, dim):
    ordered, order = logits.sort(dim, descending=True)
    return ordered.masked_fill(tk.cumsum(ordered.softmax(dim), dim, exclusive=True) > p, -math.inf), order


def epilogue_inputs(d):
    bias = d.normal((d.shape[1],))
    return d.normal((d.shape[0], 8)), d.normal((8, d.shape[1])), lambda y: torch.relu(y + bias)


def captured_inputs(d):
    offset = d.ints(-9, 9, (d.across,))
    return d.ints(-9, 9), lambda left, right: left + right + offset, d.dim


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def on(draw, fn, **options):
    """A case of `fn(x, dim)`."""
    return Case(fn, lambda d: (draw(d), d.dim), **options)


on_normal, on_maps = partial(on, Draw.normal), partial(on, Draw.maps)
on_ints = partial(on, lambda d: d.ints(-99, 99))
on_pair = partial(Case, draw=lambda d: (d.decay(), d.normal(), d.dim))
on_spoiled = partial(on, lambda d: d.spoiled(math.nan, math.inf, -math.inf))
on_ties = partial(on, Draw.spoiled)


def modular_scan(*, init=False, reset=False, **options):
    def draw(d):
        return d.maps(), d.dim, d.maps((d.across,)) if init else None, d.flags(3) if reset else None

    def fn(xs, dim, init, reset):
        return scan(modular, xs, dim, init=init, reset=reset, **options)

    return partial(Case, fn, draw)


def laid_out(view, grow=(1, 1)):
    """A scan over inputs that are views of tensors `grow` times as large."""
    return Case(
        lambda xs, dim: scan(modular, xs, dim),
        lambda d: (tuple(map(view, d.maps((d.shape[0] * grow[0], d.shape[1] * grow[1])))), d.dim),
    )


def rank_4(dim):
    shape = [2, 3, 2]
    return Case(lambda xs: scan(modular, xs, dim), lambda d: (d.maps((*shape[:dim], d.length, *shape[dim:])),))


def by_dtype(prefix, fn, dtypes):
    return {f"{prefix}_{str(t).removeprefix('torch.')}": on(partial(Draw.of, dtype=t), fn) for t in dtypes}


SCANS = {
    "modular": modular_scan()(thorough=True, long=True),
    "modular_reverse": modular_scan(reverse=True)(thorough=True, long=True),
    "modular_init": modular_scan(init=True)(),
    "modular_exclusive": modular_scan(init=True, exclusive=True)(thorough=True, long=True),
    "modular_exclusive_reverse": modular_scan(init=True, exclusive=True, reverse=True)(),
    "modular_reset": modular_scan(reset=True)(long=True),
    "modular_reset_init_reverse": modular_scan(reset=True, init=True, reverse=True)(),
    "modular_reset_exclusive": modular_scan(reset=True, init=True, exclusive=True)(),
    "matrices_unpacked": on(Draw.matrices, lambda xs, dim: scan(matmul_2x2, xs, dim), long=True),
    "ema": on_pair(ema, thorough=True, long=True),
    "ema_number_leaf_and_init": on_normal(lambda x, dim: scan(affine, (0.97, x), dim, init=(1.0, 5.0))[1]),
    "mingru": Case(mingru, lambda d: (d.of(torch.bfloat16), d.of(torch.bfloat16), d.dim), long=True),
    "returns": Case(
        lambda reward, done, gamma, dim: scan(affine, (gamma * ~done, reward), dim, reverse=True)[1],
        lambda d: (d.normal(), d.flags(2), 0.99, d.dim),
    ),
    "reset_stops_nan": Case(
        lambda x, reset, dim: scan(torch.add, x, dim, reset=reset), lambda d: (d.spoiled(math.nan), d.flags(6), d.dim)
    ),
    "mixed_pytree": Case(
        running_statistics,
        lambda d: (d.of(torch.float16), d.ints(0, 2**40), d.of(torch.float64), d.flags(1), d.dim),
        long=True,
    ),
    "captured_tensor": Case(lambda x, combine, dim: scan(combine, x, dim), captured_inputs),
    "captured_float": Case(lambda x, c, dim: scan(lambda p, q: p + q + c, x, dim), lambda d: (d.normal(), 0.1, d.dim)),
    "keep_left_and_right": on_maps(lambda xs, dim: scan(lambda left, right: (left[0], right[1]), xs, dim)),
    "tk_cumsum_exclusive_reverse": on_normal(lambda x, dim: tk.cumsum(x, dim, reverse=True, exclusive=True)),
    "cumprod": on(Draw.decay, torch.cumprod),
    "cummax": on_spoiled(torch.cummax, long=True),
    "cummin": on_ties(torch.cummin),
    "logcumsumexp": on(lambda d: d.spoiled(-math.inf) * 30, torch.logcumsumexp),
    "torch_associative_scan": on_maps(
        lambda xs, dim: torch_scan(modular, xs, dim, reverse=True), cpu_fn=lambda xs, dim: scan(modular, xs, dim, True)
    ),
    **{f"rank_4_dim_{dim}": rank_4(dim) for dim in range(4)},
    "rank_1": Case(lambda xs: scan(modular, xs, 0), lambda d: (d.maps((5 * d.length,)),), long=True),
    **by_dtype("cumsum", torch.cumsum, (torch.bool, torch.int64, *HALVES, *FLOATS)),
    **by_dtype("wrapping_sum", lambda x, dim: scan(torch.add, x, dim), (torch.uint8, torch.int8, torch.int16)),
    **by_dtype("parity", lambda x, dim: scan(torch.logical_xor, x, dim), (torch.bool,)),
}

INPUTS = {
    "strided": laid_out(lambda x: x[1::2, ::3], grow=(2, 3)),
    "window": laid_out(lambda x: x[:, 1 : 1 + x.shape[1] // 2], grow=(1, 2)),
    "misaligned": laid_out(misaligned),
    "expanded": laid_out(lambda x: x[:1].expand(x.shape)),
    "one_transposed": Case(ema, lambda d: (d.decay(), d.normal(d.shape[::-1]).T, d.dim)),
    "broadcast_leaves": Case(
        lambda a, b, dim: scan(affine, (a, b), dim - 2 * (dim == 0)),
        lambda d: (d.decay(d.shape[1:]), d.normal((d.shape[0], 1)), d.dim),
    ),
    "length_1": Case(lambda xs: scan(modular, xs, 1), lambda d: (d.maps((d.across, 1)),), None, folds=False),
    "empty": Case(
        lambda x: (x.cumsum(0), x.cumsum(1), x.sum(0), x.prod(0), x.amax(1), tk.reduce(torch.add, x, 0, init=2.0)),
        lambda d: (d.normal((0, 3)),),
        None,
        folds=False,
    ),
    "rank_0": Case(lambda x: (x.exp(), x.cumsum(0), x.sum()), lambda d: (d.normal(()),), None, folds=False),
    "rank_0_leaf": Case(ema, lambda d: (d.decay(()), d.normal(), d.dim)),
}

VIEWS = {
    "flip_scan_flip": on_maps(lambda xs, dim: scan(modular, (xs[0].flip(dim), xs[1]), dim)[1].flip(0, 1)),
    "flatten_then_scan": on_ints(lambda x, dim: x.T.flatten().cumsum(0)),
    "scan_then_reshape": on_ints(lambda x, dim: x.cumsum(dim).reshape(x.shape[1], -1) + 1),
    "scan_then_transpose": on_ints(lambda x, dim: x.cumsum(dim).T * 2),
    "slice_then_scan": on_ints(lambda x, dim: (x[1:, 1:] - x[:-1, :-1]).cumsum(dim)),
    "scan_then_slice": on_ints(lambda x, dim: x.cumsum(dim)[1:, 1::2]),
    "scan_and_last": on_pair(lambda a, b, dim: ((h := ema(a, b, dim)), h.select(dim, -1))),
    "pad_then_scan": on_ints(lambda x, dim: F.pad(x, (2, 1, 1, 0), value=7).cumsum(dim)),
    "scan_then_pad": on_ints(lambda x, dim: F.pad(x.cumsum(dim), (1, 0, 1, 0)), kernels=None),
    "scan_minus_its_shift": on_ints(lambda x, dim: (y := x.cumsum(dim)) - y.roll(3, dim), kernels=None),
    "cat_roll_then_scan": on_ints(lambda x, dim: torch.cat([x.roll(5, dim), -x], dim).cumsum(dim)),
    "gather_then_scan": Case(
        lambda x, index, dim: x.gather(dim, index).cumsum(dim), lambda d: (d.normal(), d.ints(0, d.length), d.dim)
    ),
    "index_then_sum": Case(
        lambda table, ids, dim: table[ids].sum(dim), lambda d: (d.normal((11,)), d.ints(-11, 11), d.dim)
    ),
    "stack_select_pad": on_normal(
        lambda x, dim: F.pad(torch.stack([x, x.flip(dim)], 1).select(0, 1), (1, 2)), folds=False
    ),
}

REDUCTIONS = {
    "reduce_modular": on_maps(lambda xs, dim: tk.reduce(modular, xs, dim), thorough=True, long=True),
    "reduce_init_keepdim": on(Draw.matrices, lambda xs, dim: tk.reduce(matmul_2x2, xs, dim, True, init=(2, 3, 5, 7))),
    "sum": on_normal(torch.sum, thorough=True, long=True),
    **by_dtype("sum", lambda x, dim: x.sum(dim, keepdim=True), (torch.bool, torch.bfloat16)),
    "sum_of_exp_as_float64": on_normal(lambda x, dim: x.exp().sum(dim, dtype=torch.float64)),
    "sum_of_all": on_normal(lambda x, dim: x.sum()),
    "mean_of_two_dims": Case(lambda x: x.mean((0, 2)), lambda d: (d.normal((2, *d.shape)),)),
    "prod": on(lambda d: -d.decay(), torch.prod),
    "var_mean_std": on(lambda d: d.normal() + 100, lambda x, dim: (torch.var_mean(x, dim), x.std(dim, correction=0))),
    "amax_amin": on(Draw.decay, lambda x, dim: ((-x).amax(dim), x.amin(dim))),
    "max_min_with_nan": on_spoiled(lambda x, dim: (x.max(dim), x.min(dim))),
    "argmax_as_argument": Case(
        lambda x, fn, dim: fn(x, dim=dim), lambda d: (d.normal(), torch.argmax, d.dim), long=True
    ),
    "argmin_of_all_with_ties": on_ties(lambda x, dim: x.argmin()),
    "any_all": on(lambda d: d.flags(0.7), lambda x, dim: (x.any(dim), (~x).all(dim))),
    "logsumexp": on(lambda d: d.spoiled(-math.inf) * 30, torch.logsumexp),
    "norms": on_normal(lambda x, dim: [torch.linalg.vector_norm(x, order, dim) for order in (1, 2, math.inf)]),
}

FUSIONS = {
    "softmax": on_normal(torch.softmax, long=True),
    "log_softmax_float16": on(lambda d: d.of(torch.float16), torch.log_softmax),
    "layer_norm": Case(
        lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
        lambda d: (d.normal(), d.normal(d.shape[1:]), d.normal(d.shape[1:])),
    ),
    "rms_norm": Case(
        lambda x, weight: F.rms_norm(x, x.shape[-1:], weight), lambda d: (d.normal(), d.normal(d.shape[1:]))
    ),
    "chained_scans": on_maps(lambda xs, dim: scan(modular, (xs[0], scan(modular, xs, dim)[1]), dim), long=True),
    "scan_there_and_back": on_maps(
        lambda xs, dim: scan(modular, (xs[0], scan(modular, xs, dim)[1]), dim, reverse=True), kernels=None
    ),
    "scans_side_by_side": on_ints(lambda x, dim: (x.cumsum(dim), x.cummax(dim).values, x.sum(dim))),
    "scans_both_ways": on_ints(lambda x, dim: x.cumsum(dim) * tk.cumsum(x, dim, reverse=True)),
    "scans_on_both_axes": on_ints(lambda x, dim: x.cumsum(dim).cumsum(dim + 1), kernels=None),
    "reduce_then_scan": on(Draw.uniform, lambda x, dim: (x / x.sum(dim, keepdim=True)).cumsum(dim), long=True),
    "reduce_across_then_scan": on_ints(lambda x, dim: x.amax(dim + 1).cumsum(0)),
    "scan_then_reduce": on_ints(lambda x, dim: tk.cumsum(x, dim, reverse=True).amax(dim)),
    "scan_then_reduce_across": on_ints(lambda x, dim: x.cumsum(dim).sum(dim + 1)),
    "nerf": Case(nerf, lambda d: (1 - d.decay(), d.uniform((*d.shape, 3)), d.dim)),
    "selective_scan": Case(selective_scan, selective_scan_inputs, long=True),
    "selective_scan_bfloat16": Case(selective_scan, partial(selective_scan_inputs, dtype=torch.bfloat16)),
    "top_p": Case(top_p, lambda d: (d.normal(), 0.8, d.dim), calls=("sort",)),
    "matmul_epilogue": Case(lambda x, w, epilogue: epilogue(x @ w), epilogue_inputs, calls=("mm",), folds=False),
}


def any_dtype(x, y):
    casts = [x.to(dtype) for dtype in (torch.bool, torch.int32, torch.bfloat16, torch.float64)]
    return x + y, x * y, x < y, x == y, torch.where(x > y, x, y), torch.maximum(x, y), *casts


def int_ops(x, y):
    return x // (y | 1), x % (y | 1), x ^ ~y, x >> (y & 3), x << (y & 3), (x - y).abs(), x.clamp(3, 50)


def float_ops(x, y):
    smooth = x.exp(), x.abs().log1p(), x.sin(), x.tanh(), x.sigmoid(), F.gelu(x), F.silu(x), x.abs().rsqrt()
    return *smooth, x / y, x.floor(), torch.arange(x.shape[1], device=x.device) * x + torch.full_like(y, 0.3)


def pointwise(dtype):
    more = int_ops if dtype in INTS else float_ops if dtype.is_floating_point else torch.logical_xor
    return Case(lambda x, y: (any_dtype(x, y), more(x, y)), lambda d: (d.of(dtype), d.of(dtype)), folds=False)


POINTWISE = {f"pointwise_{str(dtype).removeprefix('torch.')}": pointwise(dtype) for dtype in DTYPES}

CASES = SCANS | INPUTS | VIEWS | REDUCTIONS | FUSIONS | POINTWISE
