"""An exponential moving average, with a decay for each channel, as one fused kernel. Runs with or without a GPU."""

import torch

import tracekern as tk


def ema(decay, x):
    def compose(left, right):
        (a0, b0), (a1, b1) = left, right
        return a0 * a1, b0 * a1 + b1

    return tk.associative_scan(compose, (decay, (1 - decay) * x), dim=-1)[1]


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
decay = 0.9 + 0.1 * torch.rand(4, 1, device=device)
x = torch.randn(4, 256, device=device)

fast = tk.jit(ema)
averages, average = fast(decay, x), 0
for step in range(x.shape[1]):
    average = decay[:, 0] * average + (1 - decay[:, 0]) * x[:, step]
    torch.testing.assert_close(averages[:, step], average)

print("The last averages:", averages[:, -1].tolist())
print("\nThe graph:", tk.make_graph(ema)(decay, x), sep="\n")
print("\nThe plan:", fast.lower(decay, x, backend="triton"), sep="\n")
print("\nThe check:", tk.testing.check(ema, decay, x), sep="\n")
