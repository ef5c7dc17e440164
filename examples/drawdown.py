"""How far each price lies below its running peak, and when that peak was first reached."""

import torch

import tracekern as tk


def higher(peak0, day0, peak1, day1):
    rises = peak1 > peak0
    return torch.where(rises, peak1, peak0), torch.where(rises, day1, day0)


def drawdown(price):
    days = torch.arange(price.shape[-1], device=price.device)
    peak, peak_day = tk.associative_scan(higher, (price, days), dim=-1)
    return 1 - price / peak, peak_day


torch.manual_seed(0)
price = 100 * (0.02 * torch.randn(250, device="cuda" if torch.cuda.is_available() else "cpu")).cumsum(0).exp()

loss, peak_day = tk.jit(drawdown)(price)
best = 0
for day in range(len(price)):
    best = day if price[day] > price[best] else best
    assert peak_day[day] == best
    torch.testing.assert_close(loss[day], 1 - price[day] / price[best])

worst = loss.argmax()
print(f"The worst drawdown is {loss[worst]:.1%}, from day {peak_day[worst]} to day {worst}.")
print(tk.testing.check(drawdown, price))
