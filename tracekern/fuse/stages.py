"""Sorts a graph's variables into stages. What reads a call, a scatter or a cut is in a later one than that."""

from collections import defaultdict
from collections.abc import Container

from tracekern.facts import Facts, product
from tracekern.fuse.pull import VIEWS
from tracekern.graph import Eqn, Graph, Size, Var


def operands_of(eqn: Eqn) -> list[Var]:
    return [atom for atom in eqn.inputs if isinstance(atom, Var)]


def stage_of(eqn: Eqn, stages: dict[Var, int], cuts: Container[Var]) -> int:
    return max((stages[var] + (var in cuts) for var in operands_of(eqn)), default=0) + (eqn.primitive == "call")


def stages_of(graph: Graph, cuts: Container[Var]) -> dict[Var, int]:
    stages = dict.fromkeys(graph.inputs, 0)
    for eqn in graph.eqns:
        stages |= dict.fromkeys(eqn.outputs, stage_of(eqn, stages, cuts))
    return stages


def worth_storing(graph: Graph, stages: dict[Var, int], cuts: Container[Var], facts: Facts) -> set[Var]:
    """What a later stage needs, and would cost it more bytes to compute again than to write and read back."""
    users: dict[Var, set[int]] = defaultdict(set)  # the stages of its direct users
    kernels: dict[Var, set[int]] = defaultdict(set)  # the stages of the kernels that need it
    for var in graph.outputs:
        kernels[var].add(stages[var])
    for eqn in reversed(graph.eqns):
        stage = stage_of(eqn, stages, cuts) - (eqn.primitive == "call")
        is_stored = eqn.primitive == "call" or eqn.outputs[0] in cuts
        needed = {stage} if is_stored else set[int]().union(*(kernels[var] for var in eqn.outputs))
        for var in operands_of(eqn):
            users[var].add(stage)
            kernels[var] |= {stages[var]} if eqn.primitive == "call" else needed

    def size(var: Var) -> Size:
        return product(var.shape) * var.dtype.itemsize

    sources = {var: {var} for var in graph.inputs}
    folded: set[Var] = set()
    chosen = set()
    for eqn in graph.eqns:
        operands = operands_of(eqn)
        read = set[Var]().union(*(sources[var] for var in operands))
        follows_fold = eqn.primitive in ("scan", "reduce") or not folded.isdisjoint(operands)
        for var in eqn.outputs:
            is_shared = len(users[var]) > 1 and eqn.primitive not in VIEWS
            # A small digest of work that its own stage does anyway, such as a scan's last element.
            is_digest = follows_fold and eqn.primitive in ("slice", "reduce") and stages[var] in kernels[operands[0]]
            is_wanted_later = max(kernels[var], default=0) > stages[var]
            if (is_shared or is_digest) and is_wanted_later and facts.at_least(sum(map(size, read)), 3 * size(var)):
                chosen.add(var)
            is_stored = var in chosen or var in cuts or eqn.primitive == "call"
            sources[var] = {var} if is_stored else read
            if follows_fold and not is_stored:
                folded.add(var)
    return chosen
