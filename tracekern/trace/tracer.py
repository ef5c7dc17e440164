"""Runs a function on fake tensors and symbolic floats, and records its ops."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import isfunction
from traceback import walk_tb
from typing import Any

import torch
from torch import fx

from tracekern.context import Scope, evaluating
from tracekern.errors import TraceError, TracekernError, explained, raised_at, value_dependence
from tracekern.size_limits import TooLargeError, check_op_count
from tracekern.tensors import resolved
from tracekern.tiles.outline import outline_bodies
from tracekern.torch_internals import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    disable_autocast,
    disable_current_modes,
    enable_python_dispatcher,
    python_type,
    pytree,
    set_forward_grad_enabled,
    silence_fake_tensors,
    suspend_saved_tensor_hooks,
    suspend_transforms,
)
from tracekern.trace import passes
from tracekern.trace.floats import is_ordinary, python_floats
from tracekern.trace.modes import Calls, Recorder
from tracekern.trace.purity import Snapshot, stored
from tracekern.trace.record import Trace
from tracekern.trace.replay import functionalize
from tracekern.trace.results import Results
from tracekern.trace.scans import EVALUATOR
from tracekern.trace.signature import Signature, ambient
from tracekern.trace.symbols import Symbols, describe
from tracekern.trace.walk import Walk

# How Python, an op or a rule for `vmap` fails if it cannot take a symbolic size.
_WANTS_PLAIN_SIZES = ("Expected IntList", "with symbolic sizes", "only concrete integers", "SymInt")
_CANNOT_RUN_AGAIN = (
    "tracing has to run the function again, but it has changed a list, dict or attribute that it reads: "
    "work on a copy, or undo the change in a `finally`"
)
_VALIDATOR = "torch.distributions.distribution"


@dataclass(frozen=True)
class Call:
    """One call, and the leaves that its signature read."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    signature: Signature
    tensors: Sequence[torch.Tensor]
    floats: Sequence[float]


def name_of(fn: Callable[..., Any]) -> str:
    """What its graph is called, and so its kernels."""
    name = getattr(fn, "__name__", type(fn).__name__).lstrip("_")
    return name if name.isidentifier() else "fn"


def make_trace(call: Call) -> Trace:
    """Every float and size stays symbolic, unless the function turns out to need its value."""
    static_sizes = False
    unusual = {position for position, x in enumerate(call.floats) if not is_ordinary(x)}
    pinned = set(unusual)
    while True:
        tracer = _Tracer(call, pinned, static_sizes)
        try:
            trace = tracer.run()
        except TracekernError as error:
            if not static_sizes and any(text in error.message for text in _WANTS_PLAIN_SIZES):
                static_sizes = True
            elif len(pinned) < len(call.floats) and not isinstance(error, TooLargeError):
                pinned = set(range(len(call.floats)))  # something may accept only a real float
            elif error.__cause__ and not static_sizes:  # or a real int. If not, its error now shows the sizes
                static_sizes, pinned = True, set(unusual)
            else:
                raise
            if tracer.is_spent:
                raise TraceError(f"{error.message}\n{_CANNOT_RUN_AGAIN}", error.location) from error
            continue
        if not (guarded := trace.symbols.guarded_floats(passes.integers(trace.module))):
            return trace
        if tracer.is_spent:
            raise TraceError(_CANNOT_RUN_AGAIN)
        pinned |= guarded


class _Tracer:
    def __init__(self, call: Call, pinned: set[int], static_sizes: bool) -> None:
        self.call, self.pinned, self.symbols = call, pinned, Symbols(static_sizes)
        self.grad_enabled = torch.is_grad_enabled()
        settings = ambient()
        self.transformed = settings.transformed or settings.forward_mode
        self.forward_mode = settings.forward_mode
        self.layouts, self.ints = describe([resolved(x) for x in call.tensors])
        self.outputs: list[torch.Tensor] = []
        self.is_spent = False  # another run would not be of the same call

    def run(self) -> Trace:
        call, symbols = self.call, self.symbols
        with self._isolated():
            tensors = symbols.new_tensors(self.layouts, self.ints)
            floats = [symbols.new_float(i, x) for i, x in enumerate(call.floats) if i not in self.pinned]
            is_derived = getattr(call.fn, "is_derived", False) is True  # so it grows with the user's function
            self.recorder = Recorder(tensors, self.forward_mode, limited=not is_derived)
            with symbols.mode:
                module = passes.record(self._run_function, [*tensors, *floats])
            with disable_autocast():
                return self._finish(module)

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        try:
            with (
                disable_current_modes(),
                suspend_transforms(),
                torch.inference_mode(False),
                torch.set_grad_enabled(self.grad_enabled),
                enable_python_dispatcher(),
                set_forward_grad_enabled(True),
                torch.autograd.set_multithreading_enabled(False),  # a backward that is traced stays on this thread
                silence_fake_tensors(),
                python_floats(self.symbols.env),
                suspend_saved_tensor_hooks(),  # activation checkpointing counts the tensors that are saved
            ):
                yield
        except DataDependentOutputException as error:
            if any(frame.f_globals.get("__name__") == _VALIDATOR for frame, _ in walk_tb(error.__traceback__)):
                raise TraceError(
                    "a distribution checks its tensors' values, which a trace lacks: pass `validate_args=False`",
                    raised_at(error),
                ) from None
            raise value_dependence(raised_at(error)) from None
        except DynamicOutputShapeException as error:
            raise TraceError(
                f"the size of `{error.func.overloadpacket.__name__}`'s result depends on a tensor's values: keep the "
                "full size and mask with `torch.where`, or do this outside the function",
                raised_at(error),
            ) from None
        except Exception as error:
            raise explained(error)  # noqa: B904

    def _run_function(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        call, count, visible = self.call, len(self.call.tensors), self.call.signature.visible
        tensors, symbolic = iter(inputs[:visible]), iter(inputs[count:])
        floats = (x if i in self.pinned else next(symbolic) for i, x in enumerate(call.floats))
        walk = Walk(call.signature.uses, lambda leaf: next(floats if isinstance(leaf, float) else tensors))
        fn, args, kwargs = walk.call(call.fn, call.args, call.kwargs)
        fakes = {id(x): fake for x, fake in zip(call.tensors[visible:], inputs[visible:])}
        calls, scope = Calls(fakes, self.recorder), Scope(lambda: inputs[:count], self.symbols)
        as_ints = _sizes_as_ints(walk.type_testers.values())
        snapshot = Snapshot(walk, self._has_stand_in)
        try:
            with calls, evaluating(EVALUATOR, scope), self.recorder, self.symbols.shown_by_value(), as_ints:
                result = fn(*args, **kwargs)
        finally:
            store = snapshot.take_back_stand_ins()
            self.is_spent = snapshot.would_run_differently()
        check_op_count(self.recorder.ops)  # the function may have caught the refusal
        again = Walk(call.signature.uses)
        again.call(call.fn, call.args, call.kwargs)
        if store or self._has_stand_in(again.leaves):
            raise store or stored()
        self.results = Results(result, self.outputs, self.symbols)
        self.outputs = [calls.fake(x) for x in self.outputs]
        return self.outputs

    def _has_stand_in(self, tree: Any) -> bool:
        return any(isinstance(x, FakeTensor) and x.fake_mode is self.symbols.mode for x in pytree.tree_leaves(tree))

    def _finish(self, module: fx.GraphModule) -> Trace:
        call, symbols = self.call, self.symbols
        module.graph.eliminate_dead_code()
        constants = passes.lift_constants(module, symbols.mode)
        passes.stop_gradients(module)
        devices = passes.devices_used(module) or [x.device for x in self.layouts] or [torch.device("cpu")]
        device = devices[0]
        if passes.mutates(module) or len(devices) > 1:
            module = functionalize(module, symbols.mode, device)
            module.graph.eliminate_dead_code()
        passes.outline_combines(module)
        outline_bodies(module)

        # Unused arguments stay, so that the graph's inputs are the ones that its reader expects.
        arguments = [i for i in range(call.signature.arguments) if self.layouts[i].device == device]
        kept = []
        parameters = call.fn.__code__.co_varnames[: call.fn.__code__.co_argcount] if isfunction(call.fn) else ()
        names = {id(x): name for name, x in (*zip(parameters, call.args), *call.kwargs.items())}
        for position, node in enumerate(passes.placeholders(module)):
            if node.users or position in arguments:
                kept.append(position)
                node.meta["name"] = names.get(id(call.tensors[position])) if position in arguments else None
            else:
                module.graph.erase_node(node)
        module.recompile()
        count, first_float = len(call.tensors), len(call.tensors) + len(constants)
        differentiable = [(self.grad_enabled and x.requires_grad) for x in self.outputs]
        needs_gradients = any(differentiable) or self.transformed
        return Trace(
            name=name_of(call.fn),
            module=module,
            device=device,
            symbols=symbols,
            tensors=[i for i in kept if i < count],
            constants=[constants[i - count] for i in kept if count <= i < first_float],
            floats=[list(symbols.floats)[i - first_float] for i in kept if i >= first_float],
            pinned={i: repr(call.floats[i]) for i in self.pinned},
            results=self.results,
            output_devices=[x.device for x in self.outputs],
            differentiable=differentiable,
            hidden_gradient=self.recorder.hidden_gradient(self.outputs) if needs_gradients else None,
            traced_floats=call.floats,
            writes=self.recorder.writes,
            bounded=[each for each in self.recorder.bounded if each[0].free_symbols.isdisjoint(symbols.tile_sizes)],
        )


def _is_instance(value: Any, kinds: Any) -> bool:
    is_symbolic = isinstance(value, torch.SymInt | torch.SymBool)
    return isinstance(value, kinds) or (is_symbolic and isinstance(python_type(value)(), kinds))


@contextmanager
def _sizes_as_ints(scopes: Collection[dict[str, Any]]) -> Iterator[None]:
    """A symbolic size is not an `int`, so code that asks would take the wrong branch."""
    try:
        for scope in scopes:
            scope["isinstance"] = _is_instance
        yield
    finally:
        for scope in scopes:
            scope.pop("isinstance", None)
