"""Symbolic sizes, strides and floats: making them for a call, and evaluating expressions over them."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any, NamedTuple
from unittest.mock import patch

import sympy
import torch

from tracekern.tensors import is_tracked
from tracekern.torch_internals import (
    SYMPY_INTERP,
    DimDynamic,
    FakeTensorMode,
    PythonPrinter,
    ShapeEnv,
    constant_source,
    env_of,
    ephemeral_source,
    python_type,
)

FREE = -1
_MOST_FREE_DIMS = 8  # sympy's time doubles with each dim of a permuted tensor, so past this its sizes are static
_READ_NAMES = ("torch.", "sympy.", "tracekern.")  # the modules that print a symbol for their own use


class Layout(NamedTuple):
    """What tensors that share a trace have in common."""

    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    sizes: tuple[int, ...]  # FREE, or a size that is static
    # Each dim longer than 1, by rising stride: 0, 1, FREE, or `(d,)` for the stride times the size of dim d.
    strides: tuple[tuple[int, int | tuple[int]], ...]


def describe(tensors: Sequence[torch.Tensor]) -> tuple[tuple[Layout, ...], list[int]]:
    """The tensors' layouts, and the values of everything FREE in them."""
    layouts = []
    for tensor in tensors:
        shape, strides = tensor.shape, tensor.stride()
        sizes = tuple(FREE if size > 1 and len(shape) <= _MOST_FREE_DIMS else size for size in shape)
        known: dict[int, int | tuple[int]] = {0: 0, 1: 1}
        pattern = []
        for stride, dim in sorted((strides[d], d) for d, size in enumerate(shape) if size > 1 and 0 not in shape):
            pattern.append((dim, known.get(stride, FREE)))
            known.setdefault(stride * shape[dim], (dim,))
        layouts.append(Layout(tensor.dtype, tensor.device, is_tracked(tensor), sizes, tuple(pattern)))
    return tuple(layouts), free_values(layouts, tensors)


def free_values(layouts: Sequence[Layout], tensors: Sequence[torch.Tensor]) -> list[int]:
    values = []
    for layout, tensor in zip(layouts, tensors):
        values += [size for size, kind in zip(tensor.shape, layout.sizes) if kind == FREE]
        values += [tensor.stride(dim) for dim, rule in layout.strides if rule == FREE]
    return values


class Symbols:
    """The symbols of one trace. `ints` are in the order of `describe`'s values."""

    def __init__(self, static_sizes: bool = False) -> None:
        self.static_sizes = static_sizes
        self.env = ShapeEnv(duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.mode = FakeTensorMode(shape_env=self.env)
        self.mode.cache_enabled = False  # with symbolic sizes, even a hit takes longer than the op
        self.ints: list[sympy.Symbol] = []
        self.floats: dict[int, sympy.Symbol] = {}  # by position among the call's floats
        self.tile_sizes: dict[sympy.Symbol, sympy.Integer] = {}  # with the size of a full tile
        self.tilings: list[Any] = []  # kept alive for the ops that name them by key

    def new_int(self, value: int) -> Any:
        source = constant_source(f"size{len(self.ints)}")
        self.ints.append(self.env.create_symbol(value, source, DimDynamic.DYNAMIC))
        size = self.env.create_symintnode(self.ints[-1], hint=value)
        return int(size) if self.static_sizes else size  # `int` leaves a guard

    def new_tile_size(self, block: int) -> Any:
        """A size that differs from tile to tile. It never replaces one of `ints`, even where a guard equates them."""
        symbol = self.env.create_symbol(block, ephemeral_source(f"tile{len(self.tile_sizes)}"), DimDynamic.DYNAMIC)
        self.tile_sizes[symbol] = sympy.Integer(block)
        return self.env.create_symintnode(symbol, hint=block)

    def new_float(self, position: int, value: float) -> Any:
        source = constant_source(f"float{position}")
        self.floats[position] = self.env.create_unspecified_symbol(value, source, DimDynamic.DYNAMIC)
        return self.env.create_symfloatnode(self.floats[position], hint=value)

    def new_tensors(self, layouts: Sequence[Layout], values: Sequence[int]) -> list[torch.Tensor]:
        remaining, tensors = iter(values), []
        for layout in layouts:
            sizes = [self.new_int(next(remaining)) if size == FREE else size for size in layout.sizes]
            strides: dict[int, Any] = {}
            for dim, rule in layout.strides:
                if isinstance(rule, tuple):
                    strides[dim] = strides[rule[0]] * sizes[rule[0]]
                else:
                    strides[dim] = self.new_int(next(remaining)) if rule == FREE else rule
            for dim in reversed(range(len(sizes))):  # a stride that is never used is the row-major one
                if dim not in strides:
                    later = dim + 1
                    strides[dim] = (
                        strides[later] * (sizes[later] if layout.sizes[later] else 1) if later in strides else 1
                    )
            with self.mode:
                ordered = [strides[dim] for dim in range(len(sizes))]
                tensor = torch.empty_strided(sizes, ordered, dtype=layout.dtype, device=layout.device)
            tensors.append(tensor.requires_grad_(layout.requires_grad))
        return tensors

    @contextmanager
    def shown_by_value(self) -> Iterator[None]:
        """In the user's strings a symbol is its value, on which there is then a guard."""

        def shown(method: str, by_name: Callable[..., str]) -> Callable[..., str]:
            def show(number: Any, *spec: str) -> str:
                is_ours = env_of(number) is self.env
                if is_ours and not sys._getframe(1).f_globals.get("__name__", "").startswith(_READ_NAMES):
                    return getattr(python_type(number)(number), method)(*spec)
                return by_name(number, *spec)

            return show

        with ExitStack() as stack:
            for kind, method in product((torch.SymFloat, torch.SymInt, torch.SymBool), ("__repr__", "__format__")):
                stack.enter_context(patch.object(kind, method, shown(method, getattr(kind, method))))
            yield

    def guards(self) -> list[Any]:
        """What a call has to satisfy. An assumption about a tile's size is here with each of that size's values."""
        return [claim for claim in self.assumptions() if claim.free_symbols.isdisjoint(self.tile_sizes)]

    def assumptions(self) -> list[Any]:
        """What tracing and translation have assumed so far."""
        replaced = [sympy.Eq(symbol, value, evaluate=False) for symbol, value in self.env.replacements.items()]
        deferred = [check.expr for checks in self.env.deferred_runtime_asserts.values() for check in checks]
        return [*(guard.expr for guard in self.env.guards), *replaced, *deferred]

    def guarded_floats(self, others: Sequence[Any] = ()) -> set[int]:
        """The positions of the floats in the guards, or in the expressions `others`."""
        guarded = set().union(*(x.free_symbols for x in (*self.guards(), *others)))
        return {position for position, symbol in self.floats.items() if symbol in guarded}

    def evaluator(self, expressions: Sequence[Any]) -> Callable[[Sequence[int], Sequence[float]], list[Any]]:
        """A function from the values of `ints`, and all the call's floats, to those of `expressions`."""
        printer = PythonPrinter()
        lines = [
            "def evaluate(ints, floats):",
            f"[{', '.join(map(str, self.ints))}] = ints",
            *(f"{symbol} = floats[{position}]" for position, symbol in self.floats.items()),
            f"return [{', '.join(map(printer.doprint, expressions))}]",
        ]
        namespace: dict[str, Any] = dict(SYMPY_INTERP)
        exec(compile("\n    ".join(lines), "<frozen tracekern numbers>", "exec"), namespace)
        return namespace["evaluate"]
