"""Gives costly work that threads would repeat along a summed axis a layout of its own, in which none is repeated."""

from dataclasses import replace
from math import prod

from tracekern.fuse import combines
from tracekern.fuse.index import Axis
from tracekern.fuse.kernel import Kernel, Node
from tracekern.graph.ops import OPS
from tracekern.schedule import shapes
from tracekern.schedule.layout import lay_out
from tracekern.schedule.plan import Compact, Plan
from tracekern.schedule.work import Work

COPIES = range(4, 9)  # the threads along that axis. With fewer, the changes of layout cost as much as is saved


def _free_nodes(kernel: Kernel, axis: Axis) -> dict[Node, bool]:
    """Those that can be computed in any layout without `axis`, and whether each rests on data."""
    free: dict[Node, bool] = {}
    for node in kernel.nodes:
        is_plain = node.op in (*OPS, "constant", "position", "holds", "leaf", "store") or node.op.startswith("fast_")
        if axis in node.axes:
            continue
        if node.op == "reduce" and node.detail.axis is axis:
            free |= {node: True} if node.detail.combine.commutative else {}
        elif node.op == "load" and not node.sources:
            free[node] = True
        elif is_plain and all(source in free for source in node.sources):
            free[node] = any(free[source] for source in node.sources)
    return free


def compacted(work: Work, plan: Plan) -> Plan:
    if work.limits.rearranges or plan.kind != "looped" or not work.is_single_pass or len(work.held) < 2:
        return plan
    for axis in (each for each in work.held if each is not plan.walked):
        extents = {each: dim.extent for each, dim in plan.dims.items() if each is not axis}
        tiled = {each for each in extents if plan.dims[each].place is not None}
        free, share = _free_nodes(work.kernel, axis), prod(extents.values()) // plan.threads
        nodes = frozenset(node for node, has_data in free.items() if has_data and node.axes >= tiled)
        is_costly = combines.cost_of(node.op for node in nodes) >= shapes.COSTLY_COST
        if is_costly and share and plan.dims[axis].threads in COPIES:
            order = [each for each in work.order if each is not axis]
            dims = lay_out(order, extents, tiled, (), plan.walked, plan.warps, share, False, None)
            dims = {x: replace(dims[x], name=plan.dims[x].name, place=plan.dims[x].place) for x in extents}
            return replace(plan, compact=Compact(dims, nodes))
    return plan
