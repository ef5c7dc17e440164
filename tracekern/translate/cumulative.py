"""Rules for torch's named scans."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tracekern.translate.combines import last_extreme, monoid, position_dtype
from tracekern.translate.pointwise import smaller_over_larger
from tracekern.translate.rules import Site, rule
from tracekern.translate.value import Value


def _accumulate(primitive: str, site: Site, x: Value, dim: int, dtype: Any = None) -> list[Value]:
    return site.builder.scan(leaves=[x.to(site.dtype)], dim=dim, **monoid(primitive, site.dtype))


def _running_extreme(name: str, comparison: str, site: Site, x: Value, dim: int) -> list[Value]:
    if not x.ndim:
        return [x, site.builder.full((), 0, x.dtype)]
    positions = site.builder.iota(x.shape, dim % x.ndim, position_dtype(x.shape[dim]))
    return site.builder.scan(partial(last_extreme, comparison), [x, positions], dim, name=name)


rule("cumsum")(partial(_accumulate, "add"))
rule("cumprod")(partial(_accumulate, "mul"))
rule("cummax")(partial(_running_extreme, "cummax", "ge"))
rule("cummin")(partial(_running_extreme, "cummin", "le"))


def _add_scaled(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
    """Adds two numbers that are each written as `exp(peak) * total`."""
    (peak0, total0), (peak1, total1) = left, right
    ratio, rises = smaller_over_larger(peak0, peak1), peak0 < peak1
    return [peak0.maximum(peak1), rises.select(total0, total1) * ratio + rises.select(total1, total0)]


@rule("logcumsumexp")
def _logcumsumexp(site: Site, x: Value, dim: int) -> Value:
    leaves = [x, site.builder.full((), 1, x.dtype)]
    peak, total = site.builder.scan(
        _add_scaled, leaves, dim, name="logaddexp", commutative=True, identity=(-math.inf, 0)
    )
    return peak + total.log()
