"""Trains a small minGRU to recall the last symbol that it saw, and checks its loss against the reference's."""

import torch
import torch.nn.functional as F
from torch import nn

import tracekern as tk

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SYMBOLS, WIDTH, BATCH, LENGTH, STEPS = 8, 16, 8, 24, 40


def compose(a0, b0, a1, b1):
    return a0 * a1, b0 * a1 + b1


@tk.jit
def recurrence(z, candidate):
    gate = torch.sigmoid(z)
    return tk.associative_scan(compose, (1 - gate, gate * candidate), dim=1)[1]


class MinGRU(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, WIDTH)
        self.project = nn.Linear(WIDTH, 2 * WIDTH)
        self.predict = nn.Linear(WIDTH, SYMBOLS)
        self.backend = backend

    def forward(self, symbols):
        z, candidate = self.project(self.embed(symbols)).chunk(2, dim=-1)
        return self.predict(recurrence(z, candidate, backend=self.backend))


def batch():
    """Symbol 0 is a pause, which takes up most of a sequence."""
    symbols = torch.randint(1, SYMBOLS, (BATCH, LENGTH)) * (torch.rand(BATCH, LENGTH) < 0.25)
    last_seen = (torch.arange(LENGTH) * (symbols > 0)).cummax(1).values
    return symbols.to(DEVICE), symbols.gather(1, last_seen).to(DEVICE)


def train(backend):
    torch.manual_seed(0)
    model = MinGRU(backend).to(DEVICE)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.03), []
    for _ in range(STEPS):
        symbols, answers = batch()
        loss = F.cross_entropy(model(symbols).flatten(0, 1), answers.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


losses, expected = train(backend=None), train(backend="ref")
for step in range(0, STEPS, 10):
    print(f"step {step:2}: loss {losses[step]:.4f}, and {expected[step]:.4f} on the reference")
torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-4)
assert losses[-1] < losses[0] / 10

print(tk.testing.check(recurrence, *torch.randn(2, 2, LENGTH, 3, device=DEVICE, requires_grad=True)))
