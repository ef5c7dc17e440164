"""Gradients and torch.func's transforms. Each is another function, which is traced and compiled like the first."""
