"""Cuts a long fold with a bulky combine into chunks, each of which one thread folds alone.

Folding across threads takes a copy of the combine for each step, and several times its work. This way a kernel holds
one copy: one kernel totals the chunks, the totals are scanned likewise, and a last kernel scans each chunk.
"""

from collections.abc import Sequence
from functools import partial

from tracekern.facts import product
from tracekern.fuse import combines
from tracekern.fuse.axes import Blocking
from tracekern.fuse.rewriter import Rewriter, block_count, resized
from tracekern.fuse.stages import operands_of
from tracekern.graph import Combine, Eqn, Var

CHUNK = 32
LONGEST_SERIAL = 2 * CHUNK
ENOUGH_LANES = 8192  # to fill the GPU with a thread for each
_REASON = "a large combine is scanned in chunks"


def chunk_bulky_folds(rewriter: Rewriter) -> None:
    rewriter.apply(partial(_rule, rewriter))


def _is_long(r: Rewriter, x: Var, dim: int) -> bool:
    is_short = r.facts.at_least(LONGEST_SERIAL, x.shape[dim])
    return not is_short and not r.facts.at_least(product(resized(x.shape, dim)), ENOUGH_LANES)


def _rule(r: Rewriter, eqn: Eqn) -> list[Var] | None:
    if eqn.primitive not in ("scan", "reduce") or combines.cost(eqn.params["combine"]) < combines.BULKY_COST:
        return None
    leaves, dim = operands_of(eqn), eqn.params["dim"]
    if not _is_long(r, leaves[0], dim):
        return None
    size = leaves[0].shape[dim]

    def in_scan_order(xs: list[Var]) -> list[Var]:
        return [r.slice(x, dim, size - 1, size, -1) for x in xs] if eqn.params.get("reverse") else xs

    states = _scan(r, eqn.params["combine"], in_scan_order(leaves), dim)
    if eqn.primitive == "reduce":
        return [r.slice(x, dim, size - 1, 1) for x in states]
    return in_scan_order([r.overhang(x, dim, -1, size) for x in states] if eqn.params["exclusive"] else states)


def _scan(r: Rewriter, combine: Combine, leaves: Sequence[Var], dim: int) -> list[Var]:
    """The state at each chunk's first position takes that element's place, so no prefix has to be put in front."""
    scan = partial(r.fold, "scan", combine=combine, reverse=False, exclusive=False)
    if not _is_long(r, leaves[0], dim):
        return scan(leaves, dim)
    shape = leaves[0].shape
    count = block_count(shape[dim], CHUNK)
    between = [r.blocks(x, dim, count - 1, CHUNK, start=1) for x in leaves]
    totals = r.cut(r.fold("reduce", between, dim + 1, combine=combine), _REASON)
    steps = [r.concat(r.slice(x, dim, 0, 1), total, dim) for x, total in zip(leaves, totals)]
    firsts = r.cut(_scan(r, combine, steps, dim), _REASON)
    chunks = [
        r.concat(
            r.blocks(first, dim, count, 1), r.slice(r.blocks(x, dim, count, CHUNK), dim + 1, 1, CHUNK - 1), dim + 1
        )
        for first, x in zip(firsts, leaves)
    ]
    scanned = scan(chunks, dim + 1)
    states = [r.slice(r.reshape(x, resized(shape, dim, count * CHUNK)), dim, 0, shape[dim]) for x in scanned]
    r.blockings += [Blocking(state, x, dim) for state, x in zip(states, scanned)]
    return states
