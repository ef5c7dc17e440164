"""Computes a kernel's nodes over one tile, with the folds that fit it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property

import sympy
import torch

from tracekern.fuse.kernel import Node, loop_parts, walk
from tracekern.lower import folds
from tracekern.lower.accesses import Accesses
from tracekern.lower.builder import Builder, joined, named
from tracekern.lower.program import Value
from tracekern.lower.shares import shared_total
from tracekern.schedule.plan import Dim
from tracekern.schedule.shares import finishing_steps


class Tile(Accesses):
    @cached_property
    def _compact(self) -> _CompactTile:
        return _CompactTile(self)

    def home_of(self, node: Node) -> Tile:
        """The tile in whose layout the node is computed."""
        return self._compact if node in self.builder.plan.compact.nodes else self

    def store(self, store: Node) -> None:
        if (home := self.home_of(store)) is not self:
            return home.store(store)
        if store in self.builder.plan.shares:
            return self._store_shares(store)
        self.compute(store.sources)
        if store.op == "save":
            self._save(store)
        else:
            self._store(store, store.op, self.values[store.operands[0]])

    def _store_shares(self, store: Node) -> None:
        b, axis, leaf = self.builder, self.builder.plan.shares[store], finishing_steps(store)[-1]
        leaves, dim = self.leaves(fold := leaf.operands[0]), self.dims[axis]
        values = b.op("where", leaves.present, leaves.values[0], fold.detail.combine.identity[0])
        total, runs = shared_total(b, fold, b.broadcast(values, leaves.dims), leaves.dim, dim)
        lane = b.arange(leaves.dim)
        few = self._sampled(axis, runs, b.op("and", lane, dim.run - 1))
        masks = [b.op("lt", lane, dim.run)] * (dim.run < leaves.dim.extent)
        if not self.inside(axis).constant:
            masks.append(b.op("lt", few._term(axis), b.size(axis.size, f"{dim.name}_size")))
        few._inside[axis], few.values = b.all(masks), {leaf: total}
        few.compute(store.sources)
        few._store(store, "store", few.values[store.operands[0]])

    def compute(self, nodes: Iterable[Node]) -> None:
        for node in walk(nodes, self, self._is_made_elsewhere):
            if not node.loops <= self.loops or node in self:  # the other layout may have asked for it
                continue
            owner, has_results = self._owner(node.span), node.is_fold or node.op == "loop"
            if node not in owner:
                with self.builder.into(owner._body):
                    if has_results:
                        owner.results[node] = owner._fold(node) if node.is_fold else owner._loop(node)
                    else:
                        owner.values[node] = owner._value(node)
            if has_results:
                self.results[node] = owner.results[node]
            else:
                self.values[node] = owner.values[node]

    def _is_made_elsewhere(self, node: Node) -> bool:
        return node in self.builder.plan.compact.nodes

    def independent_loads(self, nodes: Iterable[Node]) -> list[Node]:
        loads = (node for node in nodes if node.op in ("load", "restore") and not node.sources)
        return sorted(loads, key=self.builder.plan.guides.__contains__)

    def load_ahead(self, nodes: Iterable[Node]) -> None:
        """Starts the loads among `nodes` that wait for nothing: no toolchain moves one past a store or a barrier."""
        b, loads = self.builder, [load for load in self.independent_loads(nodes) if load not in self.home_of(load)]
        if b.plan.fences_loads and b.plan.kind != "looped" and loads:
            raws = b.fenced([self.fetch(load) for load in loads])
            self.values |= {load: self.unpack(load, raw) for load, raw in zip(loads, raws)}
        for load in loads:
            self.home_of(load).compute([load])
        if b.plan.fences_loads and b.plan.kind == "looped":
            b.effect("barrier")  # or ptxas would put the next tile's loads off until the loop's end

    def leaves(self, fold: Node) -> folds.Leaves:
        self.compute(fold.operands)
        values = [self.values[leaf] for leaf in fold.operands]
        axis = fold.detail.axis
        fields = self.builder, fold, values, self.dims_of(fold.span), self.dims[axis], self.inside(axis)
        if fold in self.builder.plan.trees:
            return folds.TreeLeaves(*fields, self.count(axis))
        return folds.Leaves(*fields)

    def _fold(self, fold: Node) -> Sequence[Value]:
        if fold in self.builder.plan.products:
            return [self._product(fold)]
        leaves = self.leaves(fold)
        if starts := {leaf: self.values[start] for leaf, start in fold.detail.starts}:
            is_later = named(self.builder.op("gt", self.numbers[fold.detail.axis], 0), "has_checkpoint")
            return leaves.scan_from(folds.Prefix(starts, is_later))[0]
        return leaves.scan() if fold.op == "scan" else leaves.total()

    def _product(self, fold: Node) -> Value:
        b, axis = self.builder, fold.detail.axis
        factors, dtype = fold.operands[0].operands, b.plan.products[fold]
        values = [b.op("where", self.inside(axis), b.cast(self.values[factor], dtype), 0) for factor in factors]
        return b.emit("dot", values, Value(fold.dtype, self.dims_of(fold.axes), "product"), dim=self.dims[axis])

    def _loop(self, node: Node) -> Sequence[Value]:
        b, (step, carries, first, following) = self.builder, loop_parts(node)
        with b.loop() as loop:
            inner = copy.copy(self)
            for cache in ("values", "results", "_starts", "_terms", "_inside"):
                setattr(inner, cache, getattr(self, cache).copy())
            inner.loops, inner._body = self.loops | step.loops, b.body
            counter = inner.values[step] = loop.variable(b.constant(0), "step")
            loop.run_while(lambda: b.op("lt", counter, b.size(step.detail.count, "steps")))
            for carry, value in zip(carries, first):
                inner.values[carry] = loop.variable(self.values[value], "carry", self.dims_of(carry.axes))
            inner.compute(following)
            for carry, value in zip(carries, following):
                loop.update(inner.values[carry], inner.values[value])
            loop.update(counter, b.op("add", counter, 1))
        return [inner.values[carry] for carry in carries]

    def _value(self, node: Node) -> Value:
        b = self.builder
        if (home := self.home_of(node)) is not self:
            home.compute([node])
            return _relaid(b, b.broadcast(home.values[node], home.dims_of(node.axes)), self.dims_of(node.axes))
        match node.op:
            case "leaf":
                return self.results[node.operands[0]][node.detail]
            case "constant" if isinstance(node.detail, sympy.Basic):
                wide = torch.int64 if node.detail.is_integer else torch.float64
                return b.cast(b.size(node.detail, "scalar", wide), node.dtype)
            case "constant":
                return b.constant(node.detail, node.dtype)
            case "position":
                return b.cast(self.index(node.indices[0], "position"), node.dtype)
            case "holds":
                return b.all(self._holds(node.indices))
            case "load" | "restore":
                return self.unpack(node, self.fetch(node))
            case "checked":
                return self._checked(node)
            case "after":
                return self.values[node.operands[0]]
        return b.pointwise(node.op, [self.values[operand] for operand in node.operands], node.dtype)

    def _checked(self, node: Node) -> Value:
        b, position = self.builder, self.values[node.operands[0]]
        size = b.cast(b.size(node.detail.size, "table_size"), position.dtype)
        in_range = named(b.op("and", b.op("ge", position, 0), b.op("lt", position, size)), "in_range")
        mask = self._mask(node, node.indices)
        if mask.constant is not False:
            is_fine = in_range if mask.constant else b.op("or", in_range, b.op("not", mask))
            b.effect("check", is_fine, message=node.detail.message)
        return named(b.op("where", in_range, position, 0), "index")


class _CompactTile(Tile):
    """The same tile in the plan's second layout. The operands of its reductions come from the `wide` one."""

    def __init__(self, wide: Tile) -> None:
        super().__init__(wide.builder, wide.numbers, wide.outer._compact if wide.outer else None, wide.is_last_use)
        self._wide, self._body, self.dims = wide, wide._body, wide.builder.plan.compact.dims

    def home_of(self, node: Node) -> Tile:
        return self

    def _is_made_elsewhere(self, node: Node) -> bool:
        return node.is_fold

    def _fold(self, fold: Node) -> Sequence[Value]:
        b, leaves = self.builder, self._wide.leaves(fold)
        combine, totals = leaves.by_threads()
        across = Dim(leaves.dim.name, leaves.dim.place, run=leaves.dim.threads)
        moved = [_relaid(b, total, joined([across, *self.dims_of(fold.axes)])) for total in totals]
        return folds.reduce(b, combine, moved, across, b.all([]))[: len(fold.operands)]


def _relaid(b: Builder, value: Value, dims: tuple[Dim, ...]) -> Value:
    words = b.cast(value, torch.int32) if value.dtype in (torch.bool, torch.uint8, torch.int8) else value
    return b.cast(b.emit("relaid", [words], Value(words.dtype, dims, "moved")), value.dtype)
