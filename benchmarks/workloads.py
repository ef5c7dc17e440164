"""The workloads, as a user would write them. Decays are near 1, so that a result depends on far-away tiles."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tracekern as tk
from benchmarks import exact, matrices
from examples import tiles

Scan = Callable[..., Any]
Inputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Workload:
    fn: Callable[..., Any]
    shape: tuple[int, ...]
    draw: Callable[..., Inputs]  # random inputs for a shape
    answer: Callable[..., Any] | None  # in float64
    custom_scan: bool = False  # torch has no op for it, and `fn` takes the scan to use as `scan=`
    tolerance: float = 2e-4  # see `exact.error`
    host_bound: bool = False  # what counts is the host's time per call
    in_torch: Callable[..., Any] | None = None  # what torch and torch.compile run, where `fn` is not for them
    jax_only: bool = False  # torch's fused scan cannot express it
    gradients: bool = False  # the last input is a cotangent, and the other inputs' gradients are results too
    direct: bool = False  # the default backend calls `fn` outside `jit`

    def peers(self, device: str) -> tuple[str, ...]:
        if self.jax_only or self.gradients:  # torch.compile takes minutes over a scan's backward
            return ("jax",)
        # Off the GPU, torch's generic scan runs without the compiler.
        return ("torch.compile", "jax") if self.custom_scan and device != "cpu" else ("torch", "torch.compile", "jax")

    def make_inputs(self, device: torch.device | str, scale: float = 1.0) -> Inputs:
        """The same inputs each time, with about `scale` times the elements. Long dims take most of the change."""
        power = 1 + math.log(scale) / math.log(math.prod(self.shape))
        shape = self.shape if self.host_bound else tuple(max(2, round(size**power)) for size in self.shape)
        torch.manual_seed(0)
        with torch.device(device):
            return self.draw(*shape)

    def checker(self, inputs: Inputs) -> Callable[[exact.Result], float | None]:
        """What gives a result's error, as a share of its bound."""
        if self.answer is None:
            return lambda result: None
        return partial(exact.error, answer=self.answer(*inputs), tolerance=self.tolerance)

    def floor_bytes(self, inputs: Inputs, result: exact.Result) -> int | None:
        """The least traffic: each input read once, and once more by a backward pass, and each output written once."""
        if self.host_bound:
            return None
        return sum(x.nbytes for x in (*inputs, *(inputs[:-1] if self.gradients else ()), *exact.leaves(result)))


def affine(left: Inputs, right: Inputs) -> Inputs:
    (a0, b0), (a1, b1) = left, right
    return a0 * a1, b0 * a1 + b1


def ema(decay: Tensor, x: Tensor, scan: Scan = tk.associative_scan) -> Tensor:
    return scan(affine, (decay, x), -1)[1]


def ema_reverse(decay: Tensor, x: Tensor, scan: Scan = tk.associative_scan) -> Tensor:
    return scan(affine, (decay, x), -1, reverse=True)[1]


def mingru(z: Tensor, h: Tensor, scan: Scan = tk.associative_scan) -> Tensor:
    gate = torch.sigmoid(z.float())
    return scan(affine, (1 - gate, gate * h.float()), 1)[1].to(h.dtype)


def returns(reward: Tensor, done: Tensor, scan: Scan = tk.associative_scan) -> Tensor:
    return scan(affine, (0.99 * ~done, reward), 0, reverse=True)[1]


def selective_scan(u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, scan: Scan = tk.associative_scan) -> Tensor:
    step = F.softplus(dt.float())[:, :, None, :]
    decay = torch.exp(step * A[:, :, None])
    drive = step * u[:, :, None, :].float() * B[:, None].float()
    state = scan(affine, (decay, drive), -1)[1]
    return (state * C[:, None].float()).sum(2).to(u.dtype)


def lru(decay: Tensor, x: Tensor) -> Tensor:
    return tk.associative_scan(affine, (decay, x), 1)[1]


def segment_count(rows: int) -> int:
    return (rows + 15) // 16


def segment_sum(x: Tensor, ids: Tensor) -> Tensor:
    return tk.segment_reduce("sum", x, ids, segment_count(x.shape[0]))


def index_add(x: Tensor, ids: Tensor) -> Tensor:
    return x.new_zeros(segment_count(x.shape[0]), x.shape[1]).index_add_(0, ids, x)


def _normal(*shape: int, dtype: torch.dtype = torch.float32) -> Inputs:
    return (torch.randn(shape, dtype=dtype),)


def _ema_inputs(*shape: int) -> Inputs:
    return 1 - 1e-3 * torch.rand(shape) ** 4, torch.randn(shape)


def segment_sum_tiles(x: Tensor, ids: Tensor) -> Tensor:
    return tiles.segment_sum(x, ids, segment_count(x.shape[0]))


def matmul_tiles(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    return tiles.matmul(a, b, lambda total, rows, cols: total + bias[cols])


def addmm(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, a, b)


def _matmul_inputs(rows: int, inner: int, columns: int) -> Inputs:
    return tuple(torch.randn(shape).bfloat16() for shape in ((rows, inner), (inner, columns), (columns,)))


def _lru_inputs(*shape: int) -> Inputs:
    return torch.polar(*_ema_inputs(*shape)), torch.randn(shape, dtype=torch.complex64)


def _mingru_inputs(*shape: int) -> Inputs:
    return (torch.randn(shape) - 7).bfloat16(), torch.randn(shape).bfloat16()


def _returns_inputs(*shape: int) -> Inputs:
    return torch.randn(shape), torch.rand(shape) < 0.002


def _selective_scan_inputs(batch: int, channels: int, length: int, states: int = 16) -> Inputs:
    u, dt = torch.randn(batch, channels, length), torch.randn(batch, channels, length) - 4
    A = -torch.exp(7 * torch.rand(channels, states) - 4.5)
    B, C = torch.randn(batch, states, length), torch.randn(batch, states, length)
    return u.bfloat16(), dt.bfloat16(), A, B.bfloat16(), C.bfloat16()


def _segment_inputs(rows: int, width: int, spread: Callable[[Tensor], Tensor] = lambda ids: ids) -> Inputs:
    """Sixteenths add exactly, so a peer that adds a million rows one by one is still right."""
    return (16 * torch.randn(rows, width)).round() / 16, spread(torch.randint(segment_count(rows), (rows,))).sort()[0]


def _segment_sum(rows: int, width: int, **options: Any) -> Workload:
    draw = partial(_segment_inputs, width=width, **options)
    return Workload(segment_sum, (rows,), draw, lambda x, ids: index_add(x.double(), ids), in_torch=index_add)


def _cumsum(shape: tuple[int, ...], dim: int, host_bound: bool = False) -> Workload:
    answer = partial(exact.cumsum, dim=dim)
    return Workload(lambda x: torch.cumsum(x, dim), shape, _normal, answer, host_bound=host_bound)


def _torch_op(fn: Callable[[Tensor], Any], shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Workload:
    return Workload(fn, shape, partial(_normal, dtype=dtype), lambda x: fn(x.double()))


def _with_gradients(forward: Workload) -> Workload:
    """For a workload whose result is shaped like its first input."""

    def draw(*shape: int) -> Inputs:
        inputs = forward.draw(*shape)
        return *(x.requires_grad_() for x in inputs), torch.randn_like(inputs[0])

    def answer(*inputs: Tensor) -> Inputs:
        return exact.with_gradients(forward.answer, *map(exact.widen, inputs))

    return replace(forward, draw=draw, answer=answer, gradients=True)


_custom = partial(Workload, custom_scan=True)

WORKLOADS: dict[str, Workload] = {
    "cumsum_1d": _cumsum((2**27,), 0),
    "cumsum_rows": _cumsum((8192, 8192), 1),
    "cumsum_few_rows": _cumsum((8, 2**23), 1),
    "cumsum_short_rows": _cumsum((2**21, 32), 1),
    "cumsum_middle": _cumsum((8, 8192, 1024), 1),
    "cumsum_tall": _cumsum((2**20, 64), 0),
    "cummax_index": _torch_op(lambda x: tuple(torch.cummax(x, 1)), (2048, 32768)),
    "logcumsumexp": _torch_op(lambda x: torch.logcumsumexp(x, 1), (8192, 8192)),
    "ema_rows": _custom(ema, (8, 1536, 4096), _ema_inputs, partial(exact.recurrence, dim=2)),
    "ema_rows_reverse": _custom(
        ema_reverse, (8, 1536, 4096), _ema_inputs, partial(exact.recurrence, dim=2, reverse=True)
    ),
    "ema_1d": _custom(ema, (2**26,), _ema_inputs, partial(exact.recurrence, dim=0)),
    "mingru": _custom(mingru, (8, 4096, 2048), _mingru_inputs, exact.mingru),
    "returns_reverse": _custom(
        returns, (4096, 16384), _returns_inputs, lambda reward, done: exact.recurrence(0.99 * ~done, reward, 0, True)
    ),
    "biquad": _custom(
        matrices.biquad,
        (64, 2**19),
        matrices.biquad_inputs,
        lambda *inputs: exact.matrix_recurrence(*matrices.biquad_maps(*inputs))[..., 0],
        in_torch=matrices.biquad_by_hand,
    ),
    "lru": Workload(lru, (8, 8192, 512), _lru_inputs, partial(exact.recurrence, dim=1), jax_only=True),
    "kalman": Workload(matrices.kalman, (2**20,), matrices.kalman_inputs, exact.kalman, jax_only=True),
    # The float32 error of each step's exp adds up over the thousands of steps that a slow state remembers.
    "selective_scan": _custom(
        selective_scan, (4, 2048, 4096), _selective_scan_inputs, exact.selective_scan, tolerance=2e-3
    ),
    "softmax": _torch_op(lambda x: torch.softmax(x, 1), (16384, 8192), torch.bfloat16),
    "softmax_long": _torch_op(lambda x: torch.softmax(x, 1), (1024, 131072), torch.bfloat16),
    "argmax_rows": _torch_op(lambda x: torch.argmax(x, 1), (16384, 8192)),
    "segment_sum": _segment_sum(2**21, 32),
    "segment_sum_w1": _segment_sum(3 * 2**23, 1),
    "segment_sum_w3": _segment_sum(7 * 2**21, 3),
    "segment_sum_w256": _segment_sum(2**18, 256),
    "segment_sum_skewed": _segment_sum(2**21, 32, spread=lambda ids: ids.where(torch.rand(len(ids)) < 0.5, ids[0])),
    "segment_sum_sparse": _segment_sum(2**21, 32, spread=lambda ids: ids // 100 * 100),
    "segment_sum_tiles": replace(_segment_sum(2**21, 32), fn=segment_sum_tiles),
    "matmul_tiles": Workload(
        matmul_tiles, (2048,) * 3, _matmul_inputs, lambda *inputs: addmm(*map(Tensor.double, inputs)), in_torch=addmm
    ),
    "small_call": _cumsum((4, 256), 1, host_bound=True),
}
WORKLOADS |= {f"{name}_grad": _with_gradients(WORKLOADS[name]) for name in ("ema_rows", "mingru", "selective_scan")}


@dataclass(frozen=True)
class Named:
    name: str

    def __str__(self) -> str:
        return self.name

    def workload(self) -> Workload:
        return WORKLOADS[self.name]


# The rows of the headline's geometric mean.
HEADLINE = (
    *(name for name in WORKLOADS if name.startswith("cumsum_") or name.endswith("_grad")),
    *("cummax_index", "logcumsumexp", "ema_rows", "ema_1d", "mingru", "returns_reverse", "biquad"),
    *("selective_scan", "segment_sum"),
)

# Microseconds of hand-written kernels that this command does not run, from an earlier run on this device.
SPECIALISTS_DEVICE = "NVIDIA H100 80GB HBM3"
SPECIALISTS = {
    "ema_rows": (201, "accelerated-scan"),
    "ema_1d": (828, "CUB"),
    "mingru": (869, "FLA"),
    "selective_scan": (562, "mamba-ssm"),
    "segment_sum": (166, "Helion"),
    "ema_rows_grad": (554, "accelerated-scan"),
    "mingru_grad": (2179, "FLA"),
    "selective_scan_grad": (2996, "mamba-ssm"),
}
