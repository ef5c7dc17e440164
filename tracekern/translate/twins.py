"""Finds the leaves of a fold that start equal and stay equal, as in the gradient of states that share a decay."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from tracekern.graph import Atom, Combine, Literal, Var
from tracekern.translate.simplify import live_equations

_COMMUTATIVE = ("add", "mul", "and", "or", "xor")


def _key(atom: Atom) -> Hashable:
    return (repr(atom.value), atom.dtype) if isinstance(atom, Literal) else atom


def _firsts(keys: Sequence[Hashable]) -> list[int]:
    seen: dict[Hashable, int] = {}
    return [seen.setdefault(key, n) for n, key in enumerate(keys)]


def _substituted(combine: Combine, firsts: Sequence[int]) -> Combine:
    """With the leaves `firsts` in the place of each, and each distinct value computed once."""
    count, eqns, made = len(firsts), [], dict[Hashable, Var]()
    same: dict[Atom, Atom] = {
        x: combine.inputs[n - n % count + firsts[n % count]] for n, x in enumerate(combine.inputs)
    }
    for eqn in combine.eqns:
        operands, (result,) = tuple(same.get(x, x) for x in eqn.inputs), eqn.outputs
        keys = (frozenset if eqn.primitive in _COMMUTATIVE else tuple)(map(_key, operands))
        same[result] = made.setdefault((eqn.primitive, result.dtype, keys), result)
        eqns.append(replace(eqn, inputs=operands))
    return replace(combine, eqns=tuple(eqns), outputs=tuple(same.get(x, x) for x in combine.outputs))


def without_twins(combine: Combine, leaves: Sequence[Atom]) -> tuple[Combine, list[int]]:
    """The combine of the distinct leaves, and for each leaf the first that equals it."""
    firsts = _firsts([*map(_key, leaves)])
    while len(kept := sorted(set(firsts))) < len(leaves):
        merged = _substituted(combine, firsts)
        if (finer := _firsts([*zip(firsts, map(_key, merged.outputs))])) == firsts:
            inputs = tuple(combine.inputs[side + n] for side in (0, len(leaves)) for n in kept)
            outputs = tuple(merged.outputs[n] for n in kept)
            return replace(merged, inputs=inputs, eqns=live_equations(merged.eqns, outputs), outputs=outputs), firsts
        firsts = finer
    return combine, firsts
