"""A branch that `vmap` does not turn into computing both sides."""

import jax
from jax import Array


@jax.custom_batching.custom_vmap
def any_in_batch(flag: Array) -> Array:
    """The flag; under `vmap`, whether any is set, so that a `cond` on it stays a real branch."""
    return flag


@any_in_batch.def_vmap
def _any_in_batch_vmap(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return any_in_batch(flag.any()), False
