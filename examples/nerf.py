"""NeRF's compositing along rays: an exclusive product feeds a weighted sum, in one kernel."""

import torch

import tracekern as tk


def composite(density, spacing, colour):
    opacity = 1 - torch.exp(-density * spacing)  # (ray, sample)
    light_left = tk.cumprod(1 - opacity, dim=1, exclusive=True)
    return ((opacity * light_left)[..., None] * colour).sum(dim=1)  # (ray, 3)


torch.manual_seed(0)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    args = 4 * torch.rand(8, 64), torch.full((64,), 1 / 64), torch.rand(8, 64, 3)

fast = tk.jit(composite)
print("The first pixel:", fast(*args)[0].tolist())
print(fast.lower(*args, backend="triton"))
print(tk.testing.check(composite, *args))
