"""Turns "this variable at this point" into kernel nodes. Views become index arithmetic on the way.

A variable's node is its true value wherever the point lies inside it, and harmless elsewhere: loads check
their own bounds, so no mask has to travel down from a `concat` or a `slice`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from tracekern.facts import Facts, product
from tracekern.fuse import combines, index
from tracekern.fuse.axes import Axes
from tracekern.fuse.index import Axis, Index, Lookup, Point, replaced
from tracekern.fuse.kernel import Buffer, Check, Fold, Node, Nodes
from tracekern.graph import Atom, Combine, Eqn, Literal, Var

VIEWS = ("broadcast", "reshape", "slice")
MOST_RECOMPUTATIONS = 16

# A rule yields the operands that it wants and is sent their nodes, so a long chain needs no deep stack.
Rule: TypeAlias = Generator[tuple[Atom, Point], Node, Node]


class Cut(Exception):
    """The results of `eqn` have to go through memory."""

    def __init__(self, eqn: Eqn, reason: str) -> None:
        self.eqn, self.reason = eqn, reason


@dataclass
class Context:
    """What all the kernels of a graph share."""

    facts: Facts
    axes: Axes
    producers: Mapping[Var, Eqn]
    nodes: Nodes = field(default_factory=Nodes)
    origins: dict[Node, Eqn] = field(default_factory=dict)
    combines: dict[Combine, Combine] = field(default_factory=dict)


class Puller:
    def __init__(self, context: Context, buffer_of: Callable[[Var], Buffer | None], may_pick: bool = False) -> None:
        self.context, self.facts, self.make = context, context.facts, context.nodes.make
        self._buffer_of, self._may_pick = buffer_of, may_pick
        self._known: dict[tuple[Atom, Point], Node] = {}
        self._visits: Counter[Var] = Counter()

    def pull(self, atom: Atom, point: Point) -> Node:
        stack = [((atom, point), self._rule(atom, point))]
        node = None
        while stack:
            wanted, rule = stack[-1]
            try:
                request = next(rule) if node is None else rule.send(node)
            except StopIteration as finished:
                node = self._known[wanted] = finished.value
                stack.pop()
                continue
            if (node := self._known.get(request)) is None:
                stack.append((request, self._rule(*request)))
        assert node is not None
        return node

    def _rule(self, atom: Atom, point: Point) -> Rule:
        if isinstance(atom, Literal):
            return self.make("constant", atom.dtype, detail=atom.value)
        if self.facts.equal(product(atom.shape), 0):
            return self.make("constant", atom.dtype, detail=0)
        if (buffer := self._buffer_of(atom)) is not None:
            offset = index.flatten(point, buffer.strides, self.facts)
            indices = (offset, *index.inside(point, atom.shape, self.facts))
            return self.make("load", atom.dtype, indices=indices, detail=buffer)
        eqn = self.context.producers[atom]
        if eqn.primitive in VIEWS:
            return (yield eqn.inputs[0], self._viewed(eqn, point))
        if eqn.primitive == "iota":
            return self.make("position", atom.dtype, indices=point)
        self._visits[atom] += 1
        if self._visits[atom] > MOST_RECOMPUTATIONS:
            raise Cut(eqn, f"it is read at more than {MOST_RECOMPUTATIONS} different positions")
        match eqn.primitive:
            case "concat":
                return (yield from self._concat(eqn, point))
            case "gather":
                return (yield from self._gather(eqn, point))
            case "scan":
                return (yield from self._scan(eqn, atom, point))
            case "reduce":
                return (yield from self._reduce(eqn, atom, point))
        return self.make(eqn.primitive, atom.dtype, (yield from self._all(eqn.inputs, point)))

    def _all(self, atoms: Sequence[Atom], point: Point) -> Generator[tuple[Atom, Point], Node, list[Node]]:
        nodes = []
        for atom in atoms:
            nodes.append((yield atom, point))
        return nodes

    def _viewed(self, eqn: Eqn, point: Point) -> Point:
        operand, params = eqn.inputs[0], eqn.params
        if isinstance(operand, Literal):
            return ()
        if eqn.primitive == "reshape":
            return index.reshape(point, eqn.outputs[0].shape, operand.shape, self.facts)
        if eqn.primitive == "slice":
            return replaced(point, params["dim"], point[params["dim"]] * params["step"] + params["start"])
        return tuple(
            Index() if self.facts.equal(size, 1) else point[dim] for size, dim in zip(operand.shape, params["dims"])
        )

    def _holds(self, *conditions: Index) -> Node:
        return self.make("holds", torch.bool, indices=conditions)

    def _concat(self, eqn: Eqn, point: Point) -> Rule:
        dim, result = eqn.params["dim"], None
        at = point[dim]
        for piece in eqn.inputs:
            assert isinstance(piece, Var)
            low, high = index.extremes(at, self.facts)
            size = piece.shape[dim]
            if self.facts.at_least(size, 1) and self.facts.at_least(high, 0) and self.facts.at_least(size - 1, low):
                node = yield piece, replaced(point, dim, at)
                result = node if result is None else self.make("where", node.dtype, (self._holds(at), node, result))
            at -= size
        return result or self.make("constant", eqn.outputs[0].dtype, detail=0)

    def _gather(self, eqn: Eqn, point: Point) -> Rule:
        table, *positions = eqn.inputs
        assert isinstance(table, Var)
        looked_up = iter((yield from self._all(positions, point)))
        is_real = index.inside(point, eqn.outputs[0].shape, self.facts)
        source, checks = [], []
        for size, dim in zip(table.shape, eqn.params["dims"]):
            if dim is None:
                checks.append(self.make("checked", torch.int64, [next(looked_up)], is_real, Check(size, eqn.location)))
            source.append(point[dim] if dim is not None else Index.of(Lookup(checks[-1], size)))
        value = yield table, tuple(source)
        # The value may not depend on a position, as in a table of one row, which is still to be checked.
        return self.make("after", value.dtype, [value, *checks])

    def _fold(self, op: str, eqn: Eqn, result: Var, point: Point, axis: Axis, **how: bool) -> Rule:
        combine = eqn.params["combine"]
        combine = self.context.combines.setdefault(combine, combines.widened(combine))
        leaves = yield from self._all(eqn.inputs, point)
        leaves = [self._cast(leaf, combines.wide_dtype(leaf.dtype)) for leaf in leaves]
        fold = self.make(op, leaves[0].dtype, leaves, detail=Fold(axis, combine, **how))
        self.context.origins[fold] = eqn
        which = eqn.outputs.index(result)
        return self.make("leaf", leaves[which].dtype, [fold], detail=which)

    def _cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if node.dtype == dtype else self.make("cast", dtype, [node])

    def _free_axis(self, var: Var, dim: int, point: Point) -> Axis:
        return self.context.axes.along(var, dim, frozenset[Axis]().union(*(each.axes for each in point)))

    def _reduce(self, eqn: Eqn, result: Var, point: Point) -> Rule:
        dim, operand = eqn.params["dim"], next(atom for atom in eqn.inputs if isinstance(atom, Var))
        if self.facts.equal(operand.shape[dim], 1):
            return (yield eqn.inputs[eqn.outputs.index(result)], (*point[:dim], Index(), *point[dim:]))
        axis = self._free_axis(operand, dim, point)
        leaf = yield from self._fold("reduce", eqn, result, (*point[:dim], Index.of(axis), *point[dim:]), axis)
        return self._cast(leaf, result.dtype)

    def _scan(self, eqn: Eqn, result: Var, point: Point) -> Rule:
        dim, reverse, exclusive = (eqn.params[name] for name in ("dim", "reverse", "exclusive"))
        size, wanted = result.shape[dim], point[dim]
        if self.facts.equal(size, 1):
            return (yield eqn.inputs[eqn.outputs.index(result)], point)
        if not wanted.terms and self._may_pick:
            axis = self._free_axis(result, dim, point)
            at = Index.of(axis)
            leaf = yield from self._fold(
                "scan", eqn, result, replaced(point, dim, at), axis, reverse=reverse, exclusive=exclusive
            )
            flag = self._cast(self._holds(at - wanted, wanted - at), torch.int32)
            pick = self.make("reduce", leaf.dtype, [leaf, flag], detail=Fold(axis, combines.picking(leaf.dtype)))
            self.context.origins[pick] = eqn
            return self._cast(self.make("leaf", leaf.dtype, [pick], detail=0), result.dtype)

        # A scan fuses if some axis reads it in order from its start: level with it, or one behind.
        rank = wanted.mirrored(size) if reverse else wanted
        others = replaced(point, dim, Index())
        for axis in rank.terms:
            if not isinstance(axis, Axis) or any(axis in each.axes for each in others):
                continue
            for backwards, order in ((False, Index.of(axis)), (True, Index.of(axis).mirrored(axis.size))):
                lag = order - rank
                for behind in (0,) if exclusive else (0, 1):
                    if not lag.terms and self.facts.equal(lag.offset, behind):
                        at = replaced(point, dim, order.mirrored(size) if reverse else order)
                        how = {"reverse": backwards, "exclusive": exclusive or behind == 1}
                        return self._cast((yield from self._fold("scan", eqn, result, at, axis, **how)), result.dtype)
        raise Cut(eqn, "the scan is read out of order")
