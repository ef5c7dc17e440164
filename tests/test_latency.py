"""New lengths cost few traces and compilations."""

import pytest
from conftest import GPU_BACKENDS, require

from benchmarks.latency import count_for_lengths, spread_lengths
from benchmarks.workloads import ema


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_a_thousand_lengths_share_a_few_traces_and_kernels(name):
    traces, kernels = count_for_lengths(ema, 2, require(name), spread_lengths(1000, 10**6))
    assert traces <= 3 and kernels <= 20
