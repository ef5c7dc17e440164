"""Runs a trace again, without its in-place ops and with all its tensors on one device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tracekern.graph.ops import HALVES
from tracekern.torch_internals import FakeTensorMode, pytree
from tracekern.trace.addresses import addresses_storage, laid_out_as, restrides_nothing, scatter_by_address
from tracekern.trace.passes import placeholders, record, tag_new_nodes
from tracekern.trace.written_views import fragile_views, writable_view, written_nodes

_aten: Any = torch.ops.aten
_ARITHMETIC = {_aten.add, _aten.sub, _aten.rsub, _aten.mul, _aten.div}
_METADATA = (_aten.sym_size.int, _aten.sym_stride.int, _aten.sym_numel.default, _aten.sym_storage_offset.default)
_IN_PLACE = {_aten.add_: _aten.add, _aten.sub_: _aten.sub, _aten.mul_: _aten.mul, _aten.div_: _aten.div}


def _takes_cpu_scalar_unrounded(node: fx.Node) -> bool:
    """A GPU's arithmetic on halves takes a scalar from the CPU in float32. It would round one of its own first."""
    op, result = getattr(node.target, "overloadpacket", None), node.meta.get("val")
    if _IN_PLACE.get(op, op) not in _ARITHMETIC or "out" in node.kwargs or not isinstance(result, torch.Tensor):
        return False
    has_cpu_operand = any(getattr(x.meta.get("val"), "is_cpu", False) for x in node.all_input_nodes)
    return has_cpu_operand and result.dtype in HALVES and not result.is_cpu


class _Replay(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        super().__init__(module)
        self.device, self.fragile = device, fragile_views(module)
        self.keeps_strides = addresses_storage(module)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return target(*args, **({**kwargs, "device": self.device} if "device" in kwargs else kwargs))

    def run_node(self, node: fx.Node) -> Any:
        if node in self.fragile:
            result = writable_view(node, self.fetch_args_kwargs_from_env(node)[0], self.fragile[node])
        elif restrides_nothing(node, self.env):
            result = self.env[node.all_input_nodes[0]]
        elif _takes_cpu_scalar_unrounded(node):
            result = self._in_float32(node)
        elif self.keeps_strides and written_nodes(node):
            result = self._by_copying(node)
        else:
            result = super().run_node(node)
        tag_new_nodes(location=node.meta.get("location"))
        return result

    def _by_copying(self, node: fx.Node) -> Any:
        """Only a `copy_` from a tensor of the same layout is sure to leave the strides as they were."""
        copies = {x: self.env[x].clone() for x in written_nodes(node)}
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: copies.get(x, self.env[x]))
        result = self.call_function(node.target, args, kwargs)
        originals = {id(copy): self.env[x].copy_(laid_out_as(self.env[x], copy)) for x, copy in copies.items()}
        return pytree.tree_map(lambda x: originals.get(id(x), x), result)

    def _in_float32(self, node: Any) -> torch.Tensor:
        op, (args, kwargs) = node.target.overloadpacket, self.fetch_args_kwargs_from_env(node)
        wide = _IN_PLACE.get(op, op)(*(x.float() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)
        return args[0].copy_(wide) if op in _IN_PLACE else wide.to(node.meta["val"].dtype)


def _read_sizes_early(module: fx.GraphModule) -> None:
    """make_fx reads a size where it is first used, by when an op such as `t_` may have changed it."""
    for node in list(module.graph.nodes):
        if node.target in _METADATA and node.args[0].op != "placeholder":
            node.args[0].append(node)


def functionalize(module: fx.GraphModule, mode: FakeTensorMode, device: torch.device) -> fx.GraphModule:
    def moved(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    def replay(inputs: Sequence[Any]) -> Any:
        return torch.func.functionalize(_Replay(module, device).run)(*inputs)

    _read_sizes_early(module)
    with mode, torch.no_grad():
        inputs = [moved(node.meta["val"]) for node in placeholders(module)]
        return record(replay, inputs, {_aten.as_strided_scatter.default: scatter_by_address})
