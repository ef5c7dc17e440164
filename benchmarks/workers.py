"""Runs jobs on many processes: all compile at once, then each has the GPU to itself while it measures."""

import ctypes
import math
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import suppress
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from benchmarks import timing
from benchmarks.measure import Job
from benchmarks.results import Measurement, failed

_LEAST_FREE_SHARE = 0.6  # of the GPU's memory, at the start of a worker's turn
_MEASURING_SECONDS = 0.25  # that a job takes, roughly
_GRACE_SECONDS = 4  # for a worker to notice that its time is up
_NOT_INITIALIZED = 3  # the CUDA driver's error code


class _OutOfTime(BaseException):
    """Not an `Exception`, which compilers catch."""


def default_count() -> int:
    return min(16, len(os.sched_getaffinity(0)))


def _start_method() -> str:
    """A fork inherits what this process has imported, but cannot use CUDA once this process has."""
    try:
        status = ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p()))
    except OSError:
        return "spawn"
    return "fork" if status == _NOT_INITIALIZED else "spawn"


def _is_usable() -> bool:
    """After a kernel faults, every CUDA call of its process fails."""
    try:
        timing.wait_for_torch()
    except RuntimeError:
        return False
    return True


def _interrupt(*_: object) -> None:
    raise _OutOfTime


def _serve(pipe: connection.Connection) -> None:
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # gives memory back at once
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, _interrupt)
    parent: Any = multiprocessing.parent_process()
    with suppress(EOFError):
        while pipe in connection.wait([pipe, parent.sentinel]):
            task, seconds = pipe.recv()
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds)
                result = task()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except _OutOfTime:
                result = TimeoutError(f"stopped after {seconds:.0f} s")
            pipe.send((result, _is_usable()))


class _Worker:
    """A process, which is replaced if it faults, hangs or dies."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.is_dismissed = False
        self._start(_start_method())

    def _start(self, method: str) -> None:
        context: Any = multiprocessing.get_context(method)
        self._pipe, theirs = context.Pipe()
        self.process: BaseProcess = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def call(self, task: Callable[[], Any], seconds: float) -> Any:
        """The task's result, or the exception that kept it from having one."""
        if not (self.process.is_alive() or self.is_dismissed):
            self._start("spawn")
        try:
            self._pipe.send((task, max(seconds, 1e-3)))
            if not self._pipe.poll(max(seconds, 0) + _GRACE_SECONDS):
                raise TimeoutError(f"no answer in {seconds:.0f} s")
            result, is_usable = self._pipe.recv()
        except (OSError, EOFError) as exception:
            result, is_usable = exception, False
        if not is_usable:
            self.process.kill()
            self.process.join()
        return result


def _dismiss(workers: Sequence[_Worker]) -> None:
    for worker in workers:
        worker.is_dismissed = True
        worker.process.kill()
    for worker in workers:
        worker.process.join()


class Crew:
    """With a `count` of 0, this process does everything.

    A job that takes over `patience` seconds has failed. One that does not fit before `deadline` is left out.
    """

    def __init__(self, count: int, patience: float, deadline: float = math.inf) -> None:
        self._workers, self._patience, self._deadline = [_Worker() for _ in range(count)], patience, deadline
        self._threads = ThreadPoolExecutor(max(1, count))
        self._compiling: list[Future[_Worker]] = []
        self._waiting: deque[Job] = deque()
        self._own_jobs: list[Job] = []
        self._failures: dict[Job, Exception] = {}
        self._is_measuring = False
        self.compile_seconds: dict[Job, float] = {}

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.clear()
        _dismiss(self._workers)
        self._threads.shutdown()

    def _left(self) -> float:
        return self._deadline - time.monotonic()

    def _keep_busy(self, worker: _Worker) -> _Worker:
        with suppress(IndexError):
            while True:
                job = self._waiting.popleft()
                # It has to leave time for the jobs that it has compiled.
                seconds = min(self._patience, self._left() - _GRACE_SECONDS - 2 * _MEASURING_SECONDS * len(worker.jobs))
                result = worker.call(job.compile, seconds)
                if not isinstance(result, Exception):
                    self.compile_seconds[job] = result
                    (self._own_jobs if job.keeps_memory else worker.jobs).append(job)
                elif seconds == self._patience or not isinstance(result, TimeoutError):
                    self._failures[job] = result
                if not self._is_measuring:  # it would slow another worker's kernels
                    worker.call(timing.release_memory, self._patience)
        return worker

    def compile(self, jobs: Sequence[Job]) -> None:
        """Returns when all are compiled, or when measuring has to begin. A slow job may then still be compiling."""
        if not self._workers:
            self._own_jobs += jobs
            return
        self._waiting += jobs
        self._compiling = [self._threads.submit(self._keep_busy, worker) for worker in self._workers]
        _is_short_of_memory()  # starts CUDA here meanwhile
        while wait(self._compiling, timeout=0.1).not_done:
            if self._left() < _GRACE_SECONDS + _MEASURING_SECONDS * (len(jobs) - len(self._waiting)):
                break
        self._waiting.clear()
        self._is_measuring = True
        timing.settle()

    def measure(self) -> Iterator[tuple[Job, dict[str, Measurement]]]:
        """One job at a time, each in the process that compiled it."""
        finished: list[_Worker] = []
        with suppress(TimeoutError):
            for future in as_completed(self._compiling, None if math.isinf(self._deadline) else self._left()):
                if _is_short_of_memory():
                    _dismiss(finished)
                    timing.settle()
                finished.append(worker := future.result())
                for job in worker.jobs:
                    result = worker.call(job.measure, self._patience) if self._left() > 0 else {}
                    yield job, _all_failed(job, result) if isinstance(result, Exception) else result
        if self._own_jobs:
            _dismiss(self._workers)
            timing.settle()
        yield from ((job, job.measure()) for job in self._own_jobs if self._left() > 0)
        yield from ((job, _all_failed(job, exception)) for job, exception in list(self._failures.items()))


def _all_failed(job: Job, exception: Exception) -> dict[str, Measurement]:
    return dict.fromkeys(job.contestants, failed(exception))


def _is_short_of_memory() -> bool:
    if not torch.cuda.is_available():
        return False
    free, total = torch.cuda.mem_get_info()
    return free < _LEAST_FREE_SHARE * total
