"""A bad index is never ignored: it raises on a CPU, and trips an assertion on a GPU.

test_sanitizer.py checks that the same calls touch nothing outside their tensors.
"""

import pytest
import torch
from conftest import DEVICE, in_new_process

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


def call_well_and_then_badly(name, backend):
    call(name, backend, is_bad=False)
    print("good indices pass")
    call(name, backend)


@pytest.mark.parametrize("name", FAULTS)
def test_trips_a_device_assertion(name, gpu_backend):
    done = in_new_process(call_well_and_then_badly, name, gpu_backend)  # the assertion ruins its CUDA context
    assert "good indices pass" in done.stdout, done.stderr
    assert done.returncode != 0
    assert "device-side assert" in done.stderr
