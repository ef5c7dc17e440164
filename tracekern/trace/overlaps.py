"""Writes whose result in PyTorch depends on the order of the elements, which a functional graph does not have."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch

from tracekern.errors import TraceError, user_location
from tracekern.tensors import storage_id, tensors_in
from tracekern.torch_internals import view_base

_FILLS = ("fill_", "masked_fill_", "index_fill_")  # they read their value before they write
# These write to a copy that has its original's strides, even where those overlap, unless one of them is 0.
_WRITES_TO_COPY = ("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter")
# Any other op may write over the very tensor that it reads.
_MIXES_ELEMENTS = re.compile("index|scatter|gather|put|take|mm_?$|mv_?$|addr|conv|cross|foreach")


class Window(NamedTuple):
    """Where a tensor lies in its storage, in bytes. The last dim is that of one element's bytes."""

    offset: Any
    shape: Sequence[Any]
    strides: Sequence[Any]

    @classmethod
    def of(cls, x: torch.Tensor) -> "Window":
        offset, *strides = (sympy.sympify(n) * x.itemsize for n in (x.storage_offset(), *x.stride()))
        return cls(offset, sympy.Tuple(*x.shape, x.itemsize), sympy.Tuple(*strides, 1))


@dataclass(frozen=True)
class Write:
    name: str
    windows: Sequence[Window]  # the one written, then the operands in the same storage
    location: str | None

    def check(self, written: Window, *read: Window) -> None:
        """Takes `windows` at one call's sizes."""
        is_expanded = any(size > 1 and stride == 0 for size, stride in zip(written.shape, written.strides))
        if 0 in written.shape or (is_expanded and self.name in _WRITES_TO_COPY):
            return
        if overlaps_itself(written):
            raise TraceError(
                f"`{self.name}` writes to a tensor whose elements share memory, as after `expand` or `unfold`: "
                "`.clone()` it first",
                self.location,
            )
        for other in read:
            if _overlap(written, other) and not self._is_harmless(written, other):
                raise TraceError(
                    f"`{self.name}` reads memory that it also writes, so its result would depend on the order: "
                    "`.clone()` the operand that it reads, or write a recurrence as a scan",
                    self.location,
                )

    def _is_harmless(self, written: Window, read: Window) -> bool:
        """Whether each element is read only for its own sake, or is copied onto itself."""
        is_alike = len(read.shape) <= len(written.shape) and read.shape[-1] == written.shape[-1]
        if _MIXES_ELEMENTS.search(self.name) or not is_alike:
            return False
        strides = [stride * (size > 1) for size, stride in zip(read.shape, read.strides)]
        dims = zip(written.shape, written.strides, [0] * (len(written.shape) - len(strides)) + strides)
        others = [(size, stride, own) for size, stride, own in dims if size > 1 and stride != own]
        if any(own or self.name != "copy_" for _, _, own in others):
            return False
        return _is_sum(read.offset - written.offset, [(stride, 0, size - 1) for size, stride, _ in others])


def risky_write(op: Any, written: torch.Tensor, args: Sequence[Any], kwargs: Any) -> Write | None:
    if op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return None
    name, others = op.overloadpacket.__name__, tensors_in((args, kwargs))
    del others[[x is written for x in others].index(True)]
    if name in _FILLS:
        others = []
    elif name == "index_put_" and args[2].ndim == 0 and written.is_cpu and not any(args[3:]):  # a fill too, there
        others.pop()
    read = [x for x in others if storage_id(x) == storage_id(written)]
    if not read and view_base(written) is written:
        return None
    return Write(name, [Window.of(x) for x in (written, *read)], user_location())


def write_to_copy(op: Any, args: Sequence[Any]) -> Write | None:
    name = op.overloadpacket.__name__
    return Write(name, [Window.of(args[0])], user_location()) if name in _WRITES_TO_COPY else None


def _overlap(a: Window, b: Window) -> bool:
    terms = [(stride, 0, size - 1) for size, stride in zip(a.shape, a.strides)]
    terms += [(stride, 1 - size, 0) for size, stride in zip(b.shape, b.strides)]
    return 0 not in b.shape and _is_sum(b.offset - a.offset, terms)


def overlaps_itself(x: Window) -> bool:
    terms = [(stride, 1 - size, size - 1) for size, stride in zip(x.shape, x.strides) if size > 1]
    return any(_is_sum(0, [(stride, 1, high), *terms[dim + 1 :]]) for dim, (stride, _, high) in enumerate(terms))


def _reach(terms: Sequence[tuple[int, int, int]]) -> tuple[int, int]:
    return sum(stride * low for stride, low, _ in terms), sum(stride * high for stride, _, high in terms)


def _is_sum(total: int, terms: Sequence[tuple[int, int, int]]) -> bool:
    """Whether it is a sum of multiples of strides. A term is a stride, and its least and greatest factor."""
    terms = sorted((term for term in terms if term[0] and term[1:] != (0, 0)), reverse=True)
    if not terms:
        return total == 0
    for count in range(1, len(terms) + 1):  # or interleaved views would be tried element by element
        least, most = _reach(terms[count:])
        if (total - least) % math.gcd(*(stride for stride, _, _ in terms[:count])) > most - least:
            return False
    stride = terms[0][0]
    low, high = (sum(term[end] for term in terms if term[0] == stride) for end in (1, 2))
    rest = [term for term in terms if term[0] != stride]
    least, most = _reach(rest)
    factors = range(max(low, -((most - total) // stride)), min(high, (total - least) // stride) + 1)
    return any(_is_sum(total - factor * stride, rest) for factor in factors)
