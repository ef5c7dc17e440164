"""The sweep's random cases: functions and inputs that no schedule was tuned on."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor

import tracekern as tk
from benchmarks import exact
from benchmarks.workloads import Inputs, Workload

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, torch.float32, torch.float64, *HALVES)  # the commonest is drawn twice as often
COMPLEX = (torch.complex64, torch.complex128)
SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_MOST_BYTES = 8e9  # of a case's tensors, which leaves room for the check
_LONGEST_CHECKED = 7e8  # for one real leaf, forward: whole sequences are checked in float64
_CHECKED_ELEMENTS = 1 << 22


def shared_decay(left: Inputs, right: Inputs) -> Inputs:
    """`h = a * h + b` for several states under one decay."""
    return left[0] * right[0], *(state * right[0] + drive for state, drive in zip(left[1:], right[1:]))


@dataclass(frozen=True)
class Op:
    fn: Callable[..., Any]  # of `dim`, `reverse` and the leaves
    answer: Callable[..., Any]  # for rows of float64, along their last dim
    dtypes: tuple[torch.dtype, ...]
    in_torch: Callable[..., Any] | None = None
    differentiable: tuple[torch.dtype, ...] = FLOATS + COMPLEX
    is_ours: bool = True  # it can be called outside `jit`
    is_scan: bool = True


OPS = {
    "cumsum": Op(
        lambda dim, reverse, x: tk.cumsum(x, dim, reverse),
        exact.running_sum,
        (*FLOATS, *FLOATS, *COMPLEX, *SIGNED, torch.uint8, torch.bool),
        torch.cumsum,
    ),
    "cumprod": Op(
        lambda dim, reverse, x: tk.cumprod(x, dim, reverse), exact.running_product, FLOATS + COMPLEX, torch.cumprod
    ),
    "recurrence": Op(
        lambda dim, reverse, *xs: tk.associative_scan(shared_decay, xs, dim, reverse),
        exact.unit_recurrence,
        FLOATS * 2 + COMPLEX + SIGNED,
    ),
    "last_state": Op(
        lambda dim, _, *xs: tk.reduce(shared_decay, xs, dim, keepdim=True),
        lambda *xs: [states[:, -1:] for states in exact.unit_recurrence(*xs)],
        FLOATS + COMPLEX + SIGNED,
        is_scan=False,
    ),
}


def _from_torch(fn: Callable[..., Any], answer: Any, dtypes: Any, differentiable: Any, is_scan: bool) -> Op:
    return Op(lambda dim, _, x: fn(x, dim), answer or partial(fn, dim=1), dtypes, fn, differentiable, False, is_scan)


OPS |= {
    "cummax": _from_torch(torch.cummax, exact.running_max, (*FLOATS, *SIGNED, torch.uint8), FLOATS, True),
    # In half precision, PyTorch's rules for these two gradients read a rounded result.
    "logcumsumexp": _from_torch(torch.logcumsumexp, exact.running_logsumexp, FLOATS, FLOATS[:3], True),
    "softmax": _from_torch(torch.softmax, None, FLOATS, FLOATS[:3], False),
    "sum": _from_torch(partial(torch.sum, keepdim=True), None, (*FLOATS, *COMPLEX, *SIGNED, torch.bool), FLOATS, False),
    "argmax": _from_torch(partial(torch.argmax, keepdim=True), None, FLOATS + SIGNED, (), False),
}
_WEIGHTS = {"cumsum": 4, "recurrence": 6, "cummax": 1.5}  # the others have 1


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...]  # the dims in memory, slowest first
    offset: int = 0  # each row is a slice of a longer one, from this element on
    broadcast: int | None = None

    def __str__(self) -> str:
        parts = [f"order {''.join(map(str, self.order))}"] * (self.order != tuple(sorted(self.order)))
        parts += [f"sliced from {self.offset}"] * bool(self.offset)
        return " ".join(parts + [f"broadcast over {self.broadcast}"] * (self.broadcast is not None)) or "contiguous"

    def make(self, shape: tuple[int, ...], values: Callable[[list[int]], Tensor]) -> Tensor:
        sizes = [1 if dim == self.broadcast else shape[dim] for dim in self.order]
        stored = values([*sizes[:-1], sizes[-1] + self.offset])[..., self.offset :]
        return stored.permute([self.order.index(dim) for dim in range(len(shape))]).expand(shape)


def _units(dtype: torch.dtype, sizes: list[int]) -> Tensor:
    """Products of these are exact, and forget nothing."""
    signs = (2 * torch.randint(2, sizes, dtype=torch.int8) - 1).to(dtype)
    return signs.where(torch.randint(2, sizes, dtype=torch.bool), 1j * signs) if dtype.is_complex else signs


def _steps(dtype: torch.dtype, sizes: list[int]) -> Tensor:
    """Sums of these are exact in float32, in any bracketing."""
    if dtype.is_complex:
        return torch.complex(_steps(dtype.to_real(), sizes), _steps(dtype.to_real(), sizes))
    counts = torch.randint(*((-8, 9) if dtype.is_signed else (0, 2)), sizes, dtype=torch.int8).to(dtype)
    return counts.div_(64) if dtype.is_floating_point else counts


def _spread(dtype: torch.dtype, sizes: list[int]) -> Tensor:
    if dtype.is_floating_point:
        return torch.randn(sizes, dtype=dtype)
    return torch.randint(min(torch.iinfo(dtype).max, 1 << 53), sizes, dtype=dtype)  # float64 holds these


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]
    dim: int
    dtype: torch.dtype
    layouts: tuple[Layout, ...]  # one for each leaf
    reverse: bool = False
    backward: bool = False
    direct: bool = False
    label: str = ""

    def __str__(self) -> str:
        layouts = [*map(str, self.layouts if len(set(self.layouts)) > 1 else self.layouts[:1])]
        parts = [f"{self.op} of {str(self.dtype).removeprefix('torch.')} {list(self.shape)}", f"dim {self.dim}"]
        parts += [f"{len(self.layouts)} leaves"] * (len(self.layouts) > 1) + [" / ".join(layouts)]
        parts += [flag for flag in ("reverse", "backward", "direct") if getattr(self, flag)]
        return f"{self.label} {', '.join(parts)}".strip()

    @property
    def suits_torch(self) -> bool:
        """Whether torch has the op, and won't take seconds over it: along most dims, its scans are serial."""
        op, length = OPS[self.op], self.shape[self.dim]
        if op.in_torch is None or self.reverse:
            return False
        if self.op in ("sum", "argmax") or (len(self.shape) == 1 and op.is_scan and self.op != "cummax"):
            return True
        return length <= (1 << 23 if self.dim == len(self.shape) - 1 else 1 << 15)

    def workload(self) -> Workload:
        op, dim = OPS[self.op], self.dim
        in_torch = op.in_torch and (lambda x: op.in_torch(x, dim))
        fn, tolerance = partial(op.fn, dim, self.reverse), max(2e-4, self._epsilon)
        options = {"in_torch": in_torch, "gradients": self.backward, "direct": self.direct}
        return _Sampled(fn, self.shape, self._draw, self._answer, tolerance=tolerance, case=self, **options)

    @property
    def _epsilon(self) -> float:
        return torch.finfo(self.dtype).eps if self.dtype in HALVES else 0

    def _draw(self, *shape: int) -> Inputs:
        first = {"cumsum": _steps, "sum": _steps, "cumprod": _units, "recurrence": _units, "last_state": _units}
        draws = [first.get(self.op, _spread), *[_steps] * (len(self.layouts) - 1)]
        leaves = [layout.make(shape, partial(draw, self.dtype)) for layout, draw in zip(self.layouts, draws)]
        if not self.backward:
            return tuple(leaves)
        keeps_length = OPS[self.op].is_scan or self.op == "softmax"
        sizes = [size if dim != self.dim or keeps_length else 1 for dim, size in enumerate(shape)]
        return *(x.requires_grad_() for x in leaves), _steps(self.dtype, sizes)

    def _answer(self, *rows: Tensor) -> exact.Result:
        def forward(*leaves: Tensor) -> list[Tensor]:
            turned = (lambda x: x.flip(1)) if self.reverse else lambda x: x
            return [*map(turned, exact.leaves(OPS[self.op].answer(*map(turned, leaves))))]

        rows = tuple(exact.widen(x).requires_grad_(self.backward) for x in rows)
        return exact.with_gradients(forward, *rows) if self.backward else forward(*rows)


@dataclass(frozen=True, kw_only=True)
class _Sampled(Workload):
    """Checks whole sequences: all of a small case's, and the first, the last and a sample of a large one's."""

    case: Case

    def checker(self, inputs: Inputs) -> Callable[[exact.Result], float]:
        shape = list(inputs[0].shape)
        most = max(1, _CHECKED_ELEMENTS // shape.pop(self.case.dim))
        count = math.prod(shape)
        if count <= most:
            picked = torch.arange(count)
        else:
            picked = torch.tensor(sorted({0, count - 1, *random.Random(0).choices(range(count), k=min(most, 4096))}))
        index = torch.unravel_index(picked.to(inputs[0].device), (1, *shape))

        def rows(x: Tensor) -> Tensor:
            return x.detach().movedim(self.case.dim, -1)[None][index]

        answer = exact.leaves(self.answer(*map(rows, inputs)))

        def error(result: exact.Result) -> float:
            got = [*map(rows, exact.leaves(result))]
            # Integers wrap, and the answer follows.
            want = [x if y.is_floating_point() or y.is_complex() else x.long().to(y.dtype) for x, y in zip(answer, got)]
            return exact.error(got, want, self.tolerance, relative=self.tolerance)

        return error

    def floor_bytes(self, inputs: Inputs, result: exact.Result) -> int | None:
        case = self.case
        if case.op == "logcumsumexp" or (case.op == "softmax" and case.dtype == torch.float64):
            return None  # arithmetic is the limit
        read_again = inputs[:-1] if case.backward and case.op not in ("cumsum", "sum") else ()
        return sum(map(_stored_bytes, (*inputs, *read_again, *exact.leaves(result))))


def _stored_bytes(x: Tensor) -> int:
    return x.itemsize * math.prod(size for size, stride in zip(x.shape, x.stride()) if stride)


def _draw_shape(rng: random.Random, elements: float) -> tuple[int, ...]:
    def near(size: float) -> int:
        whole = max(2, round(size))
        return rng.choice([whole, whole | 1, int(sympy.nextprime(whole - 1)), *[max(8, whole // 8 * 8)] * 2])

    shares = sorted(rng.expovariate(1) for _ in range(rng.randint(1, 4)))
    sizes = [near(elements ** (share / sum(shares))) for share in shares[:-1]]
    sizes.append(near(elements / math.prod(sizes)))
    return tuple(rng.sample(sizes, len(sizes)))


def _draw_layout(rng: random.Random, rank: int) -> Layout:
    plain = Layout(tuple(range(rank)))
    others = [replace(plain, offset=rng.choice([1, 2, 3, 5]))]
    if rank > 1:
        others += [Layout(tuple(rng.sample(range(rank), rank))), replace(plain, broadcast=rng.randrange(rank))]
    return plain if rng.random() < 0.45 else rng.choice(others)


def draw_case(seed: int, index: int, scale: float = 1.0) -> Case:
    """Depends on nothing else, so any case can be run again alone."""
    rng = random.Random(f"{seed} {index}")
    [name] = rng.choices(list(OPS), [_WEIGHTS.get(name, 1) for name in OPS])
    op = OPS[name]
    dtype, leaves = rng.choice(op.dtypes), rng.choice([2, 2, 2, 3, 4, 5, 6]) if op.in_torch is None else 1
    backward = dtype in op.differentiable and rng.random() < 0.3
    [exponents] = rng.choices([(3, 7), (7, 8.3), (8.3, 9.6)], [25, 65, 10])
    result_bytes = 8 * (name == "cummax" or dtype not in FLOATS + COMPLEX)
    element_bytes = (2 * leaves * dtype.itemsize + result_bytes) * (4 if backward else 1)
    shape = _draw_shape(rng, scale * min(10 ** rng.uniform(*exponents), 1e9, _MOST_BYTES / element_bytes))
    layout = _draw_layout(rng, len(shape))
    layouts = (_draw_layout(rng, len(shape)) if leaves > 1 and rng.random() < 0.3 else layout, *[layout] * (leaves - 1))
    reverse, direct = op.is_ours and op.is_scan and rng.random() < 0.25, op.is_ours and rng.random() < 0.3
    dim, weight = rng.randrange(len(shape)), leaves * (1 + dtype.is_complex) * (3 if name == "cummax" else 1)
    longest = int(_LONGEST_CHECKED / (weight * (6 if backward else 1) * (3 if len(shape) > 1 else 1)))
    shape = (*shape[:dim], min(shape[dim], longest), *shape[dim + 1 :])
    return Case(name, shape, dim, dtype, layouts, reverse, backward, direct, f"#{index}")
