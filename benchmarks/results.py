"""What the commands measure, how they keep it, and the ratios between measurements."""

import json
import platform
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

import torch

PEERS = ("torch", "torch.compile", "jax")
TUNED = " tuned"  # ends the name of a backend under `autotune=True`
_PACKAGES = ("torch", "triton", "nvidia-cutlass-dsl", "jax")


@dataclass(frozen=True)
class Measurement:
    microseconds: float | None = None
    error: float | None = None  # as a share of the bound
    repeats: bool | None = None  # bit for bit
    floor_bytes: int | None = None
    peak_bytes: int | None = None
    compile_seconds: float | None = None
    plans: str | None = None
    failure: str | None = None


def failed(exception: Exception) -> Measurement:
    return Measurement(failure=f"{type(exception).__name__}: {' '.join(str(exception).split())[:400]}")


@dataclass(frozen=True)
class Row:
    name: str
    measurements: dict[str, Measurement]

    @property
    def floor_bytes(self) -> int | None:
        return min((each.floor_bytes for each in self.measurements.values() if each.floor_bytes), default=None)

    def time(self, contestant: str) -> float | None:
        """Microseconds, if the contestant gave a right result."""
        measurement = self.measurements.get(contestant)
        return None if measurement is None or measurement.failure else measurement.microseconds

    def share(self, contestant: str, rate: float) -> float | None:
        """Of the copy rate."""
        time = self.time(contestant)
        return self.floor_bytes / rate / time if time and self.floor_bytes else None

    def speedup(self, backend: str, *other_times: float) -> float | None:
        """Over the fastest peer."""
        peers = [*filter(None, map(self.time, PEERS)), *other_times]
        return min(peers) / time if peers and (time := self.time(backend)) else None


def describe_machine(device: str) -> dict[str, str]:
    if torch.device(device).type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{platform.machine()} CPU x {torch.get_num_threads()}"
    found = {name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)}
    return {"device": name, **found}


def describe_run(machine: dict[str, str]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine.items() if name != "device")
    return f"{machine['device']} ({versions})"


@dataclass
class Results:
    machine: dict[str, str]
    copy_bytes_per_microsecond: float
    command: str
    scale: float
    rows: list[Row]

    @property
    def origin(self) -> str:
        rate = self.copy_bytes_per_microsecond / 1e6
        return f"`{self.command}` on {describe_run(self.machine)}. A copy moved {rate:.3g} TB/s."

    @property
    def backends(self) -> list[str]:
        names = {each for row in self.rows for each in row.measurements if each not in PEERS}
        return sorted(names, key=lambda name: (not name.startswith("triton"), name))

    @property
    def peers(self) -> list[str]:
        return [peer for peer in PEERS if any(peer in row.measurements for row in self.rows)]

    @property
    def contestants(self) -> list[str]:
        return self.backends + self.peers

    @property
    def has_failures(self) -> bool:
        return any(m.failure for row in self.rows for each, m in row.measurements.items() if each not in PEERS)

    def row(self, name: str) -> Row:
        """The row of this name, which is added if it is new."""
        if all(row.name != name for row in self.rows):
            self.rows.append(Row(name, {}))
        return next(row for row in self.rows if row.name == name)

    def save(self, path: Path | None) -> None:
        if path:
            path.write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def load(cls, path: Path) -> "Results":
        record = json.loads(path.read_text())
        for row in record["rows"]:
            row["measurements"] = {each: Measurement(**fields) for each, fields in row["measurements"].items()}
        return cls(**record | {"rows": [Row(**row) for row in record["rows"]]})
