"""Scans over DTensors, on gloo processes that talk over loopback. Each group starts once, and runs all its cases."""

import json
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from cases_sharded import CASES, Rank
from conftest import in_new_process

PATIENCE = timedelta(seconds=120)
ON_KERNELS = [
    "both_directions",
    "init_exclusive_and_reset",
    "nothing_crosses_a_reset",
    "sums_and_products",
    "halves_are_rounded_once",
    "reductions",
    "matrices_beside_complex_numbers_and_ints",
    "replicated_plain_and_captured_operands",
    "other_dims_need_no_collective",
]
ON_FOUR_RANKS = ["init_exclusive_and_reset", "a_mesh_of_two_dims"]
ON_TWO_RANKS = [name for name in CASES if name not in ON_FOUR_RANKS]


def run_rank(rank, size, folder, device, backend, names):
    """Stops at a failure, after which the ranks may be out of step."""
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size, timeout=PATIENCE)
    # No case needs DTensor to move shards, which would cost traffic, and which gloo cannot do for CUDA tensors.
    library = torch.library.Library("_c10d_functional", "IMPL")
    for op in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"):
        library.impl(op, lambda *_, op=op: pytest.fail(f"DTensor ran {op}"), device.upper())
    context, outcomes = Rank(device, backend), {}
    for name in names:
        torch.manual_seed(0)
        try:
            CASES[name](context)
            outcomes[name] = None
        except BaseException:
            outcomes[name] = traceback.format_exc()
            break
        finally:
            Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


def run_group(folder, size, device, backend, names):
    def start(rank):
        arguments = rank, size, str(folder), device, backend, list(names)
        return in_new_process(run_rank, *arguments, GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(size) as pool:
        processes = list(pool.map(start, range(size)))
    outcomes = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    failures = [f"rank {rank}, {name}: {why}" for rank, each in outcomes.items() for name, why in each.items() if why]
    failures += [f"exit code {x.returncode}: {x.stderr}" for x in processes if x.returncode]
    assert not failures, "\n".join(failures)
    assert [list(each) for each in outcomes.values()] == [list(names)] * size


@pytest.mark.parametrize(("size", "names"), [(2, ON_TWO_RANKS), (4, ON_FOUR_RANKS)], ids=["2", "4"])
def test_ranks_agree_with_one_process(size, names, tmp_path):
    run_group(tmp_path, size, "cpu", "eager", names)


@pytest.mark.parametrize("names", [ON_KERNELS[part::5] for part in range(5)], ids=lambda names: names[0])
def test_two_ranks_share_a_gpu(gpu_backend, names, tmp_path):
    run_group(tmp_path, 2, "cuda", gpu_backend, names)
