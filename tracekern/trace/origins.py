"""Whose code a value comes from, which decides how far a walk looks into it."""

import sys
from collections.abc import Iterator
from functools import cache
from io import IOBase
from types import BuiltinMethodType
from typing import Any, Generic

import numpy as np
import sympy
import torch

from tracekern.errors import is_user_file
from tracekern.torch_internals import OPERATOR_MODULES, pytree

_LIBRARIES = tuple(f"{module.__path__[0]}/" for module in (np, sympy))


@cache
def is_users_code(filename: str | None) -> bool:
    return filename is not None and is_user_file(filename) and not filename.startswith(_LIBRARIES)


def is_users_module(name: str) -> bool:
    module = sys.modules.get(name)
    package = name.partition(".")[0]
    if package == "torch" or (package in sys.stdlib_module_names and not hasattr(module, "__file__")):
        return False
    return is_users_code(getattr(module, "__file__", None) or "<prompt>")


def is_users_class(kind: type) -> bool:
    made_by_exec = kind.__module__ == "builtins" and is_written_in_python(kind)
    return made_by_exec or is_users_module(kind.__module__)


def is_written_in_python(kind: type) -> bool:
    """A class written in C has a constructor of its own, or cannot be changed."""
    immutable = kind.__flags__ & (1 << 8)
    return kind is Generic or not (immutable or isinstance(vars(kind).get("__new__"), BuiltinMethodType))


def is_opaque_iterator(value: Any) -> bool:
    """A file is left alone, as it is there to be printed to."""
    return isinstance(value, Iterator) and not (is_written_in_python(type(value)) or isinstance(value, IOBase))


def is_operator(value: Any) -> bool:
    """torch's ops cache what they look up in their attributes."""
    return type(value).__module__.startswith(OPERATOR_MODULES)


def is_read_by_libraries(kind: type) -> bool:
    """Whether code that is not walked may read any attribute, as `nn.Linear.forward` and `tree_map` do."""
    bases = [base for base in kind.__mro__ if base is not torch.nn.Module]
    return kind in pytree.SUPPORTED_NODES or any(
        base.__module__.startswith(("torch", "numpy", "collections", "functools")) for base in bases
    )
