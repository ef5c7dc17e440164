"""How a jitted function's plans are chosen."""

from dataclasses import dataclass

from tracekern.errors import ArgumentError
from tracekern.schedule.options import Schedule


@dataclass(frozen=True)
class Planning:
    """The `schedule` and `autotune` that `jit` was given."""

    schedule: Schedule | None = None
    autotune: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.schedule, Schedule | None):
            raise ArgumentError(f"schedule must be a tracekern.Schedule, not a {type(self.schedule).__name__}")
