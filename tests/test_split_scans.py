"""A split kernel's blocks wait for each other. None of the ways to call one may hang it, or change a bit."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import PRIME, ema, modular

import tracekern as tk

pytestmark = pytest.mark.usefixtures("gpu_backend", "watchdog")


def maps(shape):
    return tuple(torch.randint(1, PRIME, (2, *shape), device="cuda", dtype=torch.int32))


# Each has a function, a maker of its arguments, and a schedule.
KERNELS = {
    "floats": (
        lambda a, b: ema(a, b, 0),
        lambda: (torch.randn(1_000_003, device="cuda").sign(), torch.randn(1_000_003, device="cuda")),
        tk.Schedule("split"),
    ),
    "deep_tree": (
        lambda a, b: tk.associative_scan(modular, (a, b), 0, reverse=True)[1],
        lambda: maps((20_011, 5)),
        tk.Schedule("split", tile=32, radix=2, lead=3),
    ),
    "two_passes": (
        lambda x: (x - x.amax(1, keepdim=True)).cumsum(1),
        lambda: (torch.randint(0, 2**40, (3, 100_000), device="cuda"),),
        tk.Schedule("split"),
    ),
}


class Scan:
    """Calls alternate between inputs, so that a total left over from another call shows."""

    INPUTS = 3

    def __init__(self, name, backend):
        fn, make, schedule = KERNELS[name]
        torch.manual_seed(0)
        self.fn = tk.jit(fn, backend=backend, schedule=schedule)
        self.inputs = [make() for _ in range(self.INPUTS)]
        assert [kernel.plan.kind for kernel in self.fn.lower(*self.inputs[0]).kernels] == ["split"]
        self.results = [self.fn(*args) for args in self.inputs]
        tolerance = {"rtol": 0, "atol": 0.02} if self.results[0].is_floating_point() else {}
        torch.testing.assert_close(self.results[0], self.fn(*self.inputs[0], backend="eager"), **tolerance)
        torch.cuda.synchronize()

    def differs(self, call, result):
        """Stays on the device: waiting for the answer would keep calls from overlapping."""
        return (result.view(torch.int32) != self.results[call % self.INPUTS].view(torch.int32)).any()

    def mistakes(self, calls):
        """Nothing else runs between the calls."""
        results = [self.fn(*self.inputs[call % self.INPUTS]) for call in calls]
        return torch.stack([*map(self.differs, calls, results)]).sum()


@pytest.fixture(params=KERNELS)
def scan(request, gpu_backend):
    return Scan(request.param, gpu_backend)


def test_back_to_back(scan):
    assert sum(scan.mistakes(range(first, first + 50)) for first in range(0, 10_000, 50)).item() == 0


def test_eight_streams(scan):
    streams, mistakes = [torch.cuda.Stream() for _ in range(8)], []
    for _ in range(10):
        gate = torch.cuda.Event()
        torch.cuda._sleep(10_000_000)  # work queues up behind this, and then starts on all streams at once
        gate.record()
        for number, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                gate.wait()
                mistakes.append(scan.mistakes(range(number, number + 5)))
    torch.cuda.synchronize()
    assert sum(mistakes).item() == 0


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads(scan, own_streams):
    def work(number):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            return sum(scan.mistakes(range(number, number + 10)) for _ in range(10)).item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [0] * 8


def test_threads_that_race_to_compile(gpu_backend):
    """A race to one kernel's first call made CuTe's runtime hang at the next one's."""
    fn = tk.jit(lambda x, mask: (x ^ mask).cumsum(0), backend=gpu_backend, schedule=tk.Schedule("split"))
    inputs = [torch.randint(0, 99, (50_000 + 4 * number,), device="cuda") for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        for mask in range(1, 7):
            found = list(pool.map(fn, inputs, [mask] * 8))
            torch.testing.assert_close(found, [(x ^ mask).cumsum(0) for x in inputs])


def test_graph_replay(scan):
    """The graph holds two calls, and a plain call comes between replays."""
    args, mistakes = [x.clone() for x in scan.inputs[0]], []
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        changing, fixed = scan.fn(*args), scan.fn(*scan.inputs[1])
    for call in range(200):
        for x, new in zip(args, scan.inputs[call % scan.INPUTS]):
            x.copy_(new)
        graph.replay()
        mistakes += [scan.differs(call, changing), scan.differs(1, fixed), scan.mistakes([call + 1]) > 0]
    assert not torch.stack(mistakes).any()


@pytest.mark.parametrize("priority", [0, -1])
def test_a_busy_gpu(scan, priority):
    """Matrix products hold most multiprocessors, so few of the scan's blocks run at a time."""
    x, other, mistakes = torch.randn(4096, 4096, device="cuda"), torch.cuda.Stream(priority=priority), []
    torch.cuda.synchronize()
    for _ in range(20):
        with torch.cuda.stream(other):
            x @ x
        mistakes.append(scan.mistakes(range(10)))
    torch.cuda.synchronize()
    assert sum(mistakes).item() == 0
