"""Walks everything that a call can reach by name: its arguments, closures, globals, attributes and items.

One walk does two jobs. It writes straight-line code that reads the same places again, and it makes copies of the
containers and functions on the way to each tensor and float, with a stand-in in its place.

Some places cannot be copied, such as a class's attributes. A float there is static, and a tensor there is `hidden`:
tracing recognises it by identity.
"""

import copy
import enum
import sys
import weakref
from argparse import Namespace
from array import array
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, MappingView, Sequence
from contextvars import ContextVar, copy_context
from functools import partial
from operator import attrgetter, methodcaller
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch

from tracekern.errors import TraceError
from tracekern.torch_internals import MODULE_HOOKS, MODULE_MEMBERS
from tracekern.trace.origins import (
    is_opaque_iterator,
    is_operator,
    is_read_by_libraries,
    is_users_class,
    is_users_code,
    is_users_module,
    is_written_in_python,
)
from tracekern.trace.uses import Uses, code_uses

MAX_VALUES = 100_000
_MAX_RUN_TIME_ITEMS = 32  # a longer list of numbers is one static value
_SCALARS = frozenset((bool, int, float, str, type(None)))
_VALUES = (int, str, bytes, range, frozenset, torch.Size, torch.dtype, torch.device, type(None), enum.Enum)
if sys.version_info >= (3, 15):
    from builtins import frozendict
    from types import LazyImportType

    _READ_ONLY_MAPPINGS, _LAZY_IMPORTS = (MappingProxyType, frozendict), (LazyImportType,)
else:
    _READ_ONLY_MAPPINGS, _LAZY_IMPORTS = (MappingProxyType,), ()
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training", *MODULE_HOOKS}
_NEVER_CALLED = ("__init__", "__repr__", "__post_init__", "__init_subclass__", "__setstate__", "__annotate_func__")


def _plain_numbers(values: Sequence[Any]) -> Hashable:
    types = tuple(map(type, values))
    if not _SCALARS.issuperset(types):
        raise TypeError
    return types, tuple(values)


def _aliases(*values: Any) -> tuple[int, ...]:
    first: dict[int, int] = {}
    return tuple(first.setdefault(id(x), position) for position, x in enumerate(values))


class _Unread(Iterator[Any]):
    """Stands in for an iterator. No key can say what it holds, and a second run would find it empty."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def __next__(self) -> Any:
        raise TraceError(f"the function reads from a `{self.kind}` iterator that was made outside it: pass a list")


class Walk:
    """`stand_in(leaf)` gives what the copies hold in place of each tensor and float, in order."""

    def __init__(self, uses: Uses, stand_in: Callable[[Any], Any] = lambda leaf: leaf) -> None:
        self.uses, self.stand_in = uses, stand_in
        self.lines: list[str] = []
        # Names and keys never enter the source.
        self.constants: dict[str, Any] = {"plain_numbers": _plain_numbers, "aliases": _aliases}
        self.statics: list[str] = []  # each of these lists holds expressions
        self.tensors: list[str] = []
        self.hidden: list[str] = []
        self.floats: list[str] = []
        self.arguments = 0  # how many of `tensors` are arguments
        self.leaves: list[torch.Tensor] = []
        self.copies: list[tuple[Any, Any]] = []  # each mutable copy, and a snapshot of it
        self.holders: list[tuple[Any, list[Any] | None]] = []  # each original, and the keys read of it (None: all)
        self.namespaces = 0  # objects that `==` compares by all their attributes
        self.memoized: list[Any] = []  # functions under `functools.lru_cache`
        self.type_testers: dict[int, dict[str, Any]] = {}  # the globals of each function that calls `isinstance`
        self._replaced: list[str] = []
        self._replacements: dict[Hashable, tuple[Any, Any]] = {}
        self._seen: dict[Hashable, tuple[str, Any]] = {}
        self._open: set[int] = set()
        self._iterators = 0

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
        self._require(f"len(args) == {len(args)}")
        self._require(f"list(kwargs) == {self._constant(list(kwargs))}" if kwargs else "not kwargs")
        args = tuple(self._visit(x, f"args[{i}]", True) for i, x in enumerate(args))
        kwargs = {key: self._visit(x, f"kwargs[{self._constant(key)}]", True) for key, x in kwargs.items()}
        self.arguments = len(self.tensors)
        fn = self._visit(fn, "fn", True)
        if len(self._replaced) > 1:
            self.statics.append(f"aliases({', '.join(self._replaced)})")
        return fn, args, kwargs

    def _constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def _require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return None")

    def _require_same(self, value: Any, name: str, *, weakly: bool = False) -> None:
        weakly = weakly and type(value).__weakrefoffset__ != 0
        known = f"{self._constant(weakref.ref(value))}()" if weakly else self._constant(value)
        self._require(f"{name} is {known}")

    def _bind(self, expression: str) -> str:
        if len(self.lines) > 2 * MAX_VALUES:
            raise TraceError(f"the call reaches more than {MAX_VALUES} values by name: pass only what it needs")
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def _visit(self, value: Any, expression: str, copyable: bool, items: frozenset[Hashable] | None = None) -> Any:
        """`value`, or a copy with stand-ins. `items` are the only ones read, if it is a plain container."""
        name = self._bind(expression)
        if isinstance(value, (torch.Tensor, float, complex, np.generic, np.ndarray, *_VALUES)):
            self._require_same(type(value), f"type({name})")
            if type(value) not in _SCALARS and not isinstance(value, torch.Tensor):
                self._class(type(value), constructed=False)  # such as an Enum with methods
            return self._leaf(value, name, copyable)
        if copyable and is_opaque_iterator(value):
            self._require_same(type(value), f"type({name})")
            self._iterators += 1
            return _Unread(type(value).__name__)
        copyable = copyable and id(value) not in self._open  # a copy cannot hold itself
        key = (id(value), copyable, items)
        if key in self._seen:
            self._require(f"{name} is {self._seen[key][0]}")
            return value
        self._seen[key] = name, value
        count = len(self.tensors) + len(self.floats) + self._iterators
        if copyable:
            self._open.add(id(value))
        result = self._node(value, name, copyable, items)
        if copyable:
            self._open.remove(id(value))
        if len(self.tensors) + len(self.floats) + self._iterators > count:
            del self._seen[key]  # the order of the stand-ins must not depend on what is shared
            return self._shared(value, name, result, items)
        return result

    def _shared(self, value: Any, name: str, replacement: Any, items: Hashable = None) -> Any:
        """Where code can tell, a value that is reached twice has one replacement, and the key says which are."""
        if not self.uses.compares_identity or isinstance(value, MethodType):
            return replacement
        self._replaced.append(name)
        return self._replacements.setdefault((id(value), items), (value, replacement))[1]

    def _leaf(self, value: Any, name: str, copyable: bool) -> Any:
        if isinstance(value, torch.Tensor):
            self.leaves.append(value)
            (self.tensors if copyable else self.hidden).append(name)
            attributes = self._tensor_attributes(value, name)
            if not copyable:
                return value
            vars(stand_in := self.stand_in(value)).update(attributes)
            return self._shared(value, name, stand_in)
        if isinstance(value, float) and copyable and not self.uses.tests_for_floats:
            self.floats.append(name if type(value) is float else f"float({name})")
            return self.stand_in(value)
        if isinstance(value, np.generic | np.ndarray):
            self.statics.append(f"({name}.dtype, {name}.shape, {name}.tobytes())")
        else:  # a repr tells -0.0 from 0.0, and finds a NaN equal to itself
            self.statics.append(f"repr({name})" if isinstance(value, float | complex) else name)
        return value

    def _tensor_attributes(self, tensor: torch.Tensor, name: str) -> dict[str, Any]:
        """Those that the user has set, and that code may read."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return {}
        self._require_no_new_names(tensor, name)
        keys = [key for key in vars(tensor) if self.uses.mentions(key)]
        self._entries(vars(tensor), f"{name}.__dict__", keys, False)
        return {key: vars(tensor)[key] for key in keys}

    def _require_no_new_names(self, value: Any, name: str, inherited: Iterable[str] = ()) -> None:
        """Those that would hide an inherited attribute, or that code asks for in case they are there."""
        asks = self.uses.mentions("getattr") or self.uses.mentions("hasattr")
        if missing := {*inherited, *(self.uses.strings if asks else ())}.difference(vars(value)):
            self._require(f"{name}.__dict__.keys().isdisjoint({self._constant(missing)})")

    def _node(self, value: Any, name: str, copyable: bool, items: frozenset[Hashable] | None) -> Any:
        if isinstance(value, ModuleType | type):
            self._require_same(value, name)
            return self._namespace(value, name, copyable)
        self._require_same(type(value), f"type({name})")
        if isinstance(value, FunctionType):
            return self._function(value, name, copyable)
        if isinstance(value, MethodType):
            parts = self._fields(value, name, ("__func__", "__self__"), copyable)
            return value if parts is None else MethodType(*parts)
        if isinstance(value, partial):
            parts = self._fields(value, name, ("func", "args", "keywords"), copyable)
            return value if parts is None else type(value)(parts[0], *parts[1], **parts[2])
        if isinstance(value, BuiltinMethodType) and not isinstance(value.__self__, ModuleType | None):
            self._fields(value, name, ("__name__", "__self__"), False)
        elif isinstance(value, property):
            self._fields(value, name, ("fget",), False)
        elif isinstance(value, staticmethod | classmethod):
            self._fields(value, name, ("__func__",), False)
        elif isinstance(value, slice):
            self._fields(value, name, ("start", "stop", "step"), False)
        elif isinstance(value, set | deque | MappingView | bytearray | array):
            self.holders += [(value, None)] if isinstance(value, set | deque) else []
            self._visit(list(value), f"list({name})", False)  # type: ignore[arg-type]
        elif isinstance(value, _READ_ONLY_MAPPINGS):
            self._visit(dict(value), f"dict({name})", False)
        elif isinstance(value, weakref.ref):
            is_tensor = isinstance(target := value(), torch.Tensor)
            self.uses.compares_identity |= is_tensor  # as `nn.LSTM` does, to see if a weight has been replaced
            if (new := self._visit(target, f"{name}()", copyable and is_tensor)) is not target:
                return weakref.ref(new)
        elif isinstance(value, ContextVar):
            self._require_same(value, name)
            self._visit(copy_context().get(value), f"{self._constant(copy_context)}().get({name})", False)
        elif type(value) in (tuple, list, dict):
            return self._container(value, name, copyable, items)
        else:
            return self._object(value, name, copyable)
        if is_users_class(type(value)):
            self._additions(value, name)
        return value

    def _fields(self, value: Any, name: str, fields: Iterable[str], copyable: bool) -> list[Any] | None:
        """The visited fields, or None if none has changed."""
        old = {field: getattr(value, field) for field in fields}
        new = [self._visit(x, f"{name}.{field}", copyable) for field, x in old.items()]
        return None if all(a is b for a, b in zip(new, old.values())) else new

    def _entries(
        self, table: Any, name: str, keys: Iterable[Any], copyable: bool, named: bool = False
    ) -> dict[Any, Any]:
        """The entries that have changed. `named` says that code reaches them only by these names."""
        changed = {}
        for key in keys:
            if type(table[key]) in _LAZY_IMPORTS:
                try:
                    table[key] = table[key].resolve()
                except Exception:  # the function raises it, if it gets that far
                    self._require_same(type(table[key]), f"type({name}[{self._constant(key)}])")
                    continue
            items = self.uses.items.get(key) if named else None
            new = self._visit(table[key], f"{name}[{self._constant(key)}]", copyable, items)
            if new is not table[key]:
                changed[key] = new
        return changed

    def _watched(self, duplicate: Any) -> Any:
        self.copies.append((duplicate, copy.copy(duplicate)))
        return duplicate

    def _container(self, value: Any, name: str, copyable: bool, items: frozenset[Hashable] | None = None) -> Any:
        present: Any = value if isinstance(value, dict) else range(-len(value), len(value))
        keys: Iterable[Any]
        new_keys = {}
        self.holders.append((value, list(items) if items and isinstance(value, dict) and items <= set(value) else None))
        if items is not None and all(item in present for item in items):
            keys = sorted(items, key=repr)
        elif isinstance(value, dict):
            keys = list(value)
            self._require(f"list({name}) == {self._constant(keys)}" if value else f"not {name}")
            new_keys = self._object_keys(keys, copyable)
        elif len(value) > _MAX_RUN_TIME_ITEMS and _SCALARS.issuperset(map(type, value)):
            self.statics.append(f"plain_numbers({name})")
            return value
        else:
            keys = range(len(value))
            self._require(f"len({name}) == {len(value)}")
        if not ((changed := self._entries(value, name, keys, copyable)) or new_keys):
            return value
        duplicate: Any = list(value) if isinstance(value, tuple) else copy.copy(value)
        for key, new in changed.items():
            duplicate[key] = new
        for key in keys if new_keys else ():  # all of them, to keep their order
            duplicate[new_keys.get(key, key)] = duplicate.pop(key)
        if isinstance(value, tuple):
            return getattr(type(value), "_make", type(value))(duplicate)
        return self._watched(duplicate)

    def _object_keys(self, keys: Iterable[Any], copyable: bool) -> dict[Any, Any]:
        """The replacements of a dict's keys that are found by identity, as in an optimizer's state."""
        objects = [key for key in keys if isinstance(key, torch.Tensor) or type(key).__eq__ is object.__eq__]
        objects = [key for key in objects if not isinstance(key, (*_VALUES, type))]
        self.uses.compares_identity |= bool(objects)
        return {key: new for key in objects if (new := self._visit(key, self._constant(key), copyable)) is not key}

    def _function(self, function: FunctionType, name: str, copyable: bool) -> FunctionType:
        code, scope = function.__code__, function.__globals__
        self._require_same(code, f"{name}.__code__")
        users = is_users_code(code.co_filename)  # of a library's function, only the closure can hold what is the user's
        cells = list(function.__closure__ or ())
        for position, (variable, cell) in enumerate(zip(code.co_freevars, cells)):
            if variable != "__class__" and _is_filled(cell):
                items = self.uses.items.get(variable) if users else None
                new = self._visit(cell.cell_contents, f"{name}.__closure__[{position}].cell_contents", copyable, items)
                if new is not cell.cell_contents:
                    cells[position] = CellType(new)
                    self.copies.append((cells[position], CellType(new)))
        defaults, new_globals = None, {}
        if users:
            self.uses.add(code)
            # `def f(x)` can gain a default, but that changes no call that already worked.
            if function.__defaults__ or function.__kwdefaults__:
                defaults = self._fields(function, name, ("__defaults__", "__kwdefaults__"), copyable)
            new_globals = self._globals(function, name, copyable)
            self._require_no_new_names(function, name)
            attributes = [key for key in vars(function) if self.uses.mentions(key)]
            self._entries(vars(function), f"{name}.__dict__", attributes, False)
        scope = self._watched(scope | new_globals) if new_globals else scope
        if users and "isinstance" in code_uses(code).globals and "isinstance" not in scope:
            self.type_testers[id(scope)] = scope
        if not (defaults or new_globals or any(a is not b for a, b in zip(cells, function.__closure__ or ()))):
            return function
        duplicate = FunctionType(code, scope, function.__name__, None, tuple(cells))
        duplicate.__defaults__, duplicate.__kwdefaults__ = defaults or (function.__defaults__, function.__kwdefaults__)
        vars(duplicate).update(vars(function))
        return duplicate

    def _globals(self, function: FunctionType, name: str, copyable: bool) -> dict[str, Any]:
        uses, scope = code_uses(function.__code__), function.__globals__
        for imported in uses.imports:
            if imported in sys.modules:
                self._visit(sys.modules[imported], f"{self._constant(sys.modules)}[{self._constant(imported)}]", False)
        if not uses.globals:
            return {}
        table = self._bind(f"{name}.__globals__")
        for builtin in (key for key in uses.globals if key not in scope):
            self._require(f"{self._constant(builtin)} not in {table}")
        keys = [key for key in uses.globals if key in scope]
        if computed := "globals" in uses.globals or "eval" in uses.globals:
            keys += [key for key in self._members(scope, everything=True) if key not in keys]
        self.holders.append((scope, keys))
        return self._entries(scope, table, keys, copyable, named=not computed)

    def _members(self, scope: dict[str, Any], everything: bool) -> list[str]:
        """The names in a module that code may read. `everything` stops at other modules, or it would never end."""
        return [
            key
            for key, value in scope.items()
            if not key.startswith("__")
            and (self.uses.mentions(key) or (everything and not isinstance(value, ModuleType)))
        ]

    def _namespace(self, value: ModuleType | type, name: str, copyable: bool) -> Any:
        if isinstance(value, type):
            self._class(value, constructed=True)
        elif is_users_module(value.__name__):
            self._require_no_new_names(value, name)
            keys = self._members(vars(value), everything=self.uses.reflects)
            if changed := self._entries(vars(value), f"{name}.__dict__", keys, copyable, not self.uses.reflects):
                duplicate = ModuleType(value.__name__)
                vars(duplicate).update(vars(value) | changed)
                self._watched(vars(duplicate))
                return duplicate
        return value

    def _class(self, kind: type, constructed: bool) -> None:
        if type(kind) is not type:
            self._class(type(kind), constructed=False)
        for base in kind.__mro__:
            if (base, constructed) in self._seen or not is_users_class(base):
                continue
            self._seen[base, constructed] = "", base
            keys = []
            names = (key for each in base.__mro__[1:] for key in vars(each))
            inherited = (key for key in names if key == "forward" or self.uses.mentions(key))
            self._require_no_new_names(base, self._constant(base), inherited)
            for key, member in vars(base).items():
                if key.startswith("__") and key.endswith("__"):  # Python calls these without naming them
                    wanted = isinstance(member, FunctionType) and (constructed or key not in _NEVER_CALLED)
                else:
                    wanted = self.uses.mentions(key) or key == "forward" or (self.uses.reflects and key[0] != "_")
                if wanted and not isinstance(member, MemberDescriptorType):
                    keys.append(key)
            if keys:
                self._entries(vars(base), self._bind(f"{self._constant(base)}.__dict__"), keys, False)

    def _object(self, value: Any, name: str, copyable: bool) -> Any:
        if isinstance(value, tuple | list | dict):
            self._additions(value, name)
            return self._container(value, name, copyable)
        kind = type(value)
        self._class(kind, constructed=False)
        if isinstance(value, attrgetter | methodcaller):
            self.uses.items[kind.__name__] = None  # as if the code had made it
        self.memoized += [value] if kind is type(is_users_code) else []
        if kind.__eq__ is not object.__eq__ and kind.__hash__ is not None and not is_users_class(kind):
            self.statics.append(name)  # such as a Fraction or a Path
            return value
        self._slots(value, name)
        # Only an instance of classes written in Python is no more than its attributes.
        transparent = kind is SimpleNamespace or all(map(is_written_in_python, kind.__mro__[:-1] or [object]))
        transparent = transparent and not is_operator(value)
        if not transparent:
            self._require_same(value, name, weakly=True)
        if not hasattr(value, "__dict__") or is_operator(value):
            return value
        has_more = any(vars(base).get("__slots__") or "__del__" in vars(base) for base in kind.__mro__)
        copyable = copyable and transparent and not has_more
        if not (changed := self._attributes(value, name, copyable)):
            return value
        duplicate = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        vars(duplicate).update(vars(value) | changed)
        self._watched(vars(duplicate))
        return duplicate

    def _additions(self, value: Any, name: str) -> None:
        """What a subclass adds to a built-in type."""
        self._class(type(value), constructed=False)
        self._slots(value, name)
        if getattr(value, "__dict__", value) is not value:
            self._attributes(value, name, False)

    def _slots(self, value: Any, name: str) -> None:
        for base in type(value).__mro__:
            for slot in vars(base).values() if "__slots__" in vars(base) else ():
                if isinstance(slot, MemberDescriptorType) and hasattr(value, slot.__name__):
                    self._visit(slot.__get__(value), f"{self._constant(slot)}.__get__({name})", False)

    def _attributes(self, value: Any, name: str, copyable: bool) -> dict[str, Any]:
        attributes, table = vars(value), self._bind(f"{name}.__dict__")
        self._require(f"len({table}) == {len(attributes)}")  # a new one may hide the class's
        whole = self.uses.reflects or is_read_by_libraries(type(value))
        if isinstance(value, SimpleNamespace | Namespace):
            self.namespaces += 1
            whole |= self.uses.compares_namespaces
        is_module = isinstance(value, torch.nn.Module)
        implicit = ("__wrapped__", "forward", *MODULE_HOOKS)
        keys = [
            key
            for key in attributes
            if not (is_module and key in _MODULE_INTERNALS)
            and (key in implicit or self.uses.mentions(key) or (whole and not key.startswith("__")))
        ]
        if type(value).__module__.startswith("tracekern."):
            keys = [key for key in keys if key == "__wrapped__"]
        self.holders.append((attributes, keys))
        changed = self._entries(attributes, table, keys, copyable, named=not whole)
        for key in MODULE_MEMBERS if is_module else ():
            members, inner = attributes[key], self._bind(f"{table}[{self._constant(key)}]")
            self._require(f"list({inner}) == {self._constant(list(members))}" if members else f"not {inner}")
            wanted = [member for member in members if whole or self.uses.mentions(member)]
            if new := self._entries(members, inner, wanted, copyable):
                changed[key] = self._watched(members | new)
        return changed


def _is_filled(cell: CellType) -> bool:
    return cell > CellType()  # type: ignore[operator]  # an empty cell sorts first
