"""Certified answers: NIST's Statistical Reference Datasets, solved with default settings."""

import numpy as np
import pytest

from benchmarks import nist
from jaxobj import fit, posterior

pytestmark = [
    pytest.mark.skipif(not nist.FOLDER.is_dir(), reason=nist.ABSENT),
    pytest.mark.usefixtures("x64"),
]

HARDEST = {"BoxBOD", "MGH10"}


def each(kind, keep=lambda name: True):
    problems = [x for x in nist.problems(kind) if keep(x["name"])] or [{"name": "absent"}]
    marked = [
        pytest.param(x, id=x["name"], marks=() if x["name"] in HARDEST else pytest.mark.slow)
        for x in problems
    ]
    return pytest.mark.parametrize("problem", marked)


def solve(problem):
    """From each start, in NIST's units and in random ones."""
    objective, rng = nist.objective(problem), np.random.default_rng(0)
    for start in np.array(problem["starts"], float):
        for units in (np.ones_like(start), 10 ** rng.uniform(-8, 8, start.shape)):
            found = fit.minimize(objective, start / units, units, 1.0, problem["x"], problem["y"])
            yield found, nist.digits(found.params * units, problem["params"])


@each("nonlinear")
def test_nonlinear_fits_converge_to_six_digits_in_any_units(problem):
    for found, digits in solve(problem):
        assert found.converged, found.message
        assert digits >= 6


@each("nonlinear")
def test_standard_errors_match_to_four_digits(problem):
    data = 1.0, problem["residual_std"], problem["x"], problem["y"]
    found = posterior.laplace_approximation(
        nist.objective(problem), np.array(problem["params"]), *data, curvature="fisher"
    )
    np.testing.assert_allclose(found.std, problem["std_errors"], rtol=1e-4)


@each("linear", lambda name: name != "Filip")
def test_linear_fits_converge_to_their_certified_values(problem):
    # Wampler5's residuals are so large that rounding its gradient costs ten digits.
    for found, digits in solve(problem):
        assert found.converged, found.message
        assert digits >= (5 if problem["name"] == "Wampler5" else 7)


@each("linear", lambda name: name == "Filip")
def test_a_problem_beyond_float64_says_so(problem):
    with pytest.warns(fit.ConvergenceWarning, match="ill-conditioned"):
        statuses = {int(found.status) for found, _ in solve(problem)}
    assert statuses == {fit.Status.ILL_CONDITIONED}
