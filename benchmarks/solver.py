"""`fit.minimize` beside scikit-learn and skglm, in float64 and to the same accuracy."""

import statistics
import subprocess
import sys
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
CLASSES = jaxobj.log_likelihood(lambda p, x: jaxobj.Categorical(logits=x @ p["w"] + p["b"]))
RIDGE = jaxobj.gaussian_prior(scale=1.0, select="w")
LASSO_ALPHA = 0.1


def correlated(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Standard normal columns, with a correlation of 0.9 between neighbours."""
    index = np.arange(shape[-1])
    return rng.normal(size=shape) @ np.linalg.cholesky(0.9 ** np.abs(index[:, None] - index)).T


def labelled(rng: np.random.Generator, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    x = correlated(rng, *shape)
    logits = x @ rng.normal(size=shape[-1]) * 2 / shape[-1] ** 0.5
    return x, (logits + rng.logistic(size=logits.shape) > 0).astype(float)


def logistic(x: Array, y: Array) -> tuple[Array, Array]:
    objective = jaxobj.map_objective(LOGISTIC, RIDGE)
    found = fit.minimize(objective, {"w": jnp.zeros(x.shape[1]), "b": 0.0}, x, y)
    return found.params["w"], found.converged


def logistic_by_sklearn(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(x, y).coef_[0]


def multinomial(x: Array, y: Array) -> tuple[Array, Array]:
    start = {"w": jnp.zeros((x.shape[1], 10)), "b": jnp.zeros(10)}
    found = fit.minimize(jaxobj.map_objective(CLASSES, RIDGE), start, x, y)
    return found.params["w"], found.converged


def multinomial_by_sklearn(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return linear_model.LogisticRegression(solver="newton-cg", tol=1e-10).fit(x, y).coef_.T


def lasso(x: Array, y: Array) -> tuple[Array, Array]:
    objective = jaxobj.map_objective(GAUSSIAN, jaxobj.laplace_prior(rate=LASSO_ALPHA * len(y)))
    found = fit.minimize(objective, jnp.zeros(x.shape[1]), x, y)
    return found.params, found.converged


def lasso_by_sklearn(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    peer = linear_model.Lasso(LASSO_ALPHA, fit_intercept=False, tol=1e-10, max_iter=10**5)
    return peer.fit(x, y).coef_


def first_call(which: str) -> float:
    """The seconds for a 700×25 logit in default precision, in a process that has run nothing."""
    jax.config.update("jax_enable_compilation_cache", False)
    x, y = labelled(np.random.default_rng(0), 700, 25)
    objective, start = jaxobj.map_objective(LOGISTIC, RIDGE), {"w": jnp.zeros(25), "b": 0.0}
    began = time.perf_counter()
    if which == "minimize":
        jax.block_until_ready(fit.minimize(objective, start, x, y))
    else:
        jax.block_until_ready(jax.jit(jax.value_and_grad(objective))(start, x, y))
    return time.perf_counter() - began


def first_calls() -> None:
    def seconds(which: str) -> float:
        code = f"from benchmarks.solver import first_call; print(first_call({which!r}))"
        runs = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(3))
        return statistics.median(map(float, runs))

    heading("The first call", "work", "minimize ms", "jit(value_and_grad) ms", "times as long")
    ours, theirs = seconds("minimize"), seconds("gradient")
    row("logistic MAP, 700×25", ms(ours), ms(theirs), f"{ours / theirs:.1f}")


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
        for rows, columns in ((40_000, 120), (500_000, 100)):
            peers = {"newton-cholesky": logistic_by_sklearn}
            contest(
                f"logistic MAP, {rows}×{columns}", logistic, peers, *labelled(rng, rows, columns)
            )
        peers = {
            "a loop over newton-cholesky": lambda x, y: np.array([*map(logistic_by_sklearn, x, y)])
        }
        contest("1,000 fits of 200×10", jax.vmap(logistic), peers, *labelled(rng, 1000, 200, 10))

        designs = {
            "independent": rng.normal(size=(3000, 60)),
            "correlated": correlated(rng, 3000, 60),
        }
        for name, x in designs.items():
            y = (0.2 * x @ rng.normal(size=(60, 10)) + rng.gumbel(size=(3000, 10))).argmax(1)
            peers = {"newton-cg": multinomial_by_sklearn}
            contest(f"10 classes, 3000×60, {name} columns", multinomial, peers, x, y)

        x = correlated(rng, 600, 3000)
        y = x[:, ::150] @ rng.normal(size=20) + rng.normal(size=600)
        contest("sparse lasso, 600×3000", lasso, {"Lasso": lasso_by_sklearn}, x, y)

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
    first_calls()


if __name__ == "__main__":
    main()
