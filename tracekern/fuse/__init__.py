"""From a graph to fused kernels."""
