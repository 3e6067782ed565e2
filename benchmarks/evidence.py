"""A small network's weight decay: chosen by the evidence, and by cross-validation over a grid."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn import datasets, model_selection, preprocessing

import jaxobj
from benchmarks.timing import heading, row
from jaxobj import fit, posterior

HIDDEN, FOLDS = 8, 5
GRID = np.logspace(-4, -1, 7)


def network(params: dict[str, Array], x: Array) -> jaxobj.Bernoulli:
    hidden = jnp.tanh(x @ params["first"] + params["bias"])
    return jaxobj.Bernoulli(logits=hidden @ params["second"] + params["offset"])


LOGLIK = jaxobj.log_likelihood(network)


def with_precision(log_precision: Array) -> Any:
    return jaxobj.map_objective(LOGLIK, jaxobj.gaussian_prior(precision=jnp.exp(log_precision)))


def by_evidence(start: Any, x: np.ndarray, y: np.ndarray) -> tuple[float, Any, bool]:
    best = posterior.maximize_evidence(with_precision, 0.0, start, x, y, curvature="fisher")
    return float(jnp.exp(best.hyper)) / len(y), best.params, bool(best.converged)


def by_cross_validation(start: Any, x: np.ndarray, y: np.ndarray) -> tuple[float, Any, bool]:
    def solve(rate: float, kept: np.ndarray) -> fit.Solution:
        objective = with_precision(jnp.log(rate * kept.sum()))
        return fit.minimize(objective, start, x, y, sample_weight=kept)

    def score(rate: float, kept: np.ndarray) -> float:
        return float(jaxobj.nll(network(solve(rate, kept).params, x), y, sample_weight=~kept))

    fold = np.arange(len(y)) % FOLDS
    rate = min(GRID, key=lambda rate: sum(score(rate, fold != k) for k in range(FOLDS)))
    final = solve(rate, fold >= 0)
    return rate, final.params, bool(final.converged)


def main() -> None:
    heading(
        "Choosing a weight decay",
        "split",
        "chosen by",
        "weight decay",
        "held-out NLL",
        "seconds",
        "converged",
    )
    with jax.enable_x64(True):
        for split in range(3):
            x, y = datasets.load_breast_cancer(return_X_y=True)
            x, x_test, y, y_test = model_selection.train_test_split(
                x, y, test_size=0.4, random_state=split
            )
            scaler, rng = preprocessing.StandardScaler().fit(x), np.random.default_rng(split)
            x, x_test = scaler.transform(x), scaler.transform(x_test)
            start = {
                "first": rng.normal(size=(30, HIDDEN)) / 30**0.5,
                "bias": np.zeros(HIDDEN),
                "second": rng.normal(size=HIDDEN) / HIDDEN**0.5,
                "offset": 0.0,
            }
            for name, choose in (
                ("evidence", by_evidence),
                ("cross-validation", by_cross_validation),
            ):
                began = time.perf_counter()
                rate, params, converged = choose(start, x, y)
                seconds = f"{time.perf_counter() - began:.1f}" + " (with compiling)" * (split == 0)
                held_out = jaxobj.nll(network(params, x_test), y_test)
                row(split, name, f"{rate:.2g}", f"{held_out:.4f}", seconds, converged)


if __name__ == "__main__":
    main()
