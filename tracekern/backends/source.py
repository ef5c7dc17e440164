"""Writes a tile program as Python. A backend supplies the spelling of each op, and the module around the kernel."""

from __future__ import annotations

import ast
import builtins
import keyword
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, count
from typing import ClassVar

import numpy as np
import torch

from tracekern.lower.program import Comment, Function, If, Let, Statement, TileProgram, Value, While, lets

INFIX = {
    name: f"{{0}} {symbol} {{1}}"
    for name, symbol in {
        "add": "+", "sub": "-", "mul": "*", "shl": "<<", "shr": ">>", "and": "&", "or": "|", "xor": "^",
        "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
    }.items()
}  # fmt: skip
_TAKES_PLAIN_NUMBERS = (*INFIX, "quot", "rem", "div", "fast_div", "where", "maximum", "minimum", "fma")
_ROOM_FOR_OPERANDS = 100  # characters, shared among the operands that are written in place


def number(value: Value) -> str:
    constant = value.constant
    if not isinstance(constant, float):
        return repr(constant)
    if not math.isfinite(constant):
        return f'float("{constant}")'
    return repr(constant) if value.dtype == torch.float64 else str(np.float32(constant))


def is_negative_zero(value: Value) -> bool:
    return isinstance(value.constant, float) and repr(value.constant) == "-0.0"


def _is_plain(value: Value) -> bool:
    """Whether both toolchains give the bare number the dtype of the operand beside it."""
    if value.constant is None or is_negative_zero(value):
        return False
    if value.dtype == torch.float32:
        return value.constant == 0 or 1e-37 < abs(value.constant) < 1e38
    return value.dtype in (torch.int32, torch.int64) and abs(value.constant) < 1 << 8 * value.dtype.itemsize - 1


def as_tuple(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


class Writer(ABC):
    RESERVED: ClassVar[tuple[str, ...]]  # the module's own names
    FUNCTION_DECORATORS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, program: TileProgram) -> None:
        self.program, self.plan = program, program.plan
        self.lines: list[str] = []
        self._indent = ""
        self._taken = {*self.RESERVED, *keyword.kwlist, *dir(builtins)}
        self._texts: dict[Value, str] = {}
        self._uses: Counter[Value] = Counter()
        self._used_in: dict[Value, int] = {}
        self._room: dict[Value, int] = {}
        self.kernel_name = self.fresh(f"{program.name}_kernel")
        combines = (let.attributes["combine"] for let in lets(program.body) if "combine" in let.attributes)
        self.functions: Mapping[Function, str] = {each: self.fresh(each.name) for each in dict.fromkeys(combines)}

    @abstractmethod
    def module(self) -> str: ...

    @abstractmethod
    def constant(self, value: Value) -> str:
        """A constant that carries its dtype."""

    @abstractmethod
    def template(self, let: Let) -> str | None:
        """An op that is one expression, with `{0}`, `{1}`, ... for its operands."""

    @abstractmethod
    def statement(self, let: Let) -> None:
        """Writes an op that has no template."""

    # Names and text

    def fresh(self, hint: str) -> str:
        """An unused identifier. Users' names pass through here, so nothing else of them can reach the source."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")[:40]
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        name = next(name for name in chain([stem], (f"{stem}{n}" for n in count(1))) if name not in self._taken)
        self._taken.add(name)
        return name

    def declare(self, value: Value) -> str:
        self._texts[value] = self.fresh(value.name or "v")
        return self._texts[value]

    def is_used(self, value: Value) -> bool:
        return self._uses[value] > 0

    def text(self, value: Value) -> str:
        return self.constant(value) if value.constant is not None else self._texts[value]

    def texts(self, values: Iterable[Value]) -> list[str]:
        return [self.text(value) for value in values]

    def line(self, text: str = "") -> None:
        self.lines.append(self._indent + text if text else "")

    def assign(self, names: Sequence[str], text: str) -> None:
        """Unpacks a tuple."""
        self.line(f"{', '.join(names) if len(names) > 1 else as_tuple(names)} = {text}")

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]

    def define(self, name: str, parameters: Sequence[str]) -> str:
        header = f"def {name}({', '.join(parameters)})"
        return header if len(header) < 116 else f"def {name}(\n" + "".join(f"    {p},\n" for p in parameters) + ")"

    # Statements

    def write_functions(self) -> None:
        for function, name in self.functions.items():
            outer = self._taken.copy()
            self._count(function.body, function.results)
            self.lines += ["", "", *self.FUNCTION_DECORATORS]
            with self.block(self.define(name, [self.declare(value) for value in function.parameters])):
                self._write(function.body)
                results = self.texts(function.results)
                self.line(f"return {', '.join(results)}")
            self._taken = outer

    def write_body(self) -> None:
        self._count(self.program.body)
        self._write(self.program.body)

    def _count(self, body: list[Statement], results: Iterable[Value] = ()) -> None:
        read = list(results)
        self._room |= dict.fromkeys(read, _ROOM_FOR_OPERANDS // max(2, len(read)))
        for statement in body:
            if isinstance(statement, Let):
                read += statement.operands
                self._room |= dict.fromkeys(statement.operands, _ROOM_FOR_OPERANDS // max(2, len(statement.operands)))
            elif isinstance(statement, If):
                read.append(statement.condition)
                self._count(statement.body)
            elif isinstance(statement, While):
                read += (carry.first for carry in statement.carries)
                self._count(statement.test, [statement.condition])
                self._count(statement.body, (carry.next for carry in statement.carries))
        self._uses.update(read)
        self._used_in |= dict.fromkeys(read, id(body))

    def _write(self, body: list[Statement], in_place: bool = False) -> None:
        for statement in body:
            if isinstance(statement, Comment):
                self.line(f"# {statement.text}")
            elif isinstance(statement, If):
                with self.block(f"if {self.text(statement.condition)}"):
                    self._write(statement.body)
            elif isinstance(statement, While):
                self._write_loop(statement)
            elif (template := self.template(statement)) is None:
                self.statement(statement)
            else:
                self._write_expression(statement, template, id(body), in_place)

    def _write_loop(self, loop: While) -> None:
        for carry in loop.carries:
            self.line(f"{self.declare(carry.variable)} = {self.text(carry.first)}")
        self._write(loop.test, in_place=True)
        with self.block(f"while {self.text(loop.condition)}"):
            self._write(loop.body)
            # A new value that is still unwritten may read the other variables, so they all change at once.
            variables, values = ([self.text(getattr(c, part)) for c in loop.carries] for part in ("variable", "next"))
            self.line(f"{', '.join(variables)} = {', '.join(values)}")

    def _write_expression(self, let: Let, template: str, block: int, in_place: bool) -> None:
        typed = let.operands[1:] if let.op == "where" else let.operands
        has_typed = (
            let.op in _TAKES_PLAIN_NUMBERS
            and "mul_rn" not in template
            and any(value.constant is None for value in typed)
        )
        operands = [number(value) if has_typed and _is_plain(value) else self.text(value) for value in let.operands]
        text = ast.unparse(ast.parse(template.format(*(f"({operand})" for operand in operands)), mode="eval"))
        if not let.results:
            return self.line(text)
        (result,) = let.results
        is_passing = result.name is None and self._uses[result] == 1 and self._used_in[result] == block
        if in_place or (is_passing and len(text) <= self._room.get(result, _ROOM_FOR_OPERANDS)):
            self._texts[result] = text
        else:
            self.line(f"{self.declare(result)} = {text}")
