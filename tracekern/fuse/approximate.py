"""Uses the GPU's approximate exp and division where their error can't show.

That is in the float32 work behind a scan or reduction whose result is rounded to a half: the bracketing has already
given up the last bits, and the rounding drops thirteen or more. No jump may lie on the way.
"""

import math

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


def _exact_nodes(kernel: Kernel) -> set[Node]:
    folded: set[Node] = set()
    for node in kernel.nodes:
        if node.is_fold or not folded.isdisjoint(node.operands):
            folded.add(node)
    exact: set[Node] = set()
    for node in reversed(kernel.nodes):
        is_rounding = node.op == "cast" and node.dtype in HALVES and node in folded
        if not is_rounding and (node in exact or not _is_continuous(node)):
            exact.update(node.sources)
    return exact


def approximate(kernel: Kernel) -> Kernel:
    exact = _exact_nodes(kernel)
    # `fast_exp2` flushes subnormal results to zero, which a division or a logarithm would magnify.
    magnified = set(walk(node.operands[-1] for node in kernel.nodes if node.op in ("div", "log")))

    def rewrite(nodes: Nodes, old: Node, new: Node) -> Node:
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
