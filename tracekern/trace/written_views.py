"""Views that are written through, where torch's functionalization would not carry the write back to the base.

It adds a difference to the base of an `expand`, which rounds, and it zeroes what the windows of an `unfold` leave out.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tracekern.errors import TraceError
from tracekern.read_only import written_arguments
from tracekern.torch_internals import OpOverload, pytree, schema
from tracekern.trace.overlaps import Window, overlaps_itself

_aten = torch.ops.aten
_FRAGILE = (_aten.expand.default, _aten.unfold.default, _aten.as_strided.default)


def fragile_views(module: fx.GraphModule) -> dict[fx.Node, str | None]:
    """Each with the user's line that writes through it."""
    lines: dict[fx.Node, str | None] = {}
    for node in module.graph.nodes:
        for view in written_nodes(node):
            while isinstance(view, fx.Node) and view not in lines:
                lines[view] = node.meta.get("location")
                view = _viewed(view)
    return {view: line for view, line in lines.items() if view.target in _FRAGILE}


def written_nodes(node: fx.Node) -> list[fx.Node]:
    """Those whose elements `node` changes."""
    if not isinstance(node.target, OpOverload) or torch.Tag.inplace_view in node.target.tags:
        return []
    return [x for x in pytree.tree_leaves(written_arguments(node.target, node.args, node.kwargs)) if x is not None]


def _viewed(node: fx.Node) -> Any:
    """What `node` is a view of. An in-place op returns what it wrote."""
    op = node.target
    if isinstance(op, OpOverload) and schema(op).is_mutable:
        return next(iter(written_arguments(op, node.args, node.kwargs)), None)
    return node.args[0] if op is operator.getitem or (isinstance(op, OpOverload) and op.is_view) else None


def writable_view(node: fx.Node, args: Sequence[Any], location: str | None) -> torch.Tensor:
    """The same view by ops that carry a write back exactly."""
    op: Any = node.target
    x, view = args[0], op(*args)
    if op is _aten.expand.default:
        for _ in range(view.ndim - x.ndim):
            x = x.unsqueeze(0)
        if all(old == new for old, new in zip(x.shape, view.shape)):
            return _aten.alias(x)
    elif op is _aten.unfold.default:
        _, dim, size, step = args
        if size == step and x.ndim:
            dim %= x.ndim
            covered = x.narrow(dim, 0, view.shape[dim] * size)
            return covered.unflatten(dim, (view.shape[dim], size)).movedim(dim + 1, -1)
    elif not overlaps_itself(Window(0, [*map(int, view.shape)], [*map(int, view.stride())])):
        return view
    if view.numel() == 0:
        return view
    raise TraceError(
        f"the function writes through a view from `{op.overloadpacket.__name__}` whose elements share memory or leave "
        "gaps: `.clone()` the view first, or write to a slice of the original",
        location,
    )
