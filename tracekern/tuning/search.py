"""A greedy search among a kernel's schedules, which starts from the default rule's plan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from math import prod
from typing import Any, get_args

from tracekern.errors import ArgumentError
from tracekern.program import Launch
from tracekern.schedule.options import Kind, Schedule

MARGIN = 0.985  # a smaller gain may be noise
_WORTH_REFINING = 1.25  # times the best, for a plan of another kind

# Each scales some fields together, and is also tried the other way. The likeliest to pay come first.
_MOVES: tuple[dict[str, float], ...] = (
    {"tile": 2, "warps": 2},
    {"tile": 2},
    {"warps": 2},
    {"width": 2, "tile": 0.5},
    {"vector": 2},
    {"width": 2, "warps": 2},
    {"width": 2},
    {"radix": 2},
    {"lead": 2},
)
_REGISTERS = (128, 96, 168, 64, 255)  # caps at which one more block fits, and then none


@dataclass(frozen=True)
class Trial:
    launch: Launch
    microseconds: float


def settings_of(launch: Launch) -> dict[str, Any]:
    """The values that a plan has for those of a schedule's numbers that apply to it."""
    plan = launch.plan
    width = prod(dim.extent for axis, dim in plan.dims.items() if axis not in launch.kernel.fold_axes)
    settings = {"width": width, "warps": plan.warps, "vector": max((dim.run for dim in plan.dims.values()), default=1)}
    if plan.walked is not None and plan.kind != "persistent":
        settings["tile"] = plan.dims[plan.walked].extent
    return settings | ({"radix": plan.radix, "lead": plan.lead} if plan.kind == "split" else {})


def _other_prefetch(launch: Launch) -> dict[str, Any]:
    return {"prefetch": not launch.plan.prefetch} if launch.plan.kind == "looped" else {}


def _capped(registers: int, launch: Launch) -> dict[str, Any]:
    return {} if registers == (launch.plan.registers or _REGISTERS[-1]) else {"registers": registers}


def _scaled(move: dict[str, float], power: int, launch: Launch) -> dict[str, Any]:
    settings = settings_of(launch)
    if not settings.keys() >= move.keys():
        return {}
    # The rule would make up for a change in one of these with the others.
    held = {name: settings[name] for name in ("tile", "width", "warps") if name in settings}
    return held | {name: int(settings[name] * factor**power) for name, factor in move.items()}


_STEPS: list[Callable[[Launch], dict[str, Any]]] = [_other_prefetch]
_STEPS += [partial(_scaled, move, power) for move in _MOVES for power in (1, -1)]
_STEPS += [partial(_capped, registers) for registers in _REGISTERS]


class Search:
    """`attempt` gives None for a schedule that is wrong, fails, has been seen, or comes too late."""

    def __init__(self, default: Trial, attempt: Callable[[Schedule], Trial | None]) -> None:
        self._default, self._attempt = default, attempt
        self._pinned = {name: value for name, value in asdict(default.launch.schedule).items() if value is not None}

    def best(self) -> Trial:
        plan = self._default.launch.plan
        kinds = [kind for kind in get_args(Kind) if plan.kind not in (kind, "pointwise")]
        starts = [self._default, *filter(None, (self._try(self._default, kind=kind) for kind in kinds))]
        best = self._default
        for start in sorted(starts, key=lambda trial: trial.microseconds):
            if start.microseconds < _WORTH_REFINING * best.microseconds and _beats(end := self._refine(start), best):
                best = end
        return best

    def _try(self, origin: Trial, **changes: Any) -> Trial | None:
        try:
            schedule = replace(origin.launch.schedule, **changes | self._pinned)
        except ArgumentError:  # past the end of a field's range
            return None
        return self._attempt(schedule)

    def _refine(self, best: Trial) -> Trial:
        start = None
        while best is not start:
            start = best
            for step in _STEPS:
                while (changes := step(best.launch)) and (trial := self._try(best, **changes)) and _beats(trial, best):
                    best = trial
        return best


def _beats(trial: Trial, other: Trial) -> bool:
    return trial.microseconds < MARGIN * other.microseconds
