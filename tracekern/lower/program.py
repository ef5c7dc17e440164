"""The tile program: what one block does, in terms that both GPU backends can spell.

Besides the graph's pointwise ops, and `fma`, `fast_exp2`, `fast_mul` and `fast_div`, there are:

| op             | operands              | attributes            | results |
|----------------|-----------------------|-----------------------|---------|
| `block`        |                       |                       | the block's id |
| `arange`       |                       | dim                   | positions within the tile |
| `broadcast`    | x                     |                       | x over the result's dims |
| `load`         | offset, mask          | pointer, vector, last | undefined where masked |
| `zeros_like`   | a load's result       |                       | |
| `store`        | offset, mask, x       | pointer, vector, last | |
| `add_at`, `max_at` | as `store`        | as `store`            | the update is atomic |
| `dot`          | x, y                  | dim                   | the sum of products over `dim`, in float32 |
| `flip_vectors` | x                     | vector                | each vector of the last dim, reversed |
| `scan`         | leaves                | combine, dim          | the scanned leaves, then their totals |
| `prefixes`     | leaves                | combine, dim, reverse | the fold of those before each, then the totals |
| `reduce`       | leaves                | combine, dim          | the totals, in operand order |
| `own_totals`   | leaves                | combine, dim          | the totals of what each thread holds |
| `relaid`       | x                     |                       | x in the layout of the result's dims |
| `unzip`        | x                     | dim                   | the even positions of each run, and the odd |
| `zip`          | even, odd             | dim                   | the inverse |
| `exchange`     | values                | dim, distance         | those at `position ^ distance` |
| `move`         | values                | dim, flip, step       | those `step` before the (mirrored) position |
| `uniform`      | values                | dim                   | the same without `dim`, along which they don't vary |
| `publish`      | offset, mask, word    | pointer               | a relaxed atomic store |
| `wait`         | mask, offsets         | pointer               | the words, once each has its `READY` bit |
| `check`        | condition             | message               | |
| `barrier`      |                       |                       | orders the block's stores before its later loads |

An access's `vector` promises aligned runs of that many elements, under one mask, on the dim that it is `along`.
Its offsets step by one along the dim that is `ascending`. A store's `dense` dims, fastest first, leave no wide gap in
memory.
`last` says that the kernel won't touch the data again, and `is_share` that each lane stores a share of some totals.
An `exchange` beyond a warp's lanes is promised that each aligned group of `distance` positions holds equal values.
A backend needs `move` only if it `is_slow_across_warps`, `prefixes` only if it `has_prefixes`, and `own_totals` and
`relaid` only unless it `rearranges`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from tracekern.fuse.kernel import Buffer
from tracekern.graph import Number, Size
from tracekern.schedule.plan import Dim, Plan

READY = 1 << 32
EFFECTS = ("store", "add_at", "max_at", "publish", "check", "barrier")
_LEAFWISE = ("exchange", "move", "uniform")  # each result comes from one operand


@dataclass(eq=False)
class Value:
    dtype: torch.dtype
    dims: tuple[Dim, ...] = ()
    name: str | None = None  # a hint; a value without one may be written in place
    constant: Number | None = None


@dataclass(eq=False)
class Let:
    op: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Carry:
    """A loop's variable. After the loop it holds its last value."""

    variable: Value
    first: Value
    next: Value


@dataclass(eq=False)
class While:
    carries: list[Carry]
    test: list[Statement]  # pure; computes `condition` from the variables
    condition: Value
    body: list[Statement]


@dataclass(eq=False)
class If:
    condition: Value
    body: list[Statement]


@dataclass(eq=False)
class Comment:
    text: str


type Statement = Let | While | If | Comment


@dataclass(eq=False)
class Pointer:
    buffer: Buffer
    value: Value  # has the dtype of the elements in memory
    alignment: int = 1  # in bytes


@dataclass(eq=False)
class Scalar:
    """An argument that the host computes."""

    expression: sympy.Expr
    value: Value
    divisor: int = 1


@dataclass(frozen=True, eq=False)
class Function:
    """A combine: left leaves, then right leaves, to leaves."""

    name: str
    parameters: tuple[Value, ...]
    body: list[Statement]
    results: tuple[Value, ...]
    commutative: bool


@dataclass(frozen=True, eq=False)
class TileProgram:
    name: str
    plan: Plan
    pointers: tuple[Pointer, ...]
    scalars: tuple[Scalar, ...]
    body: list[Statement]
    blocks: Size
    scratch: Mapping[Buffer, bool]  # buffers of this launch alone, and whether each starts zeroed
    clears: tuple[Buffer, ...]  # boards of the next launch

    @property
    def boards(self) -> list[Buffer]:
        return [buffer for buffer, zeroed in self.scratch.items() if zeroed]


def lets(body: list[Statement]) -> Iterator[Let]:
    for statement in body:
        if isinstance(statement, Let):
            yield statement
        elif isinstance(statement, While):
            yield from lets(statement.test + statement.body)
        elif isinstance(statement, If):
            yield from lets(statement.body)


def prune(body: list[Statement], needed: set[Value]) -> list[Statement]:
    """Drops what has no effect and isn't `needed`, and adds to `needed` what the rest reads."""
    kept: list[Statement] = []
    for statement in reversed(body):
        if isinstance(statement, Let):
            if statement.op not in EFFECTS and needed.isdisjoint(statement.results):
                continue
            if statement.op in _LEAFWISE:
                operands, results = zip(
                    *(pair for pair in zip(statement.operands, statement.results) if pair[1] in needed)
                )
                statement = Let(statement.op, operands, results, statement.attributes)
            needed.update(statement.operands)
        elif isinstance(statement, If):
            statement = If(statement.condition, prune(statement.body, needed))
            needed.add(statement.condition)
        elif isinstance(statement, While):
            needed.add(statement.condition)
            test, count = prune(statement.test, needed), -1
            while count != len(needed):
                count = len(needed)
                carries = [carry for carry in statement.carries if carry.variable in needed]
                needed.update(value for carry in carries for value in (carry.first, carry.next))
                inner = prune(statement.body, needed)
            statement = While(carries, test, statement.condition, inner)
        kept.append(statement)
    return kept[::-1]
