"""What watches a function while it is traced: one mode for its ops, and one for its calls of torch's functions."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tracekern.autodiff.named import UNDER_TRANSFORMS
from tracekern.errors import TraceError, user_location, value_dependence
from tracekern.read_only import ReadOnlyInputs
from tracekern.size_limits import check_op_count, check_rank
from tracekern.tensors import is_tracked, storage_id, tensors_in
from tracekern.tiles.indexing import has_position, load
from tracekern.torch_internals import (
    DataDependentOutputException,
    are_transforms_active,
    expression,
    is_autograds_own_detach,
    is_fake,
    is_forward_grad_enabled,
    pytree,
    schema,
    view_base,
)
from tracekern.trace import passes
from tracekern.trace.addresses import check_restriding
from tracekern.trace.overlaps import Write, risky_write, write_to_copy
from tracekern.trace.refusals import Requirement, check_domain, check_dtypes, checked_numbers
from tracekern.trace.stand_ins import cosine_similarity, gradient_of_nothing, one_hot

_REFUSED: dict[Any, str] = {
    Tensor.grad.__get__: "a traced tensor has no `.grad`: pass the gradient as an argument",  # type: ignore[union-attr]
    Tensor.data.__set__: "an assignment to `.data` cannot be traced: use the new tensor",  # type: ignore[attr-defined]
    **dict.fromkeys(
        (Tensor.numpy, Tensor.__array__), "NumPy needs a tensor's values, which a trace lacks: use torch's own ops"
    ),
    **dict.fromkeys(
        (Tensor.backward, torch.autograd.backward),
        "`backward` writes to `.grad`, which outlives the call: call it outside, or return `torch.func.grad`'s result",
    ),
}


def _is_untracked(x: Any) -> bool:
    return isinstance(x, Tensor) and not view_base(x).requires_grad


class Recorder(ReadOnlyInputs):
    """Notes, for each op, the user's line and whether gradients were off."""

    def __init__(self, inputs: Sequence[Tensor], forward_mode: bool, limited: bool) -> None:
        super().__init__(inputs)
        self.limited, self.ops = limited, 0
        self.forward_mode = forward_mode
        self.grad_enabled = torch.is_grad_enabled()
        self._hidden_gradient: str | None = None
        self.bounded: dict[tuple[Any, Requirement], None] = {}  # expressions of floats that each call checks
        self.writes: list[Write] = []  # those that overlap at some sizes, for all we know
        self._arguments: tuple[Any, Any] = (), None  # of the op under way
        # Each of these holds its tensors, so that no id is reused.
        self.copied_views: dict[int, Tensor] = {}  # by storage: PyTorch would have made one a view of another
        self._detached: dict[int, Tensor] = {}  # by storage: the original
        self._written_unseen: dict[int, str | None] = {}  # by storage: the line that wrote through a detached alias
        self._made_by_functions: dict[int, tuple[Tensor, str | None]] = {}

    def hide_gradient(self, location: str | None) -> None:
        self._hidden_gradient = self._hidden_gradient or location

    def hidden_gradient(self, outputs: Iterable[Tensor]) -> str | None:
        """A line whose gradient the recorded ops would not give."""
        self._note_uses(outputs)
        return self._hidden_gradient

    def _note_uses(self, tensors: Iterable[Tensor]) -> None:
        for x in filter(is_fake, tensors):
            if x.requires_grad and id(x) in self._made_by_functions:
                self.hide_gradient(self._made_by_functions[id(x)][1])
            if x.requires_grad and self._written_unseen:
                self.hide_gradient(self._written_unseen.get(storage_id(x)))

    def on_write(self, op: Any, x: Tensor) -> None:
        super().on_write(op, x)
        if storage_id(x) in self.copied_views:
            raise value_dependence()
        check_restriding(op, x, self._arguments[0])
        if self.limited and (write := risky_write(op, x, *self._arguments)):
            self.writes.append(write)
        if view_base(self._detached.get(storage_id(x), x)) is not view_base(x):
            self._written_unseen[storage_id(x)] = user_location()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (nothing := gradient_of_nothing(op, args)) is not None:
            return nothing
        operands = tensors_in((args, kwargs))
        if op.namespace != "prim":
            self._arguments = args, kwargs
            self._note_uses(operands)
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if op.namespace == "prim":
            return result
        if op is torch.ops.aten.detach.default and is_autograds_own_detach():
            passes.tag_new_nodes(location=None, saves=True)  # which stops no gradient
            return result
        if op in (torch.ops.aten.detach.default, torch.ops.aten.view.dtype):  # autograd sees no write through these
            self._detached.setdefault(storage_id(operands[0]), operands[0])
        location = user_location()
        may_write_tracked = schema(op).is_mutable and not (passes.is_in_place(op) and _is_untracked(args[0]))
        if self.limited:
            self.ops += 1
            check_op_count(self.ops)
            check_rank(getattr(result, "ndim", 0))
            check_dtypes(op, args, kwargs or {})
            check_domain(op, args)
            if write := write_to_copy(op, args):
                self.writes.append(write)
            for number, requirement in checked_numbers(op, args, kwargs or {}, result, location):
                if isinstance(number, torch.SymFloat):
                    self.bounded[expression(number), requirement] = None
                else:
                    requirement.check(number)
        no_grad = self.grad_enabled and not torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        in_custom_function = not (
            is_forward_grad_enabled() or torch.is_grad_enabled() or torch.is_inference_mode_enabled()
        )
        if op.namespace != "aten":  # its own autograd rule is recorded with it
            no_grad = no_grad and not in_custom_function
        elif (in_custom_function and (no_grad or self.forward_mode)) or (
            no_grad and (may_write_tracked or self.forward_mode)
        ):
            self.hide_gradient(location)
            no_grad = False
        elif in_custom_function:  # its result may get a gradient from an argument that no op reads
            self._made_by_functions |= {id(x): (x, location) for x in tensors_in(result)}
        passes.tag_new_nodes(location=location, no_grad=no_grad)
        return result


class Calls(TorchFunctionMode):
    """Swaps in the stand-in for each captured tensor that is still reached in person, and sees what makes no op."""

    def __init__(self, fakes: dict[int, Tensor], recorder: Recorder) -> None:
        super().__init__()
        self.fakes, self.recorder = fakes, recorder

    def fake(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self.fakes:
            return self.fakes[id(tensor)]
        if is_fake(tensor):
            return tensor
        raise TraceError(
            f"the function uses a tensor of shape {tuple(tensor.shape)} that a later call could not find again by "
            "name: pass it as an argument, or keep it in a variable, attribute or item"
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _REFUSED:
            raise TraceError(_REFUSED[func])
        if func is Tensor.__format__ and args[1]:
            raise value_dependence()
        kwargs = kwargs or {}
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            func = torch.detach  # or it would look like autograd saving the tensor
        elif func is torch.nn.functional.one_hot:
            func = one_hot
        elif func is torch.cosine_similarity and not self.recorder.forward_mode:
            func = cosine_similarity if any(map(is_tracked, tensors_in((args, kwargs)))) else func
        elif are_transforms_active() and kwargs.keys() <= {"dim", "keepdim", "dtype", "weight", "eps"}:
            func = UNDER_TRANSFORMS.get(func, func)
        is_constant = func is torch.ops.aten.lift_fresh.default
        if not is_constant and any(self.fake(x) is not x for x in tensors_in((args, kwargs))):
            args, kwargs = pytree.tree_map_only(Tensor, self.fake, (args, kwargs))
        if func is Tensor.storage_offset and storage_id(args[0]) in self.recorder.storages:
            raise TraceError("an input's place in its storage is not traced: slice it, or use `unfold`")
        if func is Tensor.__getitem__ and has_position(args[1]):
            return self._at_position(*args)
        may_detach = func in (Tensor.detach_, Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
        was_tracked = may_detach and args[0].requires_grad
        result = func(*args, **kwargs)
        if func is Tensor.register_hook or (was_tracked and not args[0].requires_grad):
            self.recorder.hide_gradient(user_location())
        return result

    def _at_position(self, x: Tensor, index: Any) -> Tensor:
        """torch reads a scalar index tensor on the host, which works only for a constant."""
        with suppress(DataDependentOutputException):
            return x[index]
        result = load(x, index)
        self.recorder.copied_views |= {storage_id(each): each for each in (x, result)}
        return result
