"""A tile's loads and stores: their vectors, offsets and masks."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any, Self

import sympy

from tracekern.fuse.index import Axis, Index, Quotient, Remainder
from tracekern.fuse.kernel import Node
from tracekern.lower.builder import joined
from tracekern.lower.positions import Positions
from tracekern.lower.program import Value
from tracekern.lower.tree import unzip
from tracekern.schedule.plan import Dim
from tracekern.schedule.traffic import steps_of
from tracekern.schedule.vectors import deciding_sizes, vector_of


class Accesses(Positions):
    def _vector(self, access: Node) -> tuple[Axis | None, int]:
        """The axis along which the access moves vectors, and their width. Only the last dim's may descend."""
        b = self.builder
        # Along another dim it pays only for a transpose, or for a matrix product's factor.
        is_large = bool(b.plan.products) or len(self.dims_of(access.axes)) == b.plan.rank
        for axis, dim in reversed(list(self.dims.items())):
            vector = vector_of(access, axis, dim.extent if b.plan.products else dim.run, b.facts)
            if vector != 1 if dim.place == b.plan.rank - 1 else vector > 1 and is_large:
                return axis, vector
        return None, 1

    def _attributes(self, access: Node) -> dict[str, Any]:
        axis, vector = self._vector(access)
        ascending = (dim for each, dim in self.dims.items() if access.indices[0].step(each) == 1)
        return {
            "pointer": self.builder.pointer(access),
            "vector": abs(vector),
            "along": axis and self.dims[axis],
            "ascending": next(ascending, None),
        }

    def _dense_dims(self, store: Node) -> list[Dim]:
        facts, dense, covered = self.builder.facts, [], 1
        is_plain = store.op == "store" and not store.operands[1:]
        is_large = len(self.dims_of(store.axes)) == self.builder.plan.rank  # any other is not worth rearranging
        steps = steps_of(store.indices[0], facts) if is_plain and is_large else {}
        for axis in sorted(steps, key=steps.__getitem__):
            if (dim := self.dims[axis]).place is None or steps[axis] > covered:
                break
            dense.append(dim)
            covered = steps[axis] * dim.extent
        return dense

    def _address(self, access: Node) -> tuple[Value, Value, int]:
        """The offsets, the mask and the vector. Descending vectors are accessed ascending, and flipped in registers."""
        b, name = self.builder, access.detail.name
        offset, *conditions = access.indices
        axis, vector = self._vector(access)
        pointer = b.pointer(access)
        pointer.alignment = max(pointer.alignment, abs(vector) * access.dtype.itemsize)
        for size in deciding_sizes(access, axis, abs(vector)) if axis else ():
            b.aligned[size] = max(abs(vector), b.aligned.get(size, 1))
        if vector > 0:
            return self.index(offset, name), self._mask(access, conditions), vector
        assert axis is not None
        local, width = b.arange(self.dims[axis]), -vector
        ascending = b.op("sub", b.op("rem", local, width), b.op("mul", b.op("quot", local, width), width))
        offsets = self.index(offset + Index.of(axis) - (width - 1), name, b.op("sub", ascending, self._start(axis)))
        return offsets, self._mask(access, conditions), vector

    def _flipped(self, value: Value, vector: int) -> Value:
        if vector > 0:
            return value
        return self.builder.emit("flip_vectors", [value], Value(value.dtype, value.dims), vector=-vector)

    def fetch(self, load: Node) -> Value:
        """A load's bits, as they lie in memory."""
        return self._reader(load)._fetch(load)

    def _fetch(self, load: Node) -> Value:
        b = self.builder
        offsets, mask, _ = self._address(load)
        pointer, dims = b.pointer(load), self.dims_of(self.dims if load in b.plan.guides else load.axes)
        is_last = (self.is_last_use or b.plan.streams) and load.axes >= self._all_numbers.keys()
        raw = Value(pointer.value.dtype, dims, load.detail.name)
        return b.emit("load", [b.broadcast(offsets, dims), mask], raw, last=is_last, **self._attributes(load))

    def unpack(self, load: Node, raw: Value) -> Value:
        return self.builder.cast(self._flipped(raw, self._reader(load)._vector(load)[1]), load.dtype)

    def _store(self, store: Node, op: str, value: Value) -> None:
        b = self.builder
        offsets, mask, vector = self._address(store)
        # Blocks that differ only along other axes hold the same values, and the first of them stores.
        others = (number for axis, number in self._all_numbers.items() if axis not in store.axes)
        mask = b.all([mask, *(b.op("eq", number, 0) for number in others)])
        pointer, dims = b.pointer(store), joined([*self.dims_of(store.axes), *value.dims])
        value = self._flipped(b.broadcast(b.cast(value, pointer.value.dtype), dims), vector)
        offsets = b.broadcast(offsets, dims)
        is_last, dense = self.is_last_use or b.plan.streams, self._dense_dims(store)
        b.effect(
            op,
            offsets,
            mask,
            value,
            last=is_last,
            dense=dense,
            is_share=store in b.plan.shares,
            **self._attributes(store),
        )

    def _sampled(self, axis: Axis, dim: Dim, offset: Value | int) -> Self:
        """This tile with one position of each run that `dim` has. Its accesses have to bound that axis themselves."""
        b, few = self.builder, copy.copy(self)
        local = b.op("add", b.op("mul", b.arange(dim), self.dims[axis].run), offset)
        few.dims, few._inside = {**self.dims, axis: dim}, {axis: b.all([])}
        few.numbers, few.outer, few._body, few._starts = self._all_numbers, None, b.body, {}
        few._terms = {axis: b.op("add", self._start(axis), local)}
        return few

    # Checkpoints

    def _at_checkpoints(self, access: Node, axis: Axis, dim: Dim, offset: int) -> Self:
        b, few, period = self.builder, self._sampled(axis, dim, offset), access.detail.period
        # From the bits, a toolchain sees which of a thread's runs never end a period.
        at, whole, rest = few._terms[axis], *(x(Index.of(axis), sympy.Integer(period)) for x in (Quotient, Remainder))
        few._terms |= {whole: b.op("shr", at, period.bit_length() - 1), rest: b.op("and", at, period - 1)}
        return few

    def _reader(self, load: Node) -> Self:
        if load.op == "load":
            return self
        axis = self.builder.plan.walked
        assert axis is not None
        return self._at_checkpoints(load, axis, Dim(self.dims[axis].name), 0)

    def _save(self, save: Node) -> None:
        """Only the few positions of a run that can end a period cost a store."""
        (leaf,), period = save.operands, save.detail.period
        axis = leaf.operands[0].detail.axis
        dim, values, step = self.dims[axis], {0: self.values[leaf]}, 1
        while dim.run > 1:
            half = replace(dim, run=dim.run // 2)
            pairs = {offset: unzip(self.builder, value, dim, half) for offset, value in values.items()}
            values = {offset + step * odd: pair[odd] for offset, pair in pairs.items() for odd in range(2)}
            dim, step = half, 2 * step
            values = {offset: value for offset, value in values.items() if (offset + 1) % min(step, period) == 0}
        for offset, value in values.items():
            self._at_checkpoints(save, axis, dim, offset)._store(save, "store", value)
