"""The table of families. The property, sampling, export, sharding and accuracy tests read it.

A new family is one row for each of its parameterisations.
"""

import functools
from collections.abc import Callable
from math import inf, nan
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import jaxobj
from jaxobj import (
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    Censored,
    Dirichlet,
    Gamma,
    Independent,
    Laplace,
    LogNormal,
    Mixture,
    MultivariateNormal,
    NegativeBinomial,
    Normal,
    Poisson,
    StudentT,
    Weibull,
    ZeroInflated,
    cross_entropy,
    entropy,
    kl_divergence,
)

quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
ALL = ("entropy", "cross_entropy", "kl")


class Family(NamedTuple):
    kind: Callable[..., Any]
    p: dict[str, Any]
    """The arguments of one distribution; `q` holds another's values, in the same order."""
    q: tuple[Any, ...]
    scipy: Callable[..., Any] | None
    """The same in SciPy. A family with none has tests of its own for its values."""
    x: list[Any]
    """Three observations; the first is inside the support, the others may be at its ends."""
    outside: Any
    invalid: dict[str, Any]
    closed_forms: tuple[str, ...] = ()
    fisher: Callable[..., Any] | None = None
    """The Fisher matrix in the flattened arguments that are not `fixed`."""
    fixed: tuple[str, ...] = ()
    """Arguments that a KL needs to be equal, and "x" if the observation has no derivative."""

    def __call__(self, *values):
        return self.kind(**dict(zip(self.p, values, strict=True)))

    def shifted(self, z):
        """A batch of distributions like p, one for each entry of the vector `z`, which moves it."""

        def column(name, value):
            value = jnp.asarray(value, z.dtype)[None]
            step = jnp.tanh(z).reshape(-1, *(1,) * (value.ndim - 1))
            return value[0] if name in self.fixed else value * (1 + 0.25 * step)

        return self(*map(column, self.p, self.p.values()))

    def batch(self, dtype=np.float32):
        """The arguments of the distributions p, q, p, and three observations."""
        columns = [[a, b, a] for a, b in zip(self.p.values(), self.q, strict=True)]
        return [np.array(column, dtype) for column in (*columns, self.x)]


def classes(weights):
    return stats.rv_discrete(values=(range(len(weights)), np.divide(weights, np.sum(weights))))


def softmax_fisher(logits):
    p = special.softmax(logits)
    return np.diag(p) - np.outer(p, p)


def gaussian_fisher(covariance, changes):
    """In the mean, and in parameters that move the covariance by `changes`."""
    precision, fisher = np.linalg.inv(covariance), np.zeros((6, 6))
    fisher[:2, :2] = precision
    fisher[2:, 2:] = np.einsum("aij,bji->ab", precision @ changes, precision @ changes) / 2
    return fisher


def negative_binomial(mean, r):
    return stats.nbinom(r, r / (r + mean))


def dirichlet_fisher(*a):
    a = np.hstack(a)
    return np.diag(special.polygamma(1, a)) - special.polygamma(1, a.sum())


def weibull_fisher(k, scale, change):
    """`change` is the derivative of log scale in the second parameter."""
    rest = 1 - np.euler_gamma
    cross = -rest * change
    return [[(rest**2 + np.pi**2 / 6) / k**2, cross], [cross, (k * change) ** 2]]


def mixed(weights, parts):
    """A mixture of SciPy's distributions."""
    w = np.divide(weights, np.sum(weights))
    mean = w @ [p.mean() for p in parts]
    return SimpleNamespace(
        logpdf=lambda x: special.logsumexp([log_density(p, x) for p in parts], b=w),
        cdf=lambda x: w @ [p.cdf(x) for p in parts],
        mean=lambda: mean,
        var=lambda: w @ [p.var() + (p.mean() - mean) ** 2 for p in parts],
    )


def normal_mixture(loc, scale, **weights):
    return Mixture(Normal(loc, scale), **weights)


def zero_inflated(rate, **share):
    return ZeroInflated(Poisson(rate=rate), **share)


def clipped(p, lower, upper):
    return SimpleNamespace(
        logpdf=lambda x: (
            p.logcdf(lower) if x <= lower else p.logsf(upper) if x >= upper else p.logpdf(x)
        ),
        cdf=lambda x: np.where(x < lower, 0, np.where(x >= upper, 1, p.cdf(x))),
    )


def pinball(loc, scale, level):
    kappa = np.sqrt(level / (1 - level))
    return stats.laplace_asymmetric(kappa, loc, scale / np.sqrt(level * (1 - level)))


def pinball_fisher(loc, s, level):
    both = level * (1 - level)
    cross = -(1 - 2 * level) / (s * both)
    in_level = 1 / level**2 + 1 / (1 - level) ** 2
    return [[both / s**2, 0, -1 / s], [0, 1 / s**2, cross], [-1 / s, cross, in_level]]


def numerical(log_weight, lower, upper):
    """The distribution whose density is proportional to exp(log_weight), by quadrature."""
    grid = np.linspace(lower, upper, 200_001)
    running = integrate.cumulative_simpson(np.exp(log_weight(grid)), x=grid, initial=0)
    log_total = np.log(running[-1])

    def expect(function):
        return integrate.simpson(np.exp(log_weight(grid) - log_total) * function(grid), x=grid)

    return SimpleNamespace(
        logpdf=lambda x: log_weight(x) - log_total,
        cdf=lambda x: np.interp(x, grid, running / running[-1]),
        mean=lambda: expect(lambda x: x),
        var=lambda: expect(np.square) - expect(lambda x: x) ** 2,
        entropy=lambda: log_total - expect(log_weight),
    )


def huber(loc, scale, delta):
    reach = 60 * scale / min(delta, 1)
    return numerical(lambda x: -special.huber(delta, (x - loc) / scale), loc - reach, loc + reach)


def tweedie(mean, dispersion, power):
    rate, count = mean ** (2 - power) / (dispersion * (2 - power)), np.arange(1, 200)
    total = stats.gamma(
        count * (2 - power) / (power - 1), scale=dispersion * (power - 1) * mean ** (power - 1)
    )
    chances = stats.poisson.pmf(count, rate)
    return SimpleNamespace(
        logpdf=lambda x: np.log(total.pdf(x) @ chances) if x else -rate,
        cdf=lambda x: np.exp(-rate) + total.cdf(np.asarray(x)[..., None]) @ chances,
        mean=lambda: mean,
        var=lambda: dispersion * mean**power,
    )


def tanh_normal(loc, scale):
    inner = stats.norm(loc, scale)
    return SimpleNamespace(
        logpdf=lambda x: inner.logpdf(np.arctanh(x)) - np.log1p(-x * x),
        cdf=lambda x: inner.cdf(special.logit((1 + np.clip(x, -1, 1)) / 2) / 2),
        inner=inner,
    )


def kept(p, lower, upper):
    """SciPy's distribution, given lower < X ≤ upper."""
    total = p.cdf(upper) - p.cdf(lower)
    return SimpleNamespace(
        logpdf=lambda x: log_density(p, x) - np.log(total) if lower < x <= upper else -inf,
        cdf=lambda x: (p.cdf(np.clip(x, lower, upper)) - p.cdf(lower)) / total,
    )


def with_zeros(share, p):
    """Zeros among the draws of a SciPy distribution that has none."""
    return SimpleNamespace(
        logpdf=lambda x: np.log(share) if x == 0 else np.log1p(-share) + p.logpdf(x),
        cdf=lambda x: share * (np.asarray(x) >= 0) + (1 - share) * p.cdf(x),
        mean=lambda: (1 - share) * p.mean(),
        var=lambda: (1 - share) * p.moment(2) - ((1 - share) * p.mean()) ** 2,
    )


UNITS = np.eye(4).reshape(4, 2, 2)
REALS, COUNTS, VECTORS = [2.0, -1.0, 0.0], [3, 0, 7], [[1.0, 2.0], [0.0, -1.0], [3.0, 0.0]]
TIMES = [2.0, 0.5, 5.0]
# fmt: off
FAMILIES = {
    "Categorical(logits)": Family(
        Categorical, {"logits": [1.0, -0.5, 0.0, 2.0]}, ([0.0, 0.5, 1.0, -1.0],),
        lambda z: classes(np.exp(z)), [1, 0, 3], -100, {"logits": [0.0, nan, 0.0, 0.0]},
        ALL, softmax_fisher, ("x",)),
    "Categorical(probs)": Family(
        Categorical, {"probs": [1.0, 2.0, 0.5, 4.0]}, ([0.25, 0.125, 0.5, 0.125],),
        classes, [1, 0, 3], 4, {"probs": [1.0, -0.5, 1.0, 1.0]},
        ALL, lambda w: np.diag(1 / w) / w.sum() - 1 / w.sum() ** 2, ("x",)),
    "Bernoulli(logits)": Family(
        Bernoulli, {"logits": 1.5}, (-0.5,), lambda z: stats.bernoulli(special.expit(z)),
        [1, 0, 1], 2, {"logits": nan}, ALL, lambda z: special.expit(z) * special.expit(-z)),
    "Bernoulli(probs)": Family(
        Bernoulli, {"probs": 0.25}, (0.625,), stats.bernoulli,
        [1, 0, 1], -1, {"probs": 1.5}, ALL, lambda p: 1 / (p * (1 - p))),
    "Normal(scale)": Family(
        Normal, {"loc": 0.5, "scale": 2.0}, (-1.0, 1.5), stats.norm,
        REALS, inf, {"scale": -1.0}, ALL, lambda m, s: np.diag([1, 2]) / s**2),
    "Normal(log_scale)": Family(
        Normal, {"loc": 0.5, "log_scale": 0.5}, (-1.0, -1.0),
        lambda m, t: stats.norm(m, np.exp(t)),
        REALS, -inf, {"log_scale": nan}, ALL, lambda m, t: np.diag([np.exp(-2 * t), 2])),
    "Laplace(scale)": Family(
        Laplace, {"loc": 0.5, "scale": 2.0}, (-0.5, 1.5), stats.laplace,
        REALS, inf, {"scale": 0.0}, ALL, lambda m, s: np.eye(2) / s**2),
    "Laplace(log_scale)": Family(
        Laplace, {"loc": 0.5, "log_scale": 0.5}, (-3.0, -1.0),
        lambda m, t: stats.laplace(m, np.exp(t)),
        REALS, -inf, {"log_scale": nan}, ALL, lambda m, t: np.diag([np.exp(-2 * t), 1])),
    "AsymmetricLaplace": Family(
        jaxobj.AsymmetricLaplace, {"loc": 0.5, "scale": 0.5, "level": 0.75}, (-0.5, 0.375, 0.25),
        pinball, REALS, inf, {"scale": 0.0, "level": 1.0}, ALL, pinball_fisher),
    "Huber": Family(
        jaxobj.Huber, {"loc": 0.5, "log_scale": -0.25, "delta": 1.25}, (-0.5, 0.5, 0.5),
        lambda m, t, delta: huber(m, np.exp(t), delta), REALS, inf, {"delta": 0.0}, ("entropy",)),
    "Logistic": Family(
        jaxobj.Logistic, {"loc": 0.5, "scale": 2.0}, (-0.5, 1.5), stats.logistic,
        REALS, -inf, {"scale": -1.0}, ("entropy",)),
    "Tweedie(mean)": Family(
        jaxobj.Tweedie, {"mean": 2.5, "dispersion": 1.5, "power": 1.5}, (4.0, 0.25, 1.375), tweedie,
        [2.0, 5.0, 0.0], -1.0, {"mean": -1.0, "dispersion": 0.0, "power": 2.0}),
    "Tweedie(log_mean)": Family(
        jaxobj.Tweedie, {"log_mean": 0.5, "dispersion": 0.0625, "power": 1.4375}, (-1.0, 2.0, 1.5),
        lambda t, *rest: tweedie(np.exp(t), *rest), [2.0, 0.0, 1.0], inf, {"log_mean": nan}),
    "TanhNormal": Family(
        jaxobj.TanhNormal, {"loc": 0.5, "scale": 0.75}, (-1.0, 0.5), tanh_normal,
        [0.25, -0.5, 0.875], 1.0, {"scale": -1.0}, ("kl",), lambda m, s: np.diag([1, 2]) / s**2),
    "StudentT(scale)": Family(
        StudentT, {"df": 3.0, "loc": 0.5, "scale": 2.0}, (1.5, -1.0, 0.5), stats.t,
        REALS, inf, {"df": -1.0, "scale": -1.0}, ("entropy",)),
    "StudentT(log_scale)": Family(
        StudentT, {"df": 1.0, "loc": 0.5, "log_scale": 0.5}, (40.0, -1.0, -1.0),
        lambda df, m, t: stats.t(df, m, np.exp(t)), REALS, -inf, {"df": 0.0}, ("entropy",)),
    "Gamma": Family(
        Gamma, {"concentration": 2.5, "rate": 2.0}, (1.5, 0.5),
        lambda a, r: stats.gamma(a, scale=1 / r),
        [2.0, 1.0, 5.0], -1.0, {"concentration": 0.0, "rate": -1.0},
        ALL, lambda a, r: [[special.polygamma(1, a), -1 / r], [-1 / r, a / r**2]]),
    "Poisson(rate)": Family(
        Poisson, {"rate": 2.5}, (4.0,), stats.poisson,
        COUNTS, -1, {"rate": -1.0}, ALL, lambda r: 1 / r),
    "Poisson(log_rate)": Family(
        Poisson, {"log_rate": 1.5}, (-0.5,), lambda t: stats.poisson(np.exp(t)),
        COUNTS, inf, {"log_rate": nan}, ALL, np.exp),
    "Binomial(logits)": Family(
        Binomial, {"trials": 7.0, "logits": 0.5}, (7.0, -1.0),
        lambda n, z: stats.binom(n, special.expit(z)), COUNTS, 8, {"logits": nan},
        ALL, lambda n, z: n * special.expit(z) * special.expit(-z), ("trials",)),
    "Binomial(probs)": Family(
        Binomial, {"trials": 7.0, "probs": 0.25}, (7.0, 0.625), stats.binom,
        COUNTS, -1, {"probs": -0.5}, ALL, lambda n, p: n / (p * (1 - p)), ("trials",)),
    "NegativeBinomial(mean)": Family(
        NegativeBinomial, {"mean": 2.5, "concentration": 1.5}, (4.0, 20.0), negative_binomial,
        COUNTS, -1, {"mean": -1.0, "concentration": 0.0}),
    "NegativeBinomial(log_mean)": Family(
        NegativeBinomial, {"log_mean": 1.5, "concentration": 0.5}, (-0.5, 3.0),
        lambda t, r: negative_binomial(np.exp(t), r), COUNTS, inf, {"concentration": -1.0}),
    "MultivariateNormal(covariance)": Family(
        MultivariateNormal, {"loc": [0.5, -1.0], "covariance": [[2.0, 0.5], [0.5, 1.0]]},
        ([0.0, 0.5], [[1.0, -0.25], [-0.25, 3.0]]), stats.multivariate_normal,
        VECTORS, [0.0, inf], {"covariance": [[1.0, 2.0], [2.0, 1.0]]},
        ALL, lambda m, c: gaussian_fisher(c, (UNITS + UNITS.mT) / 2)),
    "MultivariateNormal(scale_tril)": Family(
        MultivariateNormal, {"loc": [0.5, -1.0], "scale_tril": [[2.0, 0.0], [0.5, 1.0]]},
        ([0.0, 0.5], [[1.5, 0.0], [-0.25, 1.5]]),
        lambda m, f: stats.multivariate_normal(m, f @ f.T),
        VECTORS, [-inf, 0.0], {"scale_tril": [[1.0, 0.0], [0.5, -1.0]]},
        ALL, lambda m, f: gaussian_fisher(f @ f.T, np.tril(UNITS) @ f.T + f @ np.tril(UNITS).mT)),
    "Beta": Family(
        Beta, {"concentration1": 2.5, "concentration0": 4.0}, (1.5, 3.0), stats.beta,
        [0.25, 0.5, 0.875], 1.5, {"concentration1": 0.0, "concentration0": -1.0},
        ALL, dirichlet_fisher),
    "Dirichlet": Family(
        Dirichlet, {"concentration": [2.5, 4.0]}, ([1.5, 3.0],), stats.dirichlet,
        [[0.25, 0.75], [0.5, 0.5], [0.875, 0.125]], [0.5, 0.25], {"concentration": [1.0, -1.0]},
        ALL, dirichlet_fisher, ("x",)),
    "LogNormal(scale)": Family(
        LogNormal, {"loc": 0.5, "scale": 0.75}, (-1.0, 0.5),
        lambda m, s: stats.lognorm(s, scale=np.exp(m)),
        TIMES, 0.0, {"scale": -1.0}, ALL, lambda m, s: np.diag([1, 2]) / s**2),
    "LogNormal(log_scale)": Family(
        LogNormal, {"loc": 0.5, "log_scale": -0.5}, (-1.0, -1.0),
        lambda m, t: stats.lognorm(np.exp(t), scale=np.exp(m)),
        TIMES, -1.0, {"log_scale": nan}, ALL, lambda m, t: np.diag([np.exp(-2 * t), 2])),
    "Weibull(scale)": Family(
        Weibull, {"concentration": 2.5, "scale": 3.0}, (1.75, 1.5),
        lambda k, s: stats.weibull_min(k, scale=s), TIMES, -1.0,
        {"concentration": 0.0, "scale": -1.0}, ALL, lambda k, s: weibull_fisher(k, s, 1 / s)),
    "Weibull(log_scale)": Family(
        Weibull, {"concentration": 2.0, "log_scale": 0.5}, (3.0, 1.0),
        lambda k, t: stats.weibull_min(k, scale=np.exp(t)), TIMES, inf,
        {"concentration": -1.0, "log_scale": nan}, ALL, lambda k, t: weibull_fisher(k, t, 1)),
    "Independent": Family(
        lambda loc, scale: Independent(Normal(loc, scale)),
        {"loc": [0.5, -1.0], "scale": [2.0, 0.5]}, ([0.0, 0.5], [1.0, 1.5]),
        lambda m, s: stats.multivariate_normal(m, np.diag(s**2)), VECTORS, [0.0, inf],
        {"scale": [1.0, -1.0]}, ALL, lambda m, s: np.diag([*(1 / s**2), *(2 / s**2)])),
    "Mixture(logits)": Family(
        normal_mixture, {"loc": [-2.0, 3.0], "scale": [1.5, 1.0], "logits": [1.0, -0.5]},
        ([0.0, 0.5], [2.0, 0.5], [0.0, 2.0]),
        lambda m, s, z: mixed(np.exp(z), [*map(stats.norm, m, s)]),
        REALS, inf, {"logits": [0.0, nan]}),
    "Mixture(probs)": Family(
        normal_mixture, {"loc": [-2.0, 3.0], "scale": [1.5, 1.0], "probs": [1.0, 4.0]},
        ([0.0, 0.5], [2.0, 0.5], [0.5, 0.5]), lambda m, s, w: mixed(w, [*map(stats.norm, m, s)]),
        REALS, -inf, {"probs": [1.0, -0.5]}),
    "ZeroInflated(logits)": Family(
        zero_inflated, {"rate": 2.5, "logits": -0.5}, (0.25, 1.0),
        lambda r, z: mixed([np.exp(z), 1], [stats.poisson(0), stats.poisson(r)]),
        [0, 0, 7], -1, {"rate": -1.0, "logits": nan}, fixed=("x",)),
    "ZeroInflated(probs)": Family(
        zero_inflated, {"rate": 2.5, "probs": 0.25}, (0.25, 0.5),
        lambda r, p: mixed([p, 1 - p], [stats.poisson(0), stats.poisson(r)]),
        [0, 0, 7], inf, {"rate": -1.0, "probs": 1.5}, fixed=("x",)),
    "Censored": Family(
        lambda concentration, scale, upper: Censored(Weibull(concentration, scale), upper=upper),
        {"concentration": 2.5, "scale": 3.0, "upper": 1.5}, (1.75, 1.5, 4.0),
        lambda k, s, upper: clipped(stats.weibull_min(k, scale=s), -inf, upper),
        TIMES, -1.0, {"scale": -1.0}),
    "Truncated": Family(
        lambda loc, scale, **bounds: jaxobj.Truncated(Normal(loc, scale), **bounds),
        {"loc": 0.5, "scale": 1.0, "lower": -1.0, "upper": 3.0}, (-1.0, 2.0, -1.5, -0.5),
        lambda m, s, *bounds: kept(stats.norm(m, s), *bounds), REALS, 4.0, {"scale": -1.0}),
    "Truncated counts": Family(
        lambda rate, lower: jaxobj.Truncated(Poisson(rate=rate), lower=lower),
        {"rate": 2.5, "lower": 0.5}, (0.25, 0.5),
        lambda r, lower: kept(stats.poisson(r), np.floor(lower), inf),
        [3, 1, 7], 0, {"rate": -1.0}, fixed=("lower", "x")),
    "ZeroInflated amounts": Family(
        lambda concentration, rate, probs: ZeroInflated(Gamma(concentration, rate), probs=probs),
        {"concentration": 2.5, "rate": 2.0, "probs": 0.25}, (0.5, 0.25, 0.5),
        lambda a, r, p: with_zeros(p, stats.gamma(a, scale=1 / r)),
        [2.0, 0.0, 0.0], -1.0, {"concentration": -1.0, "probs": 1.5}),
    "OneHot": Family(
        lambda smoothing: jaxobj.OneHot(jnp.zeros_like(smoothing, int), 3, smoothing=smoothing),
        {"smoothing": 0.25}, (0.5,), None, [1, 0, 2], 3, {}, ("entropy",)),
    "TopK": Family(
        lambda logits: jaxobj.TopK(jnp.ones_like(logits, int).cumsum(-1), 4, logits=logits),
        {"logits": [0.5, -0.25]}, ([0.0, 0.25],), None, [1, 2, 1], 4, {}, ALL),
    "LinearCategorical": Family(
        lambda hidden: jaxobj.LinearCategorical(hidden, np.float32([np.arange(90) % 7] * 2)),
        {"hidden": [0.5, -0.25]}, ([0.0, 0.25],), None, [1, 0, 2], 90, {}, ALL),
    "Empirical": Family(
        lambda weights: jaxobj.Empirical([0, 1, 2], sample_weight=weights.sum(0)),
        {"weights": [0.5, 1.0, 2.0]}, ([1.0, 1.0, 3.0],), None, [1, 0, 2], 3, {}, ("entropy",)),
}
# fmt: on


def families(condition=lambda family: True, costly=False):
    """Runs a test on each row that has a twin in SciPy and meets the condition.

    A `costly` test takes each family's first form, and leaves the others to the slow tests.
    """
    chosen, seen = [], set()
    for name, row in FAMILIES.items():
        if row.scipy and condition(row):
            slow = costly and row.kind in seen
            chosen.append(pytest.param(row, id=name, marks=pytest.mark.slow if slow else ()))
            seen.add(row.kind)
    return pytest.mark.parametrize("family", chosen)


def measures(family, p, q, x):
    """Every quantity that the family has a closed form for."""
    every = {
        "log_prob": lambda: p.log_prob(x),
        "entropy": lambda: entropy(p),
        "cross_entropy": lambda: cross_entropy(p, q),
        "kl": lambda: kl_divergence(p, q),
    }
    return {name: every[name]() for name in ("log_prob", *family.closed_forms)}


def log_density(frozen, x):
    return frozen.logpmf(x) if hasattr(frozen, "logpmf") else frozen.logpdf(x)


def row_losses(family, z):
    """The sum of each of the family's measures, over a batch that the vector `z` moves."""
    p, q = family.shifted(z), family.shifted(-z)
    x = jnp.zeros_like(z).reshape(-1, *(1,) * len(p.event_shape)) + np.float32([family.x[0]])
    return [value.sum() for value in measures(family, p, q, x).values()]
