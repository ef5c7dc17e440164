"""Spells loads, stores and the board's traffic in Triton, in whichever way leads it to the plan's layout."""

from collections.abc import Container

from tracekern.backends.source import Writer
from tracekern.backends.triton.syntax import dtype_name, shape_of
from tracekern.lower.program import READY, Let, Value, lets
from tracekern.schedule.plan import VECTOR_BYTES, Dim

# For each load and store, Triton's search for a layout takes time quadratic in the kernel's size. Past this many
# operations that is most of a minute, and arithmetic hides the cost of accesses that it has not tuned.
MOST_OPS_WITH_LAYOUTS = 1200


class Memory:
    """`ordered` are the dims along which something is folded in order."""

    def __init__(self, writer: Writer, ordered: Container[Dim]) -> None:
        self._writer, self._ordered, self._plan = writer, ordered, writer.plan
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
            zero = f"tl.full([], 0, tl.{dtype_name(data.dtype)})"
            if let.op == "load" and self._is_one_for_each_row(data):
                is_pure = let.attributes["pointer"].buffer not in self._writer.program.scratch
                return f"tiles.opaque('ld', {arguments[0]}, {{1}}, {zero}, {is_pure})"
            if self._hides_all or (
                self._plan.trees and let.attributes["pointer"].buffer in self._writer.program.scratch
            ):
                instruction, value = ("ld", zero) if let.op == "load" else ("st", "{2}")
                return f"tiles.opaque({instruction!r}, {arguments[0]}, {{1}}, {value})"
        vector, dim = let.attributes["vector"], let.attributes.get("along") or next(reversed(offsets.dims), None)
        # Narrow stores would each write parts of sectors, so Triton is left to rearrange them.
        if dim and self._has_long_runs(dim) and (let.op == "load" or vector * data.dtype.itemsize == VECTOR_BYTES):
            whole_mask = f"tl.broadcast_to({{1}}, {shape_of(offsets.dims, self._plan.rank)})"
            if vector == 1 and self._plan.trees:
                return f"runs.load_scalars({pointer}, {{0}}, {whole_mask}, {dim.run})"
            return f"runs.{let.op}({pointer}, {{0}}, {'{2}, ' * (let.op == 'store')}{whole_mask}, {dim.run}, {vector})"
        arguments += ["eviction_policy='evict_first'"] * let.attributes["last"]
        return f"tl.{let.op}({', '.join(arguments)})"

    def _has_long_runs(self, dim: Dim) -> bool:
        """Whether the plan wants longer runs than any plain access gives."""
        return dim in self._ordered and dim.place == self._plan.rank - 1 and dim.run > self._widest_vector

    def _is_one_for_each_row(self, data: Value) -> bool:
        """Loaded plainly, such a value would pull what lanes fold alone into a layout that shuffles."""
        is_alone = self._plan.kind == "looped" and any(dim in self._ordered and dim.threads == 1 for dim in data.dims)
        return (is_alone or bool(self._plan.trees)) and data.dims[-1].place != self._plan.rank - 1

    def wait(self, let: Let) -> None:
        w = self._writer
        board, (wanted, *offsets) = w.text(let.attributes["pointer"].value), w.texts(let.operands)
        words = [w.declare(word) for word in let.results]
        for word in words:
            w.line(f"{word} = tl.full({shape_of(let.results[0].dims, self._plan.rank)}, 0, tl.int64)")
        # Triton 3.6 crashes on a loop whose condition is all that reads a tensor.
        w.line(f"{(pending := w.fresh('pending'))} = tl.full([], True, tl.int1)")
        with w.block(f"while {pending}"):
            for word, offset in zip(words, offsets):
                slots = f"{board} + ({offset}), {wanted}"
                if self._hides_all:
                    w.line(f"{word} = tiles.opaque('ld.volatile', {slots}, tl.full([], {READY:#x}, tl.int64))")
                else:
                    w.line(f"{word} = tl.load({slots}, other={READY:#x}, volatile=True)")
            w.line(f"{pending} = tiles.is_pending({' & '.join(words)})")
