"""Flax NNX reaches into JAX's internals, so it lags behind the newest JAX."""

import jax
import pytest


def import_nnx():
    """`flax.nnx`, or a skipped test where Flax is installed but NNX does not support this JAX."""
    import flax

    try:
        from flax import nnx
    except (ImportError, AttributeError) as error:
        pytest.skip(f"Flax {flax.__version__} has no NNX on JAX {jax.__version__}: {error}")
    return nnx
