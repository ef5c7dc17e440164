"""Runs a trace again, without its in-place ops and with all its tensors on one device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tracekern.graph.ops import HALVES
from tracekern.torch_internals import FakeTensorMode
from tracekern.trace.passes import placeholders, record, tag_new_nodes
from tracekern.trace.written_views import fragile_views, writable_view

_aten: Any = torch.ops.aten
_ARITHMETIC = {_aten.add, _aten.sub, _aten.rsub, _aten.mul, _aten.div}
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

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return target(*args, **({**kwargs, "device": self.device} if "device" in kwargs else kwargs))

    def run_node(self, node: fx.Node) -> Any:
        if node in self.fragile:
            result = writable_view(node, self.fetch_args_kwargs_from_env(node)[0], self.fragile[node])
        else:
            result = self._in_float32(node) if _takes_cpu_scalar_unrounded(node) else super().run_node(node)
        tag_new_nodes(location=node.meta.get("location"))
        return result

    def _in_float32(self, node: Any) -> torch.Tensor:
        op, (args, kwargs) = node.target.overloadpacket, self.fetch_args_kwargs_from_env(node)
        wide = _IN_PLACE.get(op, op)(*(x.float() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)
        return args[0].copy_(wide) if op in _IN_PLACE else wide.to(node.meta["val"].dtype)


def functionalize(module: fx.GraphModule, mode: FakeTensorMode, device: torch.device) -> fx.GraphModule:
    def moved(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    def replay(inputs: Sequence[Any]) -> Any:
        return torch.func.functionalize(_Replay(module, device).run)(*inputs)

    with mode, torch.no_grad():
        return record(replay, [moved(node.meta["val"]) for node in placeholders(module)])
