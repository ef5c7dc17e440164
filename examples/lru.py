"""A linear recurrent unit: each channel decays and rotates by a complex eigenvalue, driven by a real input."""

import torch

import tracekern as tk


def compose(a0, b0, a1, b1):
    return a0 * a1, b0 * a1 + b1


def lru(u, rate, frequency, readout):
    eigenvalue = torch.exp(-rate + 1j * frequency)
    gain = torch.sqrt(1 - eigenvalue.abs() ** 2)
    _, h = tk.associative_scan(compose, (eigenvalue, gain * u), dim=-2)
    return (readout * h).real


torch.manual_seed(0)
batch, time, channels = 2, 50, 4
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    u, readout = torch.randn(batch, time, channels), torch.randn(channels, dtype=torch.complex64)
    rate, frequency = 0.05 + 0.1 * torch.rand(channels), torch.rand(channels)

fast = tk.jit(lru)
y, h = fast(u, rate, frequency, readout), 0
for t in range(time):
    h = torch.polar(torch.exp(-rate), frequency) * h + torch.sqrt(1 - torch.exp(-2 * rate)) * u[:, t]
    torch.testing.assert_close(y[:, t], (readout * h).real)

print(fast.lower(u, rate, frequency, readout, backend="triton"))
print(tk.testing.check(lru, u, rate, frequency, readout))
