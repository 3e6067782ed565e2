"""The value of each `log_cdf` and `quantile` on a million points, and its first call."""

import sys
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
from jax.scipy import special, stats

import jaxobj
from benchmarks.families import FAMILIES, UNCHECKED
from benchmarks.timing import check_equal, heading, ms, race, row


def _student_t(z: Any, y: Any) -> Any:
    return jnp.log(numpyro.StudentT(4.0, z, 0.7, **UNCHECKED).cdf(y))


# Each function takes a linear predictor z and data like those of the named family.
TAILS: dict[str, dict[str, Callable[..., Any]]] = {
    "Normal log_cdf": {
        "jaxobj": lambda z, y: jaxobj.Normal(z, 0.7).log_cdf(y),
        "jax.scipy": lambda z, y: stats.norm.logcdf(y, z, 0.7),
    },
    "Normal quantile": {
        "jaxobj": lambda z, y: jaxobj.Normal(y, 0.7).quantile(special.expit(z)),
        "jax.scipy": lambda z, y: stats.norm.ppf(special.expit(z), y, 0.7),
    },
    "Laplace log_cdf": {
        "jaxobj": lambda z, y: jaxobj.Laplace(z, 0.7).log_cdf(y),
        "jax.scipy": lambda z, y: jnp.log(stats.laplace.cdf(y, z, 0.7)),
    },
    "Logistic log_cdf": {
        "jaxobj": lambda z, y: jaxobj.Logistic(z, 0.7).log_cdf(y),
        "jax.scipy": lambda z, y: jnp.log(stats.logistic.cdf(y, z, 0.7)),
    },
    "Gamma log_cdf": {
        "jaxobj": lambda z, y: jaxobj.Gamma(3.0, jnp.exp(z)).log_cdf(y),
        "jax.scipy": lambda z, y: stats.gamma.logcdf(y, 3.0, scale=jnp.exp(-z)),
    },
    "Poisson log_cdf": {
        "jaxobj": lambda z, y: jaxobj.Poisson(log_rate=z / 2).log_cdf(y),
        "jax.scipy": lambda z, y: jnp.log(stats.poisson.cdf(y, jnp.exp(z / 2))),
    },
    "Beta log_cdf": {
        "jaxobj": lambda z, y: jaxobj.Beta(jnp.exp(z / 2), 5.0).log_cdf(y),
        "jax.scipy": lambda z, y: stats.beta.logcdf(y, jnp.exp(z / 2), 5.0),
    },
    "Binomial log_survival": {
        "jaxobj": lambda z, y: jaxobj.Binomial(20, logits=z / 2).log_survival(y),
        "jax.scipy": lambda z, y: jnp.log(special.betainc(y + 1, 20 - y, special.expit(z / 2))),
    },
    "NegativeBinomial log_cdf": {
        "jaxobj": lambda z, y: jaxobj.NegativeBinomial(log_mean=z, concentration=4.0).log_cdf(y),
        "jax.scipy": lambda z, y: jnp.log(special.betainc(4.0, y + 1, 4 / (4 + jnp.exp(z)))),
    },
    "StudentT log_cdf": {
        "jaxobj": lambda z, y: jaxobj.StudentT(4.0, z, 0.7).log_cdf(y),
        "NumPyro": _student_t,
    },
}


def main(names: list[str]) -> None:
    heading("Tails", "function", "ms", "speed", "first call: s")
    rng = np.random.default_rng(0)
    for name in (x for x in TAILS if not names or x.split()[0] in names):
        y = jnp.asarray(FAMILIES[name.split()[0]][0](rng), jnp.float32)
        found = race(TAILS[name], jnp.asarray(rng.normal(size=y.shape), jnp.float32), y, budget=0.7)
        ours, ((peer, theirs),) = found.pop("jaxobj"), found.items()
        usual = np.abs(ours.output) < 5  # Further out the others are inaccurate.
        check_equal(ours.output[usual], theirs.output[usual], 1e-3)
        speed = f"{theirs.seconds / ours.seconds:.2f} ({peer})"
        row(name, ms(ours.seconds), speed, f"{ours.compile_seconds:.1f}")


if __name__ == "__main__":
    main(sys.argv[1:])
