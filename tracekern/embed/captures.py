"""Tells Dynamo what a jitted call reaches by name: the tensors become inputs of its graph, and the rest a guard."""

import ast
import re
from types import FunctionType
from typing import Any

from torch import Tensor

from tracekern.embed.mirror import Mirror
from tracekern.errors import UnsupportedError
from tracekern.torch_internals import dynamo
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
    """Runs the code of a walk over the mirror, and keeps the lines that start from objects older than the graph."""

    def __init__(self, mirror: Mirror, fn: Any, args: Any, kwargs: Any) -> None:
        self.mirror, self.walk = mirror, reached(fn, args, kwargs)
        self.values = {"fn": fn, "args": args, "kwargs": kwargs, **self.walk.constants}
        self.constants = dict(self.walk.constants)
        self.made = {"fn", "args", "kwargs"}  # the names of values that Dynamo guards itself
        self.roots: dict[str, Any] = {}  # Dynamo's sources, by name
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
        _, variable = self.mirror.roots.get(id(value), (None, None))
        if not self._is_made(expression):
            self.expressions[name] = expression
            self.lines.append(f"{name} = {expression}")
        elif id(value) in self.mirror.made or isinstance(value, Tensor):
            self.made.add(name)
        elif variable is not None and variable.source:
            self.lines.append(f"{name} = roots[{len(self.roots)}]")
            self.roots[name] = variable.source
        else:  # such as a new function's globals
            self.constants[name] = value

    def _check_nothing_is_pending(self) -> None:
        """Dynamo puts off assignments until its graph has run, so the objects that were walked do not show them."""
        translator = self.mirror.translator
        effects, keys = translator.output.side_effects, {x for x in self.walk.constants.values() if isinstance(x, str)}
        values = [self.values[name] for name in (*self.expressions, *self.roots)]
        values += [cell for x in values if isinstance(x, FunctionType) for cell in x.__closure__ or ()]
        assigned = set(translator.symbolic_globals)
        for variable in (effects[x] for x in values if x in effects and not isinstance(x, Tensor)):
            if effects.is_modified(variable):
                assigned |= {*effects.store_attr_mutations.get(variable, ["an item"])}
        for name in assigned:
            if name in (*keys, "an item", "cell_contents") or self.walk.uses.mentions(name):
                raise UnsupportedError(
                    f"the compiled code assigns to what a jitted call captures ({name}): pass it as an argument"
                )

    def tensors(self) -> list[Any]:
        """Dynamo's variables for the call's tensors."""
        build, found = dynamo().variables.VariableTracker.build, []
        for name in (*self.walk.tensors, *self.walk.hidden):
            value = self.values[name]
            if name in self.made:
                found.append(self.mirror.roots[id(value)][1])
            else:
                found.append(build(self.mirror.translator, value, self._source(ast.Name(name))))
        return found

    def _source(self, node: ast.expr) -> Any:
        sources = dynamo().source
        if isinstance(node, ast.Name) and node.id in self.expressions:
            return self._source(ast.parse(self.expressions[node.id], mode="eval").body)
        if isinstance(node, ast.Name):
            return self.roots.get(node.id) or self.mirror.source_for(self.constants[node.id])
        if isinstance(node, ast.Attribute):
            return sources.AttrSource(self._source(node.value), node.attr)
        if not isinstance(node, ast.Subscript):
            raise UnsupportedError("torch.compile cannot find again a tensor that the call captures: pass it in")
        base = self._source(node.value)
        holder, key = (eval(ast.unparse(each), self.values) for each in (node.value, node.slice))
        if isinstance(base, sources.AttrSource) and base.member == "__dict__":
            return sources.AttrSource(base.base, key)
        return (sources.DictGetItemSource if isinstance(holder, dict) else sources.GetItemSource)(base, key)

    def guard(self) -> None:
        """The graph is used again only while the walk finds the same structure, static values and floats."""
        floats = [f"repr({name})" for name in self.walk.floats]
        values = ", ".join(x for x in (*self.walk.statics, *floats) if not self._is_made(x))
        namespace = {**self.constants, "traced": eval(f"[{values}]", self.values)}
        exec(_GUARD.format(lines="\n        ".join(self.lines), values=values), namespace)
        function = self.mirror.source_for(namespace["holds"])
        code = f"{function.name}({', '.join(source.name for source in self.roots.values())})"

        def jitted_call(builder: Any, guard: Any) -> None:
            builder.add_python_lambda_leaf_guard_to_root([code], ["what a jitted call captures has not changed"])

        dynamo().guards.install_guard(function.make_guard(jitted_call))
