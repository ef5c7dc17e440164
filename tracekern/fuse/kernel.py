"""The fused form: pointwise work, scans and reductions over one space of axes, ending in stores.

| op         | operands       | indices            | detail |
|------------|----------------|--------------------|--------|
| `constant` |                |                    | a number, or an expression that the host computes |
| `position` |                | the index          | |
| `holds`    |                | conditions         | |
| `load`     |                | offset, conditions | the buffer; where a condition fails the value is undefined |
| `checked`  | position, mask | conditions         | `Check`; 0 out of range, an error where mask and conditions hold |
| `after`    | value, checks  |                    | the value, once the checks have run |
| `scan`     | leaves         |                    | `Fold` |
| `reduce`   | leaves         |                    | `Fold` |
| `step`     |                |                    | `Repeat`; counts a loop's iterations |
| `carry`    | its step       | its point          | which of the loop's carries |
| `loop`     | step, carries, first values, next values | | |
| `leaf`     | a fold or loop |                    | which of its results |
| `store`    | value, mask    | offset, conditions | the buffer; `add_at` and `max_at` update it atomically |
| `save`     | a scan's leaf  | offset, conditions | `Checkpoints`; a store whose conditions hold once in a period |
| `restore`  |                | offset, conditions | `Checkpoints`; a load that only a tile's first position needs |

and the pointwise ops of the graph, with `fast_exp2`, `fast_mul` and `fast_div`. Masks are optional. An offset
counts elements of the access's dtype, which need not be the buffer's. A scan's results are the state after each
position, then the state before it, which is undefined at the first.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import sympy
import torch

from tracekern.fuse import combines
from tracekern.fuse.index import Axis, Index, Point, axes_of
from tracekern.graph import Combine, Eqn, Graph, Shape, Size

SCATTERS = {"set": "store", "add": "add_at", "max": "max_at"}


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    misalignment: Size = sympy.S.Zero  # its address modulo 16


@dataclass(frozen=True, eq=False, kw_only=True)
class Checkpoints(Buffer):
    """One leaf of a scan's state, for each row, after each whole period that more elements follow."""

    period: int


@dataclass(frozen=True)
class Origin:
    """A scan computes `eqn` at `point`, once each of `moves` has put indices in place of axes."""

    eqn: Eqn
    point: Point
    moves: tuple[Mapping[Axis, Index], ...] = ()


@dataclass(frozen=True)
class Fold:
    """What a scan or a reduction does. `reverse` folds from the axis's high end."""

    axis: Axis
    combine: Combine
    reverse: bool = False
    origin: Origin | None = field(default=None, compare=False)
    starts: tuple[tuple[int, Node], ...] = ()  # by leaf, what restores the prefix: such a scan crosses no tiles

    def moved(self, axes: Mapping[Axis, Index]) -> Fold:
        origin = self.origin
        return replace(self, origin=replace(origin, moves=(*origin.moves, axes))) if origin and axes else self


@dataclass(frozen=True)
class Check:
    size: Size
    message: str


@dataclass(frozen=True)
class Repeat:
    body: Graph  # tells loops apart
    count: Size


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    dtype: torch.dtype
    operands: tuple[Node, ...]
    indices: tuple[Index, ...]
    detail: Any
    axes: frozenset[Axis] = field(repr=False)  # those along which the value varies
    loops: frozenset[Repeat] = field(repr=False)  # those with whose iterations it varies

    @property
    def is_store(self) -> bool:
        return self.op in SCATTERS.values() or self.op == "save"

    @property
    def is_fold(self) -> bool:
        return self.op in ("scan", "reduce")

    @property
    def span(self) -> frozenset[Axis]:
        """The axes that computing it covers."""
        return self.axes | {self.detail.axis} if self.is_fold else self.axes

    @property
    def sources(self) -> tuple[Node, ...]:
        starts = (node for _, node in self.detail.starts) if self.op == "scan" else ()
        return (*self.operands, *starts, *(node for index in self.indices for node in index.lookups))

    def crosses_tiles(self, axis: Axis) -> bool:
        return self.is_fold and self.detail.axis is axis and not self.detail.starts


class Nodes:
    """Makes each distinct node once, so that shared work is the same object."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Node] = {}

    def make(
        self,
        op: str,
        dtype: torch.dtype,
        operands: Iterable[Node] = (),
        indices: Iterable[Index] = (),
        detail: Any = None,
    ) -> Node:
        operands, indices = tuple(operands), tuple(indices)
        # 0.0 equals -0.0 and NaN equals nothing, so numbers go by their spelling.
        key = (op, dtype, operands, indices, repr(detail) if isinstance(detail, float) else detail)
        if key not in self._made:
            axes = axes_of(indices).union(*(node.axes for node in operands))
            if isinstance(detail, Fold):
                axes = axes | {detail.axis} if op == "scan" else axes - {detail.axis}
            elif op == "leaf" and operands[0].op == "loop":
                axes = loop_parts(operands[0])[1][detail].axes
            sources = (*operands, *(node for index in indices for node in index.lookups))
            loops = frozenset([detail] if op == "step" else []).union(*(node.loops for node in sources))
            loops -= {operands[0].detail} if op == "loop" else set()
            self._made[key] = Node(op, dtype, operands, indices, detail, axes, loops)
        return self._made[key]


def loop_parts(loop: Node) -> tuple[Node, tuple[Node, ...], tuple[Node, ...], tuple[Node, ...]]:
    """A loop's step, and its carries with their first and their next values."""
    step, rest, count = loop.operands[0], loop.operands[1:], len(loop.operands) // 3
    return step, rest[:count], rest[count : 2 * count], rest[2 * count :]


def walk(
    roots: Iterable[Node], known: Container[Node] = (), is_end: Callable[[Node], bool] = lambda node: False
) -> list[Node]:
    """The roots and all that they need, sources first, stopping before what is known and after each end."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready or (is_end(node) and node not in known):
            done[node] = None
        elif node not in done and node not in known:
            stack += [(node, True), *((source, False) for source in reversed(node.sources))]
    return list(done)


@dataclass(frozen=True, eq=False)
class Kernel:
    stores: tuple[Node, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(self.stores)

    @cached_property
    def axes(self) -> list[Axis]:
        return sorted({axis for node in self.nodes for axis in node.span}, key=lambda axis: axis.number)

    @cached_property
    def folds(self) -> list[Node]:
        return [node for node in self.nodes if node.is_fold]

    @cached_property
    def fold_axes(self) -> list[Axis]:
        return list(dict.fromkeys(fold.detail.axis for fold in self.folds))

    @cached_property
    def accesses(self) -> list[Node]:
        """Checkpoints are too few to count."""
        return [node for node in self.nodes if node.op == "load" or node.op in SCATTERS.values()]

    def used_results(self, fold: Node) -> list[int]:
        return [node.detail for node in self.nodes if node.op == "leaf" and node.operands[0] is fold]

    def carried_leaves(self, fold: Node) -> list[int]:
        used = (result % len(fold.operands) for result in self.used_results(fold))
        return combines.carried_leaves(fold.detail.combine, used)

    @property
    def has_loops(self) -> bool:
        return any(node.op == "loop" for node in self.nodes)

    @property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(node.detail for node in self.nodes if node.op in ("load", "restore")))

    @property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(store.detail for store in self.stores))

    def rewrite(
        self,
        axes: Mapping[Axis, Index] | None = None,
        fold: Callable[[Fold], Fold] = lambda fold: fold,
        node: Callable[[Nodes, Node, Node], Node] = lambda nodes, old, new: new,
    ) -> Kernel:
        """A copy with indices in place of `axes`, and with each fold and each copied node passed through a hook."""
        nodes, new = Nodes(), dict[Node, Node]()
        for old in self.nodes:
            operands = [new[operand] for operand in old.operands]
            indices = [index.substitute(axes or {}, new.__getitem__) for index in old.indices]
            detail = fold(old.detail).moved(axes or {}) if old.is_fold else old.detail
            new[old] = node(nodes, old, nodes.make(old.op, old.dtype, operands, indices, detail))
        return Kernel(tuple(new[store] for store in self.stores))
