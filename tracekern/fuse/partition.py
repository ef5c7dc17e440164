"""Cuts a graph into steps: fused kernels, and calls to PyTorch, over shared buffers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

import sympy

from tracekern.facts import Facts, product
from tracekern.fuse.approximate import approximate
from tracekern.fuse.axes import Axes
from tracekern.fuse.index import Axis, Index, row_major
from tracekern.fuse.kernel import Buffer, Kernel, Node
from tracekern.fuse.pull import VIEWS, Context, Cut, Puller
from tracekern.fuse.simplify import simplify
from tracekern.fuse.stores import StoreFinder, obstacle
from tracekern.graph import Eqn, Graph, Shape, Size, Var


@dataclass(frozen=True)
class View:
    """A strided window on a buffer."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = sympy.S.Zero

    @staticmethod
    def whole(buffer: Buffer) -> View:
        return View(buffer, buffer.shape, buffer.strides)


@dataclass(frozen=True, eq=False)
class Call:
    """A step that runs through PyTorch."""

    eqn: Eqn
    operands: tuple[View, ...]
    writes: tuple[Buffer, ...]

    @property
    def label(self) -> str:
        return self.eqn.params["label"]

    @property
    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.operands]


@dataclass(frozen=True)
class Partition:
    inputs: tuple[Buffer, ...]
    steps: tuple[Kernel | Call, ...]
    outputs: tuple[View, ...]
    reasons: dict[Buffer, str]  # why each intermediate goes through memory


def misalignment(position: int) -> sympy.Symbol:
    """Stands for an input's address modulo 16."""
    return sympy.Symbol(f"misalignment{position}", integer=True)


def partition(graph: Graph, facts: Facts) -> Partition:
    partitioner = _Partitioner(graph, facts)
    while (result := partitioner.attempt()) is None:
        pass
    return result


def _operands(eqn: Eqn) -> list[Var]:
    return [atom for atom in eqn.inputs if isinstance(atom, Var)]


class _Partitioner:
    """Work is sorted into stages: a call or a cut puts what reads it into a later one."""

    def __init__(self, graph: Graph, facts: Facts) -> None:
        self.graph, self.facts = graph, facts
        self.calls = [eqn for eqn in graph.eqns if eqn.primitive == "call"]
        self.context = Context(facts, Axes(graph, facts), {var: eqn for eqn in graph.eqns for var in eqn.outputs})
        self.given = {
            var: self._buffer(var, var.name or f"in{n}", misalignment(n)) for n, var in enumerate(graph.inputs)
        }
        self.cuts: dict[Var, str] = {}

    @staticmethod
    def _buffer(var: Var, name: str, misaligned: Size = sympy.S.Zero) -> Buffer:
        return Buffer(name, var.dtype, var.shape, var.strides or row_major(var.shape), misaligned)

    def _is_made_by_call(self, var: Var) -> bool:
        return var not in self.given and self.context.producers[var].primitive == "call"

    def attempt(self) -> Partition | None:
        """None if it met new cuts, which change the stages."""
        self.stages = self._stages()
        self.worth_storing = self._worth_storing()
        self.buffers = dict(self.given)
        self.reasons: dict[Buffer, str] = {}
        self.pending: list[tuple[Var, Buffer]] = []
        self.names = (f"tmp{n}" for n in count())
        cuts_before = len(self.cuts)

        outputs = list(self._outputs())
        steps: dict[int, list[Kernel | Call]] = defaultdict(list)
        calls = [
            Call(eqn, tuple(self._operand(var, eqn) for var in _operands(eqn)), tuple(map(self._stored, eqn.outputs)))
            for eqn in self.calls
        ]
        stores: dict[int, list[Node]] = defaultdict(list)
        built = set()
        for var, buffer in self.pending:
            if buffer not in built and not self.facts.equal(product(var.shape), 0):
                built.add(buffer)
                stores[self.stages[var]].append(self._store(var, buffer))
        if len(self.cuts) > cuts_before:
            return None
        for call in calls:
            steps[self.stages[call.eqn.outputs[0]]].append(call)
        for stage, group in stores.items():
            steps[stage] += [approximate(simplify(kernel, self.facts)) for kernel in self._kernels(group)]
        ordered = _without_dead_stores([step for stage in sorted(steps) for step in steps[stage]], outputs)
        return Partition(tuple(self.given.values()), ordered, tuple(outputs), self.reasons)

    def _stages(self) -> dict[Var, int]:
        stages = dict.fromkeys(self.graph.inputs, 0)
        for eqn in self.graph.eqns:
            latest = max((stages[var] + (var in self.cuts) for var in _operands(eqn)), default=0)
            stages |= dict.fromkeys(eqn.outputs, latest + (eqn.primitive == "call"))
        return stages

    def _worth_storing(self) -> set[Var]:
        """What several stages use, and costs more bytes to compute again than to write and read back."""
        users = defaultdict(set)
        for eqn in self.graph.eqns:
            for var in _operands(eqn):
                users[var].add(self.stages[eqn.outputs[0]] - (eqn.primitive == "call"))

        def size(var: Var) -> Size:
            return product(var.shape) * var.dtype.itemsize

        sources = {var: {var} for var in self.graph.inputs}
        chosen = set()
        for eqn in self.graph.eqns:
            read = set[Var]().union(*(sources[var] for var in _operands(eqn)))
            for var in eqn.outputs:
                is_shared = len(users[var]) > 1 and eqn.primitive not in (*VIEWS, "call")
                if is_shared and self.facts.at_least(sum(map(size, read)), 3 * size(var)):
                    chosen.add(var)
                sources[var] = {var} if var in chosen or var in self.cuts or eqn.primitive == "call" else read
        return chosen

    def _stored(self, var: Var, reason: str | None = None, name: str | None = None) -> Buffer:
        if var not in self.buffers:
            self.buffers[var] = self._buffer(var, name or next(self.names))
            if not self._is_made_by_call(var):
                self.pending.append((var, self.buffers[var]))
            if reason is not None:
                self.reasons[self.buffers[var]] = reason
        return self.buffers[var]

    def _readable(self, root: Var, var: Var) -> Buffer | None:
        """The buffer from which the kernel that stores `root` loads `var`, unless it computes it."""
        if var in self.given or self._is_made_by_call(var):
            return self._stored(var)
        if var in self.cuts and self.context.producers[var] is not self.context.producers.get(root):
            return self._stored(var, self.cuts[var])
        if self.stages[var] < self.stages[root] and (var in self.buffers or var in self.worth_storing):
            return self._stored(var, "several steps use it")
        return None

    def _store(self, var: Var, buffer: Buffer) -> Node:
        while True:
            try:
                return StoreFinder(self.context, partial(self._readable, var), var, buffer).find()
            except Cut as cut:
                where = f" ({cut.eqn.primitive} at {cut.eqn.location})" if cut.eqn.location else ""
                self.cuts |= dict.fromkeys(cut.eqn.outputs, cut.reason + where)

    def _view(self, var: Var) -> View | None:
        """`var` as a window on an input or on a call's result, if it is one."""
        base = var
        while base not in self.given and (eqn := self.context.producers[base]).primitive in VIEWS and _operands(eqn):
            base = _operands(eqn)[0]
        if not (base in self.given or self._is_made_by_call(base)):
            return None
        if base is var:
            return View.whole(self._stored(var))
        axes = [Axis(size, dim) for dim, size in enumerate(var.shape)]
        point = tuple(Index() if self.facts.equal(axis.size, 1) else Index.of(axis) for axis in axes)
        load = Puller(self.context, partial(self._readable, var)).pull(var, point)
        if load.op != "load":
            return None
        offset = load.indices[0]
        if not all(term in axes and self.facts.at_least(step, 0) for term, step in offset.terms.items()):
            return None
        strides = (offset.step(axis) if at.terms else 1 for axis, at in zip(axes, point))
        return View(load.detail, var.shape, tuple(map(sympy.sympify, strides)), offset.offset)

    def _operand(self, var: Var, call: Eqn) -> View:
        return self._view(var) or View.whole(self._stored(var, f"{call.params['label']} reads it"))

    def _outputs(self) -> Iterator[View]:
        """Every result has memory of its own, as the graph does not tell a copy from an alias."""
        taken = set(self.given.values())
        for position, var in enumerate(self.graph.outputs):
            name = "out" if len(self.graph.outputs) == 1 else f"out{position}"
            fresh = self._buffer(var, name)
            view = self._view(var)
            if view is None and var not in self.buffers:
                view = View.whole(self._stored(var, name=name))
            elif view is None or view.buffer in taken or not self._is_laid_out_as(view, fresh):
                self.pending.append((var, fresh))
                view = View.whole(fresh)
            taken.add(view.buffer)
            yield view

    def _is_laid_out_as(self, view: View, buffer: Buffer) -> bool:
        dims = zip(view.shape, view.strides, buffer.strides)
        return all(self.facts.equal(size, 1) or self.facts.equal(ours, theirs) for size, ours, theirs in dims)

    def _kernels(self, stores: list[Node]) -> list[Kernel]:
        """Joins stores that share a load or a fold, where one kernel can do both."""
        kernels: list[Kernel] = []
        for store in stores:
            kernel = Kernel((store,))
            for other in list(kernels):
                joined = Kernel(other.stores + kernel.stores)
                if self._share_work(kernel, other) and obstacle(joined, self.facts) is None:
                    kernels.remove(other)
                    kernel = joined
            kernels.append(kernel)
        return kernels

    @staticmethod
    def _share_work(first: Kernel, second: Kernel) -> bool:
        ours, theirs = set(first.axes), set(second.axes)
        shared = set(first.nodes) & set(second.nodes)
        return (ours <= theirs or theirs <= ours) and any(node.is_fold or node.op == "load" for node in shared)


def _without_dead_stores(steps: list[Kernel | Call], outputs: list[View]) -> tuple[Kernel | Call, ...]:
    """An attempt at fusing that was given up may have asked for a buffer that nothing reads in the end."""
    needed = {view.buffer for view in outputs}
    kept: list[Kernel | Call] = []
    for step in reversed(steps):
        if isinstance(step, Kernel):
            step = Kernel(tuple(store for store in step.stores if store.detail in needed))
        if step.writes:
            kept.insert(0, step)
            needed.update(step.reads)
    return tuple(kept)
