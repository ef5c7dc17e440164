"""Spells a tile program in Triton."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tracekern.backends.source import INFIX, Writer, as_tuple, is_negative_zero, number
from tracekern.graph.ops import HALVES, MATH_BINARY, MATH_UNARY
from tracekern.lower.program import READY, Let, TileProgram, Value, lets
from tracekern.schedule.plan import Dim

OPS = {
    **INFIX,
    **{name: f"libdevice.{name}({{0}})" for name in MATH_UNARY},
    **{name: f"libdevice.{name}({{0}}, {{1}})" for name in MATH_BINARY},
    "quot": "{0} // {1}",
    "rem": "{0} % {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "not": "~{0}",
    "abs": "tl.abs({0})",
    "maximum": "tl.maximum({0}, {1})",
    "minimum": "tl.minimum({0}, {1})",
    "where": "tl.where({0}, {1}, {2})",
    "round": "libdevice.rint({0})",
    "sqrt": "libdevice.sqrt_rn({0})",
    "fma": "tl.fma({0}, {1}, {2})",
    "fast_exp2": "tiles.fast_exp2({0})",
    "fast_div": "{0} / {1}",
    "block": "tl.program_id(0)",
    "barrier": "tl.debug_barrier()",
}
FLOAT_OPS = {
    "neg": "{0} * -1.0",  # Triton's minus subtracts from zero, which loses the sign of -0.0
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
}
FLOAT32_OPS = {"div": "tl.div_rn({0}, {1})"}  # its `/` is approximate

# For each load and store, Triton's search for a layout takes time quadratic in the kernel's size. Past this many
# operations in combines that is most of a minute, and arithmetic hides the cost of accesses that it has not tuned.
MOST_COMBINE_OPS_WITH_LAYOUTS = 1000

_PREFIXES = {"int": "i", "uint": "u", "float": "fp", "bfloat": "bf"}


def dtype_name(dtype: torch.dtype) -> str:
    return "int1" if dtype == torch.bool else str(dtype).removeprefix("torch.")


def _type_code(dtype: torch.dtype) -> str:
    return f"{_PREFIXES[dtype_name(dtype).rstrip('0123456789')]}{8 * dtype.itemsize}"


def _cast(source: torch.dtype, target: torch.dtype) -> str:
    if torch.bfloat16 in (source, target):  # helpers, which the interpreter replaces with ones that round
        return "tiles.to_bfloat16({0})" if target == torch.bfloat16 else "tiles.from_bfloat16({0})"
    return f"{{0}}.to(tl.{dtype_name(target)})"


class TritonWriter(Writer):
    """A value over no dims is a scalar. Any other has the tile's rank, with size 1 along the dims that it lacks."""

    RESERVED = ("triton", "tl", "libdevice", "runs", "tiles", "KERNEL", "SIGNATURE", "DIVISORS", "OPTIONS")
    FUNCTION_DECORATORS = ("@triton.jit",)

    def __init__(self, program: TileProgram) -> None:
        super().__init__(program)
        # Triton deals an outer dim's indices out to threads one at a time. Numbering its positions to suit gives each
        # thread a run of neighbours, which it folds without talking to the others.
        self._ordered = {
            let.attributes["dim"]
            for let in lets(program.body)
            if let.op == "scan" or (let.op == "reduce" and not let.attributes["combine"].commutative)
        }
        self._pickers: dict[int, str] = {}
        self._widest_vector = max(let.attributes.get("vector", 1) for let in lets(program.body))
        self._dealt = {
            dim for dim in self._ordered if dim.place != self.plan.rank - 1 and dim.run > 1 and dim.threads > 1
        }
        folds = (let for let in lets(program.body) if let.op in ("scan", "reduce"))
        self._hides_accesses = sum(len(let.attributes["combine"].body) for let in folds) > MOST_COMBINE_OPS_WITH_LAYOUTS

    def module(self) -> str:
        self.lines += [f"# {self.plan}", "import triton", "import triton.language as tl"]
        self.lines += [
            "from triton.language.extra import libdevice",
            "",
            "from tracekern.backends.triton import runs, tiles",
        ]
        self.write_functions()
        signature, divisors = {}, {}
        for pointer in self.program.pointers:
            name = self.declare(pointer.value)
            signature[name], divisors[name] = f"*{_type_code(pointer.value.dtype)}", pointer.alignment
        for scalar in self.program.scalars:
            name = self.declare(scalar.value)
            signature[name], divisors[name] = _type_code(scalar.value.dtype), scalar.divisor
        self.lines += ["", "", "@triton.jit"]
        with self.block(self.define(self.kernel_name, list(signature))):
            self.write_body()
        self._write_pickers()
        options = {"num_warps": self.plan.warps, "enable_fp_fusion": False, "enable_reflect_ftz": False}
        if any(let.op == "check" for let in lets(self.program.body)):
            options |= {"debug": True, "sanitize_overflow": False}
        divisors = {name: divisor for name, divisor in divisors.items() if divisor > 1}
        self.lines += ["", "", f"KERNEL = {self.kernel_name}", f"SIGNATURE = {signature}"]
        self.lines += [f"DIVISORS = {divisors}", f"OPTIONS = {options}", ""]
        return "\n".join(self.lines)

    def _shape(self, dims: Sequence[Dim]) -> list[int]:
        extents = {dim.place: dim.extent for dim in dims}
        return [extents.get(place, 1) for place in range(self.plan.rank)] if dims else []

    def constant(self, value: Value) -> str:
        dtype = torch.float32 if value.dtype in HALVES else value.dtype
        if is_negative_zero(value):  # Triton makes every zero constant +0.0
            text = f"(tl.full([], 0.0, tl.{dtype_name(dtype)}) * -1.0)"
        else:
            text = f"tl.full([], {number(value)}, tl.{dtype_name(dtype)})"
        return text if dtype == value.dtype else _cast(dtype, value.dtype).format(text)

    @staticmethod
    def _arange(extent: int, place: int, rank: int) -> str:
        subscript = f"[{', '.join(':' if each == place else 'None' for each in range(rank))}]" if rank > 1 else ""
        return f"tl.arange(0, {extent}){subscript}"

    def _indices(self, dim: Dim) -> str:
        assert dim.place is not None
        return self._arange(dim.extent, dim.place, self.plan.rank)

    def _positions(self, dim: Dim) -> str:
        indices = self._indices(dim)
        return (
            f"({indices} % {dim.threads} * {dim.run} + {indices} // {dim.threads})" if dim in self._dealt else indices
        )

    def template(self, let: Let) -> str | None:
        attributes = let.attributes
        dtype = let.results[0].dtype if let.results else None
        match let.op:
            case "cast":
                return _cast(let.operands[0].dtype, let.results[0].dtype)
            case "bitcast":
                return f"{{0}}.to(tl.{dtype_name(let.results[0].dtype)}, bitcast=True)"
            case "not" if dtype == torch.uint8:  # the interpreter's `~` overflows
                return "{0} ^ 255"
            case "arange":
                return self._positions(attributes["dim"])
            case "broadcast":
                return f"tl.broadcast_to({{0}}, {self._shape(let.results[0].dims)})"
            case "flip_vectors":
                return f"runs.flip({{0}}, {attributes['vector']})"
            case "shift":
                return self._shift(attributes["dim"], attributes["reverse"], let.results[0].dims)
            case "load" if self.plan.kind == "looped" and self._is_one_for_each_row(let):
                address = f"{self.text(attributes['pointer'].value)} + {{0}}"
                zero = f"tl.full([], 0, tl.{dtype_name(let.results[0].dtype)})"
                is_pure = attributes["pointer"].buffer not in self.program.scratch
                return f"tiles.opaque('ld', {address}, {{1}}, {zero}, {is_pure})"
            case "load" | "store" if self._is_hidden(held := (*let.operands, *let.results)[2], let.operands[0]):
                zero = f"tl.full([], 0, tl.{dtype_name(held.dtype)})"
                instruction, value = ("st", "{2}") if let.op == "store" else ("ld", zero)
                address = f"{self.text(attributes['pointer'].value)} + {{0}}"
                return f"tiles.opaque({instruction!r}, {address}, {{1}}, {value})"
            case "load" | "store" if self._has_long_runs(let):
                dims, values = let.operands[0].dims, "{2}, " * (let.op == "store")
                mask = f"tl.broadcast_to({{1}}, {self._shape(dims)})"
                pointer, widths = self.text(attributes["pointer"].value), f"{dims[-1].run}, {attributes['vector']}"
                return f"runs.{let.op}({pointer}, {{0}}, {values}{mask}, {widths})"
            case "load" | "store":
                arguments = [f"{self.text(attributes['pointer'].value)} + {{0}}"]
                arguments += ["{2}"] * (let.op == "store") + ["{1}"] * (not let.operands[1].constant)
                arguments += ["eviction_policy='evict_first'"] * attributes["last"]
                return f"tl.{let.op}({', '.join(arguments)})"
            case "add_at" | "max_at":
                address, mask = (
                    f"{self.text(attributes['pointer'].value)} + {{0}}",
                    "{1}, " * (not let.operands[1].constant),
                )
                return f"tl.atomic_{let.op.removesuffix('_at')}({address}, {{2}}, {mask}sem='relaxed')"
            case "dot":
                return self._dot(let)
            case "publish":
                return f"tl.atomic_xchg({self.text(attributes['pointer'].value)} + {{0}}, {{1}}, sem='relaxed')"
            case "check":
                return f"tiles.check({{0}}, {attributes['message']!r})"
        tables = [FLOAT32_OPS] * (dtype == torch.float32) + [FLOAT_OPS] * bool(dtype and dtype.is_floating_point)
        return next((table[let.op] for table in (*tables, OPS) if let.op in table), None)

    def _has_long_runs(self, access: Let) -> bool:
        """Whether the plan wants longer runs of a scanned dim than any plain access gives."""
        if access.attributes["vector"] == 1:
            return False
        dim = access.operands[0].dims[-1]
        return dim in self._ordered and dim.run > self._widest_vector

    def _is_one_for_each_row(self, load: Let) -> bool:
        """Loaded plainly, such a value would pull a scan that lanes do alone into a layout that shuffles."""
        (value,) = load.results
        is_alone = any(dim in self._ordered and dim.threads == 1 for dim in value.dims)
        return is_alone and value.dims[-1].place != self.plan.rank - 1 and value.dtype.itemsize >= 4

    def _is_hidden(self, held: Value, offsets: Value) -> bool:
        return self._hides_accesses and bool(offsets.dims) and held.dtype.itemsize >= 4

    def _dot(self, let: Let) -> str:
        inner, (rows, columns) = let.attributes["dim"], let.results[0].dims

        def matrix(*dims: Dim) -> str:
            n, operand = next((n, each) for n, each in enumerate(let.operands) if set(each.dims) == set(dims))
            flat = f"tl.reshape({{{n}}}, {[dim.extent for dim in operand.dims]})"
            return flat if operand.dims == dims else f"tl.trans({flat})"

        product = f"tiles.dot({matrix(rows, inner)}, {matrix(inner, columns)})"
        return f"tl.reshape({product}, {self._shape(let.results[0].dims)})"

    def _shift(self, dim: Dim, reverse: bool, dims: Sequence[Dim]) -> str:
        source = f"(({self._positions(dim)} {'+' if reverse else '-'} 1) & {dim.extent - 1})"
        if dim in self._dealt:
            source = f"{source} % {dim.run} * {dim.threads} + {source} // {dim.run}"
        return f"tl.gather({{0}}, tl.broadcast_to({source}, {self._shape(dims)}), {dim.place})"

    def statement(self, let: Let) -> None:
        if let.op == "wait":
            return self._wait(let)
        dim, combine, count = let.attributes["dim"], let.attributes["combine"], len(let.operands)
        leaves, totals = self.texts(let.operands), let.results[-count:]
        if let.op == "reduce" and combine.commutative:  # `tl.reduce` reorders its operands
            names = [self.declare(total) for total in totals]
            return self._fold(
                names, "reduce", leaves, self._reduced(dim, totals[0]), self.functions[combine], totals[0]
            )
        names = [self.declare(each) if let.op == "scan" else self.fresh("scanned") for each in let.results[:count]]
        reverse = let.attributes.get("reverse", False)
        if dim in self._dealt:
            return self._scan_dealt(let, names, reverse)
        self._scan(names, leaves, dim.place, self.functions[combine], reverse)
        is_last = f"{self._indices(dim)} == {0 if reverse else dim.extent - 1}"
        self._take(names, totals, is_last, dim, self._shape(let.operands[0].dims))

    def _take(self, names: list[str], totals: Sequence[Value], is_last: str, dim: Dim, shape: list[int]) -> None:
        """Defines the totals that are used, in one reduction: each reduction across warps has its own barriers."""
        used = {name: self.declare(total) for name, total in zip(names, totals) if self.is_used(total)}
        axis, keep = self._reduced(dim, totals[0]), bool(totals[0].dims)
        if len(used) == 1:
            self.line(f"{', '.join(used.values())} = tiles.take({', '.join(used)}, {is_last}, {axis}, {keep})")
        elif used:
            picker = self._pickers[len(used)] = self._pickers.get(len(used)) or self.fresh(f"pick{len(used)}")
            flag = f"tl.broadcast_to(({is_last}).to(tl.int32), {shape})"
            self.line(f"{', '.join(used.values())}, _ = tl.reduce({as_tuple([*used, flag])}, {axis}, {picker}, {keep})")

    def _write_pickers(self) -> None:
        for count, name in self._pickers.items():
            left, right = ([*(f"{side}{n}" for n in range(count)), f"is_{side}"] for side in ("left", "right"))
            picked = [f"tl.where(is_left != 0, {first}, {second})" for first, second in zip(left[:-1], right)]
            self.lines += ["", "", "@triton.jit"]
            with self.block(self.define(name, left + right)):
                self.line(f"return {', '.join(picked)}, is_left | is_right")

    def _reduced(self, dim: Dim, total: Value) -> int | None:
        """The axis to reduce. None, for all, leaves a scalar."""
        return dim.place if total.dims or self.plan.rank == 1 else None

    def _fold(
        self, names: list[str], op: str, leaves: list[str], axis: int | None, combine: str, total: Value | None = None,
        reverse: bool = False,
    ) -> None:  # fmt: skip
        options = ", keep_dims=True" * bool(total and total.dims) + ", reverse=True" * reverse
        operands = as_tuple(leaves) if len(leaves) > 1 else leaves[0]
        self.line(f"{', '.join(names)} = tl.{op}({operands}, {axis}, {combine}{options})")

    def _scan(self, names: list[str], leaves: list[str], axis: int, combine: str, reverse: bool) -> None:
        self._fold(names, "associative_scan", leaves, axis, combine, reverse=reverse)

    def _scan_dealt(self, let: Let, names: list[str], reverse: bool) -> None:
        dim, combine, count = let.attributes["dim"], self.functions[let.attributes["combine"]], len(let.operands)
        shape, place, rank = self._shape(let.operands[0].dims), dim.place, self.plan.rank + 1
        split = [*shape[:place], dim.run, dim.threads, *shape[place + 1 :]]
        steps, threads = self._arange(dim.run, place, rank), self._arange(dim.threads, place + 1, rank)
        runs, ends = ([self.fresh(hint) for _ in names] for hint in ("run", "end"))
        self.line("# Scan each thread's own run, then the ends of the runs.")
        self._scan(runs, [f"tl.reshape({leaf}, {split})" for leaf in self.texts(let.operands)], place, combine, reverse)
        taken = [f"tiles.take({run}, {steps} == {0 if reverse else dim.run - 1}, {place}, True)" for run in runs]
        self._scan(ends, taken, place + 1, combine, reverse)
        first, last = (dim.threads - 1, 0) if reverse else (0, dim.threads - 1)
        # Back at the tile's rank, a total gets the tile's layout; any other would spread to the tile in a loop.
        totals, short = let.results[-count:], [*shape[:place], dim.threads, *shape[place + 1 :]]
        is_last = f"{self._arange(dim.threads, place, rank - 1)} == {last}"
        self._take([f"tl.reshape({end}, {short})" for end in ends], totals, is_last, dim, short)
        if let.op == "scan":
            before = [f"tiles.previous({end}, {place + 1}, {reverse})" for end in ends]
            self.line(f"{', '.join(names)} = {combine}({', '.join(before + runs)})")
            for name, run, result in zip(names, runs, let.results):
                if self.is_used(result):
                    self.line(f"{name} = tl.reshape(tl.where({threads} == {first}, {run}, {name}), {shape})")

    def _wait(self, let: Let) -> None:
        board = self.text(let.attributes["pointer"].value)
        wanted, *offsets = self.texts(let.operands)
        words = [self.declare(word) for word in let.results]
        for word in words:
            self.line(f"{word} = tl.full({self._shape(let.results[0].dims)}, 0, tl.int64)")
        with self.block(f"while tiles.is_pending({' & '.join(words)})"):
            for word, offset in zip(words, offsets):
                if self._hides_accesses:
                    ready = f"tl.full([], {READY:#x}, tl.int64)"
                    self.line(f"{word} = tiles.opaque('ld.volatile', {board} + ({offset}), {wanted}, {ready})")
                else:
                    self.line(f"{word} = tl.load({board} + ({offset}), {wanted}, other={READY:#x}, volatile=True)")
