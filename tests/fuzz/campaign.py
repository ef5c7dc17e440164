"""Runs many random programs, and prints each failure as a program that runs on its own.

    PYTHONPATH=.:tests python -m fuzz.campaign --count 2000 --seconds 300

A seed and a program's number decide its text, so any one can be run again with --first and --count 1.
"""

import argparse
import faulthandler
import os
import random
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import lru_cache

from forks import new_worker

MOST_SHOWN = 3  # of the failures that end in the same words


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backends", nargs="+", default=["triton", "cute"], help="or eager, evaluator, cute:sm_90...")
    parser.add_argument("--count", type=int, default=2000, help="programs for each backend")
    parser.add_argument("--seconds", type=float, default=600, help="after which no program starts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the first program's number")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--elements", type=int, default=200_000, help="in the largest tensor")
    parser.add_argument("--no-gradients", dest="gradients", action="store_false")
    parser.add_argument("--hung", type=float, default=40, help="seconds after which a program has failed")
    return parser.parse_args()


# In the workers. The parent never imports PyTorch, which would hold them all up.


def write(number, options):
    from fuzz import programs

    return programs.write(random.Random(f"{options.seed} {number}"), options.elements, options.gradients)


@lru_cache(maxsize=1)
def load(text):
    from fuzz import programs

    return programs.load(text)


def run(text, backend, hung):
    """What went wrong, if anything did, and whether this process can go on."""
    import torch

    faulthandler.dump_traceback_later(hung, exit=True)
    try:
        load(text)(backend)
    except Exception as error:
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__)[-2:]
        places = [f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames]
        where = "" if isinstance(error, AssertionError) and "close" in str(error) else f" at {', '.join(places)}"
        failure = f"{type(error).__name__}{where}: {str(error)[:600]}"
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:  # a fault on the device lasts
            return failure, False
        return failure, True
    finally:
        faulthandler.cancel_dump_traceback_later()
    return None, True


# In the parent, where a thread looks after each worker.


class Campaign:
    def __init__(self, options):
        self.options, self.deadline = options, time.monotonic() + options.seconds
        self.numbers = iter(range(options.first, options.first + options.count))
        self.outcomes = []  # a backend, a failure or None, seconds, and whether gradients were compared

    def work(self, _):
        worker = new_worker()
        while time.monotonic() < self.deadline and (number := next(self.numbers, None)) is not None:
            text, failures = worker.submit(write, number, self.options).result(), {}
            for backend in self.options.backends:
                start = time.monotonic()
                try:
                    failure, is_usable = worker.submit(run, text, backend, self.options.hung).result()
                except BrokenProcessPool:
                    failure, is_usable = "the process crashed or hung", False
                self.outcomes.append((backend, failure, time.monotonic() - start, "requires_grad" in text))
                if failure:
                    failures[backend] = failure
                if not is_usable:
                    worker.shutdown(wait=False)
                    worker = new_worker()
            if failures:
                self.show(number, text, failures)
        worker.shutdown()

    def show(self, number, text, failures):
        backend, failure = next(iter(failures.items()))
        title = f"# Program {number} of seed {self.options.seed} fails on {', '.join(failures)}"
        if sum(failure == other for _, other, *_ in self.outcomes) > MOST_SHOWN * len(failures):
            print(f"{title}, like others: {failure.splitlines()[0][:80]}\n", end="", flush=True)
            return
        comments = [f"# {line}" for line in failure.splitlines() if line]
        print("\n".join([title, *comments, text, f"check({backend!r})\n\n"]), end="", flush=True)

    def summary(self):
        for name in self.options.backends:
            totals = Counter()
            for _, failure, seconds, has_gradients in (each for each in self.outcomes if each[0] == name):
                totals.update(ran=1, failed=failure is not None, seconds=seconds, gradients=has_gradients)
            yield (
                f"{name}: {totals['ran']} programs ran, {totals['gradients']:d} of them with gradients, "
                f"and {totals['failed']:d} failed, in {totals['seconds']:.0f} s of the workers' time"
            )


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    campaign = Campaign(options := parse())
    with ThreadPoolExecutor(options.processes) as threads:
        list(threads.map(campaign.work, range(options.processes)))
    print("\n".join(campaign.summary()))
    sys.exit(any(failure for _, failure, *_ in campaign.outcomes))


if __name__ == "__main__":
    main()
