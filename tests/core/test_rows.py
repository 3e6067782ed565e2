"""The check that a model treats its rows independently."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxobj._core.rows import model_couples_rows

GROUPS = np.arange(40) // 2
COUPLED = {
    "causal": lambda x: jnp.cumsum(x),
    "anticausal": lambda x: jnp.cumsum(x[::-1])[::-1],
    "a lag": lambda x: jnp.roll(x, 1),
    "centred": lambda x: x - x.mean(),
    "less the largest": lambda x: x - x.max(),
    "by position": lambda x: x * jnp.arange(len(x)),
    "by size": lambda x: x / len(x),
}


def coupled(change, rows, most=None):
    x = jnp.linspace(1.0, 3.0, rows)
    return jax.jit(lambda: model_couples_rows(lambda w, x: w * change(x), 0.0, (x,), None, most))()


@pytest.mark.parametrize("name", COUPLED)
def test_coupling_is_seen_at_a_zero_start(name):
    assert coupled(COUPLED[name], 3) and coupled(COUPLED[name], 1001, most=16)


@pytest.mark.parametrize("rows", [1, 2, 3, 10])
def test_independent_rows_pass_and_a_closed_over_array_is_refused(rows):
    assert not coupled(jnp.sin, rows)
    if rows > 1:
        with pytest.raises(ValueError, match="close over only what all rows share"):
            coupled(lambda x: x * jnp.ones(rows), rows)


def test_coupling_within_small_groups_is_seen_and_padding_is_not_looked_at():
    def centred(w, x, group):
        return w * (x - jax.ops.segment_sum(x, group, 20)[group] / 2)

    x = jnp.where(jnp.arange(40) < 9, jnp.nan, jnp.arange(40.0))
    assert model_couples_rows(centred, 1.0, (x, jnp.asarray(GROUPS)), ~jnp.isnan(x), 8)
    assert not model_couples_rows(lambda w, x: w * x, 1.0, (x,), ~jnp.isnan(x), 8)
