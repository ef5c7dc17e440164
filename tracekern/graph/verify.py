"""Checks that a graph keeps the rules of `core.py` and `ops.py`. A failure is a bug in whatever built it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch

from tracekern.errors import TracekernError
from tracekern.graph.core import Atom, Combine, Eqn, Graph, Literal, Var
from tracekern.graph.ops import COMPLEXES, DTYPES, FLOATS, HALVES, OPS

_SCATTER_DTYPES = {"set": DTYPES, "add": (torch.int32, torch.int64, *FLOATS), "max": (torch.int32, torch.int64)}


class InvalidGraphError(TracekernError):
    """tracekern built a graph that breaks its own rules."""


def _require(condition: Any, rule: str) -> None:
    if not condition:
        raise InvalidGraphError(rule)


def _same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(x == y or sympy.expand(x - y) == 0 for x, y in zip(a, b))


def _without(shape: Sequence[Any], dim: int) -> list[Any]:
    _require(0 <= dim < len(shape), "dim is in range")
    return [*shape[:dim], *shape[dim + 1 :]]


def _variables(atoms: Iterable[Atom]) -> list[Var]:
    variables = [atom for atom in atoms if isinstance(atom, Var)]
    _require(variables == list(atoms), "no operand is a literal")
    return variables


def _pointwise(eqn: Eqn) -> None:
    op, (result,) = OPS[eqn.primitive], eqn.outputs
    _require(len(eqn.inputs) == op.arity, f"there are {op.arity} operands")
    _require(all(isinstance(x, Literal) or _same(x.shape, result.shape) for x in eqn.inputs), "shapes are equal")
    dtypes = [x.dtype for x in eqn.inputs]
    if eqn.primitive == "where":
        _require(dtypes.pop(0) == torch.bool, "the condition is bool")
    _require(len(set(dtypes)) == 1 and dtypes[0] in op.dtypes, "operands share a dtype that the op takes")
    if eqn.primitive in ("cast", "bitcast"):
        _require(result.dtype in op.dtypes, "the result has a dtype that the op gives")
        _require(eqn.primitive == "cast" or result.dtype.itemsize == dtypes[0].itemsize, "widths are equal")
    else:
        _require(result.dtype == (torch.bool if op.comparison else dtypes[0]), "the result has the op's dtype")


def _iota(eqn: Eqn) -> None:
    (result,) = eqn.outputs
    _require(not eqn.inputs and len(result.shape) == 1 and result.dtype == torch.int64, "the result is a 1-D int64")


def _follows(eqn: Eqn) -> None:
    (result,) = eqn.outputs
    _maps(eqn.inputs[0], result, _variables(eqn.inputs[1:]), eqn.params["dims"])


def _scatter(eqn: Eqn) -> None:
    (base, values, mask, *indices), (result,) = _variables(eqn.inputs), eqn.outputs
    _maps(base, values, indices, eqn.params["dims"])
    _require(result.dtype == base.dtype and _same(result.shape, base.shape), "the result is like the base")
    _require(mask.dtype == torch.bool and _same(mask.shape, values.shape), "the mask fits the values")
    _require(base.dtype in _SCATTER_DTYPES.get(eqn.params["mode"], ()), "the mode takes the dtype")
    _require(eqn.params["message"], "there is a message")


def _maps(source: Atom, result: Var, indices: Sequence[Var], dims: Sequence[int | None]) -> None:
    """Each of the source's dims has an index, or follows one of the result's and has its size."""
    shape = source.shape if isinstance(source, Var) else ()
    followed = [dim for dim in dims if dim is not None]
    _require(source.dtype == result.dtype, "the dtype is kept")
    _require(len(dims) == len(shape) and len(set(followed)) == len(followed), "each dim has a target of its own")
    _require(set(followed) <= set(range(len(result.shape))), "dims are in range")
    sizes = [size for size, dim in zip(shape, dims) if dim is not None]
    _require(_same(sizes, [result.shape[dim] for dim in followed]), "sizes are kept")
    _require(len(indices) == dims.count(None), "each indexed dim has one index")
    _require(all(x.dtype == torch.int64 and _same(x.shape, result.shape) for x in indices), "indices fit the result")


def _reshape(eqn: Eqn) -> None:
    (source,), (result,) = _variables(eqn.inputs), eqn.outputs
    _require(source.dtype == result.dtype, "the dtype is kept")
    # Products that only the trace's guards make equal, as n and 4 * (n // 4), cannot be compared here.
    ratio = sympy.Mul(*source.shape) / sympy.Mul(*result.shape)
    _require(not ratio.is_Rational or ratio == 1, "the number of elements is kept")


def _along_one_dim(eqn: Eqn) -> None:
    """For a slice or concat: only `dim` changes."""
    sources, (result,), dim = _variables(eqn.inputs), eqn.outputs, eqn.params["dim"]
    _require(all(x.dtype == result.dtype for x in sources), "the dtype is kept")
    _require(all(_same(_without(x.shape, dim), _without(result.shape, dim)) for x in sources), "other dims are kept")
    if eqn.primitive == "concat":
        _require(_same([sum(x.shape[dim] for x in sources)], [result.shape[dim]]), "the sizes add up")
    else:
        _require(len(sources) == 1 and eqn.params["step"] != 0, "there is one source, and a step")


def _fold(eqn: Eqn) -> None:
    leaves, combine, dim = _variables(eqn.inputs), eqn.params["combine"], eqn.params["dim"]
    dtypes, shape = [x.dtype for x in leaves], leaves[0].shape
    rest = _without(shape, dim)
    _require(all(_same(x.shape, shape) for x in leaves), "leaves have one shape")
    _require(all(_same(x.shape, shape if eqn.primitive == "scan" else rest) for x in eqn.outputs), "results fit")
    _require(eqn.primitive == "scan" or shape[dim] != 0, "the reduced dim is not empty")
    _require(not set(dtypes) & set(HALVES), "no accumulator is a half")
    _require([x.dtype for x in (*combine.inputs, *combine.outputs, *eqn.outputs)] == 4 * dtypes, "dtypes match")
    _require(combine.identity is None or len(combine.identity) == len(leaves), "the identity has a number per leaf")
    _require(all(inner.primitive in OPS for inner in combine.eqns), "the combine is pointwise")
    atoms = [*combine.outputs, *(x for inner in combine.eqns for x in (*inner.inputs, *inner.outputs))]
    _require(not any(x.shape if isinstance(x, Var) else _symbols(x) for x in atoms), "the combine is scalar and closed")
    verify(combine)


def _reinterprets(eqn: Eqn) -> None:
    (source,), (result,) = _variables(eqn.inputs), eqn.outputs
    whole, pairs = (source, result) if eqn.primitive == "as_real" else (result, source)
    _require(whole.dtype in COMPLEXES and pairs.dtype == whole.dtype.to_real(), "the parts have the right dtype")
    _require(_same(pairs.shape, (*whole.shape, 2)), "the parts are the last dim")


def _loop(eqn: Eqn) -> None:
    operands, body = _variables(eqn.inputs), eqn.params["body"]
    step, *inputs = body.inputs
    ours, theirs = [*operands, *eqn.outputs, *eqn.outputs], [*inputs, *body.outputs, *operands[: len(eqn.outputs)]]
    _require(step.dtype == torch.int64 and not step.shape, "the step is an int64 scalar")
    _require(len(inputs) == len(operands) and len(body.outputs) == len(eqn.outputs), "the body has the loop's arity")
    _require(all(x.dtype == y.dtype and _same(x.shape, y.shape) for x, y in zip(ours, theirs)), "types match")
    _require(not any(inner.primitive in ("call", "scatter") for inner in body.eqns), "nothing calls or scatters")
    verify(body)


def _call(eqn: Eqn) -> None:
    _variables(eqn.inputs)
    _require(callable(eqn.params["function"]) and eqn.params["label"], "there is a function with a label")


_CHECKS: dict[str, Callable[[Eqn], None]] = {
    **dict.fromkeys(OPS, _pointwise),
    **dict.fromkeys(("broadcast", "gather"), _follows),
    **dict.fromkeys(("slice", "concat"), _along_one_dim),
    **dict.fromkeys(("scan", "reduce"), _fold),
    **dict.fromkeys(("as_real", "as_complex"), _reinterprets),
    "iota": _iota,
    "blank": lambda eqn: _require(not eqn.inputs, "there are no operands"),
    "reshape": _reshape,
    "scatter": _scatter,
    "loop": _loop,
    "call": _call,
}


def _symbols(*atoms: Atom) -> set[sympy.Symbol]:
    items = [item for x in atoms for item in ([x.value] if isinstance(x, Literal) else (*x.shape, *(x.strides or ())))]
    return {symbol for item in items if isinstance(item, sympy.Basic) for symbol in item.free_symbols}


def verify(function: Graph | Combine) -> None:
    defined = set(function.inputs)
    for position, eqn in enumerate(function.eqns):
        try:
            _require(eqn.primitive in _CHECKS, "the primitive exists")
            _require(all(isinstance(x, Literal) or x in defined for x in eqn.inputs), "operands are defined")
            _require(defined.isdisjoint(eqn.outputs), "results are new")
            is_opaque = eqn.primitive in ("call", "as_complex")
            _require(is_opaque or all(x.dtype in DTYPES for x in eqn.outputs), "dtypes are supported")
            _CHECKS[eqn.primitive](eqn)
        except InvalidGraphError as error:
            where = f"equation {position} ({eqn.primitive}) of\n{function}"
            raise InvalidGraphError(f"expected that {error.message}, in {where}", eqn.location) from None
        defined.update(eqn.outputs)
    _require(all(isinstance(x, Literal) or x in defined for x in function.outputs), "an output is not defined")
