"""Questions about symbolic sizes. Planning learns sizes only by asking, so a plan holds wherever its answers do."""

from __future__ import annotations

import builtins
import copy
import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any

import sympy
import torch

from tracekern.errors import explained
from tracekern.graph import Size
from tracekern.torch_internals import PythonPrinter

type Values = Mapping[str, int | float]  # by symbol name

_GLOBALS = {"__builtins__": builtins, "math": math, "torch": torch}


@lru_cache(maxsize=4096)
def _code(expression: sympy.Expr) -> CodeType:
    return compile(PythonPrinter().doprint(expression), "<frozen tracekern size>", "eval")


def evaluate(expression: sympy.Expr | int, values: Values) -> Any:
    try:
        return eval(_code(expression), _GLOBALS, values) if isinstance(expression, sympy.Basic) else expression
    except ArithmeticError as error:  # the function's own, such as `1 / rate`
        raise explained(error)  # noqa: B904


def product(sizes: Iterable[Size]) -> Size:
    return sympy.Mul(*sizes)


def next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _is_zero(value: int) -> bool:
    return value == 0


def _is_nonnegative(value: int) -> bool:
    return value >= 0


class Facts:
    """Answers from one call's sizes, and remembers each question."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._answers: dict[tuple[Callable[[int], Any], Size], Any] = {}
        self._knows_divisors = True

    def without_divisors(self) -> Facts:
        """The same, except that nothing divides a symbolic size."""
        vague = copy.copy(self)
        vague._knows_divisors = False
        return vague

    def ask[Answer](self, question: Callable[[int], Answer], size: Size | int) -> Answer:
        if isinstance(size, int | sympy.Integer):
            return question(int(size))
        if (question, size) not in self._answers:
            self._answers[question, size] = question(evaluate(size, self._values))
        return self._answers[question, size]

    def hold_for(self, values: Values) -> bool:
        return all(question(evaluate(size, values)) == answer for (question, size), answer in self._answers.items())

    def equal(self, left: Size | int, right: Size | int) -> bool:
        return left == right or self.ask(_is_zero, left - right)

    def at_least(self, left: Size | int, right: Size | int) -> bool:
        return self.ask(_is_nonnegative, left - right)

    def divides(self, factor: int, size: Size | int) -> bool:
        is_known = self._knows_divisors or isinstance(size, int | sympy.Integer)
        return factor == 1 or (is_known and self.ask(_divisible_by(factor), size))

    def bucket(self, size: Size | int) -> int:
        """The size, rounded up to a power of two."""
        return self.ask(next_power_of_two, size)


@lru_cache
def _divisible_by(factor: int) -> Callable[[int], bool]:
    return lambda value: value % factor == 0
