"""The workloads in JAX, under the same names."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks import matrices
from benchmarks.workloads import WORKLOADS, affine, segment_count

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the GPU is shared with torch
jax.config.update("jax_enable_x64", True)  # for int64 indices
jax.config.update("jax_compilation_cache_dir", f"{tempfile.gettempdir()}/tracekern_benchmarks_jax_{os.getuid()}")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def recurrence(a: Array, b: Array, axis: int, reverse: bool = False) -> Array:
    return lax.associative_scan(affine, (a, b), reverse, axis)[1]


def cummax_index(x: Array) -> tuple[Array, Array]:
    def later_max(left: Any, right: Any) -> Any:
        return tuple(jnp.where(right[0] >= left[0], new, old) for old, new in zip(left, right))

    return lax.associative_scan(later_max, (x, lax.broadcasted_iota(jnp.int64, x.shape, 1)), axis=1)


def mingru(z: Array, h: Array) -> Array:
    gate = jax.nn.sigmoid(z.astype(jnp.float32))
    return recurrence(1 - gate, gate * h, 1).astype(h.dtype)


def selective_scan(u: Array, dt: Array, A: Array, B: Array, C: Array) -> Array:
    step = jax.nn.softplus(dt.astype(jnp.float32))[:, :, None, :]
    state = recurrence(jnp.exp(step * A[:, :, None]), step * u[:, :, None, :] * B[:, None], 3)
    return (state * C[:, None]).sum(2).astype(u.dtype)


def biquad(x: Array, a1: Array, a2: Array) -> Array:
    return matrices.biquad_by_hand(x, a1, a2, lambda combine, xs, dim: lax.associative_scan(combine, xs, axis=dim), jnp)


@jax.default_matmul_precision("highest")  # the default rounds float32 operands to 10 bits
def kalman(ys: Array, F: Array, Q: Array, H: Array, R: Array, mean: Array, covariance: Array) -> Any:
    join, zero = partial(matrices.kalman_join, jnp, jnp.eye(len(F), dtype=F.dtype)), jnp.zeros_like(F)
    prior, steps = (zero, mean, covariance, zero[0], zero), matrices.kalman_steps(jnp, ys, F, Q, H, R)
    steps = [jnp.broadcast_to(x, (len(ys), *like.shape)) for x, like in zip(steps, prior)]
    steps = tuple(x.at[0].set(first) for x, first in zip(steps, join(prior, [x[0] for x in steps])))
    return lax.associative_scan(jax.vmap(join), steps)[1:3]


def softmax(x: Array) -> Array:
    return jax.nn.softmax(x.astype(jnp.float32), 1).astype(x.dtype)


def segment_sum(x: Array, ids: Array) -> Array:
    return jax.ops.segment_sum(x, ids, segment_count(len(x)), indices_are_sorted=True)


def with_gradients(fn: Callable[..., Array], *arrays: Array) -> tuple[Array, ...]:
    result, pull_back = jax.vjp(fn, *arrays[:-1])
    return result, *pull_back(arrays[-1])


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("cumsum_1d", "cumsum_tall"), partial(jnp.cumsum, axis=0)),
    **dict.fromkeys(
        ("cumsum_rows", "cumsum_few_rows", "cumsum_short_rows", "cumsum_middle", "small_call"),
        partial(jnp.cumsum, axis=1),
    ),
    "cummax_index": cummax_index,
    "logcumsumexp": partial(lax.cumlogsumexp, axis=1),
    "ema_rows": partial(recurrence, axis=2),
    "ema_rows_reverse": partial(recurrence, axis=2, reverse=True),
    "ema_1d": partial(recurrence, axis=0),
    "mingru": mingru,
    "returns_reverse": lambda reward, done: recurrence(0.99 * (~done).astype(jnp.float32), reward, 0, reverse=True),
    "biquad": biquad,
    "lru": partial(recurrence, axis=1),
    "kalman": kalman,
    "selective_scan": selective_scan,
    **{name: segment_sum for name in WORKLOADS if name.startswith("segment_sum")},
    "matmul_tiles": lambda a, b, bias: (jnp.dot(a, b, preferred_element_type=jnp.float32) + bias).astype(a.dtype),
    "softmax": softmax,
    "softmax_long": softmax,
    "argmax_rows": partial(jnp.argmax, axis=1),
}
FUNCTIONS |= {
    name: partial(with_gradients, FUNCTIONS[name.removesuffix("_grad")])
    for name, workload in WORKLOADS.items()
    if workload.gradients
}
