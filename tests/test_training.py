"""Gradients in the corners, and with PyTorch's habits: modes, checkpoints, streams and CUDA graphs."""

import math
import weakref

import pytest
import torch
from cases import affine, ema
from conftest import DEVICE
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tracekern as tk
from benchmarks.workloads import WORKLOADS
from tracekern import associative_scan as scan


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE, requires_grad=True)


def rand(*shape, dtype=torch.float32):
    return torch.rand(shape, dtype=dtype, device=DEVICE, requires_grad=True)


def gradients(fn, *args):
    """Under cotangents that differ from place to place."""
    result = fn(*args)
    weights = torch.arange(1, result.numel() + 1, device=result.device).view(result.shape).to(result.dtype)
    return torch.autograd.grad(result, args, weights, allow_unused=True)


def agree(fn, backend, *args, **tolerances):
    assert_close(*(gradients(tk.jit(fn, backend=name), *args) for name in (backend, "ref")), **tolerances)


def test_ties_and_zeros_follow_pytorch(backend):
    def fn(x):
        extremes = x.cummax(0).values, x.cummin(0).values, x.amax(), x.max(), x.min(0).values, x.clamp(max=2)
        return torch.cat([y.flatten() for y in (*extremes, x.cumprod(0), x[:4].prod(), x.prod(0), x.relu())])

    x = leaf([2, 2, 0, 3, 0, 3, 1])
    assert_close(gradients(tk.jit(fn, backend=backend), x), gradients(fn, x))


def test_a_tied_combine_gets_the_gradient_of_the_loop(backend):
    x = leaf([1, 1, 1, 1])
    for fn in (lambda x: scan(torch.maximum, x, 0)[-1], lambda x: tk.reduce(torch.maximum, x, 0)):
        assert gradients(tk.jit(fn, backend=backend), x)[0].tolist() == [0.125, 0.125, 0.25, 0.5]


@pytest.mark.parametrize("name", ["max", "min"])
def test_tied_rows_of_a_segment_share_its_gradient(name, backend):
    x, ids = leaf([1, 1, 0, 1, 0, 0, 2, 5, 5]), torch.tensor([0, 0, 0, 0, 0, 0, 2, 3, 3], device=DEVICE)
    ours = gradients(tk.jit(lambda x: tk.segment_reduce(name, x, ids, 4), backend=backend), x)
    base = torch.full((4,), -7.0, device=DEVICE)
    assert_close(ours, gradients(lambda x: base.scatter_reduce(0, ids, x, f"a{name}", include_self=False), x))


def max_plus(left, right):
    return (left[:, :, None] + right).amax(1)


@pytest.mark.parametrize("size", [2, 3])
def test_tied_matrices(size):
    x = torch.randint(2, (6, size, size), device=DEVICE).float().requires_grad_()
    agree(lambda x: scan(max_plus, x, 0, element_ndim=2), None, x)


@pytest.mark.parametrize("combine", [max_plus, torch.matmul])
def test_large_elements(combine, backend):
    def fn(x, between):
        def product(left, right):
            return combine(combine(left, between), right)

        return scan(product, x, 0, True, element_ndim=2).sum(0) + tk.reduce(product, x, 0, element_ndim=2)

    agree(fn, backend, rand(3, 9, 9, dtype=torch.float64), rand(9, 9, dtype=torch.float64))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("exclusive", [False, True])
def test_options_with_captured_tensors(reverse, exclusive):
    reset = torch.tensor([0, 0, 1, 0, 1, 1, 0], dtype=torch.bool, device=DEVICE)[:, None]

    def fn(a, x, start, weight):
        def combine(left, right):
            return left[0] * right[0], left[1] + right[1] + left[1] * right[1] * weight

        options = {"init": (0.5, start), "exclusive": exclusive, "reset": reset}
        return torch.stack(scan(combine, (a, x), 0, reverse, **options))

    agree(fn, None, rand(7, 1), rand(7, 2), rand(2), rand())


def test_matrix_options():
    reset = torch.tensor([0, 0, 1, 0, 0], dtype=torch.bool, device=DEVICE)

    def fn(x, start, between):
        def combine(left, right):
            return left @ between @ right

        states = scan(combine, x, 0, True, init=start, reset=reset, exclusive=True, element_ndim=2)
        return states + tk.reduce(combine, x, 0, init=start, element_ndim=2)

    agree(fn, None, rand(5, 2, 2), rand(2, 2), rand(2, 2))


def test_no_nan_crosses_a_reset(backend):
    a, x = leaf([1, math.nan, 2, 3, 2]), leaf([1, math.inf, 1, 1, 1])
    reset = torch.arange(5, device=DEVICE) == 2
    state = tk.jit(lambda a, x: scan(affine, (a, x), 0, reset=reset)[1], backend=backend)
    found = torch.autograd.grad(state(a, x)[2:].sum(), (a, x))
    assert [g[2:].tolist() for g in found] == [[0, 3, 4], [10, 3, 1]]
    cotangent = torch.tensor([1, 1, math.nan, math.inf, 1], device=DEVICE)
    ones = leaf([1] * 5)
    assert torch.autograd.grad(state(ones, ones), ones, cotangent)[0][:2].tolist() == [2, 2]


def test_an_unused_result_spoils_nothing(backend):
    a, x = leaf([1e30, 1e30, 2, 0.5]), leaf([0, 0, 0, 1])  # products overflow only where they multiply no state
    _, state = tk.jit(lambda a, x: scan(affine, (a, x), 0), backend=backend)(a, x)
    assert torch.autograd.grad(state[1], a)[0].tolist() == [0, 0, 0, 0]


def test_halves_read_their_states_in_float32():
    def fn(z, h):
        return ema(1 - (gate := z.float().sigmoid()), gate * h, 0).to(h.dtype)

    z, h = (rand(200).bfloat16(), (10 + rand(200)).bfloat16())
    wide = gradients(tk.jit(fn, backend="ref"), z.float(), h.float())
    assert_close([x.float() for x in gradients(tk.jit(fn), z, h)], wide, rtol=1e-2, atol=1e-2)


def test_floats_stay_run_time_values():
    fn = tk.jit(lambda x, gamma: scan(lambda p, q: p + q + gamma * p * q, ema(gamma, x / gamma, 0), 0))
    x = rand(5)
    for gamma in (0.5, 0.25, 0.75):
        assert_close(*(gradients(lambda x: fn(x, gamma, backend=name), x) for name in (None, "ref")))  # noqa: B023


def test_which_results_and_inputs_get_gradients(backend):
    fn = tk.jit(lambda x, unused, fixed: (x.cumsum(0), fixed * 2, x.argmax(), x), backend=backend)
    x, unused = rand(3), rand(3)
    results = fn(x, unused, torch.ones(3, device=DEVICE))
    assert [y.requires_grad for y in results] == [True, False, False, True]
    (results[0].mul_(2).sum() + results[3].sum()).backward()
    assert (x.grad.tolist(), unused.grad) == ([7, 5, 3], None)


def test_only_inputs_are_saved():
    saved, args = [], (rand(4, 5), rand(3, 1, 5))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        result = tk.jit(lambda a, x: ema(a.exp(), a * x, -1).sum(0))(*args)
    assert saved == [x.shape for x in args]
    assert all(x.isfinite().all() for x in torch.autograd.grad(result.sum(), args))


def test_an_input_that_the_backward_does_not_read_is_not_kept():
    x = rand(5)
    changed = x * 2
    result = tk.cumsum(changed, 0) + tk.jit(lambda x: (x[1:].cumsum(0) + 1).sum())(changed)
    changed.zero_()
    alive = weakref.ref(changed.untyped_storage())
    del changed
    assert alive() is None
    assert torch.autograd.grad(result[0], x)[0].tolist() == [2, 8, 6, 4, 2]


def test_a_changed_input_is_noticed():
    a = rand(5) * 1
    result = tk.jit(ema)(a, a, 0)
    a.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        result.sum().backward()


def put_under_mask(x, new):
    x = x.cumsum(0)
    x[torch.arange(4, device=x.device) % 2 == 0] = new
    return x


@pytest.mark.parametrize("shapes", [((4,), ()), ((4,), (2,)), ((4, 3), (2, 1)), ((4, 3), (1, 3)), ((4, 3), (3,))])
def test_a_write_under_a_mask(backend, shapes):
    agree(put_under_mask, backend, *(rand(*shape) for shape in shapes))


def test_a_write_under_a_mask_needs_a_row_for_each_place():
    with pytest.raises(tk.TracekernError):
        torch.func.vjp(tk.jit(put_under_mask), torch.rand(4), torch.rand(3))


def test_a_gradient_that_depends_on_values(kernel_backend):
    def diagonal(x, new):
        mask = torch.arange(4, device=x.device) % 2 == 0
        return x.index_put((mask, mask), new)

    agree(diagonal, "eager", rand(4, 4), rand(2))
    with pytest.raises(tk.UnsupportedError, match="use backend='eager'"):
        gradients(tk.jit(diagonal, backend=kernel_backend), rand(4, 4), rand(2))


def test_a_window_on_an_inputs_storage():
    window = tk.jit(lambda part: part.as_strided([2], [2], 3), backend="eager")
    assert gradients(lambda x: window(x[2:]), rand(6))[0].tolist() == [0, 0, 0, 1, 0, 2]


def test_random_numbers_are_not_drawn_again():
    x = leaf([1] * 64)
    result = tk.jit(lambda x: nn.functional.dropout(x), backend="eager")(x)
    assert_close(torch.autograd.grad(result.sum(), x)[0], result.detach())


@torch.library.custom_op("tests::rounded", mutates_args=())
def rounded(x: torch.Tensor) -> torch.Tensor:
    return x.round()


rounded.register_fake(torch.empty_like)
rounded.register_autograd(lambda context, cotangent: 3 * cotangent)


def test_a_custom_op_keeps_its_gradient(backend):
    assert gradients(tk.jit(lambda x: rounded(x).cumsum(0), backend=backend), rand(2))[0].tolist() == [9, 6]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 4, device=DEVICE)

    def forward(self, x):
        return ema(self.gate(x).sigmoid(), x, 0)


def test_a_module_is_trained(backend):
    model, x = Gated(), rand(5, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    calls = tk.jit(model, backend=backend), lambda x: tk.jit(lambda f, x: f(x), backend=backend)(model.forward, x)
    for call in calls * 2:
        optimizer.zero_grad()
        call(x).sum().backward()
        expected = torch.autograd.grad(tk.jit(model, backend="ref")(x).sum(), model.gate.weight)[0]
        assert_close(model.gate.weight.grad, expected)
        optimizer.step()


@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast(backend, backward_inside):
    def outcome(name):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            result = tk.jit(model, backend=name)(x)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=backward_inside):
            return result, torch.autograd.grad(result.sum(), [x, model.gate.weight])

    model, x = Gated(), rand(5, 4)
    assert_close(outcome(backend), outcome("ref"), rtol=3e-2, atol=3e-2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(backend, mode):
    fn, a = tk.jit(ema, backend=backend), leaf([2, 3, 5])
    with mode():
        result = fn(a, a, 0)
    assert (result.tolist(), result.requires_grad) == ([2, 9, 50], False)
    assert gradients(lambda a: fn(a, a, 0), a)[0].tolist() == [52, 51, 30]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, reentrant):
    a, x = leaf([2, 3, 5]), leaf([7, 11, 13])
    fn = tk.jit(lambda a, x: ema(a, x, 0), backend=backend)
    checkpoint(lambda a, x: fn(a * 1, x).sum(), a, x, use_reentrant=reentrant).backward()
    assert a.grad.tolist() == [0, 42, 32]


def test_lower_backward_needs_a_gradient():
    with pytest.raises(tk.ArgumentError, match="requires_grad"):
        tk.jit(ema).lower_backward(torch.ones(3), torch.ones(3), 0)


def step(backend, a, x):
    result = tk.jit(ema, backend=backend, schedule=tk.Schedule("split"))(a, x, -1)
    return result.detach(), *torch.autograd.grad(result, (a, x), result.detach())


def test_a_cuda_graph_of_forward_and_backward(gpu_backend):
    a, x = rand(2, 50_000), rand(2, 50_000)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(gpu_backend, a, x)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(gpu_backend, a, x)
    for _ in range(2):
        a.detach().uniform_()
        graph.replay()
        assert_close(
            captured, step(gpu_backend, a.detach().requires_grad_(), x.detach().requires_grad_()), rtol=0, atol=0
        )


def test_graphed_modules(gpu_backend):
    class Model(Gated):
        forward = tk.jit(Gated.forward, backend=gpu_backend)

    model, x = Model(), rand(50, 4)
    expected = gradients(model, x.detach().requires_grad_())
    assert_close(gradients(torch.cuda.make_graphed_callables(model, (rand(50, 4),)), x), expected)


def test_forward_and_backward_stay_on_the_current_stream(gpu_backend):
    values = rand(2, 2, 50_000).detach()
    expected = step(gpu_backend, *(x.clone().requires_grad_() for x in values))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(values)
        torch.cuda._sleep(100_000_000)  # a kernel on any other stream would read the zeros
        late.copy_(values)
        assert_close(step(gpu_backend, *(x.clone().requires_grad_() for x in late)), expected, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_the_inputs_device_is_used(gpu_backend):
    args = rand(2, 100), rand(2, 100)
    elsewhere = step(gpu_backend, *(x.to("cuda:1") for x in args))
    assert {x.device.index for x in elsewhere} == {1}
    assert_close(elsewhere, step(gpu_backend, *args), check_device=False)


def test_the_selective_scan_trains_in_under_a_gibibyte(gpu_backend, room):
    workload, before = WORKLOADS["selective_scan_grad"], torch.cuda.memory_allocated()
    *inputs, cotangent = workload.make_inputs(DEVICE)
    torch.cuda.reset_peak_memory_stats()
    found = torch.autograd.grad(tk.jit(workload.fn, backend=gpu_backend)(*inputs), inputs, cotangent)
    assert torch.cuda.max_memory_allocated() - before < 2**30
    assert all(x.isfinite().all() for x in found)
