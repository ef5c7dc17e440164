"""A bad index is never ignored: it raises on a CPU, and trips an assertion on a GPU.

test_sanitizer.py checks that the same calls touch nothing outside their tensors.
"""

from contextlib import ExitStack

import pytest
import torch
from conftest import DEVICE
from forks import new_worker

import tracekern as tk

ROWS, PLACES = 300, 8


def gather(x, index):
    return x[:PLACES].gather(0, index).cumsum(0)


def index_add(x, index):
    return x[:PLACES].index_add(0, index, x)


def scatter(x, index):
    return x[:PLACES].scatter(0, index, x)


def segment_sum(x, index):
    return tk.segment_reduce("sum", x, index, PLACES)


def tile_scatter(x, index):
    return tk.tile_map(lambda tile: tk.scatter_add(index[tile], x[tile]), x.shape, block=64, out_shape=(PLACES,))


# A function, and a position among good, sorted indices with the bad one that goes there.
FAULTS = {
    "gather_past_the_end": (gather, 1, PLACES),
    "gather_negative": (gather, 1, -1),
    "gather_past_32_bits": (gather, 1, 2**32),
    "index_add_past_the_end": (index_add, -1, PLACES),
    "scatter_negative": (scatter, 200, -1),
    "tile_scatter_past_32_bits": (tile_scatter, -1, 2**32),
    "segment_past_the_end": (segment_sum, -1, PLACES),
    "segment_negative": (segment_sum, 0, -1),
    "segment_unsorted": (segment_sum, 256, 0),
}


def call(name, backend, is_bad=True):
    fn, position, bad = FAULTS[name]
    index = torch.arange(ROWS) * PLACES // ROWS
    if is_bad:
        index[position] = bad
    return tk.jit(fn, backend=backend)(torch.ones(ROWS).to(DEVICE), index.to(DEVICE)).cpu()


@pytest.mark.skipif(DEVICE.type == "cuda", reason="on CUDA a bad index trips an assertion instead")
@pytest.mark.parametrize("name", FAULTS)
def test_raises(name, backend):
    with pytest.raises(IndexError):
        call(name, backend)


def outcome(name, backend):
    call(name, backend, is_bad=False)
    try:
        call(name, backend)
    except RuntimeError as error:
        return str(error)
    return "it was ignored"


def test_trips_a_device_assertion(gpu_backend, watchdog):
    """An assertion ruins its CUDA context, so each has a process of its own."""
    with ExitStack() as stack:
        calls = {name: stack.enter_context(new_worker()).submit(outcome, name, gpu_backend) for name in FAULTS}
    assert not {name: each.result() for name, each in calls.items() if "device-side assert" not in each.result()}
