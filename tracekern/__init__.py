"""Compiles PyTorch functions with any associative scan to fused Triton or CuTe DSL kernels."""
