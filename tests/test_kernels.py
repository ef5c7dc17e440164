"""What the generated kernels look like, when they are reused, and the plans that only large inputs reach."""

import re
import subprocess
import sys

import pytest
import torch
from cases import PRIME, affine, modular
from conftest import GPU_BACKENDS, require

import tracekern as tk
from benchmarks.workloads import WORKLOADS
from tracekern import backends


@pytest.fixture(params=GPU_BACKENDS)
def compiler(request):
    """Each backend that generates kernels, whether or not it can run them here."""
    return require(request.param)


def ema(decay, x, dim=-1, reverse=False):
    return tk.associative_scan(affine, (decay, x), dim, reverse)[1]


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_a_scan_through_pytorch_needs_no_earlier_eager_call():
    code = """import torch, tracekern as tk
x = 2 * torch.eye(9).expand(3, 9, 9)
print(tk.jit(lambda x: tk.associative_scan(torch.matmul, x, 0, element_ndim=2), backend="triton")(x).max().item())"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "8.0\n"


def test_source_uses_the_functions_own_names(compiler):
    source = tk.jit(ema).lower(meta(8, 64), meta(8, 64), backend=compiler).source
    assert all(name in source for name in ("def ema_kernel(", "def affine(", "decay_ptr", "x_ptr"))


def test_a_name_never_becomes_code(kernel_backend, device):
    def hostile(tl, ops, block):
        return tl.cumsum(0) + ops + block

    hostile.__name__ = "x(): pass\nraise SystemExit\ndef y"
    x = torch.arange(5, device=device)
    assert torch.equal(tk.jit(hostile, backend=kernel_backend)(x, x + 1, x + 2), hostile(x, x + 1, x + 2))


def test_source_tells_dtypes_apart(compiler):
    """Machine code is cached by source."""
    negate = tk.jit(lambda x: -x, backend=compiler)
    dtypes = (torch.int32, torch.int64, torch.float32, torch.float64)
    assert len({negate.lower(meta(5, dtype=dtype)).source for dtype in dtypes}) == len(dtypes)


def test_a_kernel_serves_its_whole_bucket(compiler):
    fn = tk.jit(ema, backend=compiler)
    assert len({fn.lower(meta(rows, n), meta(rows, n)).source for rows in (600, 900) for n in (516, 700, 1020)}) == 1


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("cumsum_rows", "persistent"),
        ("cumsum_middle", "looped"),
        ("cumsum_1d", "split"),
        ("cumsum_tall", "split"),
        ("softmax_long", "split"),
        ("selective_scan", "looped"),
        ("biquad", "split"),
        ("lru", "looped"),
    ],
)
def test_default_plans(name, kind, compiler):
    lowered = tk.jit(WORKLOADS[name].fn).lower(*WORKLOADS[name].make_inputs("meta"), backend=compiler)
    assert [kernel.plan.kind for kernel in lowered.kernels] == [kind]
    assert not lowered.intermediates


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("vector", [None, 8])
def test_aligned_rows_move_as_vectors(reverse, vector, compiler):
    fn = tk.jit(ema, backend=compiler, schedule=tk.Schedule(vector=vector))
    (code,) = fn.lower(meta(512, 4000), meta(512, 4000), reverse=reverse).compile()
    accesses = re.findall(r"\b(?:ld|st)\.global\S*", code.ptx)
    assert accesses
    assert all(".v4." in access for access in accesses)


def test_indices_widen_only_when_they_must(compiler):
    fn = tk.jit(lambda x: x.cumsum(1), backend=compiler)
    for rows, dtype in ((1 << 10, torch.int32), (1 << 20, torch.int64)):
        (kernel,) = fn.lower(meta(rows, 4096)).kernels
        assert {scalar.value.dtype for scalar in kernel.program.scalars} == {dtype}


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
def test_compiles_for_other_architectures(arch, compiler):
    (code,) = tk.jit(ema, backend=compiler).lower(meta(1 << 20), meta(1 << 20)).compile(arch=arch)
    assert f".target {arch}" in code.ptx
    assert code.cubin


def test_bad_architecture_and_schedule_are_refused(compiler):
    with pytest.raises(tk.ArgumentError, match="sm_90"):
        tk.jit(ema, backend=compiler).lower(meta(9), meta(9)).compile(arch="hopper")
    with pytest.raises(tk.ArgumentError, match="power of two"):
        tk.Schedule(tile=100)
    with pytest.raises(tk.UnsupportedError, match="persistent"):
        tk.jit(ema, backend=compiler, schedule=tk.Schedule("persistent")).lower(meta(1 << 24), meta(1 << 24))


def test_a_toolchain_failure_names_the_kernel_and_the_line(compiler, monkeypatch):
    def fail(*args):
        raise RuntimeError("out of registers")

    monkeypatch.setattr(backends.get(compiler), "machine_code", fail)
    with pytest.raises(tk.BackendError, match=r"(?s)kernel ema.*out of registers.*test_kernels\.py"):
        tk.jit(ema, backend=compiler).lower(meta(9), meta(9)).compile()


def test_only_a_combine_fuses_products_into_sums(kernel_backend, device):
    """Fused, `x * scale - max` would not be zero at the maximum, and a softmax of large logits would overflow."""
    x = torch.tensor([[3e30, 1e30, -2e30]], device=device)
    assert tk.jit(lambda x: (x * 0.3).softmax(-1), backend=kernel_backend)(x).tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("kind", ["persistent", "looped", "split"])
def test_runs_of_several_vectors(kind, reverse, kernel_backend, device):
    a, b = torch.randint(1, PRIME, (2, 1, 500), generator=torch.Generator().manual_seed(0), dtype=torch.int32).to(
        device
    )
    fn = tk.jit(lambda a, b: tk.associative_scan(modular, (a, b), 1, reverse), schedule=tk.Schedule(kind, 256, 1, 1, 8))
    assert all(map(torch.equal, fn(a, b, backend=kernel_backend), fn(a, b, backend="eager")))


@pytest.mark.parametrize("width", [1, 3, 32, 256])
def test_many_segments(width, gpu_backend):
    rows, segments = 2**26 // max(width, 16) - 5, 50_000
    x = torch.randint(-8, 9, (rows, width), device="cuda", dtype=torch.int32)
    ids = (torch.rand(rows, device="cuda") ** 4 * (segments - 1)).long().sort()[0]
    got = tk.jit(lambda x, ids: tk.segment_reduce("sum", x.float(), ids, segments), backend=gpu_backend)(x, ids)
    assert torch.equal(got, x.new_zeros(segments, width).index_add(0, ids, x).float())


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((3_000_001,), 0),
        ((1500, 9001), 1),
        ((150, 70_001), 1),
        ((4099, 8200), 0),
        ((200_003, 40), 0),
        ((9, 5001, 500), 1),
    ],
)
def test_default_plans_at_awkward_sizes(shape, dim, gpu_backend):
    def fn(a, b):
        return tk.associative_scan(modular, (a, b), dim, reverse=True)[1], b.cumsum(dim) - b.amax(dim, keepdim=True)

    a, b = torch.randint(1, PRIME, (2, *shape), device="cuda", dtype=torch.int32)
    for part in (lambda a, b: fn(a, b)[0], lambda a, b: fn(a, b)[1]):
        assert torch.equal(tk.jit(part)(a, b, backend=gpu_backend), tk.jit(part)(a, b, backend="eager"))


def test_split_scan_replays_in_a_cuda_graph(gpu_backend):
    fn, x = tk.jit(lambda x: x.cumsum(0), backend=gpu_backend), torch.ones(1 << 21, device="cuda", dtype=torch.int64)
    fn(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fn(x)
    for _ in range(3):
        x.random_(100)
        graph.replay()
        assert torch.equal(y, x.cumsum(0))


@pytest.mark.parametrize("shape", [(64, 48), (48, 3), (37, 32)])
def test_transposing_kernels(shape, kernel_backend, device):
    x = torch.arange(shape[0] * shape[1], device=device, dtype=torch.int32).view(shape)
    for fn in (
        lambda x: x.t().contiguous(),
        lambda x: x.t().cumsum(1),
        lambda x: x.t().contiguous() + x.reshape(x.t().shape),
    ):
        assert torch.equal(tk.jit(fn, backend=kernel_backend)(x), fn(x))


@pytest.mark.parametrize("reverse", [False, True])
def test_very_narrow_rows(reverse, kernel_backend, device):
    def fn(a, b):
        return tk.associative_scan(modular, (a, b), 0, reverse, init=(1, 0))[1]

    a, b = torch.randint(1, PRIME, (2, 250, 2), generator=torch.Generator().manual_seed(0), dtype=torch.int32).to(
        device
    )
    fast = tk.jit(fn, schedule=tk.Schedule("looped", tile=128, warps=1, vector=1))
    assert any(dim.rounds > 1 < dim.run for dim in fast.lower(a, b).kernels[0].plan.dims.values())
    assert torch.equal(fast(a, b, backend=kernel_backend), fast(a, b, backend="eager"))


def test_a_backend_that_is_not_installed_says_what_to_install():
    code = """import sys, torch, tracekern as tk
sys.modules["cutlass"] = None
try:
    tk.jit(lambda x: x + 1, backend="cute").lower(torch.ones(3))
except tk.BackendError as error:
    print(error)"""
    message = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert re.search(r"(?s)'cute' backend is not installed.*`cute` extra.*at <string>:4", message)
