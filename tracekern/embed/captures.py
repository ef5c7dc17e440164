"""Tells Dynamo what a jitted call reaches by name: the tensors become inputs of its graph, and the rest a guard."""

import ast
import re
from types import FunctionType
from typing import Any

from torch import Tensor

from tracekern.errors import UnsupportedError
from tracekern.torch_internals.dynamo import AN_ITEM, Frame, Source, attribute_source, item_source
from tracekern.trace.signature import reached

_GUARD = """\
def holds(*roots):
    try:
        {lines}
        return [{values}] == traced
    except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
        return False
"""


class Captures:
    """Runs the code of a walk over values read from `frame`, and keeps the lines that start from older objects."""

    def __init__(self, frame: Frame, fn: Any, args: Any, kwargs: Any) -> None:
        self.frame, self.walk = frame, reached(fn, args, kwargs)
        self.values = {"fn": fn, "args": args, "kwargs": kwargs, **self.walk.constants}
        self.constants = dict(self.walk.constants)
        self.made = {"fn", "args", "kwargs"}  # the names of values that Dynamo guards itself
        self.roots: dict[str, Source] = {}  # by name
        self.expressions: dict[str, str] = {}
        self.lines: list[str] = []
        for line in self.walk.lines:
            name, assigns, expression = line.partition(" = ")
            if assigns:
                self._bind(name, expression)
            elif not self._is_made(line):
                self.lines.append(line)
        self._check_nothing_is_pending()

    def _is_made(self, code: str) -> bool:
        return not self.made.isdisjoint(re.findall(r"(?<![.\w])\w+", code))

    def _bind(self, name: str, expression: str) -> None:
        value = self.values[name] = eval(expression, self.values)
        if not self._is_made(expression):
            self.expressions[name] = expression
            self.lines.append(f"{name} = {expression}")
        elif self.frame.has_made(value) or isinstance(value, Tensor):
            self.made.add(name)
        elif source := self.frame.source_of(value):
            self.lines.append(f"{name} = roots[{len(self.roots)}]")
            self.roots[name] = source
        else:  # such as a new function's globals
            self.constants[name] = value

    def _check_nothing_is_pending(self) -> None:
        """Dynamo puts off assignments until its graph has run, so the objects that were walked do not show them."""
        keys = {x for x in self.walk.constants.values() if isinstance(x, str)}
        values = [self.values[name] for name in (*self.expressions, *self.roots)]
        values += [cell for x in values if isinstance(x, FunctionType) for cell in x.__closure__ or ()]
        for name in self.frame.pending_assignments(x for x in values if not isinstance(x, Tensor)):
            if name in (*keys, AN_ITEM, "cell_contents") or self.walk.uses.mentions(name):
                raise UnsupportedError(
                    f"the compiled code assigns to what a jitted call captures ({name}): pass it as an argument"
                )

    def tensors(self) -> list[Any]:
        """Dynamo's variables for the call's tensors."""
        return [
            self.frame.variable_of(self.values[name])
            if name in self.made
            else self.frame.new_variable(self.values[name], self._source(ast.Name(name)))
            for name in (*self.walk.tensors, *self.walk.hidden)
        ]

    def _source(self, node: ast.expr) -> Source:
        if isinstance(node, ast.Name) and node.id in self.expressions:
            return self._source(ast.parse(self.expressions[node.id], mode="eval").body)
        if isinstance(node, ast.Name):
            return self.roots.get(node.id) or self.frame.new_source(self.constants[node.id])
        if isinstance(node, ast.Attribute):
            return attribute_source(self._source(node.value), node.attr)
        if not isinstance(node, ast.Subscript):
            raise UnsupportedError("torch.compile cannot find again a tensor that the call captures: pass it in")
        base = self._source(node.value)
        holder, key = (eval(ast.unparse(each), self.values) for each in (node.value, node.slice))
        return item_source(base, holder, key)

    def guard(self) -> None:
        """The graph is used again only while the walk finds the same structure, static values and floats."""
        floats = [f"repr({name})" for name in self.walk.floats]
        values = ", ".join(x for x in (*self.walk.statics, *floats) if not self._is_made(x))
        namespace = {**self.constants, "traced": eval(f"[{values}]", self.values)}
        exec(_GUARD.format(lines="\n        ".join(self.lines), values=values), namespace)
        self.frame.guard(namespace["holds"], self.roots.values(), "what a jitted call captures has not changed")
