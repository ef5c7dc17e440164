"""Runs jobs on many processes: all compile at once, then each has the machine to itself while it measures."""

import multiprocessing
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from benchmarks import timing
from benchmarks.measure import Job
from benchmarks.results import Measurement, failed

_LEAST_FREE_SHARE = 0.6  # of the GPU's memory, at the start of a worker's turn


def default_count() -> int:
    return min(16, len(os.sched_getaffinity(0)))


def _is_usable() -> bool:
    """After a kernel faults, every CUDA call of its process fails."""
    try:
        timing.wait_for_torch()
    except RuntimeError:
        return False
    return True


def _serve(pipe: Connection) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # gives memory back at once
    torch.set_num_threads(1)
    with suppress(EOFError):
        while True:
            pipe.send((pipe.recv()(), _is_usable()))


class _Worker:
    """A process, which is replaced if it faults, hangs or dies."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self._process: BaseProcess | None = None

    def call(self, task: Callable[[], Any], seconds: float) -> Any:
        if self._process is None:
            context = multiprocessing.get_context("spawn")  # a forked process cannot use CUDA
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        is_usable = False
        try:
            self._pipe.send(task)
            if not self._pipe.poll(seconds):
                raise TimeoutError(f"no answer in {seconds:.0f} s")
            result, is_usable = self._pipe.recv()
            return result
        finally:
            if not is_usable:
                _end([self])


def _end(workers: Sequence[_Worker]) -> None:
    processes = [process for worker in workers if (process := worker._process)]
    for process in processes:
        process.kill()
    for process in processes:
        process.join()
    for worker in workers:
        worker._process = None


class Crew:
    """With a `count` of 0, this process does everything. A job that takes over `patience` seconds has failed."""

    def __init__(self, count: int, patience: float) -> None:
        self._workers, self._patience = [_Worker() for _ in range(count)], patience
        self._own_jobs: list[Job] = []
        self._failures: dict[Job, Exception] = {}
        self.compile_seconds: dict[Job, float] = {}

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *_: object) -> None:
        _end(self._workers)

    def compile(self, jobs: Sequence[Job], deadline: float) -> None:
        """Jobs that have not begun by the deadline are left out."""
        waiting = deque(jobs)

        def keep_busy(worker: _Worker) -> None:
            with suppress(IndexError):
                while time.monotonic() < deadline:
                    job = waiting.popleft()
                    try:
                        self.compile_seconds[job] = worker.call(job.compile, self._patience)
                        (self._own_jobs if job.keeps_memory else worker.jobs).append(job)
                    except (OSError, EOFError) as exception:
                        self._failures[job] = exception

        if not self._workers:
            self._own_jobs += jobs
            return
        with ThreadPoolExecutor(len(self._workers)) as threads:
            list(threads.map(keep_busy, self._workers))
        timing.settle()

    def measure(self, deadline: float) -> Iterator[tuple[Job, dict[str, Measurement]]]:
        """One job at a time, each in the process that compiled it."""
        for job, exception in self._failures.items():
            yield job, dict.fromkeys(job.contestants, failed(exception))
        for turn, worker in enumerate(self._workers):
            if _is_short_of_memory():
                self._dismiss(turn)
            for job in worker.jobs:
                if time.monotonic() < deadline:
                    try:
                        yield job, worker.call(job.measure, self._patience)
                    except (OSError, EOFError) as exception:
                        yield job, dict.fromkeys(job.contestants, failed(exception))
        if self._own_jobs:
            self._dismiss(len(self._workers))
        yield from ((job, job.measure()) for job in self._own_jobs if time.monotonic() < deadline)

    def _dismiss(self, count: int) -> None:
        _end(self._workers[:count])
        timing.settle()


def _is_short_of_memory() -> bool:
    if not torch.cuda.is_initialized():
        return False
    free, total = torch.cuda.mem_get_info()
    return free < _LEAST_FREE_SHARE * total
