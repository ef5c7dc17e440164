"""Conformance cases for complex numbers, and for elements that are vectors and matrices."""

import math
from functools import partial

import torch
from cases import PRIME, Case, affine, on

import tracekern as tk
from tracekern import associative_scan as scan

c64, c128 = torch.complex64, torch.complex128


def waves(d, shape=None, dtype=c64):
    return torch.complex(d.normal(shape), d.normal(shape)).to(dtype)


def rotations(d, shape=None, dtype=c64):
    return torch.polar(d.decay(shape).cpu(), d.normal(shape).cpu()).to(d.device, dtype)


def modular_product(left, right):
    """Exact and not commutative. CUDA has no integer matmul, so it is spelled out."""
    return (left[:, :, None] * right).sum(1, dtype=torch.int32) % PRIME


def modular_matrices(d, shape=None):
    return d.ints(0, PRIME, (*(shape or d.shape), 2, 2), torch.int32)


def compose(left, right):
    (A0, b0), (A1, b1) = left, right
    return A1 @ A0, A1 @ b0 + b1


def near_identity(d, size, dtype=torch.float32):
    return (torch.eye(size, device=d.device) + d.normal((*d.shape, size, size)) / d.length).to(dtype)


def matrix(*rows):
    return torch.stack([torch.stack(row, -1) for row in rows], -2)


def biquad(x, a1, a2, dim):
    zero, one = torch.zeros_like(x), torch.ones_like(x)
    maps = matrix((a1, a2), (one, zero)), torch.stack([x, zero], -1)
    return scan(compose, maps, dim, element_ndim=(2, 1))[1][..., 0]


def homogeneous(a, b, dim):
    zero, one = torch.zeros_like(a), torch.ones_like(a)
    return scan(lambda left, right: right @ left, matrix((a, b), (zero, one)), dim, element_ndim=2)[..., 0, 1]


def in_parallel(left, right):
    """Adds inverses."""
    return left @ torch.linalg.solve(left + right, right)


def permutations(d):
    return d.uniform((*d.shape, 3)).argsort(-1)


def with_options(**options):
    def fn(xs, init, reset, dim):
        return scan(modular_product, xs, dim, init=init, reset=reset, element_ndim=2, **options)

    return Case(fn, lambda d: (modular_matrices(d), modular_matrices(d, (d.across,)), d.flags(3), d.dim))


def complex_ops(z, w, x):
    return z * w.conj() - 2j, z / w, x * z.exp(), z.sqrt(), z.log(), z.abs(), z.angle(), z.conj().imag, z == w


CASES = {
    "matrix_product": on(modular_matrices, partial(scan, modular_product, element_ndim=2)),
    "matrix_init_reset_exclusive_reverse": with_options(exclusive=True, reverse=True),
    "matrix_reduce": on(modular_matrices, partial(tk.reduce, modular_product, element_ndim=2)),
    "biquad": Case(biquad, lambda d: (d.normal(), d.decay() - 0.5, 0.5 * d.decay(), d.dim), long=True),
    "homogeneous": Case(homogeneous, lambda d: (d.decay(), d.normal(), d.dim)),
    "matrix_solve": on(lambda d: near_identity(d, 2).flip(-1), partial(scan, in_parallel, element_ndim=2)),
    "permutations": on(permutations, partial(scan, lambda left, right: right[left], element_ndim=1)),
    "large_matrices": on(
        lambda d: near_identity(d, 9), partial(scan, torch.matmul, element_ndim=2), kernels=None, folds=False
    ),
    "complex_affine": Case(
        lambda a, b, dim: scan(affine, (a, b), dim)[1], lambda d: (rotations(d), waves(d), d.dim), long=True
    ),
    "complex128_decay_over_real": Case(
        lambda a, b, dim: scan(affine, (a.conj(), b), dim, reverse=True, init=(1, 2j))[1],
        lambda d: (rotations(d, dtype=c128), d.normal(), d.dim),
    ),
    "complex_cumsum_and_prod": on(rotations, lambda z, dim: (z.cumsum(dim), z.prod(dim))),
    "complex_pointwise": Case(complex_ops, lambda d: (waves(d), waves(d, d.shape[::-1]).T, d.normal()), folds=False),
    "complex_call": on(waves, lambda z, dim: torch.fft.fft(z * math.pi, dim=dim).abs(), kernels=None, folds=False),
}
