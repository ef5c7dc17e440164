"""Has a forward pass's kernels save a scan's state now and then, and the backward's start each tile from there.

The two know a scan by its origin, and agree on where a state lies by the scan's own shape, whatever their axes are.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sympy
import torch

from tracekern.facts import Facts, product
from tracekern.fuse import index
from tracekern.fuse.index import Axis, Index, Point, Quotient, Remainder
from tracekern.fuse.kernel import Buffer, Checkpoints, Kernel, Node, Nodes
from tracekern.fuse.partition import Partition
from tracekern.fuse.simplify import mirrored
from tracekern.fuse.windows import View
from tracekern.graph import Shape, Size
from tracekern.torch_internals import FloorDiv

type Leaf = tuple[tuple[int, int] | None, torch.dtype]  # its origin, and its dtype in a kernel


class Kept(NamedTuple):
    leaf: Leaf
    period: int


@dataclass(frozen=True)
class WholeScan:
    """A kernel's scan that covers all of a traced one."""

    node: Node
    leaves: Sequence[Leaf]
    length: Size
    rows: Size
    row: Index
    conditions: Sequence[Index]  # for the row to be real

    def buffer(self, number: int, kept: Kept) -> Checkpoints:
        shape = FloorDiv(self.length - 1, sympy.Integer(kept.period), evaluate=self.length.is_Integer), self.rows
        return Checkpoints(f"checkpoints{number}", kept.leaf[1], shape, index.row_major(shape), period=kept.period)

    def save(self, leaf: int, buffer: Checkpoints) -> Node:
        at, period, make = Index.of(self.node.detail.axis), sympy.Integer(buffer.period), Nodes().make
        offset = Index.of(Quotient(at, period)) * self.rows + self.row
        conditions = Index.of(Remainder(at, period)) + 1 - period, at.mirrored(self.length - 1), *self.conditions
        state = make("leaf", buffer.dtype, [self.node], detail=leaf)
        return make("save", buffer.dtype, [state], (offset, *conditions), buffer)

    def restore(self, buffer: Checkpoints) -> Node:
        at, period = Index.of(self.node.detail.axis), sympy.Integer(buffer.period)
        offset = (Index.of(Quotient(at, period)) - 1) * self.rows + self.row
        conditions = at - period, at.mirrored(self.length), *self.conditions
        return Nodes().make("restore", buffer.dtype, (), (offset, *conditions), buffer)


def _covers(point: Point, shape: Shape, facts: Facts) -> bool:
    """Whether each index counts through its dim, with axes of its own as digits."""
    terms: list[Any] = [term for at in point for term in at.terms]
    if len(set(terms)) < len(terms) or not all(isinstance(term, Axis) for term in terms):
        return False
    for at, size in zip(point, shape):
        counted: Size = sympy.S.One
        digits: dict[Any, Size] = {axis: step if facts.at_least(step, 0) else -step for axis, step in at.terms.items()}
        while axis := next((axis for axis in digits if facts.equal(digits[axis], counted)), None):
            counted *= axis.size
            del digits[axis]
        if digits or not facts.equal(index.extremes(at, facts)[0], 0) or not facts.at_least(counted, size):
            return False
    return True


def whole_scans(kernel: Kernel, facts: Facts) -> Iterator[WholeScan]:
    for node in kernel.folds:
        origin = node.detail.origin
        if node.op != "scan" or not any(var.origin for var in origin.eqn.outputs):
            continue
        point, dim, shape = origin.point, origin.eqn.params["dim"], origin.eqn.outputs[0].shape
        others, sizes = point[:dim] + point[dim + 1 :], shape[:dim] + shape[dim + 1 :]
        if any(at.lookups for at in point) or not facts.at_least(node.detail.axis.size, shape[dim]):
            continue
        row = index.flatten(others, index.row_major(sizes), facts)
        # An index that runs past its dim, as in a piece of a concat, does not reach the next rows.
        is_flat = not index.inside(others[1:], sizes[1:], facts)
        if not (_covers(others, sizes, facts) or (is_flat and _covers((row,), (product(sizes),), facts))):
            continue
        for move in origin.moves:
            others = tuple(at.substitute(move, lambda node: node) for at in others)
        if index.axes_of(others) <= node.axes:
            leaves = [(var.origin, leaf.dtype) for var, leaf in zip(origin.eqn.outputs, node.operands)]
            row = index.flatten(others, index.row_major(sizes), facts)
            yield WholeScan(node, leaves, shape[dim], product(sizes), row, index.inside(others, sizes, facts))


def savable(kernel: Kernel, facts: Facts) -> dict[Leaf, WholeScan]:
    forwards = (scan for scan in whole_scans(kernel, facts) if not scan.node.detail.reverse)
    return {leaf: scan for scan in forwards for leaf in scan.leaves if leaf[0]}


def saving(parts: Partition, kept: Sequence[Kept], facts: Facts) -> Partition:
    """With the checkpoints as further outputs."""
    steps, buffers = list(parts.steps), dict[int, Buffer]()
    for position, step in enumerate(steps):
        if isinstance(step, Kernel):
            scans, saves = savable(step, facts), []
            for number, each in enumerate(kept):
                if number not in buffers and (scan := scans.get(each.leaf)):
                    buffers[number] = buffer = scan.buffer(number, each)
                    saves.append(scan.save(scan.leaves.index(each.leaf), buffer))
            steps[position] = Kernel((*step.stores, *saves))
    outputs = (View.whole(buffers[number]) for number in range(len(kept)))
    return replace(parts, steps=tuple(steps), outputs=(*parts.outputs, *outputs))


def resumed(
    kernel: Kernel, saved: Container[Leaf], buffer_of: Callable[[WholeScan, Leaf], Checkpoints], facts: Facts
) -> Kernel:
    """Each scan whose prefix is made of `saved` leaves starts from those. It goes forwards, as periods do."""

    def resumable(kernel: Kernel) -> dict[Node, tuple[WholeScan, list[int]]]:
        scans = ((scan, kernel.carried_leaves(scan.node)) for scan in whole_scans(kernel, facts))
        return {scan.node: (scan, carried) for scan, carried in scans if all(scan.leaves[n] in saved for n in carried)}

    if not (scans := resumable(kernel)):
        return kernel
    forwards = {node.detail.axis for node in scans if not node.detail.reverse}
    scans = resumable(kernel := mirrored(kernel, {node.detail.axis for node in scans} - forwards))

    def with_starts(nodes: Nodes, old: Node, new: Node) -> Node:
        if old not in scans or old.detail.reverse:
            return new
        scan, carried = scans[old]
        starts = tuple((n, scan.restore(buffer_of(scan, scan.leaves[n]))) for n in carried)
        return nodes.make("scan", new.dtype, new.operands, detail=replace(new.detail, starts=starts))

    return kernel.rewrite(node=with_starts)


def resuming(parts: Partition, kept: Sequence[Kept], facts: Facts) -> Partition:
    """With the checkpoints as further inputs."""
    numbers, buffers = {each.leaf: number for number, each in enumerate(kept)}, dict[int, Checkpoints]()

    def buffer_of(scan: WholeScan, leaf: Leaf) -> Checkpoints:
        return buffers.setdefault(numbers[leaf], scan.buffer(numbers[leaf], kept[numbers[leaf]]))

    steps = [resumed(step, numbers, buffer_of, facts) if isinstance(step, Kernel) else step for step in parts.steps]
    inputs = (buffers.get(number) or Buffer("unread", each.leaf[1], (), ()) for number, each in enumerate(kept))
    return replace(parts, steps=tuple(steps), inputs=(*parts.inputs, *inputs))
