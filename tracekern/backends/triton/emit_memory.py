"""Spells loads, stores and the board's traffic in Triton, in whichever way leads it to the plan's layout."""

from tracekern.backends.source import Writer
from tracekern.backends.triton.emit_folds import Folds
from tracekern.backends.triton.syntax import columns_after, dtype_name, shape_of
from tracekern.fuse.kernel import Checkpoints
from tracekern.lower.program import READY, Let, Value, lets
from tracekern.schedule.plan import LINE_BYTES, Dim
from tracekern.schedule.shapes import NARROW

# For each load and store, Triton's search for a layout takes time quadratic in the kernel's size. Past this many
# operations that is most of a minute, and arithmetic hides the cost of accesses that it has not tuned.
MOST_OPS_WITH_LAYOUTS = 1200


class Memory:
    def __init__(self, writer: Writer, folds: Folds) -> None:
        self._writer, self._folds, self._plan = writer, folds, writer.plan
        attributes = [let.attributes for let in lets(writer.program.body)]
        self._widest_vector = max(each.get("vector", 1) for each in attributes)
        combine_ops = sum(len(each["combine"].body) for each in attributes if "combine" in each)
        self._hides_all = len(attributes) + combine_ops > MOST_OPS_WITH_LAYOUTS

    def template(self, let: Let) -> str:
        pointer = self._writer.text(let.attributes["pointer"].value)
        if let.op == "publish":
            return f"tl.atomic_xchg({pointer} + {{0}}, {{2}}, {'{1}, ' * (not let.operands[1].constant)}sem='relaxed')"
        offsets, mask, data = (*let.operands, *let.results)
        arguments = [f"{pointer} + {{0}}", *["{2}"] * (let.op != "load"), *["{1}"] * (not mask.constant)]
        if let.op in ("add_at", "max_at"):
            return f"tl.atomic_{let.op.removesuffix('_at')}({', '.join(arguments)}, sem='relaxed')"
        if offsets.dims and data.dtype.itemsize >= 4:
            zero, load = f"tl.full([], 0, tl.{dtype_name(data.dtype)})", "ld.cs" if let.attributes["last"] else "ld"
            if let.op == "load" and self._is_one_for_each_row(data):
                is_pure = let.attributes["pointer"].buffer not in self._writer.program.scratch
                return f"tiles.opaque({load!r}, {arguments[0]}, {{1}}, {zero}, {is_pure})"
            buffer = let.attributes["pointer"].buffer
            is_aside = isinstance(buffer, Checkpoints) or (self._plan.trees and buffer in self._writer.program.scratch)
            if self._hides_all or is_aside or let.attributes.get("is_share"):
                instruction, value = (load, zero) if let.op == "load" else ("st", "{2}")
                return f"tiles.opaque({instruction!r}, {arguments[0]}, {{1}}, {value})"
        vector, dim = let.attributes["vector"], let.attributes.get("along") or next(reversed(offsets.dims), None)
        whole_mask = f"tl.broadcast_to({{1}}, {shape_of(offsets.dims, self._plan.rank)})"
        # A store of long runs would write parts of sectors, so Triton is left to rearrange that.
        if let.op == "load" and dim and self._has_long_runs(dim):
            if vector == 1 and self._plan.trees:
                return f"runs.load_scalars({pointer}, {{0}}, {whole_mask}, {dim.run})"
            return f"runs.load({pointer}, {{0}}, {whole_mask}, {dim.run}, {vector})"
        if rows := self._dealt_within_lines(let):
            shape = f"{rows.run}, {rows.runs}, {columns_after(rows, offsets.dims)}"
            parts = ("{0}", "{2}", *[whole_mask] * (not mask.constant))
            arguments = [f"runs.undeal({part}, {shape})" for part in parts]
            arguments[0] = f"{pointer} + {arguments[0]}"
        if rows or self._needs_steering(let):
            # Lanes go first to the dim that seems most contiguous. With no alignment, that claim makes no vector.
            first = let.attributes["dense"][0] if rows else offsets.dims[-1]
            claims = [1 + (place == first.place) for place in range(self._plan.rank)]
            arguments[0] = f"tl.multiple_of(tl.max_contiguous({arguments[0]}, {claims}), {[1] * len(claims)})"
        arguments += ["eviction_policy='evict_first'"] * let.attributes["last"]
        return f"tl.{let.op}({', '.join(arguments)})"

    def _has_long_runs(self, dim: Dim) -> bool:
        """Whether the plan wants longer runs than any plain access gives."""
        is_folded = dim in self._folds.ordered or (dim in self._folds.reduced and dim.warps == dim.rounds == 1)
        return is_folded and dim.place == self._plan.rank - 1 and dim.run > self._widest_vector

    def _dealt_within_lines(self, let: Let) -> Dim | None:
        """A dim along which a store's lanes would be far apart, though its neighbours share a line."""
        match let.attributes.get("dense"):
            case [rows, *_] if rows in self._folds.dealt:
                return rows
            case [columns, rows, *_] if (
                rows in self._folds.dealt and rows.run > NARROW and let.attributes["vector"] == 1
            ):
                return rows if columns.extent * let.operands[2].dtype.itemsize < LINE_BYTES else None
        return None

    def _needs_steering(self, let: Let) -> bool:
        """Whether Triton would not put an access's lanes along the last dim, to no gain or with the whole kernel's."""
        dims, ascending = let.operands[0].dims, let.attributes.get("ascending")
        if len(dims) < 2 or ascending == dims[-1] or let.attributes.get("along") == dims[-1]:
            return False
        if ascending not in dims or ascending in self._folds.dealt:
            return True
        return let.op == "load" and any(dim != dims[-1] and dim.run > 1 for dim in self._folds.ordered)

    def _is_one_for_each_row(self, data: Value) -> bool:
        """Loaded plainly, such a value would pull what lanes fold alone into a layout that shuffles."""
        is_alone = self._plan.kind == "looped" and any(dim.threads == 1 for dim in self._folds.ordered & {*data.dims})
        return (is_alone or bool(self._plan.trees)) and data.dims[-1].place != self._plan.rank - 1

    def wait(self, let: Let) -> None:
        w = self._writer
        board, (wanted, *offsets) = w.text(let.attributes["pointer"].value), w.texts(let.operands)
        words = [w.declare(word) for word in let.results]
        shape = shape_of(let.results[0].dims, self._plan.rank)
        for word in words:
            w.line(f"{word} = tl.where({wanted}, tl.full({shape}, 0, tl.int64), {READY:#x})")
        # Triton 3.6 crashes on a loop whose condition is all that reads a tensor.
        w.line(f"{(pending := w.fresh('pending'))} = tl.full([], True, tl.int1)")
        with w.block(f"while {pending}"):
            for word, offset in zip(words, offsets):
                slots = f"{board} + ({offset}), {word} >> 32 == 0"
                if self._hides_all:
                    w.line(f"{word} = tiles.opaque('ld.volatile', {slots}, {word})")
                else:
                    w.line(f"{word} = tl.load({slots}, other={word}, volatile=True)")
            w.line(f"{pending} = tiles.is_pending({' & '.join(words)})")
