"""The ends of every parameter's range, against limits of the textbook formulas in mpmath."""

import functools
import itertools
from math import inf, nan

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpmath import mp

from benchmarks.accuracy import oracles
from benchmarks.accuracy.cases import CASES
from jaxobj import (
    Bernoulli,
    Binomial,
    Categorical,
    Gamma,
    Laplace,
    MultivariateNormal,
    NegativeBinomial,
    Normal,
    OneHot,
    Poisson,
    StudentT,
    cross_entropy,
    entropy,
    kl_divergence,
    mle_objective,
    weighted_mean,
)

NAMED = {case.name: case for case in CASES}
LEAST, LARGEST = float(np.finfo(np.float32).min), float(np.finfo(np.float32).max)
NEGLIGIBLE = 1e-29  # Products of smaller numbers are flushed to 0.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


class Edge(float):
    """A value that the oracle approaches from inside the range."""

    def inside(self, distance):
        if np.isinf(self):
            return mp.log(distance) * (-1 if self > 0 else 1)
        return distance if self == 0 else 1 - distance


ZERO, ONE = Edge(0), Edge(1)
FORMS = {
    "logits": [Edge(-inf), -30.0, 0.0, 1.5, 30.0, Edge(inf)],
    "probs": [ZERO, 1e-9, 0.5, 0.75, ONE],
    "rate": [ZERO, 1e-9, 1.0, 2.5],
    "log_rate": [Edge(-inf), -30.0, 0.0, 1.0],
}


def near_edge(oracle, point, wrt, distance, skew):
    """The value, gradient and Hessian just inside an edge. Inputs held fixed lie far closer."""

    def partial(*moved):
        start = [
            x.inside(skew**i * distance ** (1 if i in moved else 3))
            if isinstance(x, Edge)
            else mp.mpf(x)
            for i, x in enumerate(point)
        ]

        def difference(x, moved):
            if not moved:
                return oracle(*x)
            i, step = moved[0], distance * 1e-12
            ahead = [*x[:i], x[i] + step, *x[i + 1 :]]
            return (difference(ahead, moved[1:]) - difference(x, moved[1:])) / step

        return float(difference(start, moved))

    return partial(), [partial(i) for i in wrt], [[partial(i, j) for j in wrt] for i in wrt]


def limits(oracle, point, wrt):
    """As `near_edge`, at the edge itself, with NaN for what diverges or depends on the path."""
    point = [x if isinstance(x, Edge) else float(np.float32(x)) for x in point]
    with mp.workdps(300):
        paths = [
            near_edge(oracle, point, wrt, mp.mpf(10) ** -n, skew) for n, skew in ((60, 1), (70, 2))
        ]
    value, gradient, hessian = (
        np.where(np.isclose(far, close, tolerance, NEGLIGIBLE), close, nan)
        for far, close, tolerance in zip(*paths, (1e-14, 1e-8, 1e-8), strict=True)
    )
    return value, gradient, hessian + 0 * np.outer(gradient, gradient)


def check_limits(function, oracle, points, wrt, floor=0, one_array=False):
    """Holds `function` to the limits that exist, and to the conventions where they do not.

    If the inputs in `wrt` are `one_array`, errors are relative to a derivative's largest entry.
    """

    def derivatives(*x):
        def gradient(*x):
            value, grads = jax.value_and_grad(function, wrt)(*x)
            return jnp.stack(grads), (value, jnp.stack(grads))

        hessian, (value, grads) = jax.jacfwd(gradient, wrt, has_aux=True)(*x)
        return value, grads, jnp.stack(hessian)

    points, wrong = list(points), []
    results = quick_jit(jax.vmap(derivatives))(*np.array(points, np.float32).T)
    for point, *got in zip(points, *map(np.asarray, results), strict=True):
        (value, gradient, hessian), true = got, limits(oracle, point, wrt)
        if np.isnan(true[0]):
            right = np.isinf(value) and not gradient.any() and not hessian.any()
        else:
            diagonal = np.sqrt(np.abs(np.nan_to_num(np.diag(true[2]))))
            largest = [np.nan_to_num(np.abs(x)).max() * one_array for x in true[1:]]
            right = (
                agrees(value, true[0], 1e-5, floor)
                and agrees(gradient, true[1], 1e-4, largest[0])
                and agrees(
                    hessian, true[2], 1e-4, np.maximum(np.outer(diagonal, diagonal), largest[1])
                )
            )
        if not right:
            wrong.append(f"at {point}: {[x.tolist() for x in got]} != {[x.tolist() for x in true]}")
    assert not wrong, "\n".join(wrong)


def agrees(got, true, tolerance, floor=0):
    """Whether `got` is close to `true`, or at least finite where `true` does not exist."""
    bound = tolerance * np.maximum(np.abs(true), floor) + NEGLIGIBLE
    return np.all(np.where(np.isnan(true), np.isfinite(got), np.abs(got - true) <= bound))


def check_case(name, *axes):
    case = NAMED[name]
    check_limits(case.function, case.oracle, itertools.product(*axes), case.parameters, case.floor)


@pytest.mark.parametrize("form", ["logits", "probs"])
def test_coins_are_right_to_second_order_when_fair_confident_or_certain(form):
    check_case(f"Bernoulli({form}) log_prob", FORMS[form], [0.0, 0.25, 1.0])
    check_case(f"Bernoulli({form}) entropy", FORMS[form])
    check_case(f"Binomial({form}) log_prob", [4.0], FORMS[form], [0.0, 1.0, 2.0, 4.0])


@pytest.mark.parametrize("forms", list(itertools.product(["logits", "probs"], repeat=2)), ids=str)
@pytest.mark.parametrize(
    ("measure", "exact"), [(cross_entropy, oracles.cross_entropy), (kl_divergence, oracles.kl)]
)
@pytest.mark.slow
def test_pairs_of_coins_are_right_to_second_order_at_their_edges(measure, exact, forms):
    def function(*both):
        return measure(*(Bernoulli(**{f: x}) for f, x in zip(forms, both, strict=True)))

    def oracle(*both):
        pairs = zip(forms, both, strict=True)
        chances = [x if form == "probs" else oracles.sigmoid(x) for form, x in pairs]
        return exact(*([p, 1 - p] for p in chances))

    check_limits(function, oracle, itertools.product(*map(FORMS.get, forms)), (0, 1))


@pytest.mark.parametrize("prefix", ["", "log_"])
@pytest.mark.slow
def test_counts_are_right_to_second_order_as_their_mean_vanishes(prefix):
    means, counts = FORMS[f"{prefix}rate"], [0.0, 1.0, 3.0]
    check_case(f"Poisson({prefix}rate) log_prob", means, counts)
    check_case(f"NegativeBinomial({prefix}mean) log_prob", means, [0.5, 2.0, 1e6], counts)


@pytest.mark.parametrize("forms", list(itertools.product(["rate", "log_rate"], repeat=2)), ids=str)
def test_poisson_kl_is_right_to_second_order_as_either_rate_vanishes(forms):
    def function(*both):
        return kl_divergence(*(Poisson(**{f: x}) for f, x in zip(forms, both, strict=True)))

    def oracle(*both):
        pairs = zip(forms, both, strict=True)
        return oracles.poisson_kl(*(x if form == "rate" else mp.exp(x) for form, x in pairs))

    check_limits(function, oracle, itertools.product(*map(FORMS.get, forms)), (0, 1))


ROWS = {
    "logits": [
        (0.0, 0.0, 0.0),
        (2.0, 2.0, -1.0),
        (25.0, 0.0, 1.0),
        (1.5, Edge(-inf), 0.5),
        (1.0, Edge(-inf), Edge(-inf)),
    ],
    "probs": [(0.5, 0.5, 0.25), (1.0, 1e-9, 3e-9), (0.75, ZERO, 0.25), (2.0, ZERO, ZERO)],
}
NORMALIZE = {"logits": oracles.softmax, "probs": oracles.normalize}


@pytest.mark.parametrize("form", ROWS)
def test_a_row_is_right_to_second_order_when_tied_confident_or_masked(form):
    def make(x):
        return Categorical(**{form: jnp.stack(x)})

    check_limits(
        lambda *x: make(x[:3]).log_prob(x[3]),
        lambda *x: mp.log(NORMALIZE[form](x[:3])[int(x[3])]),
        [(*row, label) for row in ROWS[form] for label in range(3)],
        (0, 1, 2),
        one_array=True,
    )
    check_limits(
        lambda *x: entropy(make(x)),
        lambda *x: oracles.cross_entropy(NORMALIZE[form](x), NORMALIZE[form](x)),
        ROWS[form],
        (0, 1, 2),
        one_array=True,
    )


@pytest.mark.parametrize("forms", list(itertools.product(ROWS, repeat=2)), ids=str)
@pytest.mark.parametrize(
    ("measure", "exact"), [(cross_entropy, oracles.cross_entropy), (kl_divergence, oracles.kl)]
)
@pytest.mark.slow
def test_pairs_of_rows_are_right_to_second_order_in_q(measure, exact, forms):
    def function(*x):
        rows = zip(forms, (x[:3], x[3:]), strict=True)
        return measure(*(Categorical(**{form: jnp.stack(row)}) for form, row in rows))

    def oracle(*x):
        return exact(NORMALIZE[forms[0]](x[:3]), NORMALIZE[forms[1]](x[3:]))

    points = [p + q for p, q in itertools.product(*map(ROWS.get, forms))]
    check_limits(function, oracle, points, (3, 4, 5), one_array=True)


def masked_measures(z):
    q = Categorical(logits=z)
    p = Categorical(logits=z + jnp.array([0.0, 0.0, 1.0]))
    return jnp.stack([-q.log_prob(0), entropy(q), cross_entropy(p, q), kl_divergence(p, q)])


def test_every_way_of_writing_a_mask_removes_the_class():
    rows = np.float32([[1.5, mask, 0.5] for mask in (-inf, -1e9, LEAST)])
    both = jax.jit(jax.vmap(lambda z: (masked_measures(z), jax.jacfwd(masked_measures)(z))))
    values, grads = map(np.asarray, both(rows))
    p, q = oracles.softmax([1.5, 1.5]), oracles.softmax([1.5, 0.5])
    true = [-mp.log(q[0]), oracles.cross_entropy(q, q), oracles.cross_entropy(p, q)]
    np.testing.assert_allclose(values, np.float64([[*true, oracles.kl(p, q)]] * 3), rtol=1e-5)
    np.testing.assert_array_equal(grads[..., 1], 0)
    np.testing.assert_allclose(grads[1:], grads[[0, 0]], atol=1e-6, equal_nan=False)


@pytest.mark.parametrize(
    "measure",
    [
        lambda q: q.log_prob(jnp.array([0, 0])),
        entropy,
        lambda q: cross_entropy(OneHot([0, 0], 2, smoothing=0.1), q),
        lambda q: kl_divergence(Categorical(probs=[0.5, 0.5]), q),
    ],
    ids=["log_prob", "entropy", "cross_entropy", "kl"],
)
def test_a_row_with_every_class_masked_is_nan_and_removable(measure):
    def loss(z):
        values = measure(Categorical(logits=z))
        return weighted_mean(values, sample_weight=np.array([1.0, 0.0])), values

    z = np.float32([[0.5, 0.0], [-inf, -inf]])
    hessian, values = quick_jit(jax.hessian(loss, has_aux=True))(z)
    np.testing.assert_array_equal(np.isnan(values), [False, True])
    assert np.isfinite(hessian).all() and np.any(hessian) and not np.any(np.asarray(hessian)[1])


WIDE = [1e-20, 1e-10, 1.0, 1.001, 1e10, 1e20]
LOG_WIDE = np.log(WIDE).tolist()
SHAPES = [1e-3, 1.0, 2.5, 1e8]
EXTREMES = {
    **{
        f"{family}({form}) {quantity}": ([0.0], scales, [0.0, 3e-20, 3.0, 3e20], scales)
        for family in ("Normal", "Laplace")
        for form, scales in (("scale", WIDE), ("log_scale", LOG_WIDE))
        for quantity in ("KL", "cross-entropy")
    },
    "Normal(scale) log_prob": ([0.0], WIDE, [0.0, 3e-20, 3.0, 3e20]),
    "Laplace(scale) log_prob": ([0.0], WIDE, [3e-18, 3.0, 3e20]),  # x/scale must not flush.
    "StudentT(scale) log_prob": (SHAPES, [0.0], WIDE, [0.0, 3e-20, 3.0, 3e20]),
    "Gamma log_prob": (SHAPES, WIDE, [3e-20, 3.0, 3e20]),
    "Gamma KL": (SHAPES, [1e-20, 1.0, 1e20], SHAPES, [1e-20, 1.5, 1e20]),
    "Gamma cross-entropy": (SHAPES, [1e-20, 1.0, 1e20], SHAPES, [1e-20, 1.5, 1e20]),
    "Poisson(rate) KL": (WIDE, WIDE),
    "Poisson(log_rate) KL": ([-200.0, *LOG_WIDE], [-200.0, *LOG_WIDE]),
    "Poisson(log_rate) log_prob": ([-200.0, *LOG_WIDE], [0.0, 1.0, 1e8]),
    "NegativeBinomial(mean) log_prob": (WIDE, SHAPES, [0.0, 1.0, 2.0, 1e8]),
    "NegativeBinomial(log_mean) log_prob": ([-200.0, *LOG_WIDE, 100.0], SHAPES, [0.0, 2.0, 1e8]),
    "Bernoulli(logits) KL": ([-200.0, -80.0, 0.0, 80.0], [-1e9, -200.0, -80.0, 0.0, 80.0, 200.0]),
    "Binomial(logits) log_prob": ([1e8], [-1e9, -200.0, -80.0, 0.0, 80.0, 200.0], [0.0, 1.0, 1e8]),
}


def grad(oracle, x, i):
    ahead, behind = ([*x[:i], x[i] + step, *x[i + 1 :]] for step in (1e-50, -1e-50))
    return (oracle(*ahead) - oracle(*behind)) / 2e-50


@pytest.mark.parametrize("name", EXTREMES)
@pytest.mark.slow
def test_extreme_inputs_are_right_wherever_float32_holds_the_answer(name):
    case, wrong = NAMED[name], []
    points = np.float32(list(itertools.product(*EXTREMES[name])))
    both = quick_jit(jax.vmap(jax.value_and_grad(case.function, case.parameters)))
    values, gradients = both(*points.T)
    for point, value, gradient in zip(
        points, np.array(values), np.transpose(gradients), strict=True
    ):
        with mp.workdps(180):
            x = [mp.mpf(float(v)) for v in point]
            true = float(case.oracle(*x))
            grads = np.float64([grad(case.oracle, x, i) for i in case.parameters])
        if abs(true) > LARGEST:
            right = value == np.sign(true) * inf
        else:
            held = np.abs(grads) < LARGEST
            right = agrees(value, true, 1e-5, case.floor) and agrees(
                gradient[held], grads[held], 1e-4
            )
        if not right:
            wrong.append(f"at {point}: {value}, {gradient} != {true}, {grads}")
    assert not wrong, "\n".join(wrong)


def test_gamma_at_zero_is_infinite_with_zero_gradient_unless_it_is_exponential():
    both = jax.vmap(jax.value_and_grad(lambda a, r: Gamma(a, r).log_prob(0.0), (0, 1)))
    values, (in_shape, in_rate) = jax.jit(both)(np.float32([0.5, 1, 2]), np.float32([2, 2, 2]))
    np.testing.assert_allclose(values, [inf, np.log(2), -inf], rtol=1e-6)
    np.testing.assert_array_equal(in_shape, 0)
    np.testing.assert_array_equal(in_rate, [0, 0.5, 0])


def test_laplace_has_zero_gradient_at_its_kink():
    grads = jax.grad(lambda loc, x: Laplace(loc, 2.0).log_prob(x), (0, 1))(1.0, 1.0)
    assert grads == (0, 0)


def test_no_trials_give_no_successes_for_certain():
    probs = np.float32([0, 0.3, 1])
    np.testing.assert_array_equal(Binomial(0, probs=probs).log_prob(0), 0)
    np.testing.assert_array_equal(Binomial(0, probs=probs).log_prob(1), -inf)
    np.testing.assert_array_equal(
        kl_divergence(Binomial(0, probs=0.5), Binomial(0, probs=probs)), 0
    )


def test_integer_counts_beyond_float32_are_not_rounded():
    n = 100_000_003
    counts = np.int32([n - 1, n, n + 1])
    with mp.workdps(50):
        p = oracles.sigmoid(mp.mpf(18))
        true = [float(oracles.binomial(n, p, int(k))) for k in counts[:2]]
        rate, k = mp.mpf(10**8), 100_020_003
        poisson = float(oracles.poisson(rate, k))
        negative_binomial = float(oracles.negative_binomial(rate, rate, k))
    for trials in (n, np.int32([n] * 3)):
        got = Binomial(trials, logits=18.0).log_prob(counts)
        np.testing.assert_allclose(got, [*true, -inf], rtol=1e-5)
    np.testing.assert_allclose(Poisson(rate=1e8).log_prob(k), poisson, rtol=1e-6)
    got = NegativeBinomial(mean=1e8, concentration=1e8).log_prob(k)
    np.testing.assert_allclose(got, negative_binomial, rtol=1e-6)


CONSTANTS = {
    "Normal(scale) log_prob": (0.0, 1e-20, 2e-20),
    "Normal(scale) KL": (0.0, 1.0001e20, 0.0, 1e20),
    "Laplace(scale) KL": (0.0, 3.0001, 1e-4, 3.0),
    "StudentT(scale) log_prob": (3.0, 0.0, 1e-20, 1e20),
    "Gamma log_prob": (1e8, 0.3, 3.3336e8),
    "Gamma KL": (1e6, 0.3, 1.0001e6, 0.30003),
    "Poisson(log_rate) log_prob": (18.0, 65_670_000.0),
    "Binomial(probs) log_prob": (1e8, 0.3, 30_005_000.0),
    "Binomial(logits) log_prob": (1e8, -1.0, 26_900_000.0),
    "NegativeBinomial(log_mean) log_prob": (18.0, 1e8, 65_670_000.0),
    "Bernoulli(probs) KL": (1e-9, 1.001e-9),
    "Bernoulli(logits) KL": (20.0, 20.001),
}


@pytest.mark.parametrize("name", CONSTANTS)
@pytest.mark.slow
def test_folding_any_one_input_as_a_constant_loses_no_accuracy(name):
    case, point = NAMED[name], np.float32(CONSTANTS[name]).tolist()

    def each_way(*x):
        ways = [[point[j] if j == i else x[j] for j in range(len(x))] for i in range(len(x))]
        ways += [[x[j] if j == i else point[j] for j in range(len(x))] for i in range(len(x))]
        return jnp.stack([case.function(*way) for way in ways])

    with mp.workdps(50):
        true = float(case.oracle(*map(mp.mpf, point)))
    np.testing.assert_allclose(quick_jit(each_way)(*point), true, rtol=1e-5)


@pytest.mark.parametrize("fill", [9.97e36, LARGEST, LEAST])
@pytest.mark.parametrize(
    "log_prob",
    [
        lambda a, s, y: Normal(a, s).log_prob(y),
        lambda a, s, y: Normal(a, log_scale=jnp.log(s)).log_prob(y),
        lambda a, s, y: Laplace(a, s).log_prob(y),
        lambda a, s, y: StudentT(3.0, a, s).log_prob(y),
        lambda a, s, y: Gamma(a, 1 / s).log_prob(y),
        lambda a, s, y: MultivariateNormal(a[None], scale_tril=s[None, None]).log_prob(y[:, None]),
    ],
)
@pytest.mark.slow
def test_a_zero_weight_removes_a_fill_value_whose_density_overflows(log_prob, fill):
    objective = jax.value_and_grad(mle_objective(lambda p, y: log_prob(*p, y)))
    params, y = (jnp.float32(1.5), jnp.float32(0.01)), np.float32([1.0, fill])
    got = jax.jit(objective)(params, y, sample_weight=np.array([True, False]))
    want = jax.jit(objective)(params, y[:1])
    np.testing.assert_allclose(jax.tree.leaves(got), jax.tree.leaves(want), rtol=1e-6)
