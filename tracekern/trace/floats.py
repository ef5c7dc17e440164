"""Arithmetic on symbolic floats, step by step as Python does it. sympy would take them for real numbers."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial, partialmethod
from typing import Any, ClassVar
from unittest.mock import patch

import sympy
import torch

from tracekern.torch_internals import ShapeEnv, env_of, expression, get_proxy_mode, present_value, python_type

MAX_STEPS = 64  # in one expression: sympy recurses through it, and repeats what it shares
_SYMBOLIC = (torch.SymInt, torch.SymFloat)


def is_ordinary(number: float) -> bool:
    """Whether sympy has a number that means the same."""
    return math.isfinite(number) and repr(number) != "-0.0"


class _Step(sympy.Function):
    """One rounded operation, about which sympy knows nothing."""

    compute: ClassVar[Any]
    form: ClassVar[str]
    is_real, is_number = True, False
    _torch_handler_name = "pow"  # the one to which torch's analysis gives no bounds

    @classmethod
    def eval(cls, *pair: sympy.Expr) -> sympy.Expr | None:
        if all(x.is_Number for x in pair) and is_ordinary(value := cls.compute(*map(float, pair))):
            return sympy.Float(value)
        return None

    @cached_property
    def steps(self) -> int:
        return 1 + sum(map(_count_steps, self.args))

    def _sympystr(self, printer: Any) -> str:
        def shown(x: sympy.Expr) -> str:
            text = repr(float(x)) if x.is_Number else printer.doprint(x)
            return text if x.is_Atom or isinstance(x, _Step) else f"({text})"

        return self.form.format(*map(shown, self.args))

    _torch_sympystr = _sympystr  # for torch's printers


class _Add(_Step):
    compute, form = operator.add, "({}+{})"


class _Subtract(_Step):
    compute, form = operator.sub, "({}-{})"


class _Multiply(_Step):
    compute, form = operator.mul, "({}*{})"


class _Divide(_Step):
    compute, form = operator.truediv, "({}/{})"


class _Larger(_Step):
    compute, form = max, "max({},{})"


class _Smaller(_Step):
    compute, form = min, "min({},{})"


def _count_steps(expression: sympy.Expr) -> int:
    return expression.steps if isinstance(expression, _Step) else sum(map(_count_steps, expression.args))


def _symbols(*numbers: Any) -> set[sympy.Symbol]:
    return {symbol for x in numbers if isinstance(x, _SYMBOLIC) for symbol in expression(x).free_symbols}


def _by_value(compute: Callable[..., Any], env: ShapeEnv, *numbers: Any) -> Any:
    for x in numbers:
        if _symbols(x):
            python_type(x)(x)  # which leaves a guard
    return compute(*map(present_value, numbers))


def _step(kind: type[_Step], env: ShapeEnv, *pair: Any) -> Any:
    floats = [torch.sym_float(x) for x in pair]
    operands = [expression(x) if isinstance(x, torch.SymFloat) else sympy.Float(x) for x in floats]
    has_odd_constant = any(isinstance(x, float) and not is_ordinary(x) for x in floats)
    if has_odd_constant or not _symbols(*floats) or sum(map(_count_steps, operands)) >= MAX_STEPS:
        return _by_value(kind.compute, env, *floats)
    return env.create_symfloatnode(kind(*operands), hint=float(kind.compute(*map(present_value, floats))))


def _negate(env: ShapeEnv, number: Any) -> Any:
    return _step(_Multiply, env, -1.0, number)


def _compare(compute: Callable[..., bool], env: ShapeEnv, *pair: Any) -> Any:
    """sympy is sure that `x == x` and `x < inf`, as is true only of what is made from sizes."""
    return NotImplemented if all(x.is_integer for x in _symbols(*pair)) else _by_value(compute, env, *pair)


def _reflected(rule: Callable[..., Any], env: ShapeEnv, right: Any, left: Any) -> Any:
    return rule(env, left, right)


_BINARY: dict[str, Callable[..., Any]] = {
    "add": partial(_step, _Add),
    "sub": partial(_step, _Subtract),
    "mul": partial(_step, _Multiply),
    "truediv": partial(_step, _Divide),
}
# torch takes a remainder for an integer, and floors the rounded quotient.
_UNTRACED = {name: partial(_by_value, getattr(operator, name)) for name in ("mod", "floordiv")}
_RULES: dict[str, Callable[..., Any]] = {
    **_BINARY,
    **_UNTRACED,
    **{f"r{name}": partial(_reflected, rule) for name, rule in (_BINARY | _UNTRACED).items()},
    **{name: partial(_compare, getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "sym_max": partial(_step, _Larger),
    "sym_min": partial(_step, _Smaller),
    "neg": _negate,
}


@contextmanager
def python_floats(env: ShapeEnv) -> Iterator[None]:
    """Gives Python's meaning to each operator that has a float and one of `env`'s numbers among its operands."""

    def apply(number: Any, name: str, original: Callable[..., Any], *others: Any) -> Any:
        numbers = (number, *others)
        if (
            any(isinstance(x, float | torch.SymFloat) for x in numbers)
            and all(isinstance(x, (int, float, *_SYMBOLIC)) for x in others)
            and env_of(number) is env
            # A tracer notes the operator and applies it again, which comes back here.
            and (name.removeprefix("r") in _UNTRACED or not get_proxy_mode())
            and (result := _RULES[name](env, *numbers)) is not NotImplemented
        ):
            return result
        return original(*numbers)

    def round_size(size: Any, digits: int | None = None) -> Any:  # torch ignores the digits
        return round(int(size), digits) if digits and env_of(size) is env else size

    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.SymInt, "__round__", round_size))
        for kind in _SYMBOLIC:
            for name in _RULES:
                method = f"__{name}__"
                stack.enter_context(patch.object(kind, method, partialmethod(apply, name, getattr(kind, method))))
        yield
