"""Spells a tile program in Triton."""

from __future__ import annotations

import torch

from tracekern.backends.source import INFIX, Writer, is_negative_zero, number
from tracekern.backends.triton.emit_folds import Folds
from tracekern.backends.triton.emit_memory import Memory
from tracekern.backends.triton.syntax import dtype_name, shape_of, type_code
from tracekern.graph.ops import HALVES, MATH_BINARY, MATH_UNARY
from tracekern.lower.program import Let, TileProgram, Value, lets
from tracekern.schedule.plan import Dim

_IMPORTS = """import triton
import triton.language as tl
from triton.language.extra import libdevice

from tracekern.backends.triton import runs, tiles"""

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
    "fast_mul": "{0} * {1}",
    "fast_div": "{0} / {1}",
    "zeros_like": "tiles.zeros_like({0})",
    "block": "tl.program_id(0)",
    "barrier": "tl.debug_barrier()",
}
FLOAT_OPS = {
    "neg": "{0} * -1.0",  # Triton's minus subtracts from zero, which loses the sign of -0.0
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
}
FLOAT32_OPS = {"div": "tl.div_rn({0}, {1})"}  # its `/` is approximate


def _cast(source: torch.dtype, target: torch.dtype) -> str:
    if torch.bfloat16 in (source, target):  # helpers, which the interpreter replaces with ones that round
        return "tiles.to_bfloat16({0})" if target == torch.bfloat16 else "tiles.from_bfloat16({0})"
    if source in (torch.int32, torch.int64) and target == torch.float32:
        return "tiles.rounded_to_float32({0})"
    return f"{{0}}.to(tl.{dtype_name(target)})"


class TritonWriter(Writer):
    RESERVED = ("triton", "tl", "libdevice", "runs", "tiles", "KERNEL", "SIGNATURE", "DIVISORS", "OPTIONS")
    FUNCTION_DECORATORS = ("@triton.jit",)

    def __init__(self, program: TileProgram) -> None:
        super().__init__(program)
        # Triton fuses all products into sums or none. Where it does, the others are spelled so that it can't.
        self._fuses = any(let.op == "fast_mul" for let in lets(program.body))
        self._folds = Folds(self)
        self._memory = Memory(self, self._folds)

    def module(self) -> str:
        self.lines += [f"# {self.plan}", _IMPORTS]
        self.write_functions()
        signature, divisors = {}, {}
        for pointer in self.program.pointers:
            name = self.declare(pointer.value)
            signature[name], divisors[name] = f"*{type_code(pointer.value.dtype)}", pointer.alignment
        for scalar in self.program.scalars:
            name = self.declare(scalar.value)
            signature[name], divisors[name] = type_code(scalar.value.dtype), scalar.divisor
        self.lines += ["", "", "@triton.jit"]
        with self.block(self.define(self.kernel_name, list(signature))):
            self.write_body()
        options = {"num_warps": self.plan.warps, "enable_fp_fusion": self._fuses, "enable_reflect_ftz": False}
        if self.plan.registers:
            options["maxnreg"] = self.plan.registers
        if any(let.op == "check" for let in lets(self.program.body)):
            options |= {"debug": True, "sanitize_overflow": False}
        divisors = {name: divisor for name, divisor in divisors.items() if divisor > 1}
        self.lines += ["", "", f"KERNEL = {self.kernel_name}", f"SIGNATURE = {signature}"]
        self.lines += [f"DIVISORS = {divisors}", f"OPTIONS = {options}", ""]
        return "\n".join(self.lines)

    def constant(self, value: Value) -> str:
        dtype = torch.float32 if value.dtype in HALVES else value.dtype
        if is_negative_zero(value):  # Triton makes every zero constant +0.0
            text = f"(tl.full([], 0.0, tl.{dtype_name(dtype)}) * -1.0)"
        else:
            text = f"tl.full([], {number(value)}, tl.{dtype_name(dtype)})"
        return text if dtype == value.dtype else _cast(dtype, value.dtype).format(text)

    def template(self, let: Let) -> str | None:
        attributes = let.attributes
        dtype = let.results[0].dtype if let.results else None
        match let.op:
            case "cast":
                return _cast(let.operands[0].dtype, let.results[0].dtype)
            case "bitcast":
                return f"{{0}}.to(tl.{dtype_name(let.results[0].dtype)}, bitcast=True)"
            case "mul" if self._fuses and dtype in (torch.float32, torch.float64):
                return "libdevice.mul_rn({0}, {1})"
            case "not" if dtype == torch.uint8:  # the interpreter's `~` overflows
                return "{0} ^ 255"
            case "arange":
                return self._folds.positions(attributes["dim"])
            case "broadcast":
                return f"tl.broadcast_to({{0}}, {shape_of(let.results[0].dims, self.plan.rank)})"
            case "flip_vectors":
                return f"runs.flip({{0}}, {attributes['vector']})"
            case "zip":
                return f"runs.interleave({{0}}, {{1}}{self._folds.pairing(let)})"
            case "load" | "store" | "add_at" | "max_at" | "publish":
                return self._memory.template(let)
            case "dot":
                return self._dot(let)
            case "check":
                return f"tiles.check({{0}}, {attributes['message']!r})"
        tables = [FLOAT32_OPS] * (dtype == torch.float32) + [FLOAT_OPS] * bool(dtype and dtype.is_floating_point)
        return next((table[let.op] for table in (*tables, OPS) if let.op in table), None)

    def _dot(self, let: Let) -> str:
        inner, (rows, columns) = let.attributes["dim"], let.results[0].dims

        def matrix(*dims: Dim) -> str:
            n, operand = next((n, each) for n, each in enumerate(let.operands) if set(each.dims) == set(dims))
            flat = f"tl.reshape({{{n}}}, {[dim.extent for dim in operand.dims]})"
            return flat if operand.dims == dims else f"tl.trans({flat})"

        product = f"tiles.dot({matrix(rows, inner)}, {matrix(inner, columns)})"
        return f"tl.reshape({product}, {shape_of(let.results[0].dims, self.plan.rank)})"

    def statement(self, let: Let) -> None:
        folds = self._folds
        steps = {"unzip": folds.unzip, "exchange": folds.exchange, "move": folds.move, "uniform": folds.uniform}
        (self._memory.wait if let.op == "wait" else steps.get(let.op, folds.write))(let)
