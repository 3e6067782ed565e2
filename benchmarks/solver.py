"""`fit.minimize` beside scikit-learn and skglm, in float64 and to the same accuracy."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import skglm
from jax import Array
from sklearn import linear_model

import jaxobj
from benchmarks.timing import alternate, check_equal, heading, ms, row
from jaxobj import fit

LOGISTIC = jaxobj.log_likelihood(lambda p, x: jaxobj.Bernoulli(logits=x @ p["w"] + p["b"]))
GAUSSIAN = jaxobj.log_likelihood(lambda w, x: jaxobj.Normal(x @ w, 1.0))


def correlated(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Standard normal columns, with a correlation of 0.9 between neighbours."""
    index = np.arange(shape[-1])
    return rng.normal(size=shape) @ np.linalg.cholesky(0.9 ** np.abs(index[:, None] - index)).T


def labelled(rng: np.random.Generator, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    x = correlated(rng, *shape)
    logits = x @ rng.normal(size=shape[-1]) * 2 / shape[-1] ** 0.5
    return x, (logits + rng.logistic(size=logits.shape) > 0).astype(float)


def logistic(x: Array, y: Array) -> tuple[Array, Array]:
    objective = jaxobj.map_objective(LOGISTIC, jaxobj.gaussian_prior(scale=1.0, select="w"))
    found = fit.minimize(objective, {"w": jnp.zeros(x.shape[1]), "b": 0.0}, x, y)
    return found.params["w"], found.converged


def logistic_by_sklearn(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(x, y).coef_[0]


def lasso_path(x: Array, y: Array, alphas: Array) -> tuple[Array, Array]:
    def solve(w: Array, alpha: Array) -> tuple[Array, tuple[Array, Array]]:
        objective = jaxobj.map_objective(GAUSSIAN, jaxobj.laplace_prior(rate=alpha * len(y)))
        found = fit.minimize(objective, w, x, y)
        return found.params, (found.params, found.converged)

    return jax.lax.scan(solve, jnp.zeros(x.shape[1]), alphas)[1]


def contest(
    work: str, ours: Callable[..., Any], peers: dict[str, Callable[..., Any]], *data: np.ndarray
) -> None:
    on_device, start = jax.device_put(data), time.perf_counter()
    compiled = jax.jit(ours).lower(*on_device).compile()
    waited = time.perf_counter() - start
    answer, converged = compiled(*on_device)
    if not converged.all():
        raise AssertionError(f"{work} did not converge.")
    for peer in peers.values():
        check_equal(answer, peer(*data), 1e-6)
    runs = {name: lambda peer=peer: peer(*data) for name, peer in peers.items()}
    seconds = alternate({"jaxobj": lambda: compiled(*on_device), **runs})
    memory = f"{compiled.memory_analysis().temp_size_in_bytes / 2**20:.0f}"
    for name in peers:
        speed = f"{seconds[name] / seconds['jaxobj']:.2f}"
        row(work, name, ms(seconds["jaxobj"]), ms(seconds[name]), speed, f"{waited:.1f}", memory)


def main() -> None:
    rng = np.random.default_rng(0)
    heading(
        "The solver", "work", "peer", "jaxobj ms", "peer ms", "speed", "compile s", "temporary MiB"
    )
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        for rows in (50_000, 500_000):
            peers = {"newton-cholesky": logistic_by_sklearn}
            contest(f"logistic MAP, {rows}×100", logistic, peers, *labelled(rng, rows, 100))
        peers = {
            "a loop over newton-cholesky": lambda x, y: np.array([*map(logistic_by_sklearn, x, y)])
        }
        contest("1,000 fits of 200×10", jax.vmap(logistic), peers, *labelled(rng, 1000, 200, 10))

        x = correlated(rng, 1000, 100)
        y = x[:, ::10] @ rng.normal(size=10) + rng.normal(size=1000)
        alphas = np.abs(y @ x).max() / 1000 * np.logspace(0, -3, 100)
        by_skglm = skglm.Lasso(fit_intercept=False, tol=1e-10)
        peers = {
            "lasso_path": lambda x, y, a: (
                linear_model.lasso_path(x, y, alphas=a, tol=1e-12, max_iter=10**5)[1].T
            ),
            "skglm": lambda x, y, a: by_skglm.path(np.asfortranarray(x), y, a)[1].T,
        }
        contest("lasso path of 100 values, 1000×100", lasso_path, peers, x, y, alphas)


if __name__ == "__main__":
    main()
