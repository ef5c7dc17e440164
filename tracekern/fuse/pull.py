"""Turns "this variable at this point" into kernel nodes. Views become index arithmetic on the way.

A variable's node is its true value wherever the point lies inside it, and harmless elsewhere: loads check
their own bounds, so no mask has to travel down from a `concat` or a `slice`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch

from tracekern.facts import Facts, product
from tracekern.fuse import combines, index
from tracekern.fuse.axes import Axes, Blocking
from tracekern.fuse.index import Axis, Index, Lookup, Point, replaced
from tracekern.fuse.kernel import Buffer, Check, Fold, Node, Nodes, Origin, Repeat
from tracekern.graph import Atom, Combine, Eqn, Graph, Literal, Shape, Var

VIEWS = ("broadcast", "reshape", "slice")
MOST_RECOMPUTATIONS = 16
MOST_CARRIES = 256
MOST_INDEX_PARTS = 64

# A rule yields the operands that it wants and is sent their nodes, so a long chain needs no deep stack.
type Rule = Generator[tuple[Atom, Point], Node, Node]


class Cut(Exception):
    """Some variables have to go through memory."""

    def __init__(self, results: tuple[Var, ...], reason: str, location: str | None) -> None:
        self.results, self.reason, self.location = results, reason, location


@dataclass
class Context:
    """What all the kernels of a graph share."""

    facts: Facts
    axes: Axes
    producers: Mapping[Var, Eqn]
    nodes: Nodes = field(default_factory=Nodes)
    origins: dict[Node, Eqn] = field(default_factory=dict)
    combines: dict[Combine, Combine] = field(default_factory=dict)

    @staticmethod
    def of(graph: Graph, facts: Facts, blockings: Sequence[Blocking]) -> Context:
        eqns = list(graph.eqns)
        for eqn in eqns:
            eqns += eqn.params["body"].eqns if eqn.primitive == "loop" else ()
        return Context(facts, Axes(eqns, facts, blockings), {var: eqn for eqn in eqns for var in eqn.outputs})

    def ending(self, fold: Eqn) -> Eqn:
        """The step that adds a sum's starting value, which is no reason for another kernel. Otherwise `fold`."""
        readers = {eqn for eqn in self.producers.values() if not set(fold.outputs).isdisjoint(eqn.inputs)}
        if fold.primitive == "reduce" and len(readers) == 1:
            (reader,) = readers
            if reader.primitive == "add" and isinstance(reader.inputs[1], Literal):
                return reader
        return fold


def _as_index(node: Node) -> Index | None:
    if node.op == "constant" and (isinstance(node.detail, int) or getattr(node.detail, "is_integer", None) is True):
        return Index(offset=node.detail + 0)
    return node.indices[0] if node.op == "position" else None


def _linear(op: str, operands: Sequence[Node]) -> Index | None:
    """Arithmetic on positions stays an index, so that a gather by it is an ordinary strided load."""
    first, last = _as_index(operands[0]), _as_index(operands[-1])
    if first is None or last is None or op not in ("add", "sub", "mul") or not (first.terms or last.terms):
        return None
    if op != "mul":
        return first + last if op == "add" else first - last
    return None if first.terms and last.terms else first * last.offset if first.terms else last * first.offset


class Puller:
    """Pullers that read the same buffers can share `folds`, or each leaf of a fold would pull all the others again."""

    def __init__(
        self,
        context: Context,
        buffer_of: Callable[[Var], Buffer | None],
        may_pick: bool = False,
        folds: dict[Hashable, Node] | None = None,
    ) -> None:
        self._folds = {} if folds is None else folds
        self.context, self.facts, self.make = context, context.facts, context.nodes.make
        self._buffer_of, self._may_pick = buffer_of, may_pick
        self._known: dict[tuple[Atom, Point], Node] = {}
        self._visits: Counter[Var] = Counter()

    def pull(self, atom: Atom, point: Point) -> Node:
        if (atom, point) in self._known:
            return self._known[atom, point]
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
            except Cut as cut:
                raise self._at_smallest(cut, [atom for (atom, _), _ in stack[1:]]) from None
            if (node := self._known.get(request)) is None:
                stack.append((request, self._rule(*request)))
        assert node is not None
        return node

    def _at_smallest(self, cut: Cut, readers: Sequence[Atom]) -> Cut:
        """Where little of a result is read, such as a scan's last element, only that little is stored."""
        for var in reversed(readers):
            eqn = self.context.producers.get(var) if isinstance(var, Var) else None
            if eqn and eqn.primitive == "slice" and eqn.inputs[0] in cut.results:
                is_small = self.facts.at_least(product(cut.results[0].shape), 4 * product(eqn.outputs[0].shape))
                return Cut(eqn.outputs, cut.reason, cut.location) if is_small else cut
        return cut

    def _load(self, buffer: Buffer, var: Var, point: Point, strides: Shape) -> Node:
        indices = (index.flatten(point, strides, self.facts), *index.inside(point, var.shape, self.facts))
        return self.make("load", var.dtype, indices=indices, detail=buffer)

    def _rule(self, atom: Atom, point: Point) -> Rule:
        if isinstance(atom, Literal):
            return self.make("constant", atom.dtype, detail=atom.value)
        if self.facts.equal(product(atom.shape), 0):
            return self.make("constant", atom.dtype, detail=0)
        if (buffer := self._buffer_of(atom)) is not None:
            return self._load(buffer, atom, point, buffer.strides)
        eqn = self.context.producers[atom]
        if eqn.primitive == "as_real":
            buffer = self._buffer_of(cast(Var, eqn.inputs[0]))
            assert buffer is not None, "only what lies in memory can be reinterpreted"
            return self._load(buffer, atom, point, index.real_strides(buffer.strides))
        # Each reshape that splits an index can double the size of its expression.
        if eqn.primitive == "reshape" and sum(1 for at in point for _ in at.parts()) > MOST_INDEX_PARTS:
            raise Cut(eqn.outputs, "it is read through too many reshapes", eqn.location)
        if eqn.primitive in VIEWS:
            return (yield eqn.inputs[0], self._viewed(eqn, point))
        if eqn.primitive == "iota":
            return self.make("position", atom.dtype, indices=point)
        self._visits[atom] += eqn.primitive != "concat"  # picking from a stack computes nothing
        if self._visits[atom] > MOST_RECOMPUTATIONS:
            raise Cut(eqn.outputs, f"it is read at more than {MOST_RECOMPUTATIONS} positions", eqn.location)
        match eqn.primitive:
            case "concat":
                return (yield from self._concat(eqn, point))
            case "gather":
                return (yield from self._gather(eqn, point))
            case "scan":
                return (yield from self._scan(eqn, atom, point))
            case "reduce":
                return (yield from self._reduce(eqn, atom, point))
            case "loop":
                return _Body(self, eqn).result(eqn.outputs.index(atom), point)
        operands = yield from self._all(eqn.inputs, point)
        if atom.dtype == torch.int64 and (linear := _linear(eqn.primitive, operands)) is not None:
            return self.make("position", atom.dtype, indices=[linear])
        return self.make(eqn.primitive, atom.dtype, operands)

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
        table = cast(Var, eqn.inputs[0])
        positions = yield from self._all(eqn.inputs[1:], point)
        is_real = index.inside(point, eqn.outputs[0].shape, self.facts)
        source, checks = self.looked_up(eqn, table.shape, point, positions, is_real)
        value = yield table, source
        # The value may not depend on a position, as in a table of one row, which is still to be checked.
        return self.make("after", value.dtype, [value, *checks]) if checks else value

    def looked_up(
        self,
        eqn: Eqn,
        shape: Shape,
        point: Point,
        positions: Sequence[Node],
        conditions: Sequence[Index],
        masks: Sequence[Node] = (),
    ) -> tuple[Point, list[Node]]:
        """Where a gather or a scatter goes in its table, and the checks that this takes."""
        target, checks, remaining = [], [], iter(positions)
        is_checked = eqn.params.get("checked", True)
        for size, dim in zip(shape, eqn.params["dims"]):
            position = next(remaining) if dim is None else None
            at = point[dim] if position is None else _as_index(position)
            if position and (at is None or (is_checked and index.inside((at,), (size,), self.facts))):
                check = Check(size, eqn.params.get("message", "index out of range"))
                applies = masks if is_checked else [self.make("constant", torch.bool, detail=False)]
                checks.append(self.make("checked", torch.int64, [position, *applies], conditions, check))
                at = Index.of(Lookup(checks[-1], size))
            assert at is not None
            target.append(at)
        return tuple(target), checks

    def _fold(
        self, op: str, eqn: Eqn, result: Var, point: Point, axis: Axis, reverse: bool = False, exclusive: bool = False
    ) -> Rule:
        key = (eqn, point, axis, reverse, self._may_pick)
        if key not in self._folds:
            combine = eqn.params["combine"]
            combine = self.context.combines.setdefault(combine, combines.widened(combine))
            leaves = yield from self._all(eqn.inputs, point)
            leaves = [self._cast(leaf, combines.wide_dtype(leaf.dtype)) for leaf in leaves]
            how = Fold(axis, combine, reverse, Origin(eqn, point))
            self._folds[key] = self.make(op, leaves[0].dtype, leaves, detail=how)
        fold, which = self._folds[key], eqn.outputs.index(result)
        self.context.origins[fold] = eqn
        return self.make("leaf", fold.operands[which].dtype, [fold], detail=which + len(fold.operands) * exclusive)

    def _cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if node.dtype == dtype else self.make("cast", dtype, [node])

    def _reduce(self, eqn: Eqn, result: Var, point: Point) -> Rule:
        dim, operand = eqn.params["dim"], next(atom for atom in eqn.inputs if isinstance(atom, Var))
        if self.facts.equal(operand.shape[dim], 1):
            return (yield eqn.inputs[eqn.outputs.index(result)], (*point[:dim], Index(), *point[dim:]))
        axis = self.context.axes.along(operand, dim, index.axes_of(point))
        leaf = yield from self._fold("reduce", eqn, result, (*point[:dim], Index.of(axis), *point[dim:]), axis)
        return self._cast(leaf, result.dtype)

    def _scan(self, eqn: Eqn, result: Var, point: Point) -> Rule:
        dim, reverse, exclusive = (eqn.params[name] for name in ("dim", "reverse", "exclusive"))
        size, wanted = result.shape[dim], point[dim]
        if self.facts.equal(size, 1):
            return (yield eqn.inputs[eqn.outputs.index(result)], point)
        others = index.axes_of(replaced(point, dim, Index()))
        if self._may_pick and wanted.axes <= others:
            axis = self.context.axes.along(result, dim, others)
            at = Index.of(axis)
            leaf = yield from self._fold("scan", eqn, result, replaced(point, dim, at), axis, reverse, exclusive)
            flag = self._cast(self._holds(at - wanted, wanted - at), torch.int32)
            pick = self.make("reduce", leaf.dtype, [leaf, flag], detail=Fold(axis, combines.picking(leaf.dtype)))
            self.context.origins[pick] = eqn
            return self._cast(self.make("leaf", leaf.dtype, [pick], detail=0), result.dtype)

        # A scan fuses if some axis reads it in order from its start: level with it, or one behind.
        rank = wanted.mirrored(size) if reverse else wanted
        for axis in rank.terms:
            if not isinstance(axis, Axis) or axis in others:
                continue
            for backwards, order in ((False, Index.of(axis)), (True, Index.of(axis).mirrored(axis.size))):
                lag = order - rank
                for behind in (0,) if exclusive else (0, 1):
                    if not lag.terms and self.facts.equal(lag.offset, behind):
                        source = replaced(point, dim, order.mirrored(size) if reverse else order)
                        is_before = exclusive or behind == 1
                        leaf = yield from self._fold("scan", eqn, result, source, axis, backwards, is_before)
                        return self._cast(leaf, result.dtype)
        raise Cut(eqn.outputs, "a scan is read out of order", eqn.location)


class _Body(Puller):
    """Pulls through a loop's body. Each point at which the body reads a carry becomes a carry of the kernel's loop."""

    def __init__(self, outer: Puller, eqn: Eqn) -> None:
        super().__init__(outer.context, lambda var: None, may_pick=True)
        self._outer, self._eqn, self._body = outer, eqn, eqn.params["body"]
        self._step = self.make("step", torch.int64, detail=Repeat(self._body, eqn.params["count"]))
        self._carries: list[Node] = []

    def _rule(self, atom: Atom, point: Point) -> Rule:
        if atom not in self._body.inputs:
            return (yield from super()._rule(atom, point))
        which = self._body.inputs.index(atom) - 1
        if which < 0:
            return self.make("position", atom.dtype, indices=[Index.of(Lookup(self._step, self._step.detail.count))])
        if which >= len(self._eqn.outputs):
            return self._outer.pull(self._eqn.inputs[which], point)
        self._carries.append(self.make("carry", atom.dtype, [self._step], point, which))
        if len(self._carries) > MOST_CARRIES or any(
            node.loops >= self._step.loops for at in point for node in at.lookups
        ):
            raise Cut(self._body.inputs, "a loop's carry is read at positions that it computes", self._eqn.location)
        return self._carries[-1]

    def result(self, which: int, point: Point) -> Node:
        # Results of one shape are usually wanted together, and so share a loop.
        alike = [n for n, var in enumerate(self._eqn.outputs) if var.shape == self._eqn.outputs[which].shape]
        wanted = {n: self.pull(self._body.inputs[n + 1], point) for n in alike}[which]
        following = [self.pull(self._body.outputs[carry.detail], carry.indices) for carry in self._carries]
        first = [self._outer.pull(self._eqn.inputs[carry.detail], carry.indices) for carry in self._carries]
        loop = self.make("loop", wanted.dtype, [self._step, *self._carries, *first, *following])
        self.context.origins[loop] = self._eqn
        return self.make("leaf", wanted.dtype, [loop], detail=self._carries.index(wanted))
