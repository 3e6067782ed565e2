"""The solver's parts, each against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxobj
from jaxobj._core.pseudo_random import pseudo_random
from jaxobj._solver.curvature import Curvature
from jaxobj._solver.flat import FlatObjective, Layout
from jaxobj._solver.inspection import Inspection
from jaxobj._solver.kronecker import Kronecker
from jaxobj._solver.krylov import conjugate_gradients, equilibrate
from jaxobj._solver.loop import Stop
from jaxobj._solver.problem import Problem
from jaxobj._solver.quadratic import Dense
from jaxobj._solver.region import Region
from jaxobj._solver.stationarity import assess
from jaxobj._solver.verdict import examine, is_certain
from jaxobj.fit import Status
from jaxobj.objectives.functions import as_objective

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
X, Y, W = RNG.normal(size=(30, 6)), RNG.normal(size=30), RNG.normal(size=6)
GRAM = X.T @ X


@pytest.mark.parametrize("size", [1e-200, 1.0, 1e200])
def test_conjugate_gradients_solve_in_as_many_steps_as_there_are_unknowns(size):
    found = conjugate_gradients(lambda v: GRAM @ v, size * W, 1e-10, 100)
    assert found.solved
    assert found.iterations == 6
    np.testing.assert_allclose(found.solution, size * np.linalg.solve(GRAM, W), rtol=1e-8)


def test_conjugate_gradients_stop_at_negative_curvature():
    matrix = GRAM - 1.1 * np.linalg.eigvalsh(GRAM)[0] * np.eye(6)
    found = conjugate_gradients(lambda v: matrix @ v, W, 1e-10, 100)
    assert not found.solved
    assert found.direction @ matrix @ found.direction < 0


@pytest.mark.parametrize("size", [1e-200, 1.0, 1e200])
def test_kronecker_factors_undo_correlated_features(size):
    """This is a softmax regression's Hessian at 0, with a condition number of about 1e5."""
    x = np.random.default_rng(1).normal(size=(200, 40)).cumsum(1)
    matrix = size * (np.kron(x.T @ x, np.eye(5) - 0.2) + np.eye(200))
    blank = Kronecker(np.arange(200).reshape(40, 5), np.eye(40), np.eye(5), np.zeros((40, 5)))
    factors = blank.measured(lambda v: matrix @ v, np.zeros(200))
    scale, v = np.full(200, size**-0.5), x[:, 0]
    system = scale[:, None] * matrix * scale[None]
    found = conjugate_gradients(system.dot, v, 1e-6, 20, factors.preconditioner(scale, 0.0))
    assert found.solved and not conjugate_gradients(system.dot, v, 1e-6, 40).solved
    np.testing.assert_allclose(found.solution, np.linalg.solve(system, v), atol=1e-5)


def test_equilibration_finds_the_units():
    units = 10.0 ** np.array([-12, -6, 0, 3, 6, 12])
    found = equilibrate(lambda v: units * (GRAM @ (units * v)), np.zeros(6), 0)
    assert np.abs(np.log10(found / (units**2 * np.diag(GRAM)))).max() < 2


def test_pseudo_random_numbers_are_uniform_and_differ_by_seed():
    first, second = (pseudo_random(np.zeros(20_000), seed) for seed in (0, 1))
    np.testing.assert_allclose(np.sort(first), np.linspace(-1, 1, 20_000), atol=0.03)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
    np.testing.assert_array_equal(jax.jit(pseudo_random)(np.zeros(20_000), 1), second)


def test_a_dense_solve_leaves_the_pinned_coordinates_out():
    free, want = np.arange(6) % 2 == 0, np.zeros(6)
    want[free] = np.linalg.solve((GRAM + np.eye(6))[free][:, free], W[free])
    np.testing.assert_allclose(Dense(GRAM).solve(W, np.ones(6), free), want)


def test_kinks_and_bounds_hold_a_coordinate_against_its_gradient():
    region = Region(jnp.ones(5), jnp.zeros(5), jnp.full(5, -2.0), jnp.full(5, 2.0))
    x, gradient = jnp.array([0, 0, 1, 2, 2.0]), jnp.array([0.5, 3, 3, -3, 3])
    np.testing.assert_array_equal(region.subgradient(x, gradient), [0, 2, 4, 0, 4])


MAP = jaxobj.map_objective(
    jaxobj.log_likelihood(lambda w, x: jaxobj.Normal(jnp.sin(x @ w), 1.0)),
    jaxobj.gaussian_prior(precision=3.0),
)


@pytest.mark.parametrize(
    ("wrap", "scale", "diagonal"),
    [
        (lambda objective: objective, 1, 3),
        (lambda objective: jaxobj.minibatch(objective, 100), 1 / 30, 0.03),
        (lambda x: jaxobj.regularized_objective(x, jaxobj.l2_penalty(), 2.0), 1, 5),
    ],
    ids=["MAP", "minibatch", "regularised"],
)
def test_a_wrapper_keeps_the_fisher_matrix(wrap, scale, diagonal):
    @jax.jit
    def matrix():
        data = jnp.asarray(X), jnp.asarray(Y)
        problem = Problem(FlatObjective(wrap(MAP), W, data, None, Layout(W)))
        return Curvature(problem, fisher=True).matrix(problem.start)

    jacobian = np.cos(X @ W)[:, None] * X
    np.testing.assert_allclose(matrix(), scale * jacobian.T @ jacobian + diagonal * np.eye(6))


def verdict(x, features):
    """On ‖features·(x − 1)‖², as if the loop had stopped at x."""
    objective = as_objective(lambda x: jnp.square(features @ (x - 1)).sum(), "objective")
    problem = Problem(FlatObjective(objective, x, (), None, Layout(x))).prepare()
    point, matrix = problem.point(problem.start), Dense(2 * features.T @ features)
    found = assess(problem, point, matrix, 1e-9)
    stop = Stop(point, matrix, found, np.int32(0), np.int32(Status.CONVERGED))
    at = Inspection(Curvature(problem, fisher=False), stop, 1e-9)
    return is_certain(at), examine(at)[0]


TRACED_VERDICT = jax.jit(verdict)


@pytest.mark.parametrize("judge", [verdict, TRACED_VERDICT], ids=["host", "traced"])
@pytest.mark.parametrize(
    ("gap", "error", "certain", "status"),
    [
        (1, 0, True, Status.CONVERGED),
        (1e-4, 1e-4, False, Status.CONVERGED),
        (1e-4, 1e-2, False, Status.ILL_CONDITIONED),
        (1e-10, 0.5, False, Status.ILL_CONDITIONED),
        (0, 0.5, False, Status.CONVERGED),
    ],
)
def test_the_verdict_tells_a_duplicate_from_a_near_one(judge, gap, error, certain, status):
    features = np.c_[X[:, :2], X[:, 1] + gap * X[:, 2]]
    with np.errstate(all="ignore"):
        assert judge(1 + error * np.array([0, 1.0, -1]), features) == (certain, status)
