"""Random chains of views and in-place ops give PyTorch's values and gradients, or are refused."""

import random

import pytest
import torch
from conftest import DEVICE, GPU_BACKENDS, require

import tracekern as tk

PROGRAMS = 12  # for each seed
VIEWS = """
.t() .mT [1:] [-2:] [0] [None] [:,::2] [...,1::3] .flatten() .reshape(-1,2) .squeeze() .movedim(0,-1) .narrow(-1,1,2)
.unfold(-1,2,2) .unfold(0,2,1) .diagonal() .diagonal(-1) .expand(1,-1,-1) .expand(-1,-1) .chunk(2,-1)[1] .unbind()[-1]
.tensor_split(2)[0] .detach() .contiguous() .clone() .flip(0)
"""
WRITES = """
@.mul_(2) @.fill_(1.5) @.zero_() @.copy_(@.flip(0)) @.masked_fill_(@>5,-1) @[0]=3 @[@>7]=0 @[first]=2 @.cumsum_(0)
@.index_fill_(0,first,4) @.index_add_(0,first,@[:1].clone()) @.tril_() @.triu_() @.fill_diagonal_(9) @.t_()
@.unsqueeze_(0) @.squeeze_() @.resize_(2) torch.neg(@.clone(),out=@) torch._foreach_mul_([@],3)
"""


def write_program(draw):
    lines, names = [f"v0 = {draw.choice(['x * 1', 'x.clone()', 'x.cumsum(0)'])}"], ["v0"]
    for _ in range(draw.randint(3, 6)):
        name = draw.choice([names[-1], draw.choice(names)])
        if draw.random() < 0.5:
            names.append(f"v{len(names)}")
            lines.append(f"{names[-1]} = {name}{draw.choice(VIEWS.split())}")
        else:
            lines.append(draw.choice(WRITES.split()).replace("@", name))
    return "\n    ".join(["def fn(x, first):", *lines, f"return [{', '.join(f'{name} * 1' for name in names)}]"])


def draw_input(draw):
    rows, columns, offset = draw.randint(3, 5), draw.randint(4, 6), draw.choice([0, 7])
    flat = torch.arange(1.0, 1 + offset + rows * columns, device=DEVICE)[offset:]
    x = draw.choice([flat.view(rows, columns), flat.view(columns, rows).T])
    return x.requires_grad_(draw.random() < 0.5)


def results(fn, x):
    values = fn(x, torch.tensor([0], device=DEVICE))
    tracked = [y for y in values if y.requires_grad]
    weights = [torch.arange(y.numel(), device=DEVICE).view(y.shape) % 5.0 for y in tracked]
    return values, tracked and torch.autograd.grad(tracked, x, weights, materialize_grads=True)


@pytest.mark.parametrize("backend", ["eager", *GPU_BACKENDS])
@pytest.mark.parametrize("seed", range(4))
def test_random_writes(seed, backend):
    require(backend, DEVICE)
    draw, outcomes = random.Random(seed), []
    while len(outcomes) < PROGRAMS:
        text, x, scope = write_program(draw), draw_input(draw), {"torch": torch}
        exec(text, scope)
        try:
            scope["fn"](x.cpu(), torch.tensor([0]))  # where a bad index is only an exception
            expected = results(scope["fn"], x)
        except (RuntimeError, IndexError, ValueError):
            continue
        try:
            actual = results(tk.jit(scope["fn"], backend=backend), x)
        except (tk.TraceError, tk.UnsupportedError):
            outcomes.append("refused")
            continue
        torch.testing.assert_close(actual, expected, msg=lambda message, text=text: f"{message}\n{text}")
        outcomes.append("same")
    assert outcomes.count("same") > PROGRAMS // 2
