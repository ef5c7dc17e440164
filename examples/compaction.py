"""Stream compaction. Unlike `x[keep]`, its result has a fixed size, so the host never waits for the count."""

import torch

import tracekern as tk


def compact(x, keep):
    """A buffer that holds the kept elements in order and then zeros, and how many were kept."""
    kept_before = tk.cumsum(keep, 0, exclusive=True)
    dropped_before = torch.arange(x.shape[0], device=x.device) - kept_before
    # Dropped elements fill the buffer from its end, so that no two writes queue for one slot.
    slot = torch.where(keep, kept_before, x.shape[0] - 1 - dropped_before)
    return torch.zeros_like(x).scatter(0, slot, torch.where(keep, x, 0)), keep.sum()


torch.manual_seed(0)
x = torch.randn(500, device="cuda" if torch.cuda.is_available() else "cpu")

buffer, count = tk.jit(compact)(x, x > 1)
assert torch.equal(buffer[:count], x[x > 1]) and not buffer[count:].any()
print(f"Kept {count} of {len(x)}")
print(tk.jit(compact).lower(x, x > 1))
print(tk.testing.check(compact, x, x > 1))
