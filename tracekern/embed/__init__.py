"""A jitted call as one op of a graph that torch traces: under `torch.compile`, or on fake tensors."""
