"""Finds the stores of a reduction across lanes that each lane can total a share of."""

from collections import Counter
from collections.abc import Iterator

from tracekern.fuse.index import Axis
from tracekern.fuse.kernel import Kernel, Node
from tracekern.graph.ops import OPS
from tracekern.schedule.plan import Plan

FEWEST = 4  # lanes and neighbours in a run


def finishing_steps(store: Node) -> list[Node]:
    """The store's value, and so on back through the steps that need nothing else but constants."""
    chain = [store.operands[0]]
    while chain[-1].op in OPS and all(each.op == "constant" for each in chain[-1].operands[1:]):
        chain.append(chain[-1].operands[0])
    return chain


def shared_stores(kernel: Kernel, plan: Plan) -> Iterator[tuple[Node, Axis]]:
    """Each with the axis whose runs the lanes share out."""
    uses = Counter(source for node in kernel.nodes for source in node.sources)
    for store in kernel.stores:
        if store.op != "store" or len(store.sources) > 1 or (leaf := finishing_steps(store)[-1]).op != "leaf":
            continue
        fold = leaf.operands[0]
        if fold.op != "reduce" or len(fold.operands) > 1 or any(uses[x] > 1 for x in (fold, *finishing_steps(store))):
            continue
        combine, lanes = fold.detail.combine, plan.dims[fold.detail.axis]
        is_within_tile = fold.detail.axis is not plan.walked or plan.kind == "persistent"
        is_plain = (
            combine.commutative and combine.identity is not None and fold not in {*plan.products, *plan.compact.nodes}
        )
        if is_plain and is_within_tile and FEWEST <= lanes.lanes == lanes.extent and store.axes == fold.axes:
            last = (axis for axis in store.axes if plan.dims[axis].place == plan.rank - 1)
            yield from ((store, axis) for axis in last if FEWEST <= plan.dims[axis].run <= lanes.lanes)
