"""Seeded random inputs over the whole range of every family, against mpmath."""

import re

import jax
import numpy as np
import pytest

from benchmarks.accuracy.cases import CASES
from benchmarks.accuracy.measure import TOLERANCES, errors, truth
from benchmarks.accuracy.more_cases import MORE_CASES
from benchmarks.accuracy.tail_cases import TAIL_CASES
from tests.families import families, log_density

COUNT = 40
COSTLY = [*MORE_CASES, *TAIL_CASES]


# `make accuracy` runs every case. Of the tails, which compile slowly, these cover each formula.
TAILS = {
    "float32": "log_cdf|log_prob$|KL|(Gamma|Poisson|Laplace|Logistic|Normal).*between",
    "float64": "(Gamma|Beta|Huber) log_cdf|Poisson.*between|Tweedie.mean",
}


def marked(case, dtype):
    """Of the costly cases, `make test` takes each family's density and one incomplete function."""
    quick = re.search(r"log_prob$|Gamma log_cdf", case.name) and not re.search(
        r"\((log_|probs)", case.name
    )
    slow = (case in COSTLY and not quick) or dtype == "float64"
    return pytest.param(case, dtype, id=f"{case.name}-{dtype}", marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        marked(case, dtype)
        for case in CASES
        for dtype, pattern in TAILS.items()
        if case not in TAIL_CASES or re.search(pattern, case.name)
    ],
)
def test_values_and_gradients_are_accurate(case, dtype):
    true = truth(case, COUNT, dtype)
    # Formulas are compiled even in an eager call, so one precision of the basic cases covers those.
    for compiled in (True, False) if dtype == "float32" and case not in COSTLY else (True,):
        with jax.enable_x64(dtype == "float64"):
            found = errors(case, case.function, true, compiled)
        for name, error, bound in zip(found._fields, found, TOLERANCES[dtype], strict=True):
            worst = [x[np.argmax(error)].tolist() for x in true.inputs]
            assert error.max() <= bound, f"the {name} at {worst}, {compiled=}"


@families()
def test_every_row_of_the_table_meets_the_rule_near_its_own_parameters(family):
    """A family's first check, before it has cases in the sweep: SciPy in float64 is the oracle."""
    factors = np.exp(np.random.default_rng(0).uniform(-0.3, 0.3, (len(family.p), 3)))
    *columns, x = family.batch()
    for name, column, factor in zip(family.p, columns, factors, strict=True):
        column.T[...] *= 1 if name in family.fixed else np.float32(factor)
    rows = zip(*(column.astype(float) for column in (*columns, x)), strict=True)
    true = np.array([log_density(family.scipy(*row), y) for *row, y in rows])
    q = family(*columns)
    scale = np.abs(true) if q.discrete else np.maximum(np.abs(true), 1)
    assert (np.abs(q.log_prob(x) - true) <= TOLERANCES["float32"][0] * scale).all()
