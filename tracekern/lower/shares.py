"""A reduction across lanes whose totals are only stored.

No lane needs them all then. At each level a lane hands half of its values to its partner, and totals the other half,
so a value costs one exchange rather than one for each level.
"""

from dataclasses import replace

from tracekern.fuse.kernel import Node
from tracekern.lower.builder import Builder, named
from tracekern.lower.program import Value
from tracekern.lower.tree import leafwise, unzip
from tracekern.schedule.plan import Dim


def shared_total(b: Builder, fold: Node, values: Value, lanes: Dim, runs: Dim) -> tuple[Value, Dim]:
    """The totals, and what is left of `runs`. A lane has those of the positions that match its lowest bits."""
    b.comment("Each lane totals a share of the values, and hands the rest to the others.")
    for distance in (1 << bit for bit in range(lanes.extent.bit_length() - 1)):
        kept = given = values
        if runs.run > 1:
            is_odd = named(b.op("ne", b.op("and", b.arange(lanes), distance), 0), "is_odd")
            halves = unzip(b, values, runs, half := replace(runs, run=runs.run // 2))
            (kept, given), runs = b.select(is_odd, halves[::-1], halves), half
        others = leafwise(b, "exchange", [given], lanes, "other", distance=distance)
        (values,) = b.apply(fold.detail.combine, [kept], others)
    return named(values, "share"), runs
