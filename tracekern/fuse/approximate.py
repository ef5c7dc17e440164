"""Uses the GPU's approximate exp and division where their error can't show.

That is in the float32 work behind a scan or reduction whose result is rounded to a half: the bracketing has already
given up the last bits, and the rounding drops thirteen or more. No jump may lie on the way. Where such a scan is
also summed into a float32 result, as for the gradient of a parameter, that sum sees the same states.

A product of a scan's states that is only summed may round once with its sum, as in a matrix product.
"""

import math
from collections import Counter
from collections.abc import Container

import torch

from tracekern.fuse.kernel import Kernel, Node, Nodes, walk
from tracekern.graph.ops import HALVES

_CONTINUOUS = (
    "add", "sub", "mul", "div", "neg", "abs", "maximum", "minimum", "where", "exp", "log", "log1p", "tanh", "leaf",
)  # fmt: skip


def _is_continuous(node: Node) -> bool:
    if node.is_fold:
        return all(eqn.primitive in _CONTINUOUS for eqn in node.detail.combine.eqns)
    return node.op in _CONTINUOUS


def _downstream(kernel: Kernel, ops: Container[str]) -> set[Node]:
    found: set[Node] = set()
    for node in kernel.nodes:
        if node.op in ops or not found.isdisjoint(node.operands):
            found.add(node)
    return found


def _exact_nodes(kernel: Kernel) -> set[Node]:
    roundings = {node for node in _downstream(kernel, ("scan", "reduce")) if node.op == "cast" and node.dtype in HALVES}
    scanned = _downstream(kernel, ("scan",))
    totals = {node for node in scanned if node.op == "reduce" and not scanned.isdisjoint(node.operands)}
    blurred, exact = roundings | totals, set[Node]()
    for node in reversed(kernel.nodes):
        if (node in exact and node not in blurred) or not (node in roundings or _is_continuous(node)):
            exact.update(node.sources)
    return exact | set(kernel.nodes).difference(walk(roundings))


def approximate(kernel: Kernel) -> Kernel:
    exact = _exact_nodes(kernel)
    # `fast_exp2` flushes subnormal results to zero, which a division or a logarithm would magnify.
    magnified = set(walk(node.operands[-1] for node in kernel.nodes if node.op in ("div", "log")))

    uses = Counter(source for node in kernel.nodes for source in node.sources)
    terms = {fold.operands[0] for fold in kernel.folds if fold.op == "reduce"} & _downstream(kernel, ("scan",))

    def rewrite(nodes: Nodes, old: Node, new: Node) -> Node:
        if old.op == "mul" and old.dtype == torch.float32 and old in terms and uses[old] == 1:
            return nodes.make("fast_mul", new.dtype, new.operands)
        if old in exact or new.dtype != torch.float32 or new.op not in ("exp", "div"):
            return new
        if new.op == "div":
            return nodes.make("fast_div", new.dtype, new.operands)
        (exponent,), scale = new.operands, nodes.make("constant", new.dtype, detail=math.log2(math.e))
        # Scaling the smaller factor of a product saves a multiplication for each element.
        factors = sorted(exponent.operands, key=lambda each: len(each.axes)) if exponent.op == "mul" else [exponent]
        for factor in factors:
            scale = nodes.make("mul", new.dtype, [factor, scale])
        return nodes.make("exp2" if old in magnified else "fast_exp2", new.dtype, [scale])

    return kernel.rewrite(node=rewrite)
