"""A greedy search among a kernel's schedules, which starts from the default rule's plan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from math import prod
from typing import Any

from tracekern.errors import ArgumentError
from tracekern.lowered import Launch
from tracekern.schedule.options import KINDS, Kind, Schedule

MARGIN = 0.985  # a smaller gain may be noise
_WORTH_REFINING = 1.25  # times the best, for a plan of another kind
_SOME_LEAD = 256  # tiles: about as many as run at once
_UNCAPPED = 255

type Change = Callable[[Launch], dict[str, Any]]  # the fields to set, or none if it does not apply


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


def _other_lead(launch: Launch) -> dict[str, Any]:
    return {"lead": 0 if launch.plan.lead else _SOME_LEAD} if launch.plan.kind == "split" else {}


def _cap(registers: int, kind: Kind | None = None) -> Change:
    def change(launch: Launch) -> dict[str, Any]:
        is_new = registers != (launch.plan.registers or _UNCAPPED)
        return {"registers": registers} if is_new and kind in (None, launch.plan.kind) else {}

    return change


def _scaled(factors: dict[str, float], power: int, launch: Launch) -> dict[str, Any]:
    settings = settings_of(launch)
    if not settings.keys() >= factors.keys():
        return {}
    # The rule would make up for a change in one of these with the others.
    held = {name: settings[name] for name in ("tile", "width", "warps") if name in settings}
    return held | {name: int(settings[name] * factor**power) for name, factor in factors.items()}


def _both_ways(**factors: float) -> list[Change]:
    return [partial(_scaled, factors, power) for power in (1, -1)]


# The likeliest to pay come first. At each cap on registers, one more block fits.
_STEPS: list[Change] = [
    *_both_ways(width=2, tile=0.5),
    *_both_ways(tile=2),
    _cap(168, "split"),
    *_both_ways(tile=2, warps=2),
    _other_lead,
    _other_prefetch,
    *_both_ways(warps=2),
    *_both_ways(vector=2),
    *_both_ways(width=2, warps=2),
    *_both_ways(width=2),
    *map(_cap, (128, 96, 168, 64, _UNCAPPED)),
    *_both_ways(radix=2),
    *_both_ways(lead=2),
]


class Search:
    """`attempt` gives None for a schedule that is wrong, fails, has been seen, or comes too late."""

    def __init__(self, default: Trial, attempt: Callable[[Schedule], Trial | None]) -> None:
        self._default, self._attempt = default, attempt
        self._pinned = {name: value for name, value in asdict(default.launch.schedule).items() if value is not None}

    def best(self) -> Trial:
        plan = self._default.launch.plan
        kinds = [kind for kind in KINDS if plan.kind not in (kind, "pointwise")]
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
