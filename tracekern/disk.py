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
MOST_BYTES = 1 << 30
# An entry competes only with those whose names start alike, so a write never looks at the whole cache.
_SHELF_DIGITS = 2


def directory() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TRACEKERN_CACHE_DIR") or Path(caches, "tracekern"))


def _path(kind: str, key: tuple[Any, ...]) -> Path:
    digest = hashlib.sha256(repr((_PACKAGE, key)).encode()).hexdigest()
    return directory() / digest[:_SHELF_DIGITS] / f"{digest}.{kind}"


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).hexdigest().encode()


def read(kind: str, key: tuple[Any, ...]) -> Any:
    """What was written under this key, or None."""
    path = _path(kind, key)
    try:
        checksum, _, payload = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # its last use
    return marshal.loads(payload) if checksum == _checksum(path.name, payload) else None


def write(kind: str, key: tuple[Any, ...], value: Any) -> None:
    """Keeps a value made of built-in types, if it can. A reader sees all of an entry or none of it."""
    path, payload = _path(kind, key), marshal.dumps(value, 4)
    with suppress(OSError):
        directory().mkdir(0o700, parents=True, exist_ok=True)  # it holds code that will run
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory()) as private:
            (draft := Path(private, path.name)).write_bytes(_checksum(path.name, payload) + b"\n" + payload)
            draft.replace(path)
        _make_room(path)


def _make_room(newest: Path) -> None:
    """Deletes the entries beside `newest` that were used longest ago, until their shelf is within its share."""
    entries = {}
    for path in newest.parent.glob(f"{'?' * len(newest.stem)}.*"):  # only our own files
        with suppress(FileNotFoundError):  # another process has deleted it
            entries[path] = path.stat()
    excess = sum(entry.st_size for entry in entries.values()) - MOST_BYTES // 16**_SHELF_DIGITS
    for path in sorted(entries.keys() - {newest}, key=lambda path: entries[path].st_mtime_ns):
        if excess > 0:
            path.unlink(missing_ok=True)
            excess -= entries[path].st_size
