"""Runs one kernel of a call under other plans, on the data that the call gives it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from tracekern.facts import Values
from tracekern.fuse.kernel import Buffer
from tracekern.fuse.partition import Call
from tracekern.fuse.windows import View
from tracekern.lowered import Launch, Lowered
from tracekern.runner import make_runner
from tracekern.tuning import stopwatch


def _parts(x: torch.Tensor) -> Sequence[torch.Tensor]:
    """A comparison's temporaries are several times as large as what it compares."""
    return x.chunk(4, x.shape.index(max(x.shape))) if x.ndim else [x]


def agrees(got: torch.Tensor, want: torch.Tensor) -> bool:
    """Up to what another bracketing can change. A lost carry is off by a good part of the root mean square."""
    if not (want.is_floating_point() or want.is_complex()):
        return torch.equal(got, want)
    accumulator = torch.promote_types(want.dtype, torch.float32)
    tolerance = max(2 * torch.finfo(want.dtype).eps, torch.finfo(accumulator).eps ** 0.5)
    wide = torch.promote_types(want.dtype, torch.float64)  # squares overflow
    norm = math.hypot(*(torch.linalg.vector_norm(x.nan_to_num(0, 0, 0), dtype=wide).item() for x in _parts(want)))
    close = partial(torch.allclose, rtol=tolerance, atol=tolerance * norm / max(1, want.numel()) ** 0.5, equal_nan=True)
    return all(map(close, _parts(got), _parts(want)))


class Trials:
    """For the kernel that is step `position`. Compilations happen outside the GPU's lock, and all else inside."""

    def __init__(
        self,
        lowered: Lowered,
        position: int,
        values: Values,
        device: torch.device,
        arguments: tuple[Sequence[torch.Tensor], Sequence[float]],
    ) -> None:
        self._lowered, self._values, self._device, self._floats = lowered, values, device, arguments[1]
        default, earlier = lowered.steps[position], lowered.steps[:position]
        reads = [buffer for buffer in default.reads if buffer not in default.writes]
        self._buffers = (*reads, *default.writes)
        prepare = make_runner(self._part(earlier, lowered.partition.inputs, self._buffers), values, device)
        run = self._runner(default)
        with stopwatch.exclusive(device):
            tensors = prepare(*arguments)
            self._reads, self._before = tensors[: len(reads)], tensors[len(reads) :]
            for buffer, tensor in zip(default.writes, self._before):
                if not any(buffer in step.writes for step in earlier):
                    tensor.fill_(1)  # which shows if a candidate leaves it
            self._wanted = self._fresh_results()
            run([*self._reads, *self._wanted])

    def _part(self, steps: Sequence[Launch | Call], inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Lowered:
        ends = replace(self._lowered.partition, inputs=tuple(inputs), outputs=tuple(map(View.whole, outputs)))
        return replace(self._lowered, partition=ends, steps=tuple(steps))

    def _runner(self, step: Launch | Call) -> partial[Sequence[torch.Tensor]]:
        """It writes to tensors that it is given, since a kernel may update what an earlier one wrote."""
        runner = make_runner(self._part([step], self._buffers, ()), self._values, self._device)
        return partial(runner, floats=self._floats)  # type: ignore[call-arg]

    def _fresh_results(self) -> list[torch.Tensor]:
        return [x.new_empty_strided(x.shape, x.stride()).copy_(x) for x in self._before]

    def microseconds(self, launch: Launch) -> float | None:
        """None if its result is not the default plan's."""
        run = self._runner(launch)
        with stopwatch.exclusive(self._device):
            results = self._fresh_results()
            call = partial(run, [*self._reads, *results])
            call()
            return stopwatch.device_microseconds(call) if all(map(agrees, results, self._wanted)) else None
