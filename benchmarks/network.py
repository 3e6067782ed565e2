"""A network's weight decay by the evidence and by cross-validation, and its calibration.

The data are the handwritten digits of Alpaydin and Kaynak, as scikit-learn ships them.
"""

import time
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn import datasets, metrics, model_selection

import jaxobj
from benchmarks.timing import heading, row
from jaxobj import fit, posterior

NETWORK = nn.Sequential([nn.Dense(256), nn.tanh, nn.Dense(128), nn.tanh, nn.Dense(10)])
LOGLIK = jaxobj.log_likelihood(lambda p, x: jaxobj.Categorical(logits=NETWORK.apply(p, x)))
KEY, STEPS, FOLDS, ROUNDS, DRAWS = jax.random.key(0), 1500, 5, 2, 32
GRID, FIRST_DECAY = np.logspace(-5, -2, 7), 1e-3


def objective(decay: Any, rows: int) -> jaxobj.Objective:
    return jaxobj.map_objective(LOGLIK, fit.from_l2_coefficient(decay, rows))


def trained(decay: float, x: np.ndarray, y: np.ndarray) -> Any:
    adam = optax.adam(optax.cosine_decay_schedule(5e-3, STEPS))
    options = {"optimizer": adam, "steps": STEPS, "batch_size": 128}
    return fit.train(objective(decay, len(y)), NETWORK.init(KEY, x), x, y, **options).params


def by_evidence(x: np.ndarray, y: np.ndarray) -> float:
    """Trains, tunes the prior about that network, and does both again."""
    decay = FIRST_DECAY
    for _ in range(ROUNDS):
        prior = posterior.tune_prior(objective(decay, len(y)), trained(decay, x, y), x, y, key=KEY)
        decay = float(fit.to_l2_coefficient(prior, len(y)))
    return decay


def by_cross_validation(x: np.ndarray, y: np.ndarray) -> float:
    def score(decay: float, kept: np.ndarray) -> float:
        return -float(LOGLIK(trained(decay, x[kept], y[kept]), x[~kept], y[~kept]).sum())

    fold = np.arange(len(y)) % FOLDS
    return min(GRID, key=lambda decay: sum(score(decay, fold != k) for k in range(FOLDS)))


def scores(probs: Any, y: np.ndarray) -> list[str]:
    """The NLL, accuracy and calibration error on the first rows, and the AUROC for the others.

    The expected calibration error is over ten bins of confidence. The AUROC is that of the
    predictive entropy, as a test for the rows that have no label.
    """
    entropy, probs = jaxobj.entropy(jaxobj.Categorical(probs=probs)), np.asarray(probs)[: len(y)]
    confidence, right = probs.max(-1), probs.argmax(-1) == y
    gaps = np.bincount(np.minimum(10 * confidence, 9).astype(int), confidence - right)
    nll = jaxobj.nll(jaxobj.Categorical(probs=probs), y)
    auroc = metrics.roc_auc_score(np.arange(len(entropy)) >= len(y), entropy)
    return [
        f"{nll:.3f}",
        f"{right.mean():.1%}",
        f"{np.abs(gaps).sum() / len(y):.3f}",
        f"{auroc:.3f}",
    ]


def main(splits: int = 3) -> None:
    columns = "split", "decay by", "decay", "predictions", "seconds", "NLL", "right", "ECE", "AUROC"
    heading("Choosing a weight decay", *columns)
    images, labels = datasets.load_digits(return_X_y=True)
    for split in range(splits):
        x, x_test, y, y_test = model_selection.train_test_split(
            images / 16, labels, train_size=600, random_state=split
        )
        new = np.concatenate([x_test, np.random.default_rng(split).permuted(x_test, axis=1)])
        for name, choose in (
            ("cross-validation", by_cross_validation),
            ("`tune_prior`", by_evidence),
        ):
            began = time.perf_counter()
            decay = choose(x, y)
            seconds, params = time.perf_counter() - began, trained(decay, x, y)
            probs = jax.nn.softmax(NETWORK.apply(params, new))
            row(split, name, f"{decay:.1e}", "MAP", f"{seconds:.0f}", *scores(probs, y_test))

        began, tuned = time.perf_counter(), objective(decay, len(y))
        around = posterior.linearized(tuned, params, x, y, key=KEY, num_samples=DRAWS)
        probs = jax.nn.softmax(around.draws(lambda p, x=new: NETWORK.apply(p, x))).mean(0)
        found = scores(probs, y_test)
        row(split, name, f"{decay:.1e}", "linearised", f"{time.perf_counter() - began:.0f}", *found)


if __name__ == "__main__":
    main()
