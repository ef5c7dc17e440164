"""Picks loads that can show Triton the plan's layout, where no load covers the whole tile.

Triton lays a kernel out as its last load is. Repeating a load across threads that would need it anyway costs nothing.
"""

from collections.abc import Mapping

from tracekern.fuse.index import Axis
from tracekern.fuse.kernel import Kernel, Node
from tracekern.graph.ops import OPS
from tracekern.schedule.plan import Dim


def guiding_loads(kernel: Kernel, dims: Mapping[Axis, Dim]) -> frozenset[Node]:
    tiled = sorted((axis for axis in dims if dims[axis].place is not None), key=lambda axis: dims[axis].place or 0)
    loads = [node for node in kernel.nodes if node.op == "load"]
    if not tiled or any(load.axes.issuperset(tiled) for load in loads):
        return frozenset()
    # What a narrow store, fold or address depends on has to stay narrow.
    narrow: set[Node] = set()
    for node in reversed(kernel.nodes):
        is_pointwise = node.op in OPS or node.op.startswith("fast_")
        if node in narrow if is_pointwise else not node.span.issuperset(tiled):
            narrow.update(source for source in node.sources if not source.span.issuperset(tiled))
    return frozenset(
        load
        for load in loads
        if load not in narrow
        and load.indices[0].step(tiled[-1]) == 1
        and all(dims[axis].extent == dims[axis].threads for axis in tiled if axis not in load.axes)
    )
