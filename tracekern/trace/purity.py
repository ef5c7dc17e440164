"""Finds what a traced function has done to the values that its call reaches."""

import gc
from collections.abc import Callable, Mapping
from types import CellType
from typing import Any

from tracekern.errors import TraceError
from tracekern.trace.walk import Walk


class Snapshot:
    """Taken after `walk` and before the function runs. `has_stand_in` tells the trace's tensors from others."""

    def __init__(self, walk: Walk, has_stand_in: Callable[[Any], bool]) -> None:
        self._walk, self._has_stand_in = walk, has_stand_in
        self._holders = [(holder, keys, _entries(holder)) for holder, keys in walk.holders]

    def take_back_stand_ins(self) -> TraceError | None:
        """The error for a store, if there was one: a later call would not repeat it."""
        leaked = [self._clean(holder, before) for holder, _, before in self._holders]
        # A cache refers to its keys and results.
        caches = [function for function in self._walk.memoized if self._has_stand_in(gc.get_referents(function))]
        for function in caches:
            function.cache_clear()
        if caches:
            return TraceError(
                f"`{getattr(caches[0], '__name__', 'a function')}` keeps a tensor in its cache, which outlives the "
                "call: call it outside and pass the result, or call its `__wrapped__`"
            )
        if any(leaked) or any(_contents(now) != _contents(before) for now, before in self._walk.copies):
            return stored()
        return None

    def _clean(self, holder: Any, before: dict[Any, Any]) -> bool:
        leaks = [key for key, x in _entries(holder).items() if x is not before.get(key) and self._has_stand_in(x)]
        for key in reversed(leaks) if isinstance(holder, list | dict) else ():
            if key in before:
                holder[key] = before[key]
            else:
                del holder[key]
        return bool(leaks)

    def would_run_differently(self) -> bool:
        """Whether a value that the function may read is gone or replaced, or a hook has been added.

        Any other new entry, and one that fills a None, is taken for a log or a cache.
        """
        for holder, keys, before in self._holders:
            now, read = _entries(holder), before if keys is None else keys
            if any(before[key] is not None and now.get(key) is not before[key] for key in read):
                return True
            if keys is None and any(callable(x) for key, x in now.items() if key not in before):
                return True
        return False


def stored() -> TraceError:
    return TraceError(
        "the function assigns to a variable, attribute or item that outlives the call: "
        "return the new value, and store it outside"
    )


def _entries(holder: Any) -> dict[Any, Any]:
    return dict(holder) if isinstance(holder, Mapping) else dict(enumerate(holder))


def _contents(holder: Any) -> list[Any]:
    if isinstance(holder, CellType):
        return [id(holder.cell_contents)]
    if isinstance(holder, dict):  # a warning notes in the globals that it has been shown
        return [(key, id(value)) for key, value in holder.items() if key != "__warningregistry__"]
    return list(map(id, holder))
