"""Turns the graph that tracing recorded into the plain, functional one that backends get."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import fx

from tracekern.errors import ArgumentError, TraceError
from tracekern.torch_internals import FakeTensorMode, OpOverload, expression, get_proxy_mode, make_fx, pytree, schema
from tracekern.trace.primitives import ELEMENT, FOLD, FOLD_VJP, FOLDS, OPEN_FOLD, Fold

_aten = torch.ops.aten
fx.node.has_side_effect(_aten._linalg_check_errors.default)  # torch 2.11 would drop it as dead code
fx.node.has_side_effect(_aten._assert_async.default)


def record(function: Callable[[Sequence[Any]], Any], inputs: Sequence[Any], decompositions: Any = ()) -> fx.GraphModule:
    """The module of `function(inputs)`, with a placeholder for each input."""
    # Without a table of its own, torch 2.14 records `detach` as an alias, through which gradients would flow.
    module = make_fx(lambda inputs: function(inputs), decomposition_table=dict(decompositions))(list(inputs))
    module.graph.set_codegen(fx.graph.CodeGen())
    return module


def tag_new_nodes(**meta: Any) -> None:
    """Gives `meta` to the nodes that the current trace has gained since the last call."""
    for node in reversed(get_proxy_mode().tracer.graph.nodes):  # type: ignore[union-attr]
        if "location" in node.meta or node.op == "placeholder":
            break
        node.meta.update(meta)


def placeholders(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op == "placeholder"]


def dependents(module: fx.GraphModule, sources: Sequence[fx.Node]) -> set[fx.Node]:
    """`sources`, and the nodes that depend on more than their sizes."""
    found = set(sources)
    for node in module.graph.nodes:
        if node.target is not _aten.sym_size.int and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def integers(module: fx.GraphModule) -> list[Any]:
    """The expressions of the module's sizes and other integers, which must not change between calls of a runner."""
    values = pytree.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    values += [size for x in values if isinstance(x, torch.Tensor) for size in x.shape]
    return [expression(x) for x in values if isinstance(x, torch.SymInt | torch.SymBool)]


def lift_constants(module: fx.GraphModule, mode: FakeTensorMode) -> list[torch.Tensor]:
    """Makes inputs, after the other tensors, of the tensors that the function wrote out. A number stays a number."""
    graph = module.graph
    constants: list[torch.Tensor] = []
    inputs = [node for node in placeholders(module) if isinstance(node.meta["val"], torch.Tensor)]
    anchor = next(node for node in graph.nodes if node not in inputs)
    for node in graph.find_nodes(op="get_attr"):
        constant = getattr(module, node.target)
        if not isinstance(constant, torch.Tensor):
            raise TraceError(
                f"a {type(constant).__name__} cannot be traced: use plain ops, and draw random numbers outside",
                node.meta.get("location"),
            )
        with graph.inserting_before(anchor if constant.ndim else node):
            if constant.ndim:
                new = graph.placeholder(f"constant{len(constants)}")
                constants.append(constant.clone())  # it may share memory with an array
            else:
                options: dict[str, Any] = {"dtype": constant.dtype, "device": constant.device}
                new = graph.call_function(_aten.full.default, ([], constant.item()), options)
        with mode:
            fake = torch.empty_strided(constant.shape, constant.stride(), dtype=constant.dtype, device=constant.device)
        new.meta = {"val": fake, "location": node.meta.get("location")}
        anchor = node.next if anchor is node else anchor
        node.replace_all_uses_with(new)
        graph.erase_node(node)
    return constants


def is_in_place(op: Any) -> bool:
    """Whether it writes to its first argument."""
    return isinstance(op, OpOverload) and schema(op).is_mutable and op.overloadpacket.__name__.endswith("_")


def stop_gradients(module: fx.GraphModule) -> None:
    """A graph has no grad mode, so an op that ran without gradients gets detached operands."""
    for node in list(module.graph.nodes):
        if node.meta.get("saves") and node.target is _aten.detach.default:
            node.target = _aten.alias.default
        for source in node.all_input_nodes if node.meta.get("no_grad") else ():
            is_written = is_in_place(node.target) and source is node.args[0]  # it may gain a gradient later
            if isinstance(source.meta.get("val"), torch.Tensor) and not is_written:
                with module.graph.inserting_before(node):
                    detached = module.graph.call_function(_aten.detach.default, (source,))
                detached.meta = {"val": source.meta["val"], "location": node.meta["location"]}
                node.replace_input_with(source, detached)


def mutates(module: fx.GraphModule) -> bool:
    """`as_strided_scatter` counts, as it writes to a copy of a whole storage."""
    ops = (node.target for node in module.graph.nodes if isinstance(node.target, OpOverload))
    return any(schema(op).is_mutable or op is _aten.as_strided_scatter.default for op in ops)


def devices_used(module: fx.GraphModule) -> list[torch.device]:
    """The devices of the tensors in use. The first is the one to compute on."""
    devices: dict[torch.device, Any] = {}
    for node in module.graph.nodes:
        for value in pytree.tree_leaves(node.meta.get("val")) if node.users else ():
            if isinstance(value, torch.Tensor):
                devices.setdefault(value.device, node.meta.get("location"))
    accelerators = [device for device in devices if device.type != "cpu"]
    if len(accelerators) > 1:
        first, second = accelerators[:2]
        raise ArgumentError(f"tensors are on different devices, {first} and {second}", devices[second])
    return sorted(devices, key=lambda device: device.type == "cpu")


def outline_combines(module: fx.GraphModule) -> None:
    """Replaces each `open_fold`, and the nodes that depend on its elements, by a `fold`."""
    module.meta["folds"] = []
    for node in module.graph.find_nodes(op="call_function", target=OPEN_FOLD):
        leaves, elements, combined, *options = node.args
        combine, tensors, numbers = outline(module.graph, elements, combined, end=node)
        fold = Fold(combine, *options)
        FOLDS[id(fold)] = fold
        module.meta["folds"].append(fold)
        node.target, node.args = FOLD_VJP if fold.pulls else FOLD, (leaves, tensors, numbers, id(fold))
    module.graph.eliminate_dead_code()
    for node in module.graph.find_nodes(op="call_function", target=ELEMENT):
        raise TraceError("a value from inside a combine is used outside it: return it as a leaf", node.meta["location"])


def _name_complex_part(node: fx.Node) -> None:
    """`.real` and `.imag` trace as a select along a numbered dim, but a combine must work at any rank."""
    if node.target is _aten.select.int:
        pairs, dim, index = cast(Any, node.args)
        negated = pairs.target is _aten._neg_view.default  # for a lazy conjugate
        source = pairs.args[0] if negated else pairs
        if source.target is _aten.view_as_real.default and dim in (-1, source.meta["val"].ndim - 1):
            node.target, node.args = (_aten.real.default, _aten.imag.default)[index], source.args
            if negated:
                with node.graph.inserting_before(node):
                    node.target, node.args = _aten.neg.default, (node.graph.node_copy(node),)


def outline(
    graph: fx.Graph, elements: Sequence[fx.Node], results: Sequence[fx.Node], end: fx.Node
) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """The module from `elements` to `results`, and the tensors and numbers that it takes besides."""
    inside = dict.fromkeys(elements)
    for node in graph.nodes:
        if node is end:
            break
        if any(source in inside for source in node.all_input_nodes):
            inside[node] = None
    body = [node for node in inside if node not in elements]
    used = dict.fromkeys([*(source for node in body for source in node.all_input_nodes), *results])
    captured = [node for node in used if node not in inside]
    tensors = [node for node in captured if isinstance(node.meta["val"], torch.Tensor)]
    numbers = [node for node in captured if node not in tensors]

    combine, copies = fx.Graph(), {}
    for node in (*elements, *tensors, *numbers):
        copies[node] = combine.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    for node in body:
        if node.target is _aten.clone.default:  # it only guarded against writes, of which none is left
            copies[node] = copies[node.all_input_nodes[0]]
        else:
            copies[node] = combine.node_copy(node, copies.__getitem__)
            _name_complex_part(copies[node])
    combine.output([copies[node] for node in results])
    combine.eliminate_dead_code()
    return fx.GraphModule(torch.nn.Module(), combine), tensors, numbers
