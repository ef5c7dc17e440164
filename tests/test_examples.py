"""The examples and the benchmark command run as a user runs them."""

import json
import os
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import HUNG_SECONDS

from benchmarks import exact
from benchmarks.__main__ import main
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
SHARDED = ROOT / "examples/sharded.py"
EXAMPLES = sorted(set(ROOT.glob("examples/*.py")) - {SHARDED})
SMALL_BENCHMARK = ["--device", "cpu", "--scale", "1e-5", "--workers", "0", "--peers", "torch"]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs_and_checks_itself(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert "triton: agrees with ref" in capsys.readouterr().out


def test_sharded_example_runs_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    command = [*torchrun, "--nproc-per-node", "2", SHARDED]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=HUNG_SECONDS)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("agrees with one process") == 2


def test_benchmark_checks_and_reports_every_workload(tmp_path, capsys):
    assert main([*SMALL_BENCHMARK, "--json", str(tmp_path / "results.json")]) == 0
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [row["name"] for row in rows] == list(WORKLOADS)
    assert all(row["measurements"]["eager"]["error"] <= 1 for row in rows)
    assert "geometric mean" in capsys.readouterr().out


def test_benchmark_fails_on_a_lost_carry(monkeypatch, capsys):
    def without_carry(decay, x):
        return torch.cat([WORKLOADS["ema_1d"].fn(*tile) for tile in zip(decay.chunk(2), x.chunk(2))])

    monkeypatch.setitem(WORKLOADS, "broken", replace(WORKLOADS["ema_1d"], fn=without_carry))
    assert main(["broken", *SMALL_BENCHMARK]) == 1
    assert "wrong" in capsys.readouterr().out


def test_benchmark_answer_is_the_loop():
    a, b = torch.rand(2, 11, dtype=torch.float64), torch.rand(2, 11, dtype=torch.float64)
    h, states = 0, []
    for step in reversed(range(11)):
        states.insert(0, h := a[:, step] * h + b[:, step])
    torch.testing.assert_close(exact.recurrence(a, b, 1, reverse=True), torch.stack(states, 1))
