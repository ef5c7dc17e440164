"""All the steps of a scan at once, as a function of the states before them and of the elements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tracekern.autodiff.folds import aligned, batch_shape, fold, sides
from tracekern.autodiff.products import Sparse, vjp
from tracekern.probes import OnStandIns
from tracekern.tensors import is_continuous
from tracekern.trace.primitives import Fold
from tracekern.trace.scans import segmented


def shifted(x: Tensor, dim: int, reverse: bool) -> Tensor:
    """Each position takes the value before it in the order of a scan, and the first takes zero."""
    padded = torch.constant_pad_nd(x, [*[0, 0] * (x.ndim - 1 - dim), int(not reverse), int(reverse)])
    return padded.narrow(dim, int(reverse), x.shape[dim])


@dataclass(frozen=True)
class Steps:
    how: Fold
    before: Sequence[Tensor]
    elements: Sequence[Tensor]
    captured: Sequence[Tensor]

    def _combined(self, *arguments: Tensor) -> list[Tensor]:
        right = sides(arguments, len(self.elements))[1]
        return [y.expand_as(x) for x, y in zip(right, self.how.combine(*arguments))]

    def pull(self, arguments: Sequence[Tensor], wanted: Sequence[int], cotangents: Sparse) -> Sparse:
        """The vjp of the combine, at arguments that it can take."""
        # With gradients on, torch's rule for `solve` does not need the factors, which a kernel does not have.
        with torch.set_grad_enabled(torch.is_grad_enabled() or self.how.rank is not None):
            return vjp(self._combined, arguments, wanted, cotangents)

    def to_left(self, cotangents: Sparse) -> Sparse:
        return self._to_side(0, cotangents, range(len(self.elements)))

    def to_right(self, cotangents: Sparse, wanted: Sequence[int]) -> Sparse:
        return self._to_side(len(self.elements), cotangents, wanted)

    def _to_side(self, start: int, cotangents: Sparse, wanted: Sequence[int]) -> Sparse:
        count, wanted = len(self.elements), [start + n for n in wanted]
        if self.how.rank is None:
            captured = [aligned(self.how, x, self.elements[0].ndim) for x in self.captured]
            found = self.pull([*self.before, *self.elements, *captured], wanted, cotangents)
            return {n - start: x for n, x in found.items()}

        def one(*arguments: Tensor) -> list[Tensor]:
            weights, inputs = arguments[: len(cotangents)], arguments[len(cotangents) :]
            found = self.pull(inputs, wanted, dict(zip(cotangents, weights)))
            return [found[start + n] for n in reached]

        reached = [n % count for n in self.reached(wanted, list(cotangents))]
        operands = [*cotangents.values(), *self.before, *self.elements]
        return dict(zip(reached, self.each(one, operands, [self.elements[n] for n in reached])))

    @cached_property
    def stand_ins(self) -> list[Tensor]:
        """Arguments for the combine. Nothing uses their values."""
        if self.how.rank is None:
            return [x.new_ones(()) for x in (*self.before, *self.elements, *self.captured)]
        return [*(x.new_ones(x.shape[self.how.rank :]) for x in (*self.before, *self.elements)), *self.captured]

    def reached(self, wanted: Sequence[int], results: Sequence[int]) -> list[int]:
        """The `wanted` arguments on which one of `results` depends."""
        with OnStandIns():
            cotangents = {n: self.stand_ins[n] for n in results if is_continuous(self.elements[n])}
            return sorted(self.pull(self.stand_ins, wanted, cotangents))

    def each(self, function: Callable[..., Sequence[Tensor]], operands: Sequence[Tensor], like: Any) -> list[Tensor]:
        """Maps a function of single elements and the captured tensors. Its results are laid out as `like`."""
        if not like:
            return []
        count = len(operands)

        def combine(*arguments: Tensor) -> list[Tensor]:
            _, right, captured = sides(arguments, count + len(like))
            return [*right[:count], *function(*right[:count], *captured)]

        # A reduction over two elements is a single use of its combine, which need not be associative then.
        blanks = [x.new_zeros(()).expand(x.shape) for x in like]
        rank = len(batch_shape(self.how, operands)) + 1
        how = Fold(combine, f"{self.how.name}_step", None, rank, 0, reduces=True, reverse=False, exclusive=False)
        return fold(how, [x.expand(2, *x.shape) for x in (*operands, *blanks)], self.captured)[count:]

    def backwards(self, combine: Any, leaves: Sequence[Tensor], captured: Sequence[Tensor] = ()) -> list[Tensor]:
        """A scan in the opposite direction, which restarts where this one does."""
        how = replace(self.how, name=f"{self.how.name}_adjoint", identity=None, reduces=False, exclusive=False)
        how = replace(how, combine=combine, reverse=not how.reverse)
        if not how.segmented:
            return fold(how, leaves, captured)
        return fold(restarting(how, len(leaves)), [*leaves, self.elements[-1]], captured)[:-1]


def restarting(how: Fold, count: int) -> Fold:
    """The fold with one more leaf after its `count`, which is true where it starts afresh."""

    def combine(*arguments: Tensor) -> list[Tensor]:
        left, right, captured = sides(arguments, count + 1)
        return segmented(lambda left, right: how.combine(*left, *right, *captured), left, right)

    return replace(how, combine=combine, segmented=True)
