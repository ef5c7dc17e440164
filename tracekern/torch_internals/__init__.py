"""The private parts of torch that tracekern uses. Nothing outside this package imports or names them."""

# ruff: noqa: F401
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch import _assert_async as assert_on_device
from torch._C import _are_functorch_transforms_active as are_transforms_active
from torch._C import _DisableAutocast as disable_autocast
from torch._C import _get_deterministic_algorithms as is_deterministic
from torch._C import _is_any_autocast_enabled as is_any_autocast_enabled
from torch._C import _is_fwd_grad_enabled as is_forward_grad_enabled
from torch._C import _len_torch_function_stack as count_function_modes
from torch._C._functorch import is_legacy_batchedtensor as is_legacy_batched
from torch._C._functorch import unwrap_if_dead
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as suspend_transforms
from torch._guards import Source
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    is_fake,
)
from torch.autograd.forward_ad import _set_fwd_grad_enabled as set_forward_grad_enabled
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# The dicts in which a module keeps what it owns, and its hooks.
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
OPERATOR_MODULES = ("torch._ops", "torch._higher_order_ops", "torch._library")
with disable_current_modes():
    # Newer versions ignore an integer bound that every value of the dtype meets. Older ones wrap or refuse it.
    CLAMP_IGNORES_WIDE_BOUNDS = not torch.zeros((), dtype=torch.uint8, device="cpu").clamp(min=-1)


def constant_source(name: str) -> Source:
    """Where a ShapeEnv is told that a symbol comes from."""
    from torch._dynamo.source import ConstantSource  # slow to import

    return ConstantSource(name)


def ephemeral_source(name: str) -> Source:
    """The source of a symbol that a ShapeEnv eliminates before any other."""
    from torch._dynamo.source import EphemeralSource  # slow to import

    return EphemeralSource(name)


def allow_compiled_functions_in_fx() -> AbstractContextManager[None]:
    from torch._dynamo import config  # slow to import

    return config.patch(error_on_nested_fx_trace=False)


# Their public forms in `torch.cuda` are too slow for a warm call. Builds without CUDA lack these.
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
current_cuda_device: Any = getattr(torch._C, "_cuda_getDevice", None)


def raw_allocator(device: torch.device) -> Any:
    """`empty_strided(shape, strides, dtype)` on the current device of this type, without the dispatcher."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")


def metadata_guard(tensor: torch.Tensor) -> Callable[[torch.Tensor], bool]:
    """Whether another has its type, sizes, strides, dtype, device, `requires_grad` and dispatch keys in this thread."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def load_cubin(path: str, entry: str, shared_bytes: int, device: torch.device) -> tuple[Any, int]:
    """Inductor's launcher, and the handle of a kernel for it. Triton's own needs a C compiler for each signature."""
    launcher = torch._C._StaticCudaLauncher
    *_, function, _registers, _spills = launcher._load_kernel(path, entry, shared_bytes, device.index)
    return launcher._launch_kernel, function


def is_autograds_own_detach() -> bool:
    """In a dispatch mode: whether a `detach` only saves or restores a tensor. Such a one skips the dispatcher."""
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ADInplaceOrView)


@contextmanager
def suspend_saved_tensor_hooks() -> Iterator[None]:
    autograd, suspended = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        suspended.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(suspended):
            autograd._push_saved_tensors_default_hooks(*hooks)


def stall_stream(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def storage_address(tensor: torch.Tensor) -> int:
    """Of the storage object, which a fake tensor has too."""
    return tensor.untyped_storage()._cdata


def schema(op: Any) -> Any:
    return op._schema


def expression(number: Any) -> sympy.Expr:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def python_type(number: Any) -> Any:
    """`int`, `float` or `bool`, for a symbolic number."""
    return number.node.pytype


def env_of(number: Any) -> ShapeEnv | None:
    return getattr(number.node, "shape_env", None)


def has_present_value(size: Any) -> bool:
    return isinstance(size, int) or size.node.has_hint()


def expression_as_made(number: Any) -> Any:
    """A symbolic number's expression, before any guard has replaced its symbols."""
    return number.node._expr


def is_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def nodes_by_line(code: Any) -> dict[int, int | None]:
    """For the lines of an fx graph's generated code, the positions of their nodes."""
    return {line + code._prologue_start: index for line, index in (code._lineno_map or {}).items()}


def allow_transforms() -> AbstractContextManager[Any]:
    """An op that a dispatch mode calls runs with `vmap` and autograd switched off. Autocast stays as it is."""
    keys = torch._C.DispatchKey
    if not torch._C._dispatch_tls_is_dispatch_key_excluded(keys.FuncTorchBatched):
        return nullcontext()
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for name, key in keys.__members__.items():
        if name.startswith("FuncTorch") or name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
            excluded = excluded.remove(key)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def legacy_vmap(function: Any, tensors: Any) -> list[torch.Tensor | None]:
    """`function(*tensors)` by `torch.vmap`, for the older batched tensors that `is_grads_batched` makes."""
    dims = tuple(0 if x is not None and is_legacy_batched(x) else None for x in tensors)
    # Only the tensor knows its level: on CUDA, a backward does not run on the thread that counts them.
    sample = tensors[dims.index(0)]
    level = next((n for n in range(1, 64) if not is_legacy_batched(torch._remove_batch_dim(sample, n, 1, 0))), 1)
    plain = [x if dim is None else torch._remove_batch_dim(x, level, 1, 0) for x, dim in zip(tensors, dims)]
    results: list[Any] = []

    def present(*tensors: Any) -> list[torch.Tensor]:
        results.extend(function(*tensors))
        return [x for x in results if x is not None]

    batched = iter(torch.vmap(present, dims)(*plain))
    return [None if x is None else torch._add_batch_dim(next(batched), 0, level) for x in results]


def silence_fake_tensors() -> AbstractContextManager[Any]:
    """They log a traceback of each error before they raise it."""
    return patch.object(logging.getLogger(FakeTensor.__module__), "disabled", True)


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def present_value(number: Any) -> Any:
    """What a number that may be symbolic is in this call. It leaves no guard."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def hidden_from_dynamo(function: Any) -> Any:
    """Dynamo compiles no frame at or below `function`. Unlike `torch.compiler.disable`, this costs a call nothing."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
