"""Draws and tails on four devices. `test_devices.py` runs these in a process of their own."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxobj
from tests.families import families
from tests.integration.sharded_cases import make_mesh

KEY = jax.random.key(0)
Z = np.linspace(-1, 1, 8, dtype=np.float32)


@families(lambda family: family.kind is not jaxobj.MultivariateNormal)
def test_draws_and_tails_trace_on_an_explicit_mesh_and_under_shard_map(family):
    def results(z, key=KEY):
        q = family.shifted(z)
        found = [*q.sample_and_log_prob(key)]
        return found + ([q.log_prob_between(z, z + 1), q.quantile(0.3)] if q.has_tails else [])

    def with_own_key(z):
        return results(z, jax.random.fold_in(KEY, jax.lax.axis_index("rows")))

    mesh = make_mesh(AxisType.Explicit, rows=4)
    split = jax.shard_map(mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    with jax.set_mesh(mesh):
        for function in (results, split(results), split(with_own_key)):
            assert all(len(x) == 8 for x in jax.eval_shape(function, jax.device_put(Z, P("rows"))))


def test_a_binomial_draws_the_same_on_a_mesh():
    def draw(z):
        return jaxobj.Binomial(jnp.full_like(z, 100), logits=z).sample(KEY)

    want = draw(Z)
    with jax.set_mesh(make_mesh(AxisType.Explicit, rows=4)):
        np.testing.assert_array_equal(draw(jax.device_put(Z, P("rows"))), want)
