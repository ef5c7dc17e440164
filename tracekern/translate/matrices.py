"""Products and linear systems inside a combine, where matrices are small. Elsewhere PyTorch's libraries run them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tracekern.graph.ops import accumulator
from tracekern.translate.builder import Builder
from tracekern.translate.complexes import Complex, Numeric, converted, from_parts, parts
from tracekern.translate.rules import Rule, Site, rule
from tracekern.translate.value import Value

LARGEST_SYSTEM = 4
MATRIX_RULES: dict[Any, Rule] = {}
matrix_rule = partial(rule, table=MATRIX_RULES)


def _each(x: Numeric, method: str, *args: Any) -> Numeric:
    return from_parts([getattr(part, method)(*args) for part in parts(x)])


def _real_product(a: Value, b: Value) -> Value:
    """Only unrolling knows the `matmul` primitive."""
    return a.builder.emit("matmul", [a.widen(), b.widen()], accumulator(a.dtype), (*a.shape[:-1], b.shape[-1]))


@matrix_rule("mm.default", "bmm.default", "mv", "dot")
def _product(site: Site, a: Numeric, b: Numeric) -> Numeric:
    a = _each(a, "unsqueeze", 0) if len(a.shape) == 1 else a
    b = _each(b, "unsqueeze", 1) if len(b.shape) == 1 else b
    if isinstance(a, Complex):
        real = _real_product(a.real, b.real) - _real_product(a.imag, b.imag)
        product = Complex(real, _real_product(a.real, b.imag) + _real_product(a.imag, b.real))
        return _each(product, "reshape", site.shape)
    return _real_product(a, b).reshape(site.shape)


@matrix_rule("addmm.default", "addmv", "baddbmm.default")
def _add_product(site: Site, base: Numeric, a: Numeric, b: Numeric, beta: Any = 1, alpha: Any = 1) -> Numeric:
    product = _product(site, a, b)
    number = partial(converted, site.builder, dtype=product.dtype)
    return product * number(alpha) if beta == 0 else base * number(beta) + product * number(alpha)


def _size(x: Numeric) -> Value:
    return abs(x.real) + abs(x.imag) if isinstance(x, Complex) else abs(x)


def _select(condition: Value, xs: Sequence[Numeric], ys: Sequence[Numeric]) -> list[Numeric]:
    return [from_parts([*map(condition.select, parts(x), parts(y))]) for x, y in zip(xs, ys)]


def _eliminate(builder: Builder, a: Numeric, b: Numeric) -> tuple[Numeric, Value]:
    """The solution of `a @ x = b`, and the position from 1 of the first pivot that is zero, or else 0.

    Gaussian elimination with partial pivoting. Systems with one `a` share their work on it.
    """
    size, dim = int(a.shape[-1]), len(a.shape) - 2
    rows = [
        [
            *(_each(_each(a, "slice", dim, i, 1), "slice", dim + 1, j, 1) for j in range(size)),
            _each(b, "slice", len(b.shape) - 2, i, 1),
        ]
        for i in range(size)
    ]
    inverses = []
    for k in range(size):
        for i in range(k + 1, size):
            swap = _size(rows[i][k]) > _size(rows[k][k])
            rows[k], rows[i] = _select(swap, rows[i], rows[k]), _select(swap, rows[k], rows[i])
        inverses.append(converted(builder, 1, a.dtype) / rows[k][k])
        for i in range(k + 1, size):
            factor = rows[i][k] * inverses[k]
            rows[i] = [x - factor * y for x, y in zip(rows[i], rows[k])]
    solution: dict[int, Numeric] = {}
    singular_at = builder.full((), 0, torch.int32)
    for k in reversed(range(size)):
        rest = rows[k][-1]
        for j, known in solution.items():
            rest = rest - rows[k][j] * known
        solution[k] = rest * inverses[k]
        singular_at = _size(rows[k][k]).eq(0).select(builder.full((), k + 1, torch.int32), singular_at)
    pieces = zip(*(parts(solution[k]) for k in range(size)))
    return from_parts([builder.concat(each, each[0].ndim - 2) for each in pieces]), singular_at.reshape(a.shape[:-2])


@matrix_rule("linalg_inv_ex")
def _inverse(site: Site, a: Numeric, check_errors: bool = False) -> Any:
    if a.shape[-1] > LARGEST_SYSTEM or check_errors:
        return NotImplemented
    row, column = (site.builder.iota(a.shape[-2:], dim) for dim in range(2))
    return _eliminate(site.builder, a, converted(site.builder, row.eq(column), a.dtype))


@matrix_rule("_linalg_solve_ex")
def _solve(site: Site, a: Numeric, b: Numeric, left: bool = True, check_errors: bool = False) -> Any:
    if a.shape[-1] > LARGEST_SYSTEM or check_errors:
        return NotImplemented

    def transposed(x: Numeric) -> Numeric:
        rank = len(x.shape)
        return x if left else _each(x, "permute", [*range(rank - 2), rank - 1, rank - 2])

    is_vector = len(b.shape) == 1 or b.shape == a.shape[:-1]
    b = _each(b, "unsqueeze", len(b.shape)) if is_vector else b
    x, singular_at = _eliminate(site.builder, transposed(a), transposed(b))
    # The factors and pivots serve only torch's own backward.
    unused = site.builder.full((), 0, torch.int32)
    return [_each(transposed(x), "reshape", site.shape), unused, unused, singular_at]
