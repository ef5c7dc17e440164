"""Spells scans, reductions and the steps of a tree in Triton.

Triton deals an outer dim's indices out to threads one at a time. Numbering the positions of such a dim to suit gives
each thread a run of neighbours, which it folds without talking to the others.
"""

from collections.abc import Sequence
from functools import reduce

from tracekern.backends.source import Writer, as_tuple
from tracekern.backends.triton.syntax import arange, columns_after, shape_of
from tracekern.lower.program import Let, Value, lets
from tracekern.schedule.plan import WARP, Dim


def _is_ordered(let: Let) -> bool:
    """`tl.reduce` reorders its operands, so any other reduction is the end of a scan."""
    return let.op in ("scan", "unzip", "zip", "exchange") or (
        let.op == "reduce" and not let.attributes["combine"].commutative
    )


def _clashes_in_banks(dim: Dim, total: Value) -> bool:
    """Whether `tl.reduce` along `dim` would have most of a warp's lanes wait for one bank of shared memory."""
    is_outer = bool(total.dims) and (total.dims[-1].place or 0) > (dim.place or 0)
    return is_outer and dim.lanes == 1 and 1 < dim.warps <= 4 and dim.warps * total.dims[-1].run >= WARP // 2


def _columns(let: Let) -> int:
    return columns_after(let.attributes["dim"], let.operands[0].dims)


def _operands(leaves: Sequence[str]) -> str:
    return as_tuple(leaves) if len(leaves) > 1 else leaves[0]


class Folds:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._rank = writer, writer.plan.rank
        self.ordered = {let.attributes["dim"] for let in lets(writer.program.body) if _is_ordered(let)}
        self.reduced = {let.attributes["dim"] for let in lets(writer.program.body) if let.op == "reduce"}
        self.dealt = {dim for dim in self.ordered if dim.place != self._rank - 1 and dim.run > 1 and dim.runs > 1}

    def positions(self, dim: Dim) -> str:
        indices = arange(dim.extent, dim.place, self._rank)
        if dim not in self.dealt:
            return indices
        return f"({indices} % {dim.runs} * {dim.run} + {indices} // {dim.runs})"

    def pairing(self, let: Let) -> str:
        """The arguments that say where a run's neighbours are, unless they are side by side in the last dim."""
        dim = let.attributes["dim"]
        return "" if dim.place == self._rank - 1 else f", {dim.place}, {dim.runs * _columns(let)}"

    def unzip(self, let: Let) -> None:
        w = self._writer
        pairs = f"runs.deinterleave({w.text(let.operands[0])}{self.pairing(let)})"
        w.assign([w.declare(result) for result in let.results], pairs)

    def exchange(self, let: Let) -> None:
        w, dim = self._writer, let.attributes["dim"]
        values, distance = as_tuple(w.texts(let.operands)), let.attributes["distance"]
        if dim.lanes <= distance < dim.threads:  # Triton's rounds come after its warps
            call = f"tiles.move({values}, {distance * _columns(let)})"
        else:
            call = f"tiles.exchange({values}, {dim.place}, {distance})"
        w.assign([w.declare(result) for result in let.results], call)

    def move(self, let: Let) -> None:
        w, apart = self._writer, _columns(let)
        flipped, step = (let.attributes["dim"].extent - 1) * let.attributes["flip"], let.attributes["step"]
        call = f"tiles.move({as_tuple(w.texts(let.operands))}, {flipped * apart}, {step * apart})"
        w.assign([w.declare(result) for result in let.results], call)

    def uniform(self, let: Let) -> None:
        shape = shape_of(let.operands[0].dims, self._rank)
        self._take_last(self._writer.texts(let.operands), let.results, let.attributes["dim"], shape)

    def write(self, let: Let) -> None:
        w, dim, count = self._writer, let.attributes["dim"], len(let.operands)
        leaves, totals, combine = w.texts(let.operands), let.results[-count:], w.functions[let.attributes["combine"]]
        if not _is_ordered(let) and count == 1 and _clashes_in_banks(dim, totals[0]):
            return self._reduce_by_warps(let)
        if not _is_ordered(let):
            arguments = f"{_operands(leaves)}, {self._axis(dim, totals[0])}, {combine}"
            keep = ", keep_dims=True" * bool(totals[0].dims)
            return w.line(f"{', '.join(map(w.declare, totals))} = tl.reduce({arguments}{keep})")
        names = [w.declare(each) if let.op == "scan" else w.fresh("scanned") for each in let.results[:count]]
        shape = shape_of(let.operands[0].dims, self._rank)
        if dim in self.dealt:
            return self._scan_dealt(let, names, shape)
        self._scan(names, leaves, dim.place, combine)
        self._take_last(names, totals, dim, shape)

    def _reduce_by_warps(self, let: Let) -> None:
        w, dim, (leaf,) = self._writer, let.attributes["dim"], let.operands
        combine, place, shape = w.functions[let.attributes["combine"]], dim.place, shape_of(leaf.dims, self._rank)
        own, parts = w.fresh("own"), [w.fresh("part") for _ in range(dim.warps)]
        by_warps = [*shape[:place], dim.extent // dim.warps, dim.warps, *shape[place + 1 :]]
        w.line(f"{own} = tl.reduce(tl.reshape({w.text(leaf)}, {by_warps}), {place}, {combine})")
        w.assign(parts, f"runs.of_each_warp({own}, {place}, {_columns(let)}, {leaf.dims[-1].run})")
        total = reduce(lambda left, right: f"{combine}({left}, {right})", parts)
        w.line(f"{w.declare(let.results[0])} = {total}")

    def _axis(self, dim: Dim, total: Value) -> int | None:
        """The axis to reduce. None, for all, leaves a scalar."""
        return dim.place if total.dims or self._rank == 1 else None

    def _scan(self, names: list[str], leaves: list[str], axis: int, combine: str) -> None:
        self._writer.line(f"{', '.join(names)} = tl.associative_scan({_operands(leaves)}, {axis}, {combine})")

    def _scan_dealt(self, let: Let, names: list[str], shape: list[int]) -> None:
        w, dim = self._writer, let.attributes["dim"]
        combine, place = w.functions[let.attributes["combine"]], dim.place
        split, short = ([*shape[:place], *sides, *shape[place + 1 :]] for sides in ((dim.run, dim.runs), (dim.runs,)))
        runs, ends = ([w.fresh(hint) for _ in names] for hint in ("run", "end"))
        is_end = f"{arange(dim.run, place, self._rank + 1)} == {dim.run - 1}"
        w.line("# Scan each thread's own run, then the ends of the runs.")
        self._scan(runs, [f"tl.reshape({leaf}, {split})" for leaf in w.texts(let.operands)], place, combine)
        w.assign(ends, f"tiles.take({as_tuple(runs)}, {is_end}, {place}, True)")
        self._scan(ends, ends, place + 1, combine)
        # Back at the tile's rank, a total gets the tile's layout; any other would spread to the tile in a loop.
        self._take_last([f"tl.reshape({end}, {short})" for end in ends], let.results[-len(names) :], dim, short)
        if let.op == "scan":
            before = [f"tiles.previous({end}, {place + 1})" for end in ends]
            is_first = f"{arange(dim.runs, place + 1, self._rank + 1)} == 0"
            w.line(f"{', '.join(names)} = {combine}({', '.join(before + runs)})")
            for name, run, result in zip(names, runs, let.results):
                if w.is_used(result):
                    w.line(f"{name} = tl.reshape(tl.where({is_first}, {run}, {name}), {shape})")

    def _take_last(self, scanned: list[str], totals: Sequence[Value], dim: Dim, shape: list[int]) -> None:
        """Defines the totals that are used."""
        w, extent = self._writer, shape[dim.place or 0]
        used = [(leaf, total) for leaf, total in zip(scanned, totals) if w.is_used(total)]
        if len(used) > 2 and extent == dim.warps and _clashes_in_banks(dim, totals[0]):
            where = f"{dim.place}, {columns_after(dim, totals[0].dims)}, {totals[0].dims[-1].run}"
            for leaf, total in used:
                w.line(f"{w.declare(total)} = runs.of_each_warp({leaf}, {where})[{extent - 1}]")
        elif used:
            is_last = f"{arange(extent, dim.place, self._rank)} == {extent - 1}"
            arguments = f"{is_last}, {self._axis(dim, totals[0])}, {bool(totals[0].dims)}"
            leaves = as_tuple(leaf for leaf, _ in used)
            w.assign([w.declare(total) for _, total in used], f"tiles.take({leaves}, {arguments})")
