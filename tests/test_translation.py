"""Evaluates the tables in docs/translation.md as they are written."""

import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from scipy import special
from sklearn import linear_model, metrics

import jaxobj
from jaxobj import fit
from tests import torch_formulas

pytestmark = [
    pytest.mark.usefixtures("x64"),
    # scikit-learn 1.10 renames C, but earlier versions know no other name.
    pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning"),
]
PAGE = (Path(__file__).parents[1] / "docs" / "translation.md").read_text(encoding="utf-8")
RNG = np.random.default_rng(0)
N, K, D = 40, 5, 3
X, T, Z = RNG.normal(size=(N, D)), RNG.normal(size=(N, D)), RNG.normal(size=(N, K))
Y = (X[:, 0] - X[:, 1] + RNG.normal(size=N) > 0).astype(float)
NAMES = {
    **{"N": N, "K": K, "D": D, "f": X, "t": T, "z": Z, "b": 1.0 * (T > 0), "w": [X, Z]},
    **{"y": np.arange(N) % K, "p": RNG.dirichlet(np.ones(K), N), "log": np.log, "pi": np.pi},
    **{"rate": 0.3, "alpha": 0.05, "r": 0.7, "C": 0.5, "table": np.arange(6).reshape(2, 3)},
    **dict(zip("muv", RNG.gamma(2.0, size=(3, N, D)), strict=True)),
    **{"k": RNG.poisson(2.0, (N, D)), "c": RNG.random(K), "where": np.where},
    **{"gammaln": special.gammaln, "sigmoid": special.expit},
}
HELPERS = {}
exec(PAGE.split("```python\n")[1].split("```")[0], HELPERS)
LIBRARIES = {
    "optax": vars(jax.nn) | vars(optax) | vars(optax.losses),
    "PyTorch": vars(torch_formulas),
    "scikit-learn": vars(metrics),
}
EQUALITIES = re.findall(r"^\| ([\w-]+) \| `([^`]*)` \| `([^`]*)` \|", PAGE, re.MULTILINE)


def rows(heading):
    """The code in each row of the table under a heading."""
    section = PAGE.split(f"# {heading}\n")[1].split("\n#")[0]
    found = [re.findall(r"\| `([^`]*)`(?= \|)", line) for line in section.splitlines()]
    assert any(found)
    return [cells for cells in found if cells]


def ours(code, **names):
    q = jaxobj.Categorical(logits=Z)
    return eval(
        code, vars(jaxobj) | vars(fit) | HELPERS | NAMES | {"q": q, "adam": optax.adam} | names
    )


def two_updates(optimizer):
    _, state = optimizer.update(T, optimizer.init(X), X)
    return optimizer.update(T**2, state, X)[0]


@pytest.mark.parametrize(("library", "theirs", "code"), EQUALITIES, ids=[x[1] for x in EQUALITIES])
def test_both_spellings_have_one_value(library, theirs, code):
    with jax.numpy_rank_promotion("allow"):
        got, want = ours(code), eval(theirs, LIBRARIES[library] | NAMES)
    if hasattr(want, "update"):
        got, want = two_updates(got), two_updates(want)
    np.testing.assert_allclose(got, want, rtol=1e-9)


def test_no_row_with_code_on_both_sides_goes_unevaluated():
    table = PAGE.split("## Losses and penalties")[1].split("\n#")[0]
    cells = [line.split(" | ") for line in table.splitlines() if line.count("|") > 2]
    assert len(EQUALITIES) == sum(row[2].startswith("`") for row in cells if len(row) > 2) > 40


def assert_estimator_is_stationary(theirs, objective):
    """At the estimator's solution the gradient is 0, but for L1's zeros, which no step improves."""
    model = eval(theirs, vars(linear_model) | NAMES).set_params(tol=1e-12, max_iter=100_000)
    model.fit(X, Y)
    w, function = model.coef_.ravel(), jax.jit(jax.value_and_grad(objective))
    value, gradient = function(w, model.intercept_)
    assert w.any()
    np.testing.assert_allclose(gradient[w != 0], 0, atol=1e-5)
    for step in 1e-4 * np.concatenate([np.eye(D), -np.eye(D)]):
        assert function(w + step, model.intercept_)[0] > value


@pytest.mark.parametrize(("theirs", "likelihood", "prior"), rows("scikit-learn's estimators"))
def test_an_estimator_minimises_its_map_objective(theirs, likelihood, prior):
    def loglik(w, intercept):
        return ours(likelihood, f=X @ w + intercept).log_prob(Y)

    assert_estimator_is_stationary(theirs, jaxobj.map_objective(loglik, ours(prior)))


@pytest.mark.parametrize(("theirs", "penalty"), rows("Penalties with `mse`"))
def test_an_estimator_minimises_its_penalised_mse(theirs, penalty):
    def loss(w, intercept):
        return jaxobj.mse(X @ w + intercept, Y)

    assert_estimator_is_stationary(theirs, jaxobj.regularized_objective(loss, *ours(penalty)))
