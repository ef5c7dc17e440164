"""Reads and writes the frame that Dynamo, the tracer behind `torch.compile`, is in. Slow to import."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch._dynamo.comptime import comptime as comptime  # in traced code, runs `function(context)` at compile time
from torch._dynamo.guards import install_guard
from torch._dynamo.source import AttrSource, DictGetItemSource, GetItemSource, GlobalSource
from torch._dynamo.variables import ConstantVariable, ListVariable, VariableTracker
from torch._guards import Source as Source  # where a guard finds a value again

from tracekern.torch_internals.mirror import Mirror

AN_ITEM = "an item"  # stands for the name in an assignment to a list or a dict


def attribute_source(base: Source, name: str) -> Source:
    return AttrSource(base, name)


def item_source(base: Source, holder: Any, key: Any) -> Source:
    if isinstance(base, AttrSource) and base.member == "__dict__":
        return AttrSource(base.base, key)
    return (DictGetItemSource if isinstance(holder, dict) else GetItemSource)(base, key)


def is_negated_input(variable: Any) -> bool:
    return bool(variable.source) and variable.as_proxy().node.meta["example_value"].is_neg()


class Frame:
    """The caller of `comptime`. Its tensors are read as `stand_in(tensor)`."""

    def __init__(self, context: Any, stand_in: Callable[[Tensor], Tensor]) -> None:
        self._context, self._translator = context, context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self._mirror = Mirror(self._translator, stand_in)

    def read(self, name: str) -> Any:
        return self._mirror(self._translator.symbolic_locals[name])

    def has_made(self, value: Any) -> bool:
        """Whether a value that was read is a copy of one that the compiled code makes."""
        return id(value) in self._mirror.made

    def variable_of(self, value: Any) -> Any:
        """For a tensor or an older object that was read."""
        return self._mirror.roots[id(value)][1]

    def source_of(self, value: Any) -> Source | None:
        return self.variable_of(value).source if id(value) in self._mirror.roots else None

    def new_source(self, value: Any) -> Source:
        """For an object that was made at compile time."""
        return GlobalSource(self._translator.output.install_global_by_id("tracekern", value))

    def new_variable(self, value: Any, source: Source) -> Any:
        return VariableTracker.build(self._translator, value, source)

    def pending_assignments(self, objects: Iterable[Any]) -> set[str]:
        """The globals, and the attributes of `objects`, that Dynamo will assign once its graph has run."""
        effects, names = self._translator.output.side_effects, set(self._translator.symbolic_globals)
        for variable in (effects[x] for x in objects if x in effects):
            if effects.is_modified(variable):
                names |= {*effects.store_attr_mutations.get(variable, [AN_ITEM])}
        return names

    def guard(self, holds: Callable[..., bool], arguments: Iterable[Source], claim: str) -> None:
        """The graph is used again only while `holds(*arguments)`."""
        function = self.new_source(holds)
        code = f"{function.name}({', '.join(source.name for source in arguments)})"

        def jitted_call(builder: Any, guard: Any) -> None:
            builder.add_python_lambda_leaf_guard_to_root([code], [claim])

        install_guard(function.make_guard(jitted_call))

    def assign(self, name: str, value: Any) -> None:
        is_int = isinstance(value, int)
        variable = ConstantVariable.create(value) if is_int else self.new_variable(value, self.new_source(value))
        self._translator.symbolic_locals[name] = variable

    def assign_list(self, name: str, variables: Sequence[Any]) -> None:
        self._translator.symbolic_locals[name] = ListVariable(list(variables))

    def break_graph(self, reason: str) -> None:
        self._context.graph_break(reason)
