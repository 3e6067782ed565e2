"""Fixed numbers with no pattern, for probing a function.

They come from an integer hash, which gives the same in NumPy and JAX, and compiles far faster than
`jax.random`.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.types import Shape


def pseudo_random(like: Any, seed: Any) -> Any:
    """Uniform numbers between −1 and 1, none of them 0, in a NumPy or JAX vector like this one."""
    xp = jnp if isinstance(like, Array) or isinstance(seed, Array) else np
    seeds = xp.full_like(like, seed + 1, np.uint32) * np.uint32(0x9E3779B9)
    bits = xp.arange(like.size, dtype=np.uint32) + seeds
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ (bits >> np.uint32(shift))) * np.uint32(factor)
    return ((bits >> np.uint32(9)).astype(like.dtype) + 0.5) * 2.0**-22 - 1


def irregular(shape: Shape, dtype: Any) -> Array:
    """Such numbers between 0.5 and 1."""
    numbers = pseudo_random(jnp.zeros(math.prod(shape), np.float32), 0)
    return (0.75 + numbers / 4).astype(dtype).reshape(shape)


def nearby(x: Array, step: Array | float) -> Array:
    """Zeros become positive and the rest shrink, so that scales and probabilities stay valid."""
    return x + jnp.asarray(step, x.dtype) * irregular(x.shape, x.dtype) * jnp.where(x == 0, 1, -x)
