"""A biquad filter over a stream of chunks. Its two delays follow s = A @ s + B * x."""

import scipy.signal
import torch

import tracekern as tk


def compose(left, right):
    (A0, s0), (A1, s1) = left, right
    return A1 @ A0, A1 @ s0 + s1


def biquad(x, b, a, state):
    """Filters x[channel, time] as `lfilter` does, and returns the state for the next chunk too."""
    A = torch.stack([-a[1:], torch.eye(2, device=x.device)[0]], dim=1)
    B = b[1:] - a[1:] * b[0]
    _, s = tk.associative_scan(compose, (A, B * x[..., None]), dim=-1, init=(0, state), element_ndim=(2, 1))
    delayed = torch.cat([state[:, None, 0], s[:, :-1, 0]], dim=1)
    return b[0] * x + delayed, s[:, -1]


torch.manual_seed(0)
coefficients = scipy.signal.butter(2, 0.2)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    b, a = (torch.tensor(each, dtype=torch.float32) for each in coefficients)
    signal, state = torch.randn(2, 200), torch.zeros(2, 2)

fast, pieces = tk.jit(biquad), []
for chunk in signal.split(64, dim=1):
    y, state = fast(chunk, b, a, state)
    pieces.append(y)

expected = scipy.signal.lfilter(*coefficients, signal.cpu().numpy())
torch.testing.assert_close(torch.cat(pieces, dim=1).cpu(), torch.from_numpy(expected).float())

print(fast.lower(signal, b, a, state, backend="triton"))
print(tk.testing.check(biquad, signal[:, :40], b, a, state))
