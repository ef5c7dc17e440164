"""Builds tile programs: typed operations, blocks, and the kernel's arguments."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import sympy
import torch

from tracekern.facts import Facts
from tracekern.fuse.combines import sides
from tracekern.fuse.kernel import Buffer, Node
from tracekern.graph import Atom, Combine, Literal, Number, Size
from tracekern.graph.ops import OPS
from tracekern.lower.program import Carry, Comment, Function, If, Let, Pointer, Scalar, Statement, Value, While, prune
from tracekern.schedule.plan import Dim, Plan

type Operand = Value | Number

_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_RIGHT_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "quot": 1}


def joined(dims: Iterable[Dim]) -> tuple[Dim, ...]:
    return tuple(sorted(set(dims), key=lambda dim: dim.place or 0))


def without(dims: Iterable[Dim], dropped: Dim) -> tuple[Dim, ...]:
    return tuple(dim for dim in dims if dim != dropped)


def named(value: Value, name: str) -> Value:
    value.name = value.name or name
    return value


class Builder:
    def __init__(self, plan: Plan, facts: Facts, index_dtype: torch.dtype) -> None:
        self.plan, self.facts, self.index_dtype = plan, facts, index_dtype
        self.body: list[Statement] = []
        self.pointers: dict[tuple[Buffer, torch.dtype], Pointer] = {}
        self.scalars: dict[tuple[sympy.Expr, torch.dtype], Scalar] = {}
        self.scratch: dict[Buffer, bool] = {}
        self.aligned: dict[Size, int] = {}  # sizes on which a vector's width rests, if they are multiples of it
        self._functions: dict[Combine, Function] = {}
        self._aranges: dict[Dim, Value] = {}
        self._preamble: list[Statement] = []

    def finish(self) -> tuple[list[Statement], tuple[Scalar, ...]]:
        needed: set[Value] = set()
        body = prune(self._preamble + self.body, needed)
        return body, tuple(scalar for scalar in self.scalars.values() if scalar.value in needed)

    # Values

    def constant(self, number: Number, dtype: torch.dtype | None = None) -> Value:
        dtype = dtype or self.index_dtype
        if dtype.is_floating_point:
            return Value(dtype, constant=torch.tensor(number, dtype=torch.float64).to(dtype).item())
        return Value(dtype, constant=bool(number) if dtype == torch.bool else int(number))

    def size(self, expression: Size | int, name: str, dtype: torch.dtype | None = None) -> Value:
        """A number that the host computes, or a constant where it is one."""
        expression, dtype = sympy.sympify(expression), dtype or self.index_dtype
        if expression.is_Integer:
            return self.constant(int(expression), dtype)
        if (expression, dtype) not in self.scalars:
            self.scalars[expression, dtype] = Scalar(expression, Value(dtype, name=name))
        return self.scalars[expression, dtype].value

    def pointer(self, access: Node) -> Pointer:
        # CuTe's pointers forget that they are unsigned, so every byte is an int8 in memory.
        return self.pointer_to(access.detail, torch.int8 if access.dtype.itemsize == 1 else access.dtype)

    def scratch_pointer(self, name: str, dtype: torch.dtype, count: Size, zeroed: bool) -> Pointer:
        buffer = Buffer(name, dtype, (count,), (sympy.S.One,))
        self.scratch[buffer] = zeroed
        return self.pointer_to(buffer, dtype)

    def pointer_to(self, buffer: Buffer, dtype: torch.dtype) -> Pointer:
        fresh = Pointer(buffer, Value(dtype, name=f"{buffer.name}_ptr"), dtype.itemsize)
        return self.pointers.setdefault((buffer, dtype), fresh)

    def arange(self, dim: Dim) -> Value:
        if dim.place is None:
            return self.constant(0)
        if dim not in self._aranges:
            with self.into(self._preamble):
                within = self.emit("arange", (), Value(torch.int32, (dim,)), dim=dim)
                self._aranges[dim] = named(self.cast(within, self.index_dtype), f"{dim.name}_local")
        return self._aranges[dim]

    def element_number(self, dims: Sequence[Dim]) -> Value:
        """Numbers the elements of a value over `dims` from 0."""
        number = self.constant(0)
        for dim in dims:
            number = self.op("add", self.op("mul", number, dim.extent), self.arange(dim))
        return number

    # Operations

    def emit(self, op: str, operands: Sequence[Value], result: Value, **attributes: Any) -> Value:
        self.body.append(Let(op, tuple(operands), (result,), attributes))
        return result

    def effect(self, op: str, *operands: Value, **attributes: Any) -> None:
        self.body.append(Let(op, operands, (), attributes))

    def comment(self, text: str) -> None:
        self.body.append(Comment(text))

    def op(self, op: str, *operands: Operand, dtype: torch.dtype | None = None) -> Value:
        """A pointwise op. Plain numbers take the dtype of the other operands."""
        typed = operands[1:] if op == "where" else operands
        common = next((each.dtype for each in typed if isinstance(each, Value)), self.index_dtype)
        values = [each if isinstance(each, Value) else self.constant(each, common) for each in operands]
        if (simpler := self._simplified(op, values)) is not None:
            return simpler
        dtype = dtype or (torch.bool if op in OPS and OPS[op].comparison else common)
        return self.emit(op, values, Value(dtype, joined(dim for value in values for dim in value.dims)))

    def _simplified(self, op: str, values: list[Value]) -> Value | None:
        first, last = values[0], values[-1]
        if op == "where":
            return None if first.constant is None else values[1] if first.constant else last
        if op == "and" and first.dtype == torch.bool:
            is_settled = first.constant is False or last.constant is True
            return first if is_settled else last if first.constant or last.constant is False else None
        if first.dtype != self.index_dtype:
            return None
        if op in _FOLDS and first.constant is not None and last.constant is not None:
            number = _FOLDS[op](first.constant, last.constant)
            return self.constant(number) if abs(number) < 1 << 31 else None
        if op == "eq" and first.constant is not None and last.constant is not None:
            return self.constant(first.constant == last.constant, torch.bool)
        if op in _RIGHT_IDENTITIES and last.constant == _RIGHT_IDENTITIES[op]:
            return first
        if op in ("add", "mul") and first.constant == _RIGHT_IDENTITIES[op]:
            return last
        return self.constant(0) if op == "mul" and 0 in (first.constant, last.constant) else None

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype == dtype:
            return value
        if dtype == torch.bool:
            return self.op("ne", self.cast(value, torch.float32) if value.dtype.itemsize == 2 else value, 0)
        # PyTorch converts to and from halves by way of float32, and from floats to small ints by way of int64.
        is_half = any(each.is_floating_point and each.itemsize == 2 for each in (value.dtype, dtype))
        if is_half and torch.float32 not in (value.dtype, dtype):
            return self.cast(self.cast(value, torch.float32), dtype)
        if value.dtype.is_floating_point and not dtype.is_floating_point and dtype.itemsize < 4:
            value = self.cast(value, torch.int64)
        return self.op("cast", value, dtype=dtype)

    def pointwise(self, op: str, operands: Sequence[Value], dtype: torch.dtype) -> Value:
        if op == "cast" or (op == "bitcast" and operands[0].dtype == dtype):
            return self.cast(operands[0], dtype)
        return self.op(op, *operands, dtype=dtype)

    def all(self, conditions: Iterable[Value]) -> Value:
        return reduce(lambda left, right: self.op("and", left, right), conditions, self.constant(True, torch.bool))

    def negated(self, condition: Value) -> Value:
        is_known = condition.constant is not None
        return self.constant(not condition.constant, torch.bool) if is_known else self.op("not", condition)

    def broadcast(self, value: Value, dims: Iterable[Dim]) -> Value:
        dims = joined((*value.dims, *dims))
        return value if dims == value.dims else self.emit("broadcast", (value,), Value(value.dtype, dims))

    def select(self, condition: Value, chosen: Sequence[Value], otherwise: Sequence[Value]) -> list[Value]:
        return [first if first is second else self.op("where", condition, first, second)
                for first, second in zip(chosen, otherwise)]  # fmt: skip

    # Combines

    def apply(self, combine: Combine, left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        """Inlines a combine. Only here do a product and a sum fuse: elsewhere each op rounds as in PyTorch."""
        values: dict[Atom, Value] = dict(zip(combine.inputs, (*left, *right)))
        uses = Counter([*(atom for eqn in combine.eqns for atom in eqn.inputs), *combine.outputs])
        products: dict[Atom, tuple[Atom, ...]] = {}

        def read(atom: Atom) -> Value:
            return self.constant(atom.value, atom.dtype) if isinstance(atom, Literal) else values[atom]

        for eqn in combine.eqns:
            op, inputs, (result,) = eqn.primitive, eqn.inputs, eqn.outputs
            if op == "mul" and result.dtype.is_floating_point and uses[result] == 1:
                products[result] = inputs
            operands = [read(atom) for atom in inputs]
            if op in ("add", "sub") and not products.keys().isdisjoint(inputs):
                fused = int(inputs[0] not in products)
                terms = [[value] for value in operands]
                terms[fused] = [read(atom) for atom in products[inputs[fused]]]
                if op == "sub":
                    terms[1][0] = self.op("neg", terms[1][0])
                op, operands = "fma", terms[fused] + terms[1 - fused]
            values[result] = self.pointwise(op, operands, result.dtype)
        return [read(atom) for atom in combine.outputs]

    def function(self, combine: Combine) -> Function:
        if combine not in self._functions:
            left, right = (
                [Value(var.dtype, name=f"{side}{leaf}") for leaf, var in enumerate(leaves)]
                for side, leaves in zip(("left", "right"), sides(combine))
            )
            with self.into([]) as body:
                results = tuple(self.apply(combine, left, right))
            body = prune(body, set(results))
            self._functions[combine] = Function(combine.name, (*left, *right), body, results, combine.commutative)
        return self._functions[combine]

    # Control flow

    @contextmanager
    def into(self, body: list[Statement]) -> Iterator[list[Statement]]:
        outer, self.body = self.body, body
        yield body
        self.body = outer

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        if condition.constant:
            yield
            return
        with self.into([]) as body:
            yield
        self.body.append(If(condition, body))

    @contextmanager
    def loop(self) -> Iterator[Loop]:
        loop = Loop(self)
        with self.into([]) as body:
            yield loop
        self.body.append(While(loop.carries, loop.test, loop.condition, body))

    def fenced(self, loaded: Sequence[Value]) -> list[Value]:
        """The same values, out of a loop that never runs. Else ptxas may wait for one before it loads the next."""
        size = next((axis.size for axis in self.plan.dims if not axis.size.is_Integer), None)
        if size is None:  # a toolchain would see through it
            return list(loaded)
        self.comment("This loop never runs. It makes all the loads start before any is used.")
        with self.loop() as loop:
            never = loop.variable(self.size(size, "size"), "never")
            loop.run_while(lambda: self.op("lt", never, 0))
            self.effect("barrier")
            loop.update(never, self.op("shr", self.op("add", never, 1), 1))
            fenced = [loop.variable(value, value.name or "loaded") for value in loaded]
            for value in fenced:
                loop.update(value, self.emit("zeros_like", [value], Value(value.dtype, value.dims)))
        return fenced


class Loop:
    """A loop being built. It joins the outer block last, so whatever is added there meanwhile comes before it."""

    condition: Value

    def __init__(self, builder: Builder) -> None:
        self._builder, self.outer = builder, builder.body
        self.carries: list[Carry] = []
        self.test: list[Statement] = []

    def variable(self, first: Value, name: str, dims: Iterable[Dim] = ()) -> Value:
        with self._builder.into(self.outer):
            first = self._builder.broadcast(first, dims)
        variable = Value(first.dtype, first.dims, name)
        self.carries.append(Carry(variable, first, variable))
        return variable

    def update(self, variable: Value, value: Value) -> None:
        """Takes effect at the end of the iteration."""
        carry = next(carry for carry in self.carries if carry.variable is variable)
        carry.next = self._builder.broadcast(value, variable.dims)

    def run_while(self, condition: Callable[[], Value]) -> None:
        with self._builder.into(self.test):
            self.condition = condition()
