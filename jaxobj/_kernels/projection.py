"""Hidden states times an output matrix, with bfloat16 products that accumulate in float32."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxobj._core.derivatives import refined
from jaxobj._kernels.platform import product_layout


def project(hidden: Array, kernel: Array, wide_kernel: Array | None) -> Array:
    """hidden @ kernel.

    A bfloat16 `kernel` is a constant, and `wide_kernel` is the same in float32. Its values are
    never read. It only receives the gradient, so that the sum over tiles is in float32.
    """
    if wide_kernel is None:
        return _product(hidden, kernel)
    return _narrow(hidden, refined(wide_kernel.astype(kernel.dtype), kernel), wide_kernel)


def _product(hidden: Array, kernel: Array, **options: Any) -> Array:
    return jnp.tensordot(hidden, kernel, 1, out_sharding=product_layout(hidden, kernel), **options)


@jax.custom_jvp
def _narrow(hidden: Array, kernel: Array, wide_kernel: Array) -> Array:
    return _product(hidden, kernel, preferred_element_type=jnp.float32)


@functools.partial(_narrow.defjvp, symbolic_zeros=True)
def _narrow_jvp(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Any]:
    # The transposes keep the algorithm, which first rounds the logits' gradients to bfloat16.
    narrowly = functools.partial(
        _product, precision=lax.DotAlgorithmPreset.BF16_BF16_F32, preferred_element_type=jnp.float32
    )
    logits, pairs = _narrow(*primals), ((tangents[0], primals[1]), (primals[0], tangents[2]))
    terms = [narrowly(*x) for x in pairs if not any(isinstance(t, SymbolicZero) for t in x)]
    return logits, sum(terms[1:], terms[0]) if terms else zero_from_primal(logits, True)
