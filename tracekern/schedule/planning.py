"""How a jitted function's plans are chosen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tracekern.errors import ArgumentError
from tracekern.schedule.options import Schedule

if TYPE_CHECKING:
    from tracekern.fuse.checkpoints import Kept

# For every kernel, or for some by name.
type Schedules = Schedule | Mapping[str, Schedule]


@dataclass(frozen=True)
class Planning:
    """The `schedule` and `autotune` that `jit` was given, and the checkpoints that a call under autograd has."""

    schedule: Schedules | None = field(default=None, hash=False)
    autotune: bool = False
    saves: tuple["Kept", ...] = ()  # as further outputs
    resumes: tuple["Kept", ...] = ()  # from further inputs

    def __post_init__(self) -> None:
        if not isinstance(self.autotune, bool):
            raise ArgumentError(f"autotune must be True or False, not a {type(self.autotune).__name__}")
        if isinstance(self.schedule, Mapping):
            object.__setattr__(self, "schedule", dict(self.schedule))  # the caller's may change
            if not all(isinstance(name, str) and isinstance(each, Schedule) for name, each in self.schedule.items()):
                raise ArgumentError("a dict as schedule must map kernels' names to a tracekern.Schedule each")
        elif not isinstance(self.schedule, Schedule | None):
            raise ArgumentError(f"schedule must be a tracekern.Schedule, not a {type(self.schedule).__name__}")

    def schedule_for(self, kernel: str) -> Schedule:
        return (self.schedule.get(kernel) if isinstance(self.schedule, Mapping) else self.schedule) or Schedule()
