"""What the user's code can read, judged from its bytecode. It errs towards reading too much."""

import dis
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF")
_NAMED_ACCESSES = (*_GLOBAL_LOADS, *_CELL_LOADS, "LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_STORES = ("STORE_GLOBAL", "STORE_ATTR")  # watched too, to catch a traced tensor that is left there
_FORMATTED_ATTRIBUTE = re.compile(r"\.(\w+)(?=[^{}]*\})")  # as in "{0.gamma}"
# With any of these, code can reach an attribute that it never names.
_REFLECTION = frozenset(
    """getattr hasattr vars dir __dict__ __getattribute__ attrgetter methodcaller asdict astuple replace deepcopy
    parameters named_parameters buffers named_buffers children named_children modules named_modules state_dict
    get_parameter get_buffer get_submodule functional_call""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class CodeUses:
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    accesses: tuple[tuple[str, frozenset[Hashable] | None], ...]  # a name, and the items read of it (None: any)
    strings: frozenset[str]
    names_float: bool  # other than to call it
    compares_identity: bool  # other than with a constant
    compares_values: bool  # likewise


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _items_read(following: list[dis.Instruction]) -> frozenset[Hashable] | None:
    match [(x.opname, x.argval, x.argrepr) for x in following]:
        case [(load, str() | int() as item, _), ("BINARY_SUBSCR", _, _) | ("BINARY_OP", _, "[]")]:
            return frozenset([item]) if load in _CONSTANT_LOADS else None
        case [("LOAD_ATTR", "append", _), *_]:
            return frozenset()
    return None


@lru_cache(maxsize=4096)
def code_uses(code: CodeType) -> CodeUses:
    names, imports, accesses, strings = [], [], [], set[str]()
    names_float = compares_identity = compares_values = False
    for block in _nested(code):
        instructions = [x for x in dis.get_instructions(block) if x.opname != "EXTENDED_ARG"]
        for text in (x for x in block.co_consts if isinstance(x, str)):
            strings.update([text] if text.isidentifier() else _FORMATTED_ATTRIBUTE.findall(text))
        for position, instruction in enumerate(instructions):
            if instruction.opname in (*_GLOBAL_LOADS, "STORE_GLOBAL"):
                names.append(instruction.argval)
                names_float |= instruction.argval == "float" and "NULL" not in instruction.argrepr
            if instruction.opname == "IS_OP":
                compares_identity |= instructions[position - 1].opname not in _CONSTANT_LOADS
            if instruction.opname == "CONTAINS_OP" or (
                instruction.opname == "COMPARE_OP" and instruction.argval in ("==", "!=")
            ):
                compares_values |= instructions[position - 1].opname not in _CONSTANT_LOADS
            if instruction.opname == "IMPORT_NAME":
                imports.append(instruction.argval)
            if instruction.opname in _NAMED_ACCESSES:
                accesses.append((instruction.argval, _items_read(instructions[position + 1 : position + 3])))
            if instruction.opname in _STORES:
                accesses.append((instruction.argval, None))
            if instruction.opname == "MATCH_CLASS":  # it tests types, and reads attributes by position
                accesses += [("isinstance", None), ("getattr", None)]
    compares_identity |= "id" in names
    return CodeUses(
        tuple(dict.fromkeys(names)),
        tuple(imports),
        tuple(accesses),
        frozenset(strings),
        names_float,
        compares_identity,
        compares_values,
    )


@dataclass
class Uses:
    """The union over all the code that a call can reach. An object may pass from any of it to any other."""

    codes: set[CodeType] = field(default_factory=set)
    items: dict[str, frozenset[Hashable] | None] = field(default_factory=dict)
    strings: set[str] = field(default_factory=set)
    names_float: bool = False
    compares_identity: bool = False
    compares_values: bool = False
    compares_namespaces: bool = False

    def add(self, code: CodeType) -> None:
        self.codes.add(code)
        uses = code_uses(code)
        self.names_float |= uses.names_float
        self.compares_identity |= uses.compares_identity
        self.compares_values |= uses.compares_values
        self.strings |= uses.strings
        for name, items in uses.accesses:
            known = self.items.get(name, frozenset())
            self.items[name] = None if known is None or items is None else known | items

    def add_namespaces(self, count: int) -> None:
        """It takes two to compare, and the code may make one."""
        made = self.mentions("SimpleNamespace") or self.mentions("Namespace")
        self.compares_namespaces |= self.compares_values and count + made > 1

    @property
    def extent(self) -> Hashable:
        """Changes when a walk has found something that gives the next one more to do."""
        return len(self.codes), self.reflects, self.compares_identity, self.compares_namespaces

    def mentions(self, name: str) -> bool:
        return name in self.items or name in self.strings

    @property
    def reflects(self) -> bool:
        return not _REFLECTION.isdisjoint(self.items)

    @property
    def tests_for_floats(self) -> bool:
        """A symbolic float is not a `float`, so code that asks would take the wrong branch."""
        asks = any(name in self.items for name in ("isinstance", "type", "isscalar", "__class__"))
        return asks and (self.names_float or any(name in self.items for name in ("Real", "Number", "isscalar")))
