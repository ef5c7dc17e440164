"""Top-p filtering. PyTorch sorts; the softmax, the scan and the mask are one kernel."""

import torch

import tracekern as tk


def top_p(logits, p):
    """The likeliest tokens that together reach `p`: their logits in falling order, then -inf, and their ids."""
    ordered, tokens = logits.sort(dim=-1, descending=True)
    mass_before = tk.cumsum(ordered.softmax(dim=-1), dim=-1, exclusive=True)
    return ordered.masked_fill(mass_before >= p, -torch.inf), tokens


torch.manual_seed(0)
logits = 3 * torch.randn(4, 200, device="cuda" if torch.cuda.is_available() else "cpu")

fast = tk.jit(top_p)
for p in (0.5, 0.9):  # a new float compiles nothing
    print(f"Tokens kept at p = {p}:", fast(logits, p)[0].isfinite().sum(-1).tolist())
print(fast.lower(logits, 0.9, backend="triton"))
print(tk.testing.check(top_p, logits, 0.9))
