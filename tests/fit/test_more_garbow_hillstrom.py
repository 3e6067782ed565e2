"""Moré, Garbow and Hillstrom's problems (ACM TOMS 7, 1981), from 1, 10 and 100 times their starts.

Each is a vector of residuals. Wherever the verdict is "converged", SciPy's Levenberg-Marquardt in
float64 must find no other minimiser to move on to.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

from jaxobj import fit

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def rosenbrock(xp, x):
    return xp.stack([10 * (x[1] - x[0] ** 2), 1 - x[0]])


def freudenstein_roth(xp, x):
    a, b = x
    return xp.stack([a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b])


def powell_badly_scaled(xp, x):
    return xp.stack([1e4 * x[0] * x[1] - 1, xp.exp(-x[0]) + xp.exp(-x[1]) - 1.0001])


def brown_badly_scaled(xp, x):
    return xp.stack([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


def beale(xp, x):
    return xp.stack([y - x[0] * (1 - x[1] ** i) for i, y in enumerate((1.5, 2.25, 2.625), 1)])


def jennrich_sampson(xp, x):
    i = xp.arange(1.0, 11)
    return 2 + 2 * i - xp.exp(i * x[0]) - xp.exp(i * x[1])


def gulf(xp, x):
    t = np.arange(1, 11) / 100
    gap = 25 + (-50 * np.log(t)) ** (2 / 3) - x[1]
    return xp.exp(-((gap * gap) ** (x[2] / 2)) / x[0]) - t


def box(xp, x):
    t = np.arange(1, 11) / 10
    return xp.exp(-t * x[0]) - xp.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


def powell_singular(xp, x):
    a, b, c, d = x
    return xp.stack([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


def wood(xp, x):
    a, b, c, d = x
    first = [10 * (b - a * a), 1 - a, 90**0.5 * (d - c * c), 1 - c]
    return xp.stack([*first, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


def brown_dennis(xp, x):
    t = np.arange(1, 21) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


def biggs(xp, x):
    t = np.arange(1, 14) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return x[2] * xp.exp(-t * x[0]) - x[3] * xp.exp(-t * x[1]) + x[5] * xp.exp(-t * x[4]) - y


def watson(xp, x):
    powers = np.vander(np.arange(1, 30) / 29, len(x), increasing=True)
    inner = (powers[:, :-1] * np.arange(1, len(x))) @ x[1:] - (powers @ x) ** 2 - 1
    return xp.concatenate([inner, xp.stack([x[0], x[1] - x[0] ** 2 - 1])])


def penalty(xp, x):
    return xp.concatenate([1e-5**0.5 * (x - 1), ((x * x).sum() - 0.25)[None]])


def brown_almost_linear(xp, x):
    return xp.concatenate([x[:-1] + x.sum() - len(x) - 1, (xp.prod(x) - 1)[None]])


STARTS = {
    rosenbrock: [-1.2, 1],
    freudenstein_roth: [0.5, -2],
    powell_badly_scaled: [0, 1],
    brown_badly_scaled: [1, 1],
    beale: [1, 1],
    jennrich_sampson: [0.3, 0.4],
    gulf: [5, 2.5, 0.15],
    box: [0, 10, 20],
    powell_singular: [3, -1, 0, 1],
    wood: [-3, -1, -3, -1],
    brown_dennis: [25, 5, -5, -1],
    biggs: [1, 2, 1, 1, 1, 1],
    watson: [0] * 9,
    penalty: [1, 2, 3, 4],
    brown_almost_linear: [0.5] * 10,
}
EASY_IN_FLOAT32 = {rosenbrock, freudenstein_roth, brown_badly_scaled, wood, brown_dennis}


@pytest.mark.parametrize("mapped", [False, True], ids=["plain", "float32"])
@pytest.mark.parametrize("residuals", STARTS, ids=lambda function: function.__name__)
def test_there_is_no_false_success(residuals, mapped):
    def solve(start):
        return fit.minimize(lambda x: jnp.square(residuals(jnp, x)).sum(), start, max_steps=3000)

    solve, converged = jax.jit(solve) if mapped else solve, []
    for factor in (1, 10, 100):
        found = solve(factor * np.array(STARTS[residuals], float))
        converged.append(bool(found.converged))
        if found.converged:
            assert np.abs(found.params).max() < 1e7  # No problem has a minimiser further out.
            x, tight = np.array(found.params, float), dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15)
            want = optimize.least_squares(lambda x: residuals(np, x), x, "cs", method="lm", **tight)
            np.testing.assert_allclose(x, want.x, rtol=3e-3, atol=1e-4 * max(np.abs(x).max(), 0.1))
    # At its minimum Powell's singular function has a Hessian that no precision resolves.
    beyond = residuals not in EASY_IN_FLOAT32 if mapped else residuals is powell_singular
    assert converged[0] or beyond


def test_no_point_on_the_floor_of_a_curved_valley_passes_in_float32():
    def solve(start):
        return fit.minimize(lambda x: jnp.square(powell_badly_scaled(jnp, x)).sum(), start)

    found = jax.vmap(solve)(np.c_[np.zeros(200), np.linspace(10, 60, 200)])
    assert not (found.converged & (np.abs(found.params[:, 1] - 9.106) > 0.03)).any()
