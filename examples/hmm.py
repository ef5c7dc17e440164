"""A hidden Markov model: the forward pass and the Viterbi scores are one matrix product in two semirings."""

import torch

import tracekern as tk


def scores(start, transition, emission, total):
    """Log scores by time and state. `total` joins the paths into a state: `logsumexp` sums, and `amax` picks."""

    def product(left, right):
        return total(left[:, :, None] + right, dim=1)

    # Every row of `init` is the start, so every row of a result holds the scores.
    steps = transition + emission[:, None, :]
    return tk.associative_scan(product, steps, dim=0, init=start, element_ndim=2)[:, 0]


torch.manual_seed(0)
time, states = 30, 3
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    start, transition = torch.randn(states).log_softmax(0), torch.randn(states, states).log_softmax(1)
    emission = torch.rand(time, states).log()  # each observation's log-likelihood in each state

forward = tk.jit(scores)(start, transition, emission, torch.logsumexp)
viterbi = tk.jit(scores)(start, transition, emission, torch.amax)

probability, best = start.double().exp(), start
for t in range(time):
    probability = probability @ transition.double().exp() * emission[t].exp()
    best = (best[:, None] + transition).amax(0) + emission[t]
    torch.testing.assert_close((forward[t], viterbi[t]), (probability.log().float(), best))

print("The log-likelihood:", forward[-1].logsumexp(0).item(), "and that of the best path:", viterbi[-1].max().item())
for total in (torch.logsumexp, torch.amax):
    print(tk.testing.check(scores, start, transition, emission, total))
