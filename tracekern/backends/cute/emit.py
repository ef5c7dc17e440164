"""Spells a tile program in the CuTe DSL, on top of `ops`, `memory`, `folds` and `trees`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from math import prod

import torch

from tracekern.backends.cute.coalescing import trades
from tracekern.backends.source import INFIX, Writer, as_tuple, number
from tracekern.graph import ops
from tracekern.lower.program import Let, TileProgram, Value, lets
from tracekern.schedule.plan import REGISTERS, Dim


def _call(name: str, arity: int) -> str:
    return f"ops.{name}({', '.join(f'{{{n}}}' for n in range(arity))})"


OPS = {
    **{name: _call(name, op.arity) for name, op in ops.OPS.items()},
    **{name: _call(name, arity) for name, arity in (("fma", 3), ("fast_exp2", 1), ("fast_div", 2))},
    **INFIX,
    "div": "{0} / {1}",
    "fast_mul": "{0} * {1}",
    "neg": "-{0}",
    "not": "~{0}",
    "zeros_like": "memory.zeros_like({0})",
    "block": "cute.arch.block_idx()[0]",
    "barrier": "cute.arch.sync_threads()",
}
_MOST_RESIDENT_BLOCKS = 16  # on the GPUs that take the fewest
_COLLECTIVES = ("scan", "prefixes", "reduce", "exchange")
_TYPES = {torch.bool: "Boolean", torch.bfloat16: "BFloat16"}


def type_name(dtype: torch.dtype) -> str:
    return _TYPES.get(dtype) or str(dtype).removeprefix("torch.").capitalize()


def _crosses_warps(let: Let) -> bool:
    dim = let.attributes["dim"]
    return (
        let.op in _COLLECTIVES
        and dim.warps > 1
        and let.attributes.get("distance", dim.extent) >= dim.lanes * dim.rounds
    )


class CuteWriter(Writer):
    """A value over no dims is a DSL scalar. Any other is a `Tile`: this thread's share of it."""

    RESERVED = (
        "cute",
        "ops",
        "memory",
        "folds",
        "trees",
        "Dim",
        "launch",
        "kernel",
        "blocks",
        "stream",
        "POINTEES",
        "SCALARS",
        "OPTIONS",
        *map(type_name, ops.DTYPES),
    )

    def __init__(self, program: TileProgram) -> None:
        super().__init__(program)
        used = (dim for let in lets(program.body) for result in let.results for dim in result.dims)
        self._dims = {dim: self.fresh(dim.name.upper()) for dim in dict.fromkeys(used)}
        self._types: set[str] = set()

    def _type(self, dtype: torch.dtype) -> str:
        self._types.add(type_name(dtype))
        return type_name(dtype)

    def module(self) -> str:
        self.lines += [""] * bool(self._dims)
        for dim, name in self._dims.items():
            defaults = asdict(Dim(dim.name))
            fields = (f"{key}={value!r}" for key, value in asdict(dim).items() if value != defaults[key])
            self.line(f"{name} = Dim({dim.name!r}, {', '.join(fields)})")
        self.write_functions()
        parameters = {self.declare(pointer.value): "cute.Pointer" for pointer in self.program.pointers}
        parameters |= {self.declare(scalar.value): self._type(scalar.value.dtype) for scalar in self.program.scalars}
        typed = [f"{name}: {annotation}" for name, annotation in parameters.items()]
        self.lines += ["", "", "@cute.kernel"]
        with self.block(self.define(self.kernel_name, typed)):
            self.write_body()
        self.lines += ["", "", "@cute.jit"]
        with self.block(self.define("launch", [f"blocks: {self._type(torch.int32)}", "stream", *typed])):
            shape = f"grid=(blocks, 1, 1), block=({self.plan.threads}, 1, 1), smem={self._shared_bytes()}"
            if self.plan.registers:
                # Left to choose the share of shared memory, the DSL would ask the driver.
                resident = min(REGISTERS // (self.plan.threads * self.plan.registers), _MOST_RESIDENT_BLOCKS)
                shape += f", min_blocks_per_mp={resident}, preferred_smem_carveout=25"
            self.line(f"kernel = {self.kernel_name}({', '.join(parameters)})")
            self.line(f"kernel.launch({shape}, stream=stream)")
        pointees = [self._type(pointer.value.dtype) for pointer in self.program.pointers]
        scalars = [self._type(scalar.value.dtype) for scalar in self.program.scalars]
        options = "--enable-tvm-ffi" + " --enable-assertions" * any(
            let.op == "check" for let in lets(self.program.body)
        )
        self.lines += ["", "", f"POINTEES = {as_tuple(pointees)}", f"SCALARS = {as_tuple(scalars)}"]
        self.line(f"OPTIONS = {options!r}")
        imports = [f"from cutlass import {', '.join(sorted(self._types))}, cute", ""]
        imports.append("from tracekern.backends.cute import folds, memory, ops, trees")
        imports.append("from tracekern.schedule.plan import Dim")
        return "\n".join([f"# {self.plan}", *imports, *self.lines, ""])

    def _shared_bytes(self) -> int:
        """Exchanges between warps take turns on one buffer: a slot for each leaf, column and group of lanes."""

        def need(let: Let) -> int:
            dim = let.attributes["dim"]
            columns = prod(each.run * each.rounds for each in let.operands[0].dims if each != dim)
            return columns * (self.plan.threads // dim.lanes) * sum(each.dtype.itemsize for each in let.operands)

        exchanges = (let for let in lets(self.program.body) if let.op in _COLLECTIVES)
        moved = (let.results[0] for let in lets(self.program.body) if let.op == "relaid")
        sizes = [value.dtype.itemsize * prod(dim.extent for dim in value.dims) for value in moved]
        return max((*sizes, *(need(let) for let in exchanges if _crosses_warps(let))), default=0)

    def constant(self, value: Value) -> str:
        return f"ops.constant({number(value)}, {self._type(value.dtype)})"

    def _named(self, dims: Iterable[Dim]) -> str:
        return as_tuple(self._dims[dim] for dim in dims)

    def template(self, let: Let) -> str | None:
        attributes = let.attributes
        match let.op:
            case "cast" | "bitcast":
                return f"ops.{let.op}({{0}}, {self._type(let.results[0].dtype)})"
            case "mul" if let.results[0].dtype.is_floating_point:  # a plain product would fuse with a later sum
                return "ops.mul({0}, {1})"
            case "arange":
                return f"ops.arange({self._dims[attributes['dim']]})"
            case "broadcast":
                return f"ops.broadcast({{0}}, {self._named(let.results[0].dims)})"
            case "relaid":
                return f"memory.relaid({{0}}, {self._named(let.results[0].dims)})"
            case "flip_vectors":
                return f"memory.flip_vectors({{0}}, {attributes['vector']})"
            case "zip":
                return f"trees.interleave({{0}}, {{1}}, {self._dims[attributes['dim']]})"
            case "load" | "store":
                arguments = [self.text(attributes["pointer"].value), "{0}"]
                arguments += ["{2}"] * (let.op == "store") + ["mask={1}"] * (not let.operands[1].constant)
                arguments += [f"vector={attributes['vector']}"] * (attributes["vector"] > 1)
                if attributes["vector"] > 1 and (along := attributes["along"]) != let.operands[0].dims[-1]:
                    arguments.append(f"along={self._dims[along]}")
                if let.op == "store" and (pairs := trades(let)):
                    arguments.append(f"trades={pairs}")
                arguments += ["last=True"] * attributes["last"]
                return f"memory.{let.op}({', '.join(arguments)})"
            case "add_at" | "max_at" | "publish":
                return f"memory.{let.op}({self.text(attributes['pointer'].value)}, {{0}}, {{2}}, {{1}})"
            case "check":
                return f"ops.check({{0}}, {attributes['message']!r})"
        return OPS.get(let.op)

    def _options(self, let: Let) -> str:
        commutes = let.op == "reduce" and let.attributes["combine"].commutative
        order = ", commutes=True" * commutes + ", reverse=True" * let.attributes.get("reverse", False)
        return order + f", threads={self.plan.threads}" * _crosses_warps(let)

    def statement(self, let: Let) -> None:
        operands = self.texts(let.operands)
        if let.op == "wait":
            text = f"memory.wait({self.text(let.attributes['pointer'].value)}, {as_tuple(operands[1:])}, {operands[0]})"
        elif let.op == "unzip":
            text = f"trees.deinterleave({operands[0]}, {self._dims[let.attributes['dim']]})"
        elif let.op == "uniform":
            text = f"trees.uniform({as_tuple(operands)}, {self._dims[let.attributes['dim']]})"
        elif let.op == "exchange":
            where = f"{self._dims[let.attributes['dim']]}, {let.attributes['distance']}"
            text = f"trees.exchange({as_tuple(operands)}, {where}{self._options(let)})"
        else:
            combine, dim = self.functions[let.attributes["combine"]], self._dims[let.attributes["dim"]]
            text = f"folds.{let.op}({combine}, {as_tuple(operands)}, {dim}{self._options(let)})"
        self.assign([self.declare(each) if self.is_used(each) else self.fresh("unused") for each in let.results], text)
