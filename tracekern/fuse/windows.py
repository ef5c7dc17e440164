"""Recognises variables that are strided windows on a buffer, which PyTorch can read without a copy."""

from __future__ import annotations

from dataclasses import dataclass

import sympy

from tracekern.facts import Facts
from tracekern.fuse.index import Axis, Index
from tracekern.fuse.kernel import Buffer
from tracekern.fuse.pull import Cut, Puller
from tracekern.graph import Shape, Size, Var


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = sympy.S.Zero

    @staticmethod
    def whole(buffer: Buffer) -> View:
        return View(buffer, buffer.shape, buffer.strides)

    def is_laid_out_as(self, buffer: Buffer, facts: Facts) -> bool:
        dims = zip(self.shape, self.strides, buffer.strides)
        return all(facts.equal(size, 1) or facts.equal(ours, theirs) for size, ours, theirs in dims)


def window(var: Var, puller: Puller) -> View | None:
    """`var` has to be a chain of views of a buffer. None where strides can't express it."""
    facts = puller.facts
    axes = [Axis(size, dim) for dim, size in enumerate(var.shape)]
    point = tuple(Index() if facts.equal(axis.size, 1) else Index.of(axis) for axis in axes)
    try:
        load = puller.pull(var, point)
    except Cut:
        return None
    if load.op != "load":
        return None
    offset = load.indices[0]
    if not all(term in axes and facts.at_least(step, 0) for term, step in offset.terms.items()):
        return None
    strides = tuple(offset.step(axis) if at.terms else sympy.S.One for axis, at in zip(axes, point))
    return View(load.detail, var.shape, strides, offset.offset)
