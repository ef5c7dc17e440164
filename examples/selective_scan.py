"""Mamba's selective scan in plain broadcasting. The (batch, channel, state, time) tensors never reach memory."""

import torch
import torch.nn.functional as F

import tracekern as tk


def compose(a0, b0, a1, b1):
    return a0 * a1, b0 * a1 + b1


def selective_scan(u, dt, A, B, C, initial):
    """The outputs, and the state from which a later call can go on."""
    step = F.softplus(dt)[:, :, None, :]
    decay = torch.exp(step * A[:, :, None])
    drive = step * u[:, :, None, :] * B[:, None]
    _, state = tk.associative_scan(compose, (decay, drive), dim=-1, init=(1, initial))
    return (state * C[:, None]).sum(dim=2), state[..., -1]


torch.manual_seed(0)
batch, channels, states, time = 2, 3, 4, 64
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    u, dt = torch.randn(batch, channels, time), torch.randn(batch, channels, time) - 2
    A = -torch.rand(channels, states)
    B, C = torch.randn(batch, states, time), torch.randn(batch, states, time)
    initial = torch.randn(batch, channels, states)

fast = tk.jit(selective_scan)
y, final = fast(u, dt, A, B, C, initial)

h = initial
for t in range(time):
    step = F.softplus(dt[:, :, t, None])
    h = torch.exp(step * A) * h + step * u[:, :, t, None] * B[:, None, :, t]
    torch.testing.assert_close(y[:, :, t], (h * C[:, None, :, t]).sum(dim=2))
torch.testing.assert_close(final, h)

print("The last outputs:", y[0, :, -1].tolist())
print(fast.lower(u, dt, A, B, C, initial, backend="triton"))
print(tk.testing.check(selective_scan, u, dt, A, B, C, initial))
