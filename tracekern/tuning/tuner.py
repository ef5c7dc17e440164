"""Finds each kernel's fastest schedule once, and remembers it."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from math import prod
from typing import Any

import torch

from tracekern import disk
from tracekern.backends import Runner
from tracekern.errors import TracekernError
from tracekern.facts import Facts, Values, evaluate
from tracekern.lowered import Launch, Lowered
from tracekern.runner import make_runner
from tracekern.schedule.options import Schedule
from tracekern.schedule.plan import REGISTERS
from tracekern.schedule.traffic import Traffic
from tracekern.torch_internals import disable_current_modes
from tracekern.tuning import stopwatch
from tracekern.tuning.progress import Progress
from tracekern.tuning.search import MARGIN, Search, Trial, settings_of
from tracekern.tuning.trials import Trials

MOST_PLANS, MOST_SECONDS = 32, 15  # for one kernel
_MOST_PER_THREAD = 128  # elements
_DATA_SHARE = 0.5  # of a thread's registers
_FEWEST_BLOCKS = 16  # fewer would be slow, and take long to time

_log = logging.getLogger("tracekern.tuning")
_winners: dict[tuple[Any, ...], Schedule] = {}  # for when the disk keeps nothing
_TUNING = threading.RLock()


@dataclass(frozen=True)
class Tuner:
    """For a call at fixed sizes, which was lowered by the default rule."""

    default: Lowered
    values: Values
    device: torch.device

    def lowered(self) -> Lowered:
        """With the winners that are known so far."""
        steps = list(self.default.steps)
        for position, launch, key in self._kernels():
            if (winner := _recall(key)) and winner != launch.schedule:
                steps[position] = self.planned(launch, winner)
        return replace(self.default, steps=tuple(steps))

    def runner(self) -> Runner:
        """Tunes on its first call, since only a call has the data."""
        tuned: Runner | None = None

        def run(tensors: Sequence[torch.Tensor], floats: Sequence[float]) -> Sequence[torch.Tensor]:
            nonlocal tuned
            if tuned is None:
                if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                    return make_runner(self.lowered(), self.values, self.device)(tensors, floats)
                with _TUNING, torch.no_grad(), disable_current_modes():
                    self._tune(tensors, floats)
                tuned = make_runner(self.lowered(), self.values, self.device)
            return tuned(tensors, floats)

        return run

    def _kernels(self) -> Iterator[tuple[int, Launch, tuple[Any, ...]]]:
        """Those that can be timed, each with its place in the call and its winner's key."""
        backend, model, facts = self.default.backend, stopwatch.model_of(self.device), Facts(self.values)
        for position, step in enumerate(self.default.steps):
            if model and isinstance(step, Launch):
                buckets = tuple(facts.bucket(axis.size) for axis in step.kernel.axes)
                yield position, step, (backend.name, backend.toolchain, model, step.source, step.schedule, buckets)

    def planned(self, launch: Launch, schedule: Schedule) -> Launch:
        backend, limits = self.default.backend, self.default.limits
        return Launch.of(
            launch.kernel, launch.name, backend, Facts(self.values), limits, schedule, launch.program.clears
        )

    def _tune(self, tensors: Sequence[torch.Tensor], floats: Sequence[float]) -> None:
        for position, launch, key in self._kernels():
            if _recall(key) is None:
                trials = Trials(self.default, position, self.values, self.device, (tensors, floats))
                _winners[key] = _Contest(self, launch, trials).winner()
                disk.write("schedule", key, asdict(_winners[key]))
            _log.info("%s: %r", launch.name, _winners[key])


def _recall(key: tuple[Any, ...]) -> Schedule | None:
    if key not in _winners and (fields := disk.read("schedule", key)):
        _winners[key] = Schedule(**fields)
    return _winners.get(key)


class _Contest:
    """One kernel's search, within its budget."""

    def __init__(self, tuner: Tuner, default: Launch, trials: Trials) -> None:
        self._tuner, self._default, self._trials = tuner, default, trials
        self._progress, self._start = Progress(default.name), time.monotonic()
        self._seen, self._times = {default.source}, list[float]()
        self._loaded_bytes = max(2, Traffic(default.kernel, Facts(tuner.values)).loaded_bytes)

    def winner(self) -> Schedule:
        # A kernel that disagrees with itself, as a scatter in any order can, gives no way to check others.
        default = best = self._timed(self._default)
        if default and (found := Search(default, self._attempt).best()) is not default:
            # The fastest of many is partly the luckiest.
            default, best = self._timed(default.launch), self._timed(found.launch)
        if not (default and best and best.microseconds < MARGIN * default.microseconds):
            best = default
        launch = best.launch if best else self._default
        times = f"{default.microseconds:.1f} us to {best.microseconds:.1f} us, " if default and best else ""
        self._progress.show(1, f"{len(self._seen)} plans, {times}{launch.plan}", end="\n")
        _log.info("%s: %s%s", launch.name, times, launch.plan)
        return launch.schedule

    def _spent(self) -> float:
        return max(len(self._seen) / MOST_PLANS, (time.monotonic() - self._start) / MOST_SECONDS)

    def _is_plausible(self, launch: Launch) -> bool:
        blocks, usual = (evaluate(each.program.blocks, self._tuner.values) for each in (launch, self._default))
        fits = self._crowding(launch) <= max(1, self._crowding(self._default))
        # To hold a long axis whole, the rule narrows a tile until its accesses are scattered.
        width, usual_width = (settings_of(each)["width"] for each in (launch, self._default))
        is_starved = launch.plan.kind == "persistent" != self._default.plan.kind and 4 * width <= usual_width
        return fits and not is_starved and blocks >= min(_FEWEST_BLOCKS, usual // _FEWEST_BLOCKS)

    def _crowding(self, launch: Launch) -> float:
        """Above 1, a thread holds so much that it would spill, and take long to compile."""
        plan = launch.plan
        elements = prod(dim.extent for dim in plan.dims.values()) // plan.threads
        room = _DATA_SHARE * 4 * min(256, REGISTERS // plan.threads)
        return max(elements / _MOST_PER_THREAD, elements * self._loaded_bytes / room)

    def _attempt(self, schedule: Schedule) -> Trial | None:
        if self._spent() >= 1:
            return None
        try:
            launch = self._tuner.planned(self._default, schedule)
            if launch.source in self._seen or not self._is_plausible(launch):
                return None
            self._seen.add(launch.source)
            return self._timed(launch)
        except (TracekernError, torch.OutOfMemoryError) as error:
            _log.debug("%s: %r is left out: %s", self._default.name, schedule, error)
            return None

    def _timed(self, launch: Launch) -> Trial | None:
        microseconds = self._trials.microseconds(launch)
        if microseconds is None:
            _log.warning("%s: %r is left out: its result differs from the default's", launch.name, launch.schedule)
            return None
        _log.debug("%s: %.1f us for %s, %r", launch.name, microseconds, launch.plan, launch.schedule)
        self._times.append(microseconds)
        self._progress.show(self._spent(), f"{len(self._seen)} plans, best {min(self._times):.1f} us")
        return Trial(launch, microseconds)
