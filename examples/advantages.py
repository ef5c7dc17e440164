"""Generalised advantage estimation: a reverse scan that starts again wherever an episode ends."""

import torch

import tracekern as tk


def compose(a0, b0, a1, b1):
    return a0 * a1, b0 * a1 + b1


def advantages(reward, value, done, gamma, lam):
    """`value` has one more step than the others: the estimate for the state after the last."""
    delta = reward + gamma * value[1:] * ~done - value[:-1]
    return tk.associative_scan(compose, (gamma * lam, delta), dim=0, reverse=True, reset=done)[1]


torch.manual_seed(0)
steps, environments, gamma, lam = 100, 4, 0.99, 0.95
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    reward, value = torch.randn(steps, environments), torch.randn(steps + 1, environments)
    done = torch.rand(steps, environments) < 0.05

result, later = tk.jit(advantages)(reward, value, done, gamma, lam), 0
for t in reversed(range(steps)):
    later = reward[t] - value[t] + gamma * (value[t + 1] + lam * later) * ~done[t]
    torch.testing.assert_close(result[t], later)

print("The first advantages:", result[0].tolist())
print(tk.testing.check(advantages, reward, value, done, gamma, lam))
