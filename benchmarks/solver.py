"""`fit.minimize` beside scikit-learn, statsmodels and skglm, to the same accuracy."""

import functools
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
from jax import Array
from scipy import signal
from sklearn import datasets, linear_model

import jaxobj
from benchmarks.timing import alternate, check_equal, heading, ms, row
from jaxobj import fit, posterior

LOGISTIC = jaxobj.log_likelihood(lambda p, x: jaxobj.Bernoulli(logits=x @ p["w"] + p["b"]))
GAUSSIAN = jaxobj.log_likelihood(lambda w, x: jaxobj.Normal(x @ w, 1.0))
CLASSES = jaxobj.log_likelihood(lambda p, x: jaxobj.Categorical(logits=x @ p["w"] + p.get("b", 0)))
LEVEL = 0.75
QUANTILE = jaxobj.log_likelihood(lambda w, x: jaxobj.AsymmetricLaplace(x @ w, 1.0, level=LEVEL))
RIDGE = jaxobj.gaussian_prior(scale=1.0, select="w")
LASSO_ALPHA = 0.1


def correlated(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Standard normal columns, with a correlation of 0.9 between neighbours."""
    noise = rng.normal(size=shape)
    noise[..., 1:] *= 0.19**0.5
    return np.ascontiguousarray(signal.lfilter([1], [1, -0.9], noise))


def labelled(rng: np.random.Generator, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    x = correlated(rng, *shape)
    logits = x @ rng.normal(size=shape[-1]) * 2 / shape[-1] ** 0.5
    return x, (logits + rng.logistic(size=logits.shape) > 0).astype(float)


def classes(rng: np.random.Generator, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    logits = 0.2 * x @ rng.normal(size=(x.shape[1], 8))
    return x, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def sparse(rng: np.random.Generator, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    x = correlated(rng, rows, columns)
    return x, x[:, ::150] @ rng.normal(size=columns // 150) + rng.normal(size=rows)


def heavy_tailed(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    x = np.c_[np.ones(10_000), rng.normal(size=(10_000, 29))]
    return x, x @ rng.normal(size=30) + rng.standard_t(3, 10_000)


def logistic(x: Array, y: Array) -> tuple[Array, Array]:
    objective = jaxobj.map_objective(LOGISTIC, RIDGE)
    found = fit.minimize(objective, {"w": np.zeros(x.shape[1]), "b": 0.0}, x, y)
    return found.params["w"], found.converged


def logistic_by_sklearn(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(x, y).coef_[0]


def multinomial(x: Array, y: Array, intercepts: bool = True) -> tuple[Array, Array]:
    start = {"w": np.zeros((x.shape[1], 8))} | ({"b": np.zeros(8)} if intercepts else {})
    found = fit.minimize(jaxobj.map_objective(CLASSES, RIDGE), start, x, y)
    return found.params["w"], found.converged


def multinomial_by_sklearn(x: np.ndarray, y: np.ndarray, intercepts: bool = True) -> np.ndarray:
    peer = linear_model.LogisticRegression(solver="newton-cg", tol=1e-10, fit_intercept=intercepts)
    return peer.fit(x, y).coef_.T


def quantile(x: Array, y: Array) -> tuple[Array, Array]:
    found = fit.minimize(jaxobj.mle_objective(QUANTILE), np.zeros(x.shape[1]), x, y)
    return found.params, found.converged


def quantile_by_sklearn(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    peer = linear_model.QuantileRegressor(quantile=LEVEL, alpha=0, fit_intercept=False)
    return peer.fit(x, y).coef_


def lasso(x: Array, y: Array) -> tuple[Array, Array]:
    objective = jaxobj.map_objective(GAUSSIAN, jaxobj.laplace_prior(rate=LASSO_ALPHA * len(y)))
    found = fit.minimize(objective, np.zeros(x.shape[1]), x, y)
    return found.params, found.converged


def lasso_by_sklearn(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    peer = linear_model.Lasso(LASSO_ALPHA, fit_intercept=False, tol=1e-10, max_iter=10**5)
    return peer.fit(x, y).coef_


def evidence(objective: Any, start: Any, *data: np.ndarray) -> Any:
    def make_objective(log_scale: Array) -> Any:
        prior = jaxobj.gaussian_prior(scale=jnp.exp(log_scale), select="w")
        return jaxobj.map_objective(objective.loglik, prior)

    return posterior.maximize_evidence(make_objective, 0.0, start, *data)


FIRST_CALLS = {
    "`minimize`, logistic MAP, 700×25": ("logistic", fit.minimize),
    "`minimize`, 8 classes, 2500×70": ("classes", fit.minimize),
    "`minimize`, lasso, 1500×6000": ("lasso", fit.minimize),
    "`minimize`, quantile regression, 10000×30": ("quantile", fit.minimize),
    "`laplace_approximation`, the logistic MAP": ("fitted", posterior.laplace_approximation),
    "`maximize_evidence`, the same": ("logistic", evidence),
    "`tune_prior`, the same": (
        "fitted",
        lambda *x: posterior.tune_prior(*x, key=jax.random.key(0)),
    ),
    "`linearized`, the same": (
        "fitted",
        lambda *x: posterior.linearized(*x, key=jax.random.key(0)),
    ),
}


def first_arguments(name: str) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    if name == "classes":
        start = {"w": np.zeros((70, 8)), "b": np.zeros(8)}
        return (
            jaxobj.map_objective(CLASSES, RIDGE),
            start,
            *classes(rng, rng.normal(size=(2500, 70))),
        )
    if name == "lasso":
        objective = jaxobj.map_objective(GAUSSIAN, jaxobj.laplace_prior(rate=LASSO_ALPHA * 1500))
        return objective, np.zeros(6000), *sparse(rng, 1500, 6000)
    if name == "quantile":
        return jaxobj.mle_objective(QUANTILE), np.zeros(30), *heavy_tailed(rng)
    (x, y), start = labelled(rng, 700, 25), {"w": np.zeros(25), "b": 0.0}
    if name == "fitted":
        peer = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(x, y)
        start = {"w": peer.coef_[0], "b": float(peer.intercept_[0])}
    return jaxobj.map_objective(LOGISTIC, RIDGE), start, x, y


def first_call(work: str, gradient_alone: bool) -> float:
    """The seconds that a call takes in default precision, in a process that has run nothing."""
    jax.config.update("jax_enable_compilation_cache", False)
    name, call = FIRST_CALLS[work]
    objective, *arguments = first_arguments(name)
    gradient = jax.jit(jax.value_and_grad(objective))
    began = time.perf_counter()
    jax.block_until_ready(gradient(*arguments) if gradient_alone else call(objective, *arguments))
    return time.perf_counter() - began


def first_calls() -> None:
    def seconds(*arguments: Any) -> float:
        code = f"from benchmarks.solver import first_call; print(first_call{arguments!r})"
        runs = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(3))
        return statistics.median(map(float, runs))

    heading("The first call", "work", "ms", "jit(value_and_grad) ms", "times as long")
    for work in FIRST_CALLS:
        ours, theirs = seconds(work, False), seconds(work, True)
        row(work, ms(ours), ms(theirs), f"{ours / theirs:.1f}")


def lasso_path(x: Array, y: Array, alphas: Array) -> tuple[Array, Array]:
    def solve(w: Array, alpha: Array) -> tuple[Array, tuple[Array, Array]]:
        objective = jaxobj.map_objective(GAUSSIAN, jaxobj.laplace_prior(rate=alpha * len(y)))
        found = fit.minimize(objective, w, x, y)
        return found.params, (found.params, found.converged)

    return jax.lax.scan(solve, jnp.zeros(x.shape[1]), alphas)[1]


def contest(
    work: str,
    ours: Callable[..., Any],
    peers: dict[str, Callable[..., Any]],
    *data: np.ndarray,
    plain: bool = True,
) -> None:
    """Times later calls, plain and under `jit`. The first peer's answer must agree to 1e-6."""
    on_device, start = jax.device_put(data), time.perf_counter()
    compiled = jax.jit(ours).lower(*on_device).compile()
    waited = time.perf_counter() - start
    runs = {"jit": lambda: compiled(*on_device)} | ({"plain": lambda: ours(*data)} if plain else {})
    want = next(iter(peers.values()))(*data)
    for run in runs.values():
        answer, converged = run()
        if not converged.all():
            raise AssertionError(f"{work} did not converge.")
        check_equal(answer, want, 1e-6)
    # A peer's idle BLAS threads spin for a while, and would slow whatever runs next.
    runs |= {name: functools.partial(peer, *data) for name, peer in peers.items()}
    seconds = {name: alternate({name: run}, 1.0, 3)[name] for name, run in runs.items()}
    for name in peers:
        cells = (
            f"{ms(seconds[x])} | {seconds[name] / seconds[x]:.2f}" if x in seconds else " | "
            for x in ("plain", "jit")
        )
        row(work, name, ms(seconds[name]), *cells, f"{waited:.0f}")


def later_calls() -> None:
    import skglm  # These are slow to import, and the first calls need neither.
    import statsmodels.api as sm

    rng = np.random.default_rng(0)
    heading(
        "Later calls",
        "work",
        "peer",
        "peer ms",
        "plain ms",
        "speed",
        "jit ms",
        "speed",
        "compile s",
    )
    peers = {"newton-cholesky": logistic_by_sklearn}
    for rows, columns in ((700, 25), (40_000, 120), (500_000, 100)):
        contest(f"logistic MAP, {rows}×{columns}", logistic, peers, *labelled(rng, rows, columns))
    peers = {
        "a loop over newton-cholesky": lambda x, y: np.array([*map(logistic_by_sklearn, x, y)])
    }
    data = labelled(rng, 500, 200, 10)
    contest("500 fits of 200×10, in one `vmap`", jax.vmap(logistic), peers, *data, plain=False)

    independent = classes(rng, rng.normal(size=(2500, 70)))
    options = {"n_informative": 30, "n_classes": 8, "random_state": 0}
    redundant = datasets.make_classification(2500, 70, **options)
    for name, data, intercepts in (
        ("", independent, True),
        (", no intercepts", independent, False),
        (", correlated columns", classes(rng, correlated(rng, 2500, 70)), True),
        (", `make_classification`", redundant, True),
    ):
        ours, peer = (
            functools.partial(f, intercepts=intercepts)
            for f in (multinomial, multinomial_by_sklearn)
        )
        contest(f"8 classes, 2500×70{name}", ours, {"newton-cg": peer}, *data)

    contest("lasso, 1500×6000", lasso, {"Lasso": lasso_by_sklearn}, *sparse(rng, 1500, 6000))
    peers = {
        "QuantileRegressor": quantile_by_sklearn,
        "QuantReg": lambda x, y: sm.QuantReg(y, x).fit(LEVEL).params,
    }
    contest("quantile regression, 10000×30", quantile, peers, *heavy_tailed(rng))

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
    contest("lasso path of 100 values, 1000×100", lasso_path, peers, x, y, alphas, plain=False)

    x = rng.normal(size=(1400, 6200))
    y = x[:, :30] @ rng.normal(size=30) + rng.normal(size=1400)
    contest("lasso, 1400×6200, independent columns", lasso, {"Lasso": lasso_by_sklearn}, x, y)


def main() -> None:
    first_calls()
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        later_calls()


if __name__ == "__main__":
    main()
