"""The caches between a call and a backend: its signature, then its trace, then a runner for its exact metadata."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from tracekern import backends
from tracekern.autodiff.calls import Recorded, bits, transformed
from tracekern.autodiff.checkpoints import worth_keeping
from tracekern.autodiff.derived import Backward, Derived, addresses_memory, obstacle
from tracekern.autodiff.saving import blanks_for, unread_inputs
from tracekern.context import LOCK
from tracekern.errors import ArgumentError, BackendError, TraceError, TracekernError, UnsupportedError
from tracekern.fuse.checkpoints import Kept
from tracekern.schedule.planning import Planning
from tracekern.tensors import resolved
from tracekern.torch_internals import disable_autocast, is_faking
from tracekern.trace import Trace
from tracekern.trace.signature import Ambient, Reading, Signature, check_tensor, has_tangent, make_signature, reached
from tracekern.trace.symbols import describe
from tracekern.trace.tracer import Call, make_trace

MAX_SIGNATURES = 128  # of one function
MAX_TRACES = 256  # of one signature
MAX_TRACES_PER_LAYOUT = 64
MAX_RUNNERS = 4096  # of one signature

type Run = Callable[[Sequence[torch.Tensor], Sequence[float]], Any]


class Target:
    """Where and how a call is compiled."""

    def __init__(self, backend: str | None, planning: Planning) -> None:
        self.backend, self.planning = backend, planning
        self.key = f"{backend} {planning!r}"  # a string keeps its hash


def on_shards(fn: Any, args: Any, kwargs: Any, target: Target, otherwise: Callable[..., Any]) -> Any:
    """Makes a call that reaches a DTensor, and leaves any other to `otherwise`."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        from tracekern import sharded  # slow to import

        if sharded.reaches_dtensor(fn, args, kwargs):
            return sharded.run(fn, args, kwargs, target.backend, target.planning)
    return otherwise(fn, args, kwargs, target)


def _store(table: dict[Any, Any], key: Hashable, value: Any, limit: int) -> None:
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]


@dataclass(eq=False)
class Entry:
    """What is known about the calls that have one signature."""

    signature: Signature
    traces: dict[Hashable, list[Trace]] = field(default_factory=dict)
    runs: dict[Hashable, Run] = field(default_factory=dict)
    # Where a trace depends on the values of floats, `runs` has a longer key, and this says which floats are in it.
    pinned: dict[Hashable, tuple[int, ...]] = field(default_factory=dict)

    def full_key(self, key: Hashable, floats: Sequence[float]) -> Hashable:
        positions = self.pinned.get(key)
        return key if positions is None else (key, *((i, repr(floats[i])) for i in positions))


@dataclass(frozen=True)
class Traced:
    """A call, with the trace that serves it."""

    call: Call
    entry: Entry
    key: tuple[Any, ...]
    ints: Sequence[int]
    trace: Trace

    def inputs(self) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]] | None:
        """What turns the tensors of a call like this one into the trace's inputs, if they differ."""
        trace, tensors = self.trace, self.call.tensors
        positions, device = trace.tensors, trace.device
        with torch.inference_mode(False):
            constants = [x.to(device) for x in trace.constants]
        if any(x.device != device or x.is_neg() or x.is_conj() for x in map(tensors.__getitem__, positions)):
            return lambda tensors: [resolved(tensors[i]).to(device) for i in positions] + constants
        if constants or len(positions) < len(tensors):
            return lambda tensors: [tensors[i] for i in positions] + constants
        return None

    def backend_arguments(self) -> tuple[Trace, Any, Sequence[torch.Tensor]]:
        return self.trace, self.trace.sizes(self.ints), (self.inputs() or list)(self.call.tensors)


class Cache:
    """Everything compiled for one function's code. It holds none of a call's tensors or functions."""

    def __init__(self) -> None:
        self.entries: tuple[Entry, ...] = ()  # the last to miss comes first; replaced whole, for other threads' sake

    def _read(self, fn: Any, args: Any, kwargs: Any, options: Hashable) -> tuple[Entry, Reading]:
        for entry in self.entries:
            if reading := entry.signature.read(fn, args, kwargs, options):
                break
        else:
            entry = Entry(make_signature(fn, args, kwargs))
            if not (reading := entry.signature.read(fn, args, kwargs, options)):
                raise ArgumentError("an argument or captured value cannot be read: is it a tensor without storage?")
        self.entries = (entry, *(other for other in self.entries if other is not entry))[:MAX_SIGNATURES]
        return entry, reading

    def traced(
        self, fn: Any, args: Any, kwargs: Any, options: Hashable = None, needs_graph: Callable[[Trace], bool] = bool
    ) -> Traced:
        """Finds or makes the call's trace, and builds its graph if `needs_graph(trace)`."""

        def serves(trace: Trace) -> bool:
            if trace.admits(ints, floats) and needs_graph(trace):
                _ = trace.graph  # which can add guards, for the sizes that were traced
            return trace.admits(ints, floats)

        with LOCK:
            entry, (key, tensors, floats) = self._read(fn, args, kwargs, options)
            call = Call(fn, args, kwargs, entry.signature, tensors, floats)
            layouts, ints = describe([resolved(x) for x in tensors])
            shared = key[: entry.signature.statics], layouts
            traces = entry.traces.get(shared, [])
            if (trace := next(filter(serves, traces), None)) is None:
                if len(reached(fn, args, kwargs).lines) > entry.signature.steps:  # a missing attribute has been added
                    self.entries = self.entries[1:]
                    return self.traced(fn, args, kwargs, options, needs_graph)
                trace = make_trace(call)
                _store(entry.traces, shared, [*traces, trace][-MAX_TRACES_PER_LAYOUT:], MAX_TRACES)
                serves(trace)
            trace.check_writes(ints)
            return Traced(call, entry, key, ints, trace)

    def call(self, fn: Any, args: Any, kwargs: Any, target: Target) -> Any:
        for entry in self.entries:
            if reading := entry.signature.read(fn, args, kwargs, target.key):
                key, tensors, floats = reading
                if run := entry.runs.get(key) or entry.runs.get(entry.full_key(key, floats)):
                    return run(tensors, floats)
                break
        return on_shards(fn, args, kwargs, target, self._miss)

    def traced_for(self, fn: Any, args: Any, kwargs: Any, target: Target) -> tuple[Traced, backends.Backend]:
        """The call's trace, and the backend that will run it."""

        def backend_for(trace: Trace) -> backends.Backend:
            backend = backends.get(target.backend or ("triton" if trace.device.type == "cuda" else "eager"))
            if reason := backend.why_not(trace.device):
                raise BackendError(f"the {backend.name!r} backend cannot run on {trace.device}: {reason}")
            return backend

        traced = self.traced(fn, args, kwargs, target.key, lambda trace: hasattr(backend_for(trace), "lower"))
        return traced, backend_for(traced.trace)

    def _miss(self, fn: Any, args: Any, kwargs: Any, target: Target) -> Any:
        """Makes the call, and leaves a runner for the next one like it."""
        if is_faking():
            from tracekern.embed.calls import call_on_fakes  # which imports this module

            return call_on_fakes(self, fn, args, kwargs, target)
        with LOCK:
            traced, backend = self.traced_for(fn, args, kwargs, target)
            entry, key, call = traced.entry, traced.key, traced.call
            for tensor in call.tensors:
                check_tensor(tensor)
            run = (_resuming if target.planning.resumes else _run_for)(traced, backend, target)
            if traced.trace.pinned:
                _store(entry.pinned, key, tuple({*entry.pinned.get(key, ()), *traced.trace.pinned}), MAX_RUNNERS)
            _store(entry.runs, entry.full_key(key, call.floats), run, MAX_RUNNERS)
        return run(call.tensors, call.floats)


def _derived(trace: Trace, kind: type[Derived]) -> tuple[Cache, Derived]:
    return trace.derived.get(kind) or trace.derived.setdefault(kind, (Cache(), kind(trace)))


def _compiled(trace: Trace, target: Target, in_pytorch: bool, kind: type[Derived]) -> Callable[..., Any]:
    """A few ops have gradients that depend on values. Only where the trace runs `in_pytorch` can they be taken."""
    cache, fn = _derived(trace, kind)

    def call(*args: Any) -> Any:
        if not (in_pytorch and fn.is_untraceable):
            try:
                return cache.call(fn, args, {}, target)
            except TraceError as error:
                if not in_pytorch:
                    remedy = f"`{fn.__name__}` cannot be traced, so use backend='eager' outside torch.compile"
                    raise UnsupportedError(f"{remedy}: {error.message}") from error
                fn.is_untraceable = True
        return fn.in_pytorch(*args)

    return call


def under_autograd(
    traced: Traced, backend: backends.Backend, target: Target, opaque: bool = False
) -> Callable[[Callable[[], backends.Runner]], backends.Runner]:
    """Puts a runner, which it makes only if needed, under whatever autograd and torch.func need for this call.

    An `opaque` runner is an op in a graph of torch's, and the call has only stand-ins for its tensors.
    """
    trace, settings = traced.trace, traced.key[0]
    tensors = [traced.call.tensors[i] for i in trace.tensors]
    forward_mode = isinstance(settings, Ambient) and settings.forward_mode
    is_transformed = (isinstance(settings, Ambient) and settings.transformed) or (
        forward_mode and (opaque or any(map(has_tangent, tensors)))
    )
    if not (is_transformed or any(trace.differentiable)):
        return operator.call
    is_seen_by_autograd = backend.differentiable and not opaque
    _check_gradients(trace, is_seen_by_autograd)
    if is_seen_by_autograd and (forward_mode or obstacle(trace) or addresses_memory(trace)):
        return operator.call
    compiled, needed = partial(_compiled, trace, target, is_seen_by_autograd), bits([x.requires_grad for x in tensors])
    if is_transformed:
        return lambda bind: partial(transformed, compiled)
    if opaque or not (kept := checkpoints_for(traced, backend, target.planning)):
        return lambda bind: Recorded(trace, compiled, bind(), needed)
    runner = backend.bind(*traced.backend_arguments(), replace(target.planning, saves=kept))
    resuming = _compiled(trace, Target(target.backend, replace(target.planning, resumes=kept)), False, Backward)
    return lambda bind: Recorded(trace, compiled, runner, needed, resuming)


def checkpoints_for(traced: Traced, backend: Any, planning: Planning) -> tuple[Kept, ...]:
    """What a call's kernels save for their backward."""

    def backward() -> Any:
        try:
            return backend.planned(*traced_backward(traced).backend_arguments(), planning)
        except TracekernError:  # for the backward to raise, if it is ever run
            return None

    if not (hasattr(backend, "planned") and any(traced.trace.differentiable)):
        return ()
    arguments = traced.backend_arguments()
    return worth_keeping(backend.planned(*arguments, planning), backward, arguments[2])


def _run_for(traced: Traced, backend: backends.Backend, target: Target) -> Run:
    tracked = under_autograd(traced, backend, target)
    return _with_results(traced, tracked(lambda: backend.bind(*traced.backend_arguments(), target.planning)))


def _resuming(traced: Traced, backend: backends.Backend, target: Target) -> Run:
    """A backward's run that returns a function of the checkpoints. Under a transform, that ignores them."""
    planning = target.planning
    plain = Target(target.backend, replace(planning, resumes=()))
    if under_autograd(traced, backend, plain) is not operator.call:
        run = _run_for(traced, backend, plain)
        return lambda tensors, floats: lambda checkpoints: run(tensors, floats)
    run = _with_results(traced, backend.bind(*traced.backend_arguments(), planning), len(planning.resumes))
    return lambda tensors, floats: lambda checkpoints: run([*tensors, *checkpoints], floats)


def _check_gradients(trace: Trace, is_seen_by_autograd: bool = False) -> None:
    if trace.hidden_gradient is not None:
        raise UnsupportedError(
            "a trace would lose this line's own rule for gradients (an autograd.Function, a hook, `detach_`, a write "
            "that autograd does not see, or a forward-mode value under no_grad): "
            "move it out of the function, or use backend='ref'",
            trace.hidden_gradient,
        )
    if not is_seen_by_autograd and (node := obstacle(trace)):
        raise UnsupportedError(
            f"`{node.target.overloadpacket.__name__}` has gradients and vmap only on backend='eager', outside "
            "torch.compile: use that, or call it under torch.no_grad()",
            node.meta.get("location"),
        )


def traced_backward(traced: Traced) -> Traced:
    """The backward of a call, for a contiguous cotangent of each result that requires a gradient."""
    trace, _, tensors = traced.backend_arguments()
    if not any(trace.differentiable):
        raise ArgumentError("no result requires a gradient: call `requires_grad_()` on the inputs that should get one")
    _check_gradients(trace)
    cotangents = tuple(
        x if needed else None for x, needed in zip(trace.empty_outputs(traced.ints), trace.differentiable)
    )
    floats, needed = [traced.call.floats[i] for i in trace.floats], bits([x.requires_grad for x in tensors])
    blanks, (cache, fn) = blanks_for(tensors, unread_inputs(trace, needed)), _derived(trace, Backward)
    saved = tuple(blanks.get(position, x) for position, x in enumerate(tensors))
    with torch.no_grad(), disable_autocast():
        return cache.traced(fn, (saved, floats, needed, *cotangents), {})


def _with_results(traced: Traced, runner: backends.Runner, extra: int = 0) -> Run:
    """`runner`, from a call's leaves and `extra` further tensors to the function's result."""
    trace, ints, inputs = traced.trace, traced.ints, traced.inputs()
    results = trace.results
    devices = trace.output_devices if any(device != trace.device for device in trace.output_devices) else None
    takes_all = inputs is None and len(trace.floats) == len(traced.call.floats)
    if results.is_one_tensor and takes_all and devices is None and not trace.bounded:
        # The default keeps the trace, which owns its folds, alive for as long as its runner.
        return lambda tensors, floats, trace=trace: runner(tensors, floats)[0]  # type: ignore[misc]

    def run(tensors: Sequence[torch.Tensor], floats: Sequence[float]) -> Any:
        if trace.bounded:
            trace.check_floats(ints, floats)
        tensors = [*inputs(tensors), *tensors[len(tensors) - extra :]] if inputs else tensors
        outputs = runner(tensors, [floats[i] for i in trace.floats] if floats else floats)
        if devices:
            outputs = [x.to(device) for x, device in zip(outputs, devices)]
        return results.build(outputs, results.numbers(ints, floats) if results.numbers else ())

    return run
