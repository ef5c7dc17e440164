"""Walks an fx graph, and gives each op to its rule, to torch's decomposition of it, or to PyTorch itself."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tracekern.errors import explained
from tracekern.graph import Graph, Var
from tracekern.graph.ops import COMPLEXES, DTYPES
from tracekern.tensors import tensors_in
from tracekern.torch_internals import (
    SYMBOLIC,
    TorchDispatchMode,
    enable_python_dispatcher,
    expression,
    expression_as_made,
    has_present_value,
    pytree,
    schema,
)
from tracekern.translate.builder import Builder
from tracekern.translate.calls import call_op
from tracekern.translate.complexes import Complex, Numeric, converted, split
from tracekern.translate.decompositions import DECOMPOSITIONS
from tracekern.translate.rules import COMPLEX_RULES, EVEN_WHEN_EMPTY, RULES, Site, lookup
from tracekern.translate.simplify import live_equations, settle
from tracekern.translate.sizes import dense_strides, is_empty
from tracekern.translate.value import Value

_aten = torch.ops.aten
# These state facts about sizes and dtypes, which tracing has already checked.
_SETTLED = (_aten._assert_tensor_metadata.default, _aten._assert_scalar.default)


def translate(module: fx.GraphModule, name: str = "fn") -> Graph:
    """The graph of a functional module on one device, whose nodes hold fake values. It may add guards on them."""
    placeholders = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    results = [node.meta["val"] for node in pytree.tree_leaves(module.graph.output_node().args)]
    tensors: list[Any] = tensors_in(placeholders)
    builder = Builder()
    builder.input_storages = [x.untyped_storage() for x in tensors]
    names = (node.meta.get("name") for node in module.graph.find_nodes(op="placeholder"))
    inputs = [
        builder.variable(x.dtype, x.shape, strides=tuple(map(expression, x.stride())), name=name)
        for x, name in zip(placeholders, names)
        if isinstance(x, torch.Tensor)
    ]
    remaining = iter(inputs)
    values = interpret(builder, module, [next(remaining) if isinstance(x, torch.Tensor) else x for x in placeholders])

    outputs: list[Value] = []
    for value, fake in zip(values, results):
        outputs.append(_output(value, fake, taken=[*inputs, *outputs]))
    input_vars, output_vars = _variables(inputs), _variables(outputs)
    floats = tuple(expression_as_made(x) for x in placeholders if isinstance(x, torch.SymFloat))
    graph = Graph(input_vars, live_equations(builder.eqns, output_vars), output_vars, floats, name)
    shape_env = next((x.fake_mode.shape_env for x in (*tensors, *results)), None)
    return settle(graph, builder.layouts, shape_env.replace if shape_env else lambda size: size)


def _variables(values: Sequence[Value]) -> tuple[Var, ...]:
    return tuple(x.atom for x in values if isinstance(x.atom, Var))


def _output(x: Numeric, fake: torch.Tensor, taken: Sequence[Value]) -> Value:
    """A variable with the layout of `fake` that is neither an input nor another output."""
    x = x.stored()
    builder, layout = x.builder, dense_strides(fake)
    if builder.layouts.get(x.atom, layout) != layout or any(x.atom is other.atom for other in taken):
        if x.dtype in COMPLEXES:
            return _output(split(x), fake, taken)
        if x.dtype not in DTYPES:
            return call_op(Site(builder, _aten.clone.default, [fake], {}, fake), [x])[0]
        source, x = x, builder.variable(x.dtype, x.shape)
        builder.append("broadcast", [source], [x], dims=tuple(range(x.ndim)))
    builder.layouts[x.atom] = layout
    return x


def interpret(builder: Builder, module: fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
    """Adds the work of `module` to `builder`, and returns its flat results."""
    values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    outer_location = builder.location
    for node in module.graph.nodes:
        builder.location = node.meta.get("location") or outer_location
        if node.op == "call_function":
            values[node] = _translate_node(builder, node, values)
    builder.location = outer_location
    return pytree.tree_leaves(fx.node.map_arg(module.graph.output_node().args, values.__getitem__))


def _translate_node(builder: Builder, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    op: Any = node.target
    if op is operator.getitem:
        return values[node.all_input_nodes[0]][node.args[1]]
    result = node.meta.get("val")
    is_number = isinstance(result, (*SYMBOLIC, bool, int, float))
    if op in _SETTLED or (is_number and torch.Tag.data_dependent_output not in getattr(op, "tags", ())):
        return result
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    fake_args, fake_kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    return _translate_op(Site(builder, op, fake_args, fake_kwargs, result), args, kwargs)


def _translate_op(site: Site, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The structure of `site.result`, with a value for each tensor."""
    _check_supported(site)
    builder, fakes = site.builder, tensors_in(site.result)
    leaves = pytree.tree_leaves((args, kwargs))
    operands = [x for x in leaves if isinstance(x, Value | Complex)]
    dtypes = {x.dtype for x in operands} | {x.dtype for x in fakes}
    results: Any = NotImplemented
    is_complex = not dtypes.isdisjoint(COMPLEXES) or any(isinstance(x, complex) for x in leaves)
    if dtypes.issubset(DTYPES + COMPLEXES):
        if is_complex:
            args, kwargs = pytree.tree_map_only(Value, split, (args, kwargs))
        if fakes and all(is_empty(x.shape) for x in fakes) and lookup(RULES, site.op) not in EVEN_WHEN_EMPTY:
            results = [builder.full(x.shape, 0, x.dtype.to_real()) for x in fakes]
        elif rule := lookup(builder.rules, site.op) or lookup(COMPLEX_RULES if is_complex else RULES, site.op):
            results = rule(site, *args, **kwargs)
        elif not is_complex and (decomposition := lookup(DECOMPOSITIONS, site.op)):
            results = _Decomposer(site, operands).run(decomposition)
    if results is NotImplemented:
        results = call_op(site, operands)
    remaining = (x for x in pytree.tree_leaves(results) if x is not None)
    return pytree.tree_map_only(
        torch.Tensor, lambda x: converted(builder, next(remaining), x.dtype).expand(x.shape), site.result
    )


def _check_supported(site: Site) -> None:
    if not hasattr(site.op, "overloadpacket"):
        raise site.unsupported("it is not a tensor op; write it with plain ops, such as `torch.where`")
    if schema(site.op).is_mutable:
        raise site.unsupported("it writes to an argument; use an op that returns its result")
    if draws_random_numbers(site.op, site.args, site.kwargs):
        raise site.unsupported("it is random; draw the numbers outside the function and pass them in")
    sizes: list[Any] = [size for x in tensors_in(site.result) for size in x.shape]
    known = all(has_present_value(size) for size in sizes)
    if torch.Tag.data_dependent_output in site.op.tags or not known:
        raise site.unsupported(
            "its result's size or Python value depends on the data; keep the full size and mask with `torch.where`"
        )
    if any(x.layout != torch.strided for x in tensors_in(site.result)):
        raise site.unsupported("its result is not a strided tensor; convert it outside the function")


def draws_random_numbers(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Attention and recurrent layers are tagged as random for their dropout, which is usually off."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    for position, argument in enumerate(schema(op).arguments):
        if argument.name in ("dropout_p", "dropout"):
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            return bool(given)
    return True


class _Decomposer(TorchDispatchMode):
    """Runs a decomposition on fake tensors, and translates each op that it uses."""

    def __init__(self, site: Site, operands: Sequence[Numeric]) -> None:
        super().__init__()
        self.site = site
        # Each entry holds its tensor, so that no id is reused.
        self.values = {id(x): (x, value) for x, value in zip(tensors_in((site.args, site.kwargs)), operands)}

    def run(self, decomposition: Any) -> Any:
        fake: Any = tensors_in(self.site.result)[0]
        args = [list(x) if isinstance(x, list) else x for x in self.site.args]  # fx's lists cannot be changed
        try:
            with fake.fake_mode, enable_python_dispatcher(), torch.no_grad(), self:
                return self._values_of(decomposition(*args, **self.site.kwargs))
        except Exception as error:
            raise explained(error, self.site.builder.location)  # noqa: B904

    def _values_of(self, tree: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, lambda x: self.values[id(x)][1], tree)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "aten" and not (lookup(RULES, op) or lookup(DECOMPOSITIONS, op)):
            with self:  # under inference mode, composite ops arrive whole
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = op(*args, **kwargs)
        if fakes := tensors_in(result):
            values = _translate_op(Site(self.site.builder, op, args, kwargs, result), *self._values_of((args, kwargs)))
            values = [x for x in pytree.tree_leaves(values) if isinstance(x, Value)]
            self.values.update({id(x): (x, value) for x, value in zip(fakes, values)})
        return result
