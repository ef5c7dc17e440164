"""The minGRU recurrence, whose gate looks only at the input: h = (1 - g) * h + g * candidate."""

import torch

import tracekern as tk


def compose(a0, b0, a1, b1):
    return a0 * a1, b0 * a1 + b1


def mingru(x, weight):
    z, candidate = (x @ weight).chunk(2, dim=-1)
    gate = torch.sigmoid(z)
    return tk.associative_scan(compose, (1 - gate, gate * candidate), dim=1)[1]


torch.manual_seed(0)
batch, time, features = 2, 50, 4
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    x, weight = torch.randn(batch, time, features), torch.randn(features, 2 * features)

fast = tk.jit(mingru)
states, h = fast(x, weight), 0
for t in range(time):
    z, candidate = (x[:, t] @ weight).chunk(2, dim=-1)
    h = (1 - z.sigmoid()) * h + z.sigmoid() * candidate
    torch.testing.assert_close(states[:, t], h)

print(fast.lower(x, weight, backend="triton"))
print(tk.testing.check(mingru, x, weight))
