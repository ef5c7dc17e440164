"""Faults that random programs found, each cut down to a few lines."""

import math
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import affine
from conftest import DEVICE, GPU_BACKENDS, require
from fuzz.harness import Check, Input, peak
from test_architectures import resources

import tracekern as tk
from tracekern.backends.gpu import check_shared_memory
from tracekern.lower.program import lets


def scaled_rows(x, y):
    return x.cumsum(0)[:, None] * y


def test_a_scan_beside_a_wider_value(kernel_backend):
    """Triton 3.6 gave the scan's dim of 1 the layout of a vector, and then failed to compile it."""
    fn = tk.jit(scaled_rows, backend=kernel_backend, schedule=tk.Schedule("persistent", warps=8, vector=8))
    x, y = torch.arange(32.0, device=DEVICE), torch.arange(32.0 * 64, device=DEVICE).view(32, 64)
    fn.lower(x, y).compile()
    assert torch.equal(fn(x, y), scaled_rows(x, y))


def test_an_ordered_reduction_beside_a_wider_value(kernel_backend):
    """Triton's scan took its carry from the wrong lane where lower lanes held copies."""

    def fn(a, b, y):
        total = tk.reduce(affine, (a | 1, b), 1, keepdim=True)[1]
        return tk.cumsum(total, 0, reverse=True).unsqueeze(2) * y

    a, b = torch.randint(1, 999, (2, 2, 19), generator=torch.Generator().manual_seed(0), dtype=torch.int32).to(DEVICE)
    y, fast = torch.arange(1, 4, dtype=torch.int32, device=DEVICE), tk.jit(fn, backend=kernel_backend)
    assert torch.equal(fast(a, b, y), fast(a, b, y, backend="ref"))


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_split_kernel_leads_by_no_more_than_its_tiles(backend):
    fn = tk.jit(lambda x: x.log_softmax(0), backend=require(backend), schedule=tk.Schedule("split", tile=2))
    (kernel,) = fn.lower(torch.ones(16, 8)).kernels
    assert kernel.plan.lead <= 16 * 8 // 2


def test_the_gradient_of_a_long_logcumsumexp_does_not_drift():
    x = torch.randn(150_000, generator=torch.Generator().manual_seed(0)).to(DEVICE).requires_grad_()
    (got,) = torch.autograd.grad(tk.jit(lambda x: x.logcumsumexp(0))(x).sum(), x)
    (want,) = torch.autograd.grad(x.double().logcumsumexp(0).sum(), x)
    torch.testing.assert_close(got, want, rtol=5e-6, atol=0)


def test_the_gradient_of_a_maximum_lowers_from_meta_tensors():
    x = torch.empty(8, 16, device="meta", requires_grad=True)
    assert len(tk.jit(lambda x: x.max(1).values, backend=require("triton")).lower_backward(x).kernels) == 1


def test_a_split_total_that_is_never_used(kernel_backend):
    """Triton 3.6 crashed on the loop that waits for it."""
    fn = tk.jit(lambda x: x.all() | torch.ones_like(x[0]), backend=kernel_backend, schedule=tk.Schedule("split", 128))
    x = torch.zeros(200, dtype=torch.bool, device=DEVICE)
    fn.lower(x).compile()
    assert fn(x)


def test_bytes_that_change_lanes(kernel_backend):
    """Triton 3.6 packed four to a word, and put some in the wrong place."""

    def fn(table, index, ids, signs):
        rows = table.gather(2, index).movedim(2, 0)
        return tk.segment_reduce(affine, (signs, rows), ids, 300, init=(1, 2))[1]

    torch.manual_seed(0)
    table = torch.randint(5, (400, 32, 2), dtype=torch.uint8).permute(2, 1, 0)
    index, ids = torch.randint(400, (2, 32, 37)), torch.randint(300, (37,), dtype=torch.int32).sort()[0]
    arguments = [x.to(DEVICE) for x in (table, index, ids, torch.randint(-1, 2, (37, 2, 32), dtype=torch.int8))]
    fast = tk.jit(fn, backend=kernel_backend, schedule=tk.Schedule("split", 128, 4, vector=2, radix=2, lead=1))
    assert torch.equal(fast(*arguments), fast(*arguments, backend="eager"))


def test_a_reverse_scan_of_odd_rows_loads_each_input_once():
    """A load for each position of a run took Triton 3.6 minutes to lay out."""
    schedule = tk.Schedule("looped", tile=64, width=4, warps=1, prefetch=False)
    fn = tk.jit(lambda x: tk.cumsum(x.cumsum(1), 1, reverse=True), backend=require("triton"), schedule=schedule)
    source = fn.lower(torch.ones(5, 129)).source
    assert "runs.load_scalars(" in source and "runs.load(" not in source


def test_a_sum_over_lanes_that_are_not_side_by_side(kernel_backend):
    """Triton 3.6 reduced over the wrong lanes, in a layout that it had chosen for a narrow load."""

    def fn(decay, x, start, y):
        return tk.associative_scan(affine, (decay, x), 1, init=(1, start))[1] * y

    torch.manual_seed(0)
    x, y = (torch.randint(-4, 5, shape).movedim(0, -1) for shape in ((31, 2), (31, 2, 2)))
    arguments = [
        each.to(DEVICE, torch.float32).requires_grad_() for each in ((x | 1).sign().contiguous(), x, torch.ones(2), y)
    ]
    fast = tk.jit(fn, backend=kernel_backend)
    fast.lower_backward(*arguments).compile()
    cotangent = arguments[-1].detach().contiguous()
    got, want = (torch.autograd.grad(fast(*arguments, backend=b), arguments, cotangent) for b in (None, "ref"))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_a_variance_over_lanes_that_are_not_side_by_side(kernel_backend):
    """The same, across warps."""

    def fn(x, y):
        before = tk.cumsum((x.unsqueeze(3) * y).var(2, keepdim=True), 3, exclusive=True)
        return (before[..., 1:] - before[..., :-1]).sum(3)

    torch.manual_seed(0)
    x, y = torch.randn(2, 5, 128, device=DEVICE)[..., ::2], torch.randn(16, device=DEVICE)
    fast = tk.jit(fn, backend=kernel_backend)
    fast.lower(x, y).compile()
    torch.testing.assert_close(fast(x, y), fast(x, y, backend="ref"), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("element_ndim", [0, 1])
def test_a_reduction_whose_init_ties_with_its_elements(backend, element_ndim):
    """The gradient was that of `combine(init, total)`, and not the loop's."""
    fn = tk.jit(lambda x, init: tk.reduce(torch.minimum, x, 0, init=init, element_ndim=element_ndim), backend=backend)
    x, init = (torch.ones(shape, device=DEVICE, requires_grad=True) for shape in ((3, 2), (2,)))
    fn(x, init).sum().backward()
    assert x.grad[:, 0].tolist() == [0.125, 0.25, 0.5] and init.grad.tolist() == [0.125, 0.125]


def test_the_gradient_of_a_captured_half_is_summed_in_float32(kernel_backend):
    """Step by step in bfloat16, as in the reference, the sum stops at 256."""
    x = torch.zeros(385, dtype=torch.bfloat16, device=DEVICE)
    toll = x.new_ones((), requires_grad=True)
    tk.jit(lambda x: tk.reduce(lambda left, right: left + right + toll, x, 0), backend=kernel_backend)(x).backward()
    assert toll.grad == 384


@torch.library.custom_op("tests::in_memory_order", mutates_args=())
def in_memory_order(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.numel(),), (1,)).clone()


in_memory_order.register_fake(lambda x: x.new_empty(x.numel()))


@pytest.mark.parametrize("view", [torch.t, lambda x: x[:1].expand(3, 4), lambda x: x[:, ::2]])
def test_a_custom_op_gets_the_contiguous_copy_that_was_asked_for(backend, view):
    x = torch.arange(12.0, device=DEVICE).view(3, 4)
    fn = tk.jit(lambda x: in_memory_order(view(x).contiguous()), backend=backend)
    assert torch.equal(fn(x), view(x).flatten())


@pytest.mark.parametrize("options", [{}, {"bias": False, "bidirectional": True, "batch_first": True}])
def test_an_lstm_on_the_cpu(options):
    """Its op returns None for a workspace that its backward reads, and trusts its operands to be contiguous."""
    torch.manual_seed(0)
    layer, x = torch.nn.LSTM(4, 3, **options), torch.randn(3, 2, 4, requires_grad=True)

    def fn(x):
        y, (h, c) = layer(x)
        return y.cumsum(0) + h.sum() * c.sum()

    results = tk.jit(fn, backend=require("triton"))(x), fn(x)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [x, *layer.parameters()]) for y in results))


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_a_kernel_that_needs_too_much_shared_memory(name):
    lowered = tk.jit(scaled_rows, backend=require(name)).lower(torch.ones(1024), torch.ones(1024, 1))
    (kernel,), (code,) = lowered.kernels, lowered.compile()
    check_shared_memory(kernel, code, code.shared_bytes)
    with pytest.raises(tk.UnsupportedError, match=r"bytes of shared memory.*smaller `tile`.*'scaled_rows'"):
        check_shared_memory(kernel, code, code.shared_bytes - 1)


@pytest.mark.parametrize("name", GPU_BACKENDS)
@pytest.mark.parametrize("shape", [(512, 8, 8), (16, 64, 32), (32, 512, 128)])
def test_a_split_kernel_with_wide_totals_polls_few_words(name, shape):
    """Each thread waited for hundreds, which took minutes to compile, and more shared memory than a GPU has."""

    def fn(a, x):
        return tk.associative_scan(affine, (a, x.cumsum(0).cumsum(2)), 1, reverse=True)[1]

    for kernel in tk.jit(fn, backend=require(name)).lower(*torch.empty(2, *shape, device="meta")).kernels:
        for words in (statement.results for statement in lets(kernel.program.body) if statement.op == "wait"):
            assert len(words) * math.prod(dim.extent for dim in words[0].dims) <= 128 * kernel.plan.threads


@pytest.mark.parametrize(
    ("schedule", "advice"),
    [(tk.Schedule("looped", tile=1024), "lower `tile`"), (tk.Schedule("looped", tile=256, warps=1), "raise `warps`")],
)
def test_a_schedule_that_would_take_minutes_to_compile(schedule, advice):
    fn = tk.jit(lambda x: tk.associative_scan(affine, (x, x.cumsum(0)), 1)[1], schedule=schedule)
    with pytest.raises(tk.UnsupportedError, match=advice):
        fn.lower(torch.empty(64, 4096, dtype=torch.int64, device="meta"))


def test_a_second_board_whose_totals_thread_zero_publishes(watchdog):
    """ptxas 13.3 sent a node's total to the wrong word, and the kernel waited for it for ever."""

    def fn(scores, payloads, decay, ids):
        return tk.segment_reduce(affine, (decay, tk.reduce(peak, (scores, payloads), 0)[1]), ids, 40, init=(1, 2))[1]

    torch.manual_seed(0)
    scores, payloads = torch.randint(-9, 9, (128, 16), dtype=torch.int16), torch.randint(9, (128, 16)).bfloat16()
    ids = torch.randint(40, (16,)).sort()[0]
    arguments = [x.to(DEVICE) for x in (scores, payloads, torch.ones(16).bfloat16(), ids)]
    fast = tk.jit(fn, backend=require("cute"))
    for code in fast.lower(*arguments).compile():
        for thread_id in re.findall(r"(%r\d+), %tid\.x", code.ptx):
            assert not re.search(rf"setp\S+\s+%p\d+, {thread_id}, 0;", code.ptx)
    if DEVICE.type == "cuda":
        assert torch.equal(fast(*arguments), fast(*arguments, backend="ref"))


def test_threads_take_turns_until_a_cute_kernel_has_run():
    require("cute")
    from tracekern.backends.cute import with_first_call_alone

    inside, company, start = [], [], threading.Barrier(4)

    def kernel(number):
        inside.append(number)
        time.sleep(0.02)
        company.append(len(inside))
        inside.remove(number)

    launcher = with_first_call_alone(kernel)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: (start.wait(), launcher(number)), range(4)))
    assert company[0] == 1
    assert len(company) == 4


def test_a_tile_that_gathers_one_row(kernel_backend):
    """Triton folded the tile's pointers into one, and failed on the hints that it kept."""

    def fn(table, index, ids):
        return tk.segment_reduce("mean", table[index], ids, 1)

    arguments = [x.to(DEVICE) for x in (torch.arange(32.0).view(32, 1), torch.tensor([-3]), torch.tensor([0]))]
    fast = tk.jit(fn, backend=kernel_backend, schedule=tk.Schedule("looped", tile=32, width=2, warps=2))
    fast.lower(*arguments).compile()
    assert fast(*arguments).tolist() == [[29]]


def test_a_scan_whose_threads_hold_an_element_twice(kernel_backend):
    """Triton 3.6 gave the ends of runs a layout for whole runs, and then failed to compile their scan."""

    def fn(x, y, ids):
        return tk.segment_reduce("sum", (x.unsqueeze(1) * y).movedim(1, 0), ids, 5)

    torch.manual_seed(0)
    x, y = (torch.randint(-4, 5, shape).to(DEVICE, torch.bfloat16) for shape in ((65, 32, 16), (1, 4, 32, 1)))
    arguments = x, y, torch.tensor([0, 2, 2, 4], dtype=torch.int32, device=DEVICE)
    fast = tk.jit(fn, backend=kernel_backend)
    assert all(code.cubin for code in fast.lower(*arguments).compile())
    if DEVICE.type == "cuda":  # the interpreter takes minutes
        assert torch.equal(fast(*arguments), fast(*arguments, backend="ref"))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_integer_becomes_a_bfloat16_by_way_of_float32(kernel_backend, dtype):
    """Both toolchains merged the two roundings. The first makes a tie of this number, which the second rounds down."""
    x = torch.tensor([2**30 + 2**22 + 1] * 3, dtype=dtype, device=DEVICE)
    fast = tk.jit(lambda x: (x.bfloat16(), (x.float() * 1).bfloat16()), backend=kernel_backend)
    assert not re.search(r"cvt\S*\.bf16\.s", fast.lower(x).compile()[0].ptx)
    assert [y.tolist() for y in fast(x)] == [[2**30] * 3] * 2


def test_a_kernel_that_must_spill_gets_all_the_registers(tmp_path):
    """ptxas 12.8 took 32, and in recomputing an address read a register that it had overwritten."""

    def fn(x, decay, last, outer_decay):
        shifted = torch.cat([x[:, :1], x[:, :-1]], 1)
        rows = tk.associative_scan(affine, (decay, shifted), 2, reverse=True, init=(1, 2), exclusive=True)[1]
        return [tk.associative_scan(affine, (outer_decay, torch.cat([rows, last])), 0, init=(1, 2))[1]]

    inputs = [
        Input((65, 65, 16), torch.float64, -4, 4, layout="expanded"),
        Input((65, 65, 1), torch.float64, -1, 1, "signs"),
        Input((1, 65, 16), torch.bfloat16, -4, 4, layout="rotated"),
        Input((1, 65, 16), torch.float64, -1, 1, "signs", requires_grad=True),
    ]
    backward = tk.jit(fn, backend=require("triton")).lower_backward(*(x.make(0, DEVICE) for x in inputs))
    registers, _ = resources(backward.compile()[-1].cubin, tmp_path)
    assert registers == 255
    if DEVICE.type == "cuda":
        Check(fn, [inputs])("triton")


def test_an_unused_lane_of_a_vector_overflows():
    """LLVM shifted a pair of positions at once, and what one lost reached the other, so rows went missing."""

    def fn(x, y, rows):
        return (x.view(40, 1, 2, 1) * y).cummin(0).values.gather(0, rows)

    x = Input((40, 2, 1), torch.int8, 1, 4).make(0, DEVICE)
    y = Input((40, 3, 2, 1), torch.int8, -4, 4, layout="window").make(1, DEVICE)
    rows = torch.tensor([3, 16, 20, 24, 28, 39], device=DEVICE).view(1, 3, 2, 1)
    fast = tk.jit(fn, backend=require("triton"), schedule=tk.Schedule("persistent", warps=2, vector=2))
    assert not re.search(rf"mul\.wide.*{2**28};", fast.lower(x, y, rows).compile()[0].ptx)
    assert torch.equal(fast(x, y, rows), fn(x, y, rows))
