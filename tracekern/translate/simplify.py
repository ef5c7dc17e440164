"""The last steps of a translation: dropping dead work, and settling each size on its final expression."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy

from tracekern.graph import Atom, Combine, Eqn, Graph, Literal, Shape, Var


def live_equations(eqns: Sequence[Eqn], outputs: Iterable[Atom]) -> tuple[Eqn, ...]:
    """The equations that `outputs` need, and those without results, which are checks."""
    live, kept = set(outputs), []
    for eqn in reversed(eqns):
        if eqn.outputs and live.isdisjoint(eqn.outputs):
            continue
        if "combine" in eqn.params:
            eqn = _without_dead_leaves(eqn, {i for i, var in enumerate(eqn.outputs) if var in live})
        live.update(eqn.inputs)
        kept.append(eqn)
    return tuple(reversed(kept))


def _without_dead_leaves(eqn: Eqn, needed: set[int]) -> Eqn:
    combine: Combine = eqn.params["combine"]
    count = len(combine.outputs)
    while True:
        results = [combine.outputs[i] for i in needed]
        eqns = live_equations(combine.eqns, results)
        used = {*results, *(atom for inner in eqns for atom in inner.inputs)}
        reached = {i % count for i, var in enumerate(combine.inputs) if var in used}
        if reached <= needed:
            break
        needed |= reached

    def keep(items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(item for i, item in enumerate(items) if i % count in needed)

    identity = combine.identity and keep(combine.identity)
    combine = replace(combine, inputs=keep(combine.inputs), eqns=eqns, outputs=keep(combine.outputs), identity=identity)
    return replace(eqn, inputs=keep(eqn.inputs), outputs=keep(eqn.outputs), params={**eqn.params, "combine": combine})


def settle(graph: Graph, layouts: Mapping[Atom, Shape | None], final: Callable[[sympy.Expr], sympy.Expr]) -> Graph:
    """Applies `layouts`, and `final` to every expression: a guard may have replaced a symbol since its use."""
    renamed: dict[Var, Var] = {}
    layouts = dict(layouts)
    for eqn in graph.eqns:
        if eqn.primitive == "as_complex" and (strides := layouts.get(eqn.outputs[0])):
            layouts[eqn.inputs[0]] = (*(2 * stride for stride in strides), sympy.S.One)

    def define(var: Var) -> Var:
        strides = layouts.get(var) if var.strides is None else var.strides
        shape = tuple(map(final, var.shape))
        renamed[var] = replace(var, shape=shape, strides=strides and tuple(map(final, strides)))
        return renamed[var]

    def settled(item: Any) -> Any:
        if isinstance(item, Graph):
            return settle(item, {}, final)
        return final(item) if isinstance(item, sympy.Basic) else item

    inputs, eqns = tuple(map(define, graph.inputs)), []
    for eqn in graph.eqns:
        operands = tuple(
            Literal(settled(x.value), x.dtype) if isinstance(x, Literal) else renamed[x] for x in eqn.inputs
        )
        params = {key: settled(value) for key, value in eqn.params.items()}
        eqns.append(replace(eqn, inputs=operands, outputs=tuple(map(define, eqn.outputs)), params=params))
    return replace(graph, inputs=inputs, eqns=tuple(eqns), outputs=tuple(renamed[var] for var in graph.outputs))
