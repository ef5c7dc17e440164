"""Joins two 32-bit accesses to neighbouring addresses into one of 64 bits.

The parts of a complex number or the entries of a small matrix are otherwise strided, and so can't move as vectors.
"""

import sympy
import torch

from tracekern.facts import Facts
from tracekern.fuse.index import Index, is_whole
from tracekern.fuse.kernel import Kernel, Node, Nodes
from tracekern.graph import Size
from tracekern.torch_internals import FloorDiv


def _half(size: Size) -> Size:
    return size / 2 if is_whole(size / 2) else FloorDiv(size, sympy.Integer(2), evaluate=False)


def _pairs(kernel: Kernel, facts: Facts) -> dict[Node, tuple[Node, Node]]:
    """For each access that has a partner, the lower and the higher of the two."""
    plain = [node for node in kernel.accesses if node.op == "load" or (node.op == "store" and len(node.operands) == 1)]
    by_address = {(node.op, node.detail, node.indices): node for node in plain if node.dtype.itemsize == 4}
    pairs = {}
    for (op, buffer, (offset, *conditions)), low in by_address.items():
        high = by_address.get((op, buffer, (offset + 1, *conditions)))
        steps = (offset.offset, *offset.terms.values())
        if high and all(facts.divides(2, step) for step in steps) and facts.divides(8, buffer.misalignment):
            pairs[low] = pairs[high] = low, high
    return pairs


def pack(kernel: Kernel, facts: Facts) -> Kernel:
    pairs, waiting = _pairs(kernel, facts), dict[Node, Node]()

    def rewrite(nodes: Nodes, old: Node, new: Node) -> Node:
        if old not in pairs:
            return new
        low, high = pairs[old]
        offset = new.indices[0] - int(old is high)
        indices = (
            Index({term: _half(step) for term, step in offset.terms.items()}, _half(offset.offset)),
            *new.indices[1:],
        )

        def wide(op: str, *operands: Node | int) -> Node:
            typed = [
                each if isinstance(each, Node) else nodes.make("constant", torch.int64, detail=each)
                for each in operands
            ]
            return nodes.make(op, torch.int64, typed)

        if old.op == "load":
            both = nodes.make("load", torch.int64, (), indices, old.detail)
            bits = nodes.make("cast", torch.int32, [wide("shr", both, 32) if old is high else both])
            return nodes.make("bitcast", old.dtype, [bits])
        bits = wide("cast", nodes.make("bitcast", torch.int32, new.operands))
        waiting[old] = wide("shl", bits, 32) if old is high else wide("and", bits, (1 << 32) - 1)
        if low not in waiting or high not in waiting:
            return new
        return nodes.make("store", torch.int64, [wide("or", waiting[low], waiting[high])], indices, old.detail)

    if not pairs:
        return kernel
    packed = kernel.rewrite(node=rewrite)
    # Of each pair of stores, the one that came second now does the work of both.
    stores = zip(kernel.stores, packed.stores)
    return Kernel(tuple(new for old, new in stores if old not in pairs or new.dtype != old.dtype))
