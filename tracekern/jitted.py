"""`jit` and `make_graph`."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast, overload

import torch
from torch.compiler import is_dynamo_compiling

from tracekern import backends
from tracekern.autodiff.derived import Derived
from tracekern.context import ACTIVE, ON_SHARDS
from tracekern.dispatch import Cache, Target, checkpoints_for, on_shards, traced_backward
from tracekern.errors import ArgumentError, BackendError
from tracekern.graph import Graph
from tracekern.ref import oracle
from tracekern.schedule.planning import Planning, Schedules
from tracekern.torch_internals import hidden_from_dynamo
from tracekern.trace.tracer import name_of

_active, _on_shards = ACTIVE.get, ON_SHARDS.get


@functools.lru_cache(maxsize=1024)
def _shared_cache(code: Any) -> Cache:
    return Cache()


def cache_for(fn: Any) -> Cache:
    """Shared by all functions with one body, so that jitting a fresh lambda on every call compiles once."""
    if not callable(fn):
        raise ArgumentError(f"expected a function, not a {type(fn).__name__}; options go by keyword")
    return _shared_cache(getattr(fn, "__code__", None) or fn.__class__)


@functools.lru_cache(maxsize=256)
def _targets_for(planning: Planning, names: tuple[str, ...]) -> dict[str | None, Target]:
    return {name: Target(name, planning) for name in (None, *names)}


def check_kernel_names(fn: Any, schedule: Schedules | None) -> None:
    """Which kernels there are depends on the call, so this refuses only the names that none can have."""
    if isinstance(schedule, Mapping):
        name, suffixes = name_of(fn), "|".join(kind.suffix for kind in Derived.__subclasses__())
        for kernel in schedule:
            if not re.fullmatch(rf"{name}({suffixes})*(_[1-9]\d*)?", kernel):
                raise ArgumentError(
                    f"schedule names {kernel!r}, but this function's kernels have names such as {name!r}, "
                    f"'{name}_2' and '{name}_backward': `.lower(...).schedules` lists those of a call"
                )


@hidden_from_dynamo
def _in_graph(fn: Any, name: str | None, schedule: Any, autotune: bool, /, *args: Any, **kwargs: Any) -> Any:
    """A call inside `torch.compile`. A function that was jitted there can outlast the graph."""
    if not is_dynamo_compiling():
        return jit(fn, backend=name, schedule=schedule, autotune=autotune)(*args, **kwargs)
    from tracekern.embed.compiling import call_in_graph  # slow to import

    backend = kwargs.pop("backend", None) or name
    return call_in_graph(fn, args, kwargs, backend, schedule, autotune)


class Jitted:
    """A compiled function. Calls take `backend=` beside the function's own arguments."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self, fn: Callable[..., Any], backend: str | None, schedule: Schedules | None, autotune: bool = False
    ) -> None:
        if backend is not None:
            backends.check_name(backend)
        self._cache = cache_for(fn)
        functools.update_wrapper(self, fn, updated=())
        self.backend, self.planning = backend, Planning(schedule, autotune)
        self._targets = _targets_for(self.planning, backends.NAMES)

    @hidden_from_dynamo
    def __call__(self, /, *args: Any, backend: str | None = None, **kwargs: Any) -> Any:
        fn = self.__wrapped__
        if backend is None:
            backend = self.backend
        elif backend not in backends.NAMES:
            backends.check_name(backend)
        if is_dynamo_compiling():
            return _in_graph(fn, backend, self.planning.schedule, self.planning.autotune, *args, **kwargs)
        if _active() is not None:
            return fn(*args, **kwargs)
        if (inner_call := _on_shards()) is not None:
            return inner_call(fn, args, kwargs)
        if backend == "ref":
            return on_shards(fn, args, kwargs, self._targets[backend], lambda *_: oracle.run(fn, args, kwargs))
        return self._cache.call(fn, args, kwargs, self._targets[backend])

    def lower(self, /, *args: Any, backend: str | None = None, **kwargs: Any) -> Any:
        """The kernels that a GPU backend would run for these arguments, which may be CPU or meta tensors."""
        found, traced = self._kernel_backend(backend), self._cache.traced(self.__wrapped__, args, kwargs)
        planning = replace(self.planning, saves=checkpoints_for(traced, found, self.planning))
        return found.lower(*traced.backend_arguments(), planning)

    def lower_backward(self, /, *args: Any, backend: str | None = None, **kwargs: Any) -> Any:
        """As `lower`, for the gradients of the inputs that require one, given a cotangent of every result."""
        found = self._kernel_backend(backend)
        with torch.enable_grad():
            traced = self._cache.traced(self.__wrapped__, args, kwargs)
        planning = replace(self.planning, resumes=checkpoints_for(traced, found, self.planning))
        return found.lower(*traced_backward(traced).backend_arguments(), planning)

    def _kernel_backend(self, backend: str | None) -> Any:
        name = backend or self.backend or "triton"
        if name == "ref" or not hasattr(backends.get(name), "lower"):
            raise BackendError(f"the {name!r} backend runs PyTorch's ops and has no kernels to lower: name a GPU one")
        return backends.get(name)

    def __set_name__(self, owner: type, name: str) -> None:
        method = object.__new__(_Unbound)
        vars(method).update(vars(self))
        setattr(owner, name, method)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__, self.backend, self.planning.schedule, self.planning.autotune)

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r}, backend={self.backend!r})"


class _Unbound(Jitted):
    """A method. Other jitted functions lack `__get__`, which torch.compile 2.11 trips over in an attribute."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return functools.partial(cast(Any, self), instance) if is_dynamo_compiling() else _Method(self, instance)


def _takes_self(fn: Any) -> bool:
    """A method may be jitted after its class was made, as in `Model.forward = jit(Model.forward)`."""
    if not inspect.isfunction(fn):
        return False
    *_, owner, _ = "<locals>", *fn.__qualname__.split(".")
    return owner != "<locals>" or fn.__code__.co_varnames[:1] in (("self",), ("cls",))


class _Method(functools.partial[Any]):
    func: Jitted

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func.lower(*self.args, *args, **kwargs)

    def lower_backward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func.lower_backward(*self.args, *args, **kwargs)


@overload
def jit(
    fn: Callable[..., Any], *, backend: str | None = None, schedule: Schedules | None = None, autotune: bool = False
) -> Jitted: ...
@overload
def jit(
    *, backend: str | None = None, schedule: Schedules | None = None, autotune: bool = False
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    fn: Any = None, *, backend: str | None = None, schedule: Schedules | None = None, autotune: bool = False
) -> Any:
    """Compiles a pure function of tensors. Without `fn`, returns a decorator.

    backend:  "triton", "cute", "eager" or "ref". By default CUDA tensors get "triton", and others "eager".
    schedule: overrides for the plans of its kernels: one for all, or a dict by their names.
    autotune: time other plans on the first call, and keep the fastest.
    """
    if fn is None:
        return functools.partial(jit, backend=backend, schedule=schedule, autotune=autotune)
    if is_dynamo_compiling():
        return functools.partial(_in_graph, fn, backend, schedule, autotune)
    jitted = (_Unbound if _takes_self(fn) else Jitted)(fn, backend, schedule, autotune)
    check_kernel_names(fn, schedule)
    return jitted


def make_graph(fn: Callable[..., Any]) -> Callable[..., Graph]:
    """A function that takes `fn`'s arguments and returns its graph."""
    cache = cache_for(fn)
    return lambda *args, **kwargs: cache.traced(fn, args, kwargs).trace.graph
