"""Moves each traced body to a module of its own."""

from collections.abc import Callable, Sequence

import sympy
import torch
from torch import fx

from tracekern.errors import TraceError
from tracekern.facts import evaluate
from tracekern.tiles.primitives import CARRY, INDEX, OPEN_TILES, TILES, TILINGS
from tracekern.torch_internals import expression
from tracekern.trace.passes import outline

_aten = torch.ops.aten


def outline_bodies(module: fx.GraphModule) -> None:
    """Replaces each `open_tiles`, and the nodes that depend on its marks, by `tiles`. Inner bodies come first."""
    graph = module.graph
    if graph.find_nodes(op="call_function", target=INDEX):
        _read_sizes_at_source(graph)
    for node in graph.find_nodes(op="call_function", target=OPEN_TILES):
        firsts, marks, results, sizes, key = node.args
        TILINGS[key].body, tensors, numbers = outline(graph, marks, results, end=node)
        node.target, node.args = TILES, (firsts, tensors, numbers, sizes, key)
        graph.eliminate_dead_code()
    for node in graph.nodes:
        if node.target in (INDEX, CARRY):
            raise TraceError("a value from inside a tile's body is used outside it: return it", node.meta["location"])


def _read_sizes_at_source(graph: fx.Graph) -> None:
    """Tracing reads a size from any tensor that has it, and so can tie code to a body that it does not depend on."""
    sources: dict[sympy.Expr, tuple[fx.Node, int]] = {}
    for node in list(graph.nodes):
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and (node.op == "placeholder" or node.target is INDEX):
            for dim, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    sources.setdefault(expression(size), (node, dim))
        elif node.target in (_aten.sym_size.int, _aten.sym_numel.default) and isinstance(value, torch.SymInt):
            symbols = sorted(expression(value).free_symbols, key=str)
            if all(symbol in sources for symbol in symbols):
                with graph.inserting_before(node):
                    operands = [graph.call_function(_aten.sym_size.int, sources[symbol]) for symbol in symbols]
                for operand, (source, dim) in zip(operands, map(sources.__getitem__, symbols)):
                    operand.meta["val"] = source.meta["val"].shape[dim]
                node.target, node.args = _size_from(expression(value), symbols), tuple(operands)
    graph.eliminate_dead_code()


def _size_from(expression: sympy.Expr, symbols: Sequence[sympy.Symbol]) -> Callable[..., int]:
    def size(*values: int) -> int:
        return evaluate(expression, {symbol.name: value for symbol, value in zip(symbols, values)})

    return size
