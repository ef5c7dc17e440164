"""An exponential moving average as one fused kernel. Runs with or without a GPU."""

import torch

import tracekern as tk


def ema(decay, x):
    def compose(left, right):
        (a0, b0), (a1, b1) = left, right
        return a0 * a1, b0 * a1 + b1

    return tk.associative_scan(compose, (decay, (1 - decay) * x), dim=-1)[1]


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
decay = 0.9 + 0.1 * torch.rand(4, 256, device=device)
x = torch.randn(4, 256, device=device)

fast = tk.jit(ema)
print("The last averages:", fast(decay, x)[:, -1].tolist())
print("\nThe graph:", tk.make_graph(ema)(decay, x), sep="\n")
print("\nThe plan:", fast.lower(decay, x, backend="triton"), sep="\n")
print("\nThe check:", tk.testing.check(ema, decay, x), sep="\n")
