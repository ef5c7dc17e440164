"""Spells scans, reductions and shifts in Triton.

Triton deals an outer dim's indices out to threads one at a time. Numbering the positions of such a dim to suit gives
each thread a run of neighbours, which it folds without talking to the others.
"""

from collections.abc import Sequence

from tracekern.backends.source import Writer, as_tuple
from tracekern.backends.triton.syntax import arange, shape_of
from tracekern.lower.program import Let, Value, lets
from tracekern.schedule.plan import Dim


def _is_ordered(let: Let) -> bool:
    """`tl.reduce` reorders its operands, so any other reduction is the end of a scan."""
    return let.op == "scan" or (let.op == "reduce" and not let.attributes["combine"].commutative)


def _operands(leaves: Sequence[str]) -> str:
    return as_tuple(leaves) if len(leaves) > 1 else leaves[0]


class Folds:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._rank = writer, writer.plan.rank
        self.ordered = {let.attributes["dim"] for let in lets(writer.program.body) if _is_ordered(let)}
        self._dealt = {dim for dim in self.ordered if dim.place != self._rank - 1 and dim.run > 1 and dim.threads > 1}
        self._pickers: dict[int, str] = {}

    def positions(self, dim: Dim) -> str:
        indices = arange(dim.extent, dim.place, self._rank)
        if dim not in self._dealt:
            return indices
        return f"({indices} % {dim.runs} * {dim.run} + {indices} // {dim.runs})"

    def shift(self, let: Let) -> str:
        dim = let.attributes["dim"]
        source = f"(({self.positions(dim)} {'+' if let.attributes['reverse'] else '-'} 1) & {dim.extent - 1})"
        if dim in self._dealt:
            source = f"{source} % {dim.run} * {dim.runs} + {source} // {dim.run}"
        return f"tl.gather({{0}}, tl.broadcast_to({source}, {shape_of(let.results[0].dims, self._rank)}), {dim.place})"

    def write(self, let: Let) -> None:
        w, dim, count = self._writer, let.attributes["dim"], len(let.operands)
        leaves, totals, combine = w.texts(let.operands), let.results[-count:], w.functions[let.attributes["combine"]]
        if not _is_ordered(let):
            arguments = f"{_operands(leaves)}, {self._axis(dim, totals[0])}, {combine}"
            keep = ", keep_dims=True" * bool(totals[0].dims)
            return w.line(f"{', '.join(map(w.declare, totals))} = tl.reduce({arguments}{keep})")
        names = [w.declare(each) if let.op == "scan" else w.fresh("scanned") for each in let.results[:count]]
        reverse, shape = let.attributes.get("reverse", False), shape_of(let.operands[0].dims, self._rank)
        if dim in self._dealt:
            return self._scan_dealt(let, names, shape, reverse)
        self._scan(names, leaves, dim.place, combine, reverse)
        self._take_last(names, totals, dim, shape, reverse)

    def _axis(self, dim: Dim, total: Value) -> int | None:
        """The axis to reduce. None, for all, leaves a scalar."""
        return dim.place if total.dims or self._rank == 1 else None

    def _scan(self, names: list[str], leaves: list[str], axis: int, combine: str, reverse: bool) -> None:
        arguments = f"{_operands(leaves)}, {axis}, {combine}{', reverse=True' * reverse}"
        self._writer.line(f"{', '.join(names)} = tl.associative_scan({arguments})")

    def _scan_dealt(self, let: Let, names: list[str], shape: list[int], reverse: bool) -> None:
        w, dim = self._writer, let.attributes["dim"]
        combine, place = w.functions[let.attributes["combine"]], dim.place
        split, short = ([*shape[:place], *sides, *shape[place + 1 :]] for sides in ((dim.run, dim.runs), (dim.runs,)))
        runs, ends = ([w.fresh(hint) for _ in names] for hint in ("run", "end"))
        is_end = f"{arange(dim.run, place, self._rank + 1)} == {0 if reverse else dim.run - 1}"
        w.line("# Scan each thread's own run, then the ends of the runs.")
        self._scan(runs, [f"tl.reshape({leaf}, {split})" for leaf in w.texts(let.operands)], place, combine, reverse)
        self._scan(ends, [f"tiles.take({run}, {is_end}, {place}, True)" for run in runs], place + 1, combine, reverse)
        # Back at the tile's rank, a total gets the tile's layout; any other would spread to the tile in a loop.
        self._take_last(
            [f"tl.reshape({end}, {short})" for end in ends], let.results[-len(names) :], dim, short, reverse
        )
        if let.op == "scan":
            before = [f"tiles.previous({end}, {place + 1}, {reverse})" for end in ends]
            is_first = f"{arange(dim.runs, place + 1, self._rank + 1)} == {dim.runs - 1 if reverse else 0}"
            w.line(f"{', '.join(names)} = {combine}({', '.join(before + runs)})")
            for name, run, result in zip(names, runs, let.results):
                if w.is_used(result):
                    w.line(f"{name} = tl.reshape(tl.where({is_first}, {run}, {name}), {shape})")

    def _take_last(
        self, scanned: list[str], totals: Sequence[Value], dim: Dim, shape: list[int], reverse: bool
    ) -> None:
        """Defines the totals that are used, in one reduction: each reduction across warps has its own barriers."""
        w, extent = self._writer, shape[dim.place or 0]
        used = {leaf: w.declare(total) for leaf, total in zip(scanned, totals) if w.is_used(total)}
        is_last = f"{arange(extent, dim.place, self._rank)} == {0 if reverse else extent - 1}"
        names, axis, keep = ", ".join(used.values()), self._axis(dim, totals[0]), bool(totals[0].dims)
        if len(used) == 1:
            w.line(f"{names} = tiles.take({', '.join(used)}, {is_last}, {axis}, {keep})")
        elif used:
            picker = self._pickers[len(used)] = self._pickers.get(len(used)) or w.fresh(f"pick{len(used)}")
            flag = f"tl.broadcast_to(({is_last}).to(tl.int32), {shape})"
            w.line(f"{names}, _ = tl.reduce({as_tuple([*used, flag])}, {axis}, {picker}, {keep})")

    def write_pickers(self) -> None:
        w = self._writer
        for count, name in self._pickers.items():
            left, right = ([*(f"{side}{n}" for n in range(count)), f"is_{side}"] for side in ("left", "right"))
            picked = [f"tl.where(is_left != 0, {first}, {second})" for first, second in zip(left[:-1], right)]
            w.lines += ["", "", "@triton.jit"]
            with w.block(w.define(name, left + right)):
                w.line(f"return {', '.join(picked)}, is_left | is_right")
