"""The measuring commands check what they time, and survive what they run."""

import math
import os
import re
import signal
import time
from dataclasses import dataclass, replace

import pytest
import torch

from benchmarks import __main__ as workloads
from benchmarks import cases, exact, report, scaling, sweep
from benchmarks.measure import Job
from benchmarks.results import Results
from benchmarks.workers import Crew
from benchmarks.workloads import WORKLOADS, Named

SMALL = ["--device", "cpu", "--workers", "0"]


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr("benchmarks.timing.BATCH_SECONDS", 0)


def test_the_sweep_repeats_and_covers_its_ground():
    drawn = [cases.draw_case(0, index) for index in range(400)]
    assert drawn[7] == cases.draw_case(0, 7) != cases.draw_case(1, 7)
    assert {(len(each.shape), each.dim) for each in drawn} == {
        (rank, dim) for rank in range(1, 5) for dim in range(rank)
    }
    assert {len(each.layouts) for each in drawn} == set(range(1, 7))
    assert {each.dtype for each in drawn} == set(cases.OPS["cumsum"].dtypes)
    assert len({(each.backward, each.direct, each.reverse) for each in drawn}) == 8
    sizes = [math.prod(each.shape) for each in drawn]
    assert min(sizes) < 2e3 and max(sizes) > 9e8


def test_a_layout_is_what_it_says():
    x = cases.Layout((2, 0, 1), offset=3, broadcast=0).make((4, 5, 6), torch.zeros)
    assert (x.shape, x.stride(), x.storage_offset()) == ((4, 5, 6), (0, 1, 8), 3)


def test_the_sweep_checks_its_cases(tmp_path, capsys):
    assert sweep.main([*SMALL, "--scale", "1e-4", "--count", "8", "--json", str(tmp_path / "sweep.json")]) == 0
    assert "8 of 8" in capsys.readouterr().out
    rows = Results.load(tmp_path / "sweep.json").rows
    assert [row.name for row in rows] == [str(cases.draw_case(0, index, 1e-4)) for index in range(8)]


def test_the_sweep_notices_a_lost_carry(monkeypatch):
    def halves(dim, reverse, x):
        return torch.cat([half.cumsum(dim) for half in x.chunk(2, dim)], dim)

    monkeypatch.setitem(cases.OPS, "cumsum", replace(cases.OPS["cumsum"], fn=halves))
    monkeypatch.setattr(cases, "_CHECKED_ELEMENTS", 500)
    case = cases.Case("cumsum", (9, 100, 7), 1, torch.bfloat16, (cases.Layout((0, 1, 2)),))
    measured = Job(case, ("eager", "torch"), "cpu").measure()
    assert measured["eager"].failure.startswith("wrong") and measured["torch"].failure is None


def test_answers_by_blocks_are_torchs(monkeypatch):
    monkeypatch.setattr(exact, "_BLOCK", 4)
    rows = torch.randint(-9, 9, (3, 70), dtype=torch.float64)
    torch.testing.assert_close(exact.running_sum(rows), rows.cumsum(1))
    torch.testing.assert_close(exact.running_max(rows), tuple(rows.cummax(1)))


def test_scaling_has_a_line_for_each_contestant(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(scaling, "SCANNED_DIMS", {"cumsum_1d": 0})
    assert scaling.main([*SMALL, "--scale", "3e-7", "--json", str(tmp_path / "scaling.json")]) == 0
    lines = scaling.bandwidths(Results.load(tmp_path / "scaling.json"), "cumsum")
    assert {name: list(line) for name, line in lines.items()} == {"eager": [4, 16], "torch": [4, 16]}
    assert "x |" in capsys.readouterr().out.rpartition("| cumsum_1d |")[2]


@dataclass(frozen=True)
class Fatal(Job):
    def measure(self):
        os._exit(1)


@dataclass(frozen=True)
class Endless(Job):
    def compile(self):
        signal.raise_signal(signal.SIGALRM)  # as when its patience ends


def test_a_job_that_kills_or_stalls_its_worker_costs_only_itself():
    jobs = [kind(Named("small_call"), ("torch",), "cpu", 1e-5) for kind in (Fatal, Endless, Job)]
    with Crew(1, patience=200) as crew:
        crew.compile(jobs)
        measured = {job: each["torch"] for job, each in crew.measure()}
    assert [str(measured[job].failure).partition(":")[0] for job in jobs] == ["EOFError", "TimeoutError", "None"]


def test_jobs_past_the_deadline_are_left_out():
    with Crew(0, patience=1, deadline=time.monotonic()) as crew:
        crew.compile([Job(Named("small_call"), ("torch",), "cpu")])
        assert not list(crew.measure())


def test_the_report_fills_its_markers_and_leaves_the_prose(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(scaling, "SCANNED_DIMS", {})
    for name, command, arguments in [
        ("workloads", workloads, ["cumsum_rows", "--peers"]),
        ("peers", workloads, ["cumsum_rows", "--backends", "--peers", "torch"]),
        ("tuned", workloads, ["cumsum_rows", "--tuned", "--peers"]),
        ("cpu", workloads, ["ema_1d", "--peers", "torch"]),
        ("sweep", sweep, ["--only", "1"]),
        ("scaling", scaling, []),
    ]:
        assert command.main([*arguments, *SMALL, "--scale", "3e-7", "--json", str(tmp_path / f"{name}.json")]) == 0
    (page := tmp_path / "page.md").write_text(before := report.PAGE.read_text())
    report.main([str(tmp_path), "--page", str(page)])
    after, part = page.read_text(), re.compile("<!-- (?!latency|end).*?<!-- end -->", re.DOTALL)
    assert part.split(after) == part.split(before) and str(tmp_path) not in after
    assert all("CPU" in each and "|--:|" in each for each in part.findall(after))
    assert "| floor | eager | torch |" in part.findall(after)[0]
    assert "recurrence" in (tmp_path / report.CHART).read_text()


def test_every_workload_can_be_described():
    assert {report._first_input(name) for name in WORKLOADS} > {"float32 [8192, 8192]", "bfloat16 [8, 4096, 2048]"}
