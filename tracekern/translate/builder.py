"""Builds the equations of a graph or a combine, and inserts the casts and broadcasts that they need."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch

from tracekern.errors import ArgumentError, TraceError, UnsupportedError
from tracekern.graph import Atom, Combine, Eqn, Literal, Number, Shape, Var
from tracekern.graph.ops import OPS, accumulator
from tracekern.torch_internals import SYMBOLIC, expression, python_type
from tracekern.translate import constants
from tracekern.translate.simplify import live_equations
from tracekern.translate.sizes import Int, broadcast_shapes, is_empty, replaced
from tracekern.translate.value import Value

type Operand = Any  # a Value, or a number that may be symbolic
type CombineFunction = Callable[[Sequence[Value], Sequence[Value]], Sequence[Operand]]

_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "ne": "xor"}


class Builder:
    """With `scalar`, it builds a combine, and refuses whatever is not pointwise."""

    def __init__(self, *, scalar: bool = False) -> None:
        self.scalar = scalar
        self.eqns: list[Eqn] = []
        self.location: str | None = None  # the user's line, for the equations and errors that follow
        self.layouts: dict[Atom, Shape | None] = {}  # the strides that a variable should get if it is stored
        self.input_storages: list[torch.UntypedStorage] = []  # fake ones, which tell a view of an input
        self._emitted: dict[Hashable, Value] = {}
        self._origins: dict[Atom, tuple[str | None, Sequence[Value], Mapping[str, Any]]] = {}
        self.known_entries: dict[Hashable, Value] = {}  # kept for `entries.entry`
        self.rules: Mapping[Any, Callable[..., Any]] = {}  # for ops that have a rule here only

    def variable(self, dtype: torch.dtype, shape: Sequence[Int] = (), **fields: Any) -> Value:
        return Value(self, Var(dtype, tuple(map(expression, shape)), **fields), tuple(shape))

    def check_allowed(self, primitive: str, what: str) -> None:
        if self.scalar and primitive not in OPS:
            raise UnsupportedError(
                f"a combine is written for one element and can use only pointwise ops, but this needs `{what}`: "
                "do it before or after the scan",
                self.location,
            )

    def append(self, primitive: str, inputs: Sequence[Value], outputs: Sequence[Value], **params: Any) -> None:
        self.check_allowed(primitive, primitive)
        results: Any = tuple(value.atom for value in outputs)
        self.eqns.append(Eqn(primitive, tuple(value.atom for value in inputs), results, params, self.location))

    def emit(
        self, primitive: str, inputs: Sequence[Value], dtype: torch.dtype, shape: Sequence[Int], **params: Any
    ) -> Value:
        """The result of an equation, which is added unless an equal one exists."""
        result = self.variable(dtype, shape)
        operands = [x.atom if isinstance(x.atom, Var) else (repr(x.atom.value), x.dtype) for x in inputs]
        key = (primitive, *operands, dtype, *map(expression, shape), *params.items())
        if key not in self._emitted:
            self.append(primitive, inputs, [result], **params)
            self._emitted[key] = result
            self._origins[result.atom] = primitive, inputs, params
        return self._emitted[key]

    def origin(self, x: Value) -> tuple[str | None, Sequence[Value], Mapping[str, Any]]:
        """The primitive, operands and params from which `emit` made `x`."""
        return self._origins.get(x.atom, (None, (), {}))

    def before(self, primitive: str, x: Value) -> Value:
        """The operand from which `primitive` made `x`, or `x` if something else made it."""
        made_by, operands, _ = self.origin(x)
        return operands[0] if made_by == primitive else x

    def full(self, shape: Sequence[Int], number: Any, dtype: torch.dtype) -> Value:
        if isinstance(number, torch.SymBool) or (isinstance(number, SYMBOLIC) and expression(number).is_number):
            number = python_type(number)(number)
        if not isinstance(number, SYMBOLIC):
            return Value(self, Literal(constants.convert(number, dtype), dtype), tuple(shape))
        if self.scalar:
            raise UnsupportedError("a combine can use a run-time number only by capturing it", self.location)
        # The host passes a number in a dtype that holds it, and the kernel rounds or wraps it.
        exact = torch.int64 if isinstance(number, torch.SymInt) else torch.float64
        passed = accumulator(dtype) if dtype.is_floating_point else exact
        return Value(self, Literal(expression(number), passed), tuple(shape)).to(dtype)

    def value(self, operand: Operand, dtype: torch.dtype) -> Value:
        return operand.to(dtype) if isinstance(operand, Value) else self.full((), operand, dtype)

    def iota(self, shape: Sequence[Int], dim: int = 0, dtype: torch.dtype = torch.int64) -> Value:
        """Each position's index along `dim`."""
        return self.emit("iota", [], torch.int64, [shape[dim]]).to(dtype).broadcast(shape, [dim])

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype == dtype:
            return x
        source = self.before("cast", x)
        if source.dtype == dtype and accumulator(dtype) == x.dtype:  # a half that was only widened
            return source
        return self.pointwise("cast", [x], dtype)

    def pointwise(self, primitive: str, operands: Sequence[Value], dtype: torch.dtype) -> Value:
        """A pointwise op on operands that already have the right dtypes."""
        shape = broadcast_shapes([x.shape for x in operands])
        literals = [x.atom for x in operands if isinstance(x.atom, Literal)]
        if all(x.constant is not None for x in operands):
            return Value(self, Literal(constants.fold(primitive, literals, dtype), dtype), shape)
        if len(literals) == len(operands):  # run-time numbers: computed once, then repeated
            first, *rest = (Value(self, literal, ()) for literal in literals)
            return self.emit(primitive, [first.stored(), *rest], dtype, ()).expand(shape)
        if primitive == "where" and operands[0].constant is not None:
            return operands[1 if operands[0].constant else 2].expand(shape)
        if primitive == "where" and (same_constant(operands[1:]) or operands[1].atom is operands[2].atom):
            return operands[1].expand(shape)
        if (neutral := _neutral(primitive, dtype)) is not None:
            for kept, other in [operands] if primitive in ("sub", "div") else [operands, operands[::-1]]:
                if other.constant == neutral:
                    return kept.expand(shape)
        return self.emit(primitive, [x.expand(shape) for x in operands], dtype, shape)

    def op(self, primitive: str, *operands: Operand) -> Value:
        """A pointwise op. Values are promoted to one dtype, halves to float32, and numbers take that dtype."""
        condition = [self.value(operands[0], torch.bool)] if primitive == "where" else []
        operands = operands[len(condition) :]
        dtype = reduce(torch.promote_types, [x.dtype for x in operands if isinstance(x, Value)])
        if dtype == torch.bool:
            primitive = _ON_BOOLS.get(primitive, primitive)
        if dtype not in OPS[primitive].dtypes:
            given, dtype = dtype, torch.uint8 if dtype == torch.bool else accumulator(dtype)
            if dtype not in OPS[primitive].dtypes:  # which PyTorch's kernels refuse, and its fake tensors let through
                raise TraceError(f"this op is not defined for {given}: convert its operands", self.location)
        values = [*condition, *(self.value(x, dtype) for x in operands)]
        return self.pointwise(primitive, values, torch.bool if OPS[primitive].comparison else dtype)

    def concat(self, pieces: Sequence[Value], dim: int) -> Value:
        pieces = [x for x in pieces if x.shape[dim] != 0] or pieces[:1]
        if len(pieces) == 1:
            return pieces[0]
        first = pieces[0]
        shape = replaced(first.shape, dim, sum(x.shape[dim] for x in pieces))
        if same_constant(pieces):
            return Value(self, first.atom, shape)
        pieces = [x.to(first.dtype).expand(replaced(first.shape, dim, x.shape[dim])).stored() for x in pieces]
        return self.emit("concat", pieces, first.dtype, shape, dim=dim)

    def gather(
        self, x: Value, indices: Sequence[Value], dims: Sequence[int | None], shape: Sequence[Int], checked: bool = True
    ) -> Value:
        """Dim i of `x` follows `dims[i]` of `shape`, or the next of `indices`, which broadcast to `shape`."""
        for dim, target in enumerate(dims):
            x = x if target is None else x.slice(dim, 0, shape[target])
        indices = [index.to(torch.int64).expand(shape).stored() for index in indices]
        unchecked = {} if checked else {"checked": False}
        return self.emit("gather", [x.stored(), *indices], x.dtype, shape, dims=tuple(dims), **unchecked)

    def scatter(
        self,
        base: Value,
        values: Value,
        indices: Sequence[Value],
        dims: Sequence[int | None],
        *,
        mode: str,
        message: str,
        mask: Operand = True,
    ) -> Value:
        """`base`, updated where `mask` holds. Values, mask and indices broadcast, and map into it as in `gather`."""
        operands = [values.to(base.dtype), self.value(mask, torch.bool), *(index.to(torch.int64) for index in indices)]
        shape = broadcast_shapes([x.shape for x in operands])
        if is_empty(shape):
            return base
        for size, target in zip(base.shape, dims, strict=True):
            shape = shape if target is None else replaced(shape, target, size)
        inputs = [base.stored(), *(x.expand(shape).stored() for x in operands)]
        return self.emit("scatter", inputs, base.dtype, base.shape, dims=tuple(dims), mode=mode, message=message)

    def combine(self, function: CombineFunction, dtypes: Sequence[torch.dtype], **properties: Any) -> Combine:
        """The closed form of `function(left, right)`. `properties` are Combine's name, commutative and identity."""
        inner = Builder(scalar=True)
        inner.location = self.location
        left, right = ([inner.variable(dtype) for dtype in dtypes] for _ in range(2))
        outputs = tuple(inner.value(x, dtype).atom for x, dtype in zip(function(left, right), dtypes, strict=True))
        if (identity := properties.get("identity")) is not None:
            properties["identity"] = tuple(map(constants.convert, identity, dtypes))
        inputs: Any = tuple(x.atom for x in (*left, *right))
        return Combine(inputs, live_equations(inner.eqns, outputs), outputs, **properties)

    def scan(
        self,
        function: CombineFunction,
        leaves: Sequence[Value],
        dim: int,
        *,
        reverse: bool = False,
        exclusive: bool = False,
        **properties: Any,
    ) -> list[Value]:
        """Leaves broadcast against each other. Halves accumulate, and are returned, in float32."""
        leaves = _accumulators(leaves)
        if is_empty(leaves[0].shape) or not leaves[0].shape:
            return leaves
        combine = self.combine(function, [x.dtype for x in leaves], **properties)
        results = [self.variable(x.dtype, x.shape) for x in leaves]
        params = {"combine": combine, "dim": dim % leaves[0].ndim, "reverse": reverse, "exclusive": exclusive}
        self.append("scan", [x.stored() for x in leaves], results, **params)
        return results

    def reduce(
        self,
        function: CombineFunction,
        leaves: Sequence[Value],
        dims: Sequence[int],
        *,
        keepdim: bool = False,
        **properties: Any,
    ) -> list[Value]:
        """Reduces over `dims`, of which the first varies slowest. Leaves are treated as by `scan`."""
        leaves = _accumulators(leaves)
        shape = leaves[0].shape
        dims = [dim % len(shape) for dim in dims]
        kept = [dim for dim in range(len(shape)) if dim not in dims]
        kept_shape = [shape[dim] for dim in kept]
        if is_empty(shape):
            identity: Sequence[Number] | None = properties.get("identity")
            if identity is None and not is_empty(kept_shape):
                raise ArgumentError("a reduction over no elements needs `init`", self.location)
            results = [self.full(kept_shape, identity[i] if identity else 0, x.dtype) for i, x in enumerate(leaves)]
        elif not dims:
            results = leaves
        else:
            combine = self.combine(function, [x.dtype for x in leaves], **properties)
            results = [self.variable(x.dtype, kept_shape) for x in leaves]
            self.append("reduce", [merged(x, dims).stored() for x in leaves], results, combine=combine, dim=min(dims))
        if keepdim:
            results = [x.broadcast([1 if d in dims else n for d, n in enumerate(shape)], kept) for x in results]
        return results


def same_constant(values: Sequence[Value]) -> bool:
    """Whether all hold one known number. Its repr tells -0.0 from 0.0, and matches NaNs."""
    return all(x.constant is not None and repr(x.constant) == repr(values[0].constant) for x in values)


def _neutral(primitive: str, dtype: torch.dtype) -> Number | None:
    """The right operand that leaves the left one as it is. Adding 0.0 does not: it loses the sign of -0.0."""
    if dtype == torch.bool:
        return {"and": True, "or": False}.get(primitive)
    return ({"mul": 1, "div": 1} if dtype.is_floating_point else {"mul": 1, "add": 0, "sub": 0}).get(primitive)


def _accumulators(leaves: Sequence[Value]) -> list[Value]:
    shape = broadcast_shapes([x.shape for x in leaves])
    return [x.widen().expand(shape) for x in leaves]


def merged(x: Value, dims: Sequence[int]) -> Value:
    """`x` with `dims`, in that order, flattened into one dim that takes the place of the lowest."""
    first = min(dims)
    later = [dim for dim in range(first, x.ndim) if dim not in dims]
    shape = (*x.shape[:first], math.prod(x.shape[dim] for dim in dims), *(x.shape[dim] for dim in later))
    return x.permute([*range(first), *dims, *later]).reshape(shape)
