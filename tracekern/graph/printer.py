"""Prints graphs and combines in the style of a jaxpr."""

from collections.abc import Iterator
from itertools import count, product
from string import ascii_lowercase
from typing import Any

import sympy
import torch

from tracekern.graph.core import Atom, Combine, Eqn, Graph, Literal, Var

_INDENT = "    "
_ABBREVIATIONS = {"float": "f", "uint": "u", "int": "i", "complex": "c"}


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    for word, letter in _ABBREVIATIONS.items():
        name = name.replace(word, letter)
    return name


def _letters() -> Iterator[str]:
    return ("".join(letters) for length in count(1) for letters in product(ascii_lowercase, repeat=length))


class _Printer:
    """Names variables a, b, ..., sizes n0, n1, ... and run-time floats p0, p1, ..., in order of appearance."""

    def __init__(self, function: Graph | Combine) -> None:
        self.names: dict[Var, str] = {}
        self.symbols: dict[sympy.Symbol, sympy.Symbol] = {}
        given = {var.name for var in function.inputs}
        self.fresh = (name for name in _letters() if name not in given)

    def expression(self, value: Any) -> str:
        if not isinstance(value, sympy.Basic):
            return repr(value)
        for symbol in sorted(value.free_symbols - self.symbols.keys(), key=str):
            letter = "n" if symbol.is_integer else "p"
            number = sum(known.name[0] == letter for known in self.symbols.values())
            self.symbols[symbol] = sympy.Symbol(f"{letter}{number}", **symbol.assumptions0)
        return str(value.xreplace(self.symbols))

    def binder(self, var: Var) -> str:
        self.names[var] = var.name if var.name and var.name not in self.names.values() else next(self.fresh)
        shape = ",".join(self.expression(size).replace(" ", "") for size in var.shape)
        return f"{self.names[var]}:{dtype_name(var.dtype)}[{shape}]"

    def atom(self, atom: Atom) -> str:
        if not isinstance(atom, Literal):
            return self.names.get(atom, "?")
        if isinstance(atom.value, float) and atom.dtype != torch.float64:
            return repr(float(f"{atom.value:.7g}"))
        text = self.expression(atom.value)
        return f"({text})" if " " in text else text

    def equation(self, eqn: Eqn) -> str:
        params = [
            f"{key}={self.expression(value)}"
            for key, value in eqn.params.items()
            if key not in ("function", "label", "combine", "body") and (value is not False or key == "checked")
        ]
        results = " ".join(map(self.binder, eqn.outputs)) or "_"
        if "label" in eqn.params:
            params.insert(0, eqn.params["label"])
        params += [f"{key}={self.function(eqn.params[key])}" for key in ("combine", "body") if key in eqn.params]
        head = f"{eqn.primitive}[{' '.join(params)}]" if params else eqn.primitive
        return " ".join([results, "=", head, *map(self.atom, eqn.inputs)])

    def function(self, function: Graph | Combine) -> str:
        binders = [*map(self.binder, function.inputs)]
        if isinstance(function, Graph):
            binders += [f"{self.expression(symbol)}:float" for symbol in function.floats]
        lines = [line for eqn in function.eqns for line in self.equation(eqn).splitlines()]
        body = "".join(f"{_INDENT}{line}\n" for line in lines)
        results = ", ".join(map(self.atom, function.outputs))
        return f"{{ {' '.join([function.name, *binders])} . let\n{body}  in ({results}) }}"


def show(function: Graph | Combine) -> str:
    return _Printer(function).function(function)
