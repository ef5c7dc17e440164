"""Turns what Dynamo knows of a call's arguments into Python values that can be traced."""

from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch._dynamo import variables as kinds

from tracekern.errors import UnsupportedError


class Mirror:
    """Rebuilds what the compiled code made. A tensor becomes a stand-in, and an older object stays itself."""

    def __init__(self, translator: Any, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.translator, self._stand_in = translator, stand_in
        self.roots: dict[int, tuple[Any, Any]] = {}  # those tensors and objects by id, each with Dynamo's variable
        self.made: dict[int, Any] = {}  # all other values, by id
        self._known: dict[int, tuple[Any, Any]] = {}

    def __call__(self, variable: Any) -> Any:
        variable = variable.realize()
        if id(variable) not in self._known:
            self._known[id(variable)] = variable, self._convert(variable)
        return self._known[id(variable)][1]

    def _convert(self, variable: Any) -> Any:
        if isinstance(variable, kinds.TensorVariable):
            example = variable.as_proxy().node.meta["example_value"]
            if variable.python_type() not in (torch.Tensor, torch.nn.Parameter):
                raise UnsupportedError(f"a {variable.python_type().__name__} is not a plain tensor")
            return self._root(self._stand_in(example), variable)
        if isinstance(variable, kinds.SymNodeVariable):
            return self._made(variable.evaluate_expr(self.translator.output))
        if isinstance(variable, kinds.NestedUserFunctionVariable):
            return self._function(variable)
        if isinstance(variable, kinds.UserMethodVariable):
            return self._made(MethodType(variable.fn, *map(self, variable.self_args())))
        if isinstance(variable, kinds.FunctoolsPartialVariable):
            keywords = self._made({key: self(x) for key, x in variable.keywords.items()})
            bound = self._made(partial(self(variable.func), *map(self, variable.args), **keywords))
            self._made(bound.args), self._made(bound.keywords)
            return bound
        kind = variable.python_type()
        if issubclass(kind, tuple) or kind is list:
            items = [*map(self, variable.unpack_var_sequence(self.translator))]
            return self._made(getattr(kind, "_make", kind)(items))
        if kind is dict:
            keys = variable.unpack_var_sequence(self.translator)
            return self._made({self(key): self(variable.getitem_const(self.translator, key)) for key in keys})
        if isinstance(variable, kinds.UserDefinedObjectVariable):
            return self._root(variable.value, variable) if variable.source else self._object(variable)
        if isinstance(variable, kinds.ConstantVariable):
            return self._made(variable.as_python_constant())
        return self._root(variable.as_python_constant(), variable)

    def _root(self, value: Any, variable: Any) -> Any:
        self.roots[id(value)] = value, variable
        return value

    def _made(self, value: Any) -> Any:
        self.made[id(value)] = value
        return value

    def _function(self, variable: Any) -> FunctionType:
        effects, sources = self.translator.output.side_effects, variable.closure.items if variable.closure else ()
        cells = tuple(CellType() for _ in sources)
        function = FunctionType(variable.get_code(), variable.f_globals, variable.get_name(), None, cells)
        self._known[id(variable)] = variable, self._made(function)  # it may call itself
        for cell, source in zip(cells, sources):
            cell.cell_contents = self(effects.load_cell(source))
        function.__defaults__ = variable.defaults and self(variable.defaults)
        function.__kwdefaults__ = variable.kwdefaults and self(variable.kwdefaults)
        return function

    def _object(self, variable: Any) -> Any:
        instance = self._made(object.__new__(variable.python_type()))
        self._known[id(variable)] = variable, instance
        attributes = self.translator.output.side_effects.store_attr_mutations.get(variable, {})
        self._made(vars(instance)).update({name: self(x) for name, x in attributes.items()})
        return instance
