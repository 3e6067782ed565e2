"""Compares the MAP with weight decay, on real data. Run `python -m jaxobj.demo`."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

import jaxobj
from jaxobj import fit

try:
    from matplotlib.figure import Figure
    from sklearn import datasets, linear_model, preprocessing
except ModuleNotFoundError as error:
    raise SystemExit(
        f"The demo needs scikit-learn and matplotlib, and {error.name} is missing. Install them "
        'with: pip install scikit-learn matplotlib (in a clone: pip install ".[demo]")'
    ) from None

AGREEMENT = 1e-6
STEPS = 3000
PRIOR_SCALE = 0.5

ADAMW_AGREEMENT = 0.02  # AdamW's last point, and its mean of squared gradients, are noisy.
ADAMW_DECAY = 0.5
ADAMW_STEPS = 40_000
BATCH_SIZES = (8, 32, 128)

Params = dict[str, Array]


class Row(NamedTuple):
    label: str
    distance: float
    agrees: bool | None  # None where no agreement is expected


def adam_rate() -> optax.Schedule:
    # At a constant rate Adam never settles: its steps grow again as the gradient vanishes.
    return optax.exponential_decay(0.05, STEPS, 0.1)


def coupled(optimizer: optax.GradientTransformation) -> Callable[..., optax.GradientTransformation]:
    """The recipe that adds the decay to the gradient, before the optimiser sees it."""
    return lambda rate, mask: optax.chain(optax.add_decayed_weights(rate, mask), optimizer)


def loglik(params: Params, x: Array, y: Array) -> Array:
    return jaxobj.Bernoulli(logits=x @ params["w"] + params["b"]).log_prob(y)


def breast_cancer() -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
    """The initial parameters of the logistic regression, and its data."""
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return {"w": np.zeros(x.shape[1]), "b": 0.0}, preprocessing.scale(x), np.asarray(y)


def weight_decay() -> tuple[str, list[Row], dict[str, Array]]:
    """Logistic regression with a Gaussian prior, solved directly and by weight decay."""
    start, x, y = breast_cancer()
    prior = jaxobj.gaussian_prior(scale=PRIOR_SCALE, select="w")
    recipes = {
        "SGD": coupled(optax.sgd(1.0)),
        "momentum": coupled(optax.sgd(0.3, momentum=0.9)),
        "Adam": coupled(optax.adam(adam_rate())),
        "AdamW": lambda rate, mask: optax.adamw(adam_rate(), weight_decay=rate, mask=mask),
    }
    runs = {
        name: fit.compare_weight_decay(loglik, prior, start, x, y, recipe=recipe, steps=STEPS)
        for name, recipe in recipes.items()
    }
    # scikit-learn's default penalty is N(0, 1). Weighting every row by scale² makes it ours.
    peer = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)
    peer.fit(x, y, sample_weight=np.full(len(y), PRIOR_SCALE**2))
    rows = [compare("scikit-learn's LogisticRegression", runs["SGD"].map, fitted(peer))]
    for name, run in runs.items():
        distance = float(run.distances[-1])
        agrees = None if name == "AdamW" else distance <= AGREEMENT
        rows.append(Row(f"weight decay under {name}", distance, agrees))
    title = (
        f"Breast cancer, {len(y)} rows: the MAP under N(0, {PRIOR_SCALE}²), "
        f"which is weight decay at {runs['SGD'].rate:.5f}, against"
    )
    return title, rows, {name: run.distances for name, run in runs.items()}


def adamw() -> tuple[str, list[Row], dict[str, Array]]:
    """AdamW against the MAP of its implied prior, and with full batches against a bounded MLE."""
    start, x, y = breast_cancer()
    likelihood = jaxobj.mle_objective(loglik)
    rate, decayed = optax.cosine_decay_schedule(0.01, ADAMW_STEPS), {"w": True, "b": False}
    optimizer = optax.adamw(rate, weight_decay=ADAMW_DECAY, mask=decayed)

    def trained(batch_size: int | None) -> fit.Training:
        return fit.train(
            likelihood, start, x, y, optimizer=optimizer, steps=ADAMW_STEPS, batch_size=batch_size
        )

    def solved(prior: jaxobj.Prior) -> fit.Solution:
        return fit.minimize(jaxobj.map_objective(loglik, prior), start, x, y)

    naive = solved(fit.from_l2_coefficient(ADAMW_DECAY, len(y), select="w"))
    rows, weights = [], {}
    for size in BATCH_SIZES:
        run = trained(size)
        prior: Any = fit.implied_prior(
            run.opt_state, weight_decay=ADAMW_DECAY, num_data=len(y), select="w"
        )
        best, scale = solved(prior), np.median(prior.precision["w"]) ** -0.5
        label = f"batches of {size}: its implied prior's MAP (median scale {scale:.2f})"
        rows.append(compare(label, best, run.params, ADAMW_AGREEMENT))
        if size == BATCH_SIZES[1]:
            label = f"batches of {size}: the MAP under N(0, 1/(Nλ))"
            rows.insert(0, compare(label, naive, run.params)._replace(agrees=None))
            found = {"AdamW": run, "its implied prior": best, "N(0, 1/(Nλ))": naive}
            weights = {name: result.params["w"] for name, result in found.items()}
    box = {"w": -1 / ADAMW_DECAY}, {"w": 1 / ADAMW_DECAY}
    bounded = fit.minimize(likelihood, start, x, y, bounds=box)
    label = "full batches: the MLE within the box ±1/λ"
    rows.append(compare(label, bounded, trained(None).params, ADAMW_AGREEMENT))
    title = f"AdamW at weight_decay λ = {ADAMW_DECAY}, to within {ADAMW_AGREEMENT:.0%}, against"
    return title, rows, weights


def regression() -> tuple[str, list[Row]]:
    """Gaussian noise against the MSE, and a Laplace prior against the lasso."""
    x, y = datasets.load_diabetes(return_X_y=True)
    x, noise, alpha = preprocessing.scale(x), 54.0, 2.0

    def predict(params: Params, x: Array) -> Array:
        return x @ params["w"] + params["b"]

    gaussian = jaxobj.log_likelihood(lambda params, x: jaxobj.Normal(predict(params, x), noise))
    start = {"w": np.zeros(x.shape[1]), "b": 0.0}
    mle = fit.minimize(jaxobj.mle_objective(gaussian), start, x, y)
    least_squares = fit.minimize(lambda p, x, y: jaxobj.mse(predict(p, x), y), start, x, y)

    # scikit-learn minimises ½·MSE + alpha·‖w‖₁, which is this objective times noise²/N.
    prior = jaxobj.laplace_prior(rate=alpha * len(y) / noise**2, select="w")
    sparse = fit.minimize(jaxobj.map_objective(gaussian, prior), start, x, y)
    lasso = fitted(linear_model.Lasso(alpha, tol=1e-14, max_iter=100_000).fit(x, y))
    zeros = np.asarray(sparse.params["w"] == 0)
    row = compare(
        f"Laplace prior against the lasso ({zeros.sum()} exact zeros in both)", sparse, lasso
    )
    if not np.array_equal(zeros, lasso["w"] == 0):
        row = Row("Laplace prior against the lasso (the zeros differ)", row.distance, False)
    first = compare("Gaussian MLE against the minimiser of the MSE", mle, least_squares.params)
    return f"Diabetes, {len(y)} rows:", [first, row]


def fitted(estimator: Any) -> dict[str, np.ndarray]:
    return {"w": estimator.coef_.ravel(), "b": np.ravel(estimator.intercept_)[0]}


def compare(label: str, solution: fit.Solution, other: Any, within: float = AGREEMENT) -> Row:
    ours, theirs = (ravel_pytree(params)[0] for params in (solution.params, other))
    distance = float(np.linalg.norm(ours - theirs) / np.linalg.norm(ours))
    return Row(label, distance, bool(solution.converged) and distance <= within)


def show(title: str, rows: list[Row]) -> None:
    print(f"\n{title}")
    for label, distance, agrees in rows:
        verdict = {True: "agrees", False: "FAILED", None: "ends elsewhere"}[agrees]
        print(f"  {label:<62}{distance:8.1e}  {verdict}")


def plot(distances: dict[str, Array], weights: dict[str, Array], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    for name, values in distances.items():
        style = "--" if name == "AdamW" else "-"
        left.semilogy(np.arange(1, STEPS + 1), np.maximum(values, 1e-16), style, label=name)
    left.set_title("Weight decay ends at the MAP, unless it is decoupled")
    left.set(xlabel="step", ylabel="‖w − MAP‖ / ‖MAP‖", xlim=(0, STEPS))
    right.axline((0, 0), slope=1, color="gray", linewidth=0.8)
    for name, style in zip([*weights][1:], ("C3o", "kx"), strict=False):
        right.plot(weights["AdamW"], weights[name], style, markersize=4, label=name)
    right.set_title("AdamW has another prior")
    right.set(xlabel="each weight, by AdamW", ylabel="the same weight at the MAP")
    left.legend(loc="lower left", frameon=False)
    right.legend(loc="lower right", frameon=False)
    for axes in (left, right):
        axes.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main(arguments: list[str] | None = None) -> int:
    """Prints the table and saves the figure. Returns 1 if an agreement fails."""
    parser = argparse.ArgumentParser(prog="python -m jaxobj.demo", description=__doc__)
    parser.add_argument(
        "--figure",
        type=Path,
        default=Path("map_vs_weight_decay.png"),
        help="where to save the figure",
    )
    path = parser.parse_args(arguments).figure

    print(
        f"Relative distances between solutions, in float64. They agree if within {AGREEMENT:.0e}."
    )
    with jax.enable_x64(True):
        title, rows, distances = weight_decay()
        show(title, rows)
        print("  AdamW decays after Adam rescales the gradient, so it implies a different prior.")
        title, decoupled, weights = adamw()
        show(title, decoupled)
        print("  So the same weight_decay is a weaker prior at a larger batch size.")
        title, more = regression()
        show(title, more)
        plot(distances, weights, path)
    print(f"\nSaved {path}")
    return int(any(row.agrees is False for row in rows + decoupled + more))


if __name__ == "__main__":
    sys.exit(main())
