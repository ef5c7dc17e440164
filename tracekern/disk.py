"""A disposable cache on disk, shared by processes. Whatever goes wrong with an entry, it is a miss."""

import hashlib
import marshal
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

# Kernels call the package's own helpers, so any change to it is a new version.
_PACKAGE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))).hexdigest()


def directory() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TRACEKERN_CACHE_DIR") or Path(caches, "tracekern"))


def _name(kind: str, key: tuple[Any, ...]) -> str:
    return f"{hashlib.sha256(repr((_PACKAGE, key)).encode()).hexdigest()}.{kind}"


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).hexdigest().encode()


def read(kind: str, key: tuple[Any, ...]) -> Any:
    """What was written under this key, or None."""
    name = _name(kind, key)
    try:
        checksum, _, payload = (directory() / name).read_bytes().partition(b"\n")
    except OSError:
        return None
    return marshal.loads(payload) if checksum == _checksum(name, payload) else None


def write(kind: str, key: tuple[Any, ...], value: Any) -> None:
    """Keeps a value made of built-in types, if it can. A reader sees all of an entry or none of it."""
    name, payload, folder = _name(kind, key), marshal.dumps(value, 4), directory()
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)  # it holds code that will run
        with tempfile.TemporaryDirectory(dir=folder) as private:
            (draft := Path(private, name)).write_bytes(_checksum(name, payload) + b"\n" + payload)
            draft.replace(folder / name)
