"""Graph attention: a softmax over each node's incoming edges, then a weighted sum of its neighbours."""

import torch

import tracekern as tk


def attend(features, scores, source, target):
    """Edge e goes from `source[e]` to `target[e]`, and the edges are sorted by target."""
    nodes = features.shape[0]
    peak = tk.segment_reduce("max", scores, target, nodes)
    weights = (scores - peak[target]).exp()
    weights = weights / tk.segment_reduce("sum", weights, target, nodes)[target]
    return tk.segment_reduce("sum", weights[:, None] * features[source], target, nodes)


torch.manual_seed(0)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    features, scores = torch.randn(20, 4), 3 * torch.randn(90)
    source, target = torch.randint(20, (90,)), torch.randint(20, (90,)).sort().values

result = tk.jit(attend)(features, scores, source, target)
for node, row in enumerate(result):
    torch.testing.assert_close(row, scores[target == node].softmax(0) @ features[source[target == node]])
print(tk.jit(attend).lower(features, scores, source, target))
print(tk.testing.check(attend, features, scores, source, target))
