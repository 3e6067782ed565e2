"""The cases of tails and intervals, of the robust losses, and of truncation."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from mpmath import mp
from numpy.random import Generator

import jaxobj
from benchmarks.accuracy import inputs as draw
from benchmarks.accuracy import oracles as exact
from benchmarks.accuracy import tail_oracles as tails
from benchmarks.accuracy.case import Case, converted

_DIGITS = 60  # Enough, since these oracles compute the smaller tail first.


def _cases(
    name: str,
    make: Callable[..., Any],
    masses: Callable[..., tails.Masses],
    source: Callable[[Generator], tuple[Any, ...]],
    parameters: tuple[int, ...],
    *quantities: str,
) -> list[Case]:
    """`source` draws the parameters, a point, and the width of the distribution there."""

    def point(rng: Generator) -> draw.Inputs:
        return source(rng)[:-1]

    def interval(rng: Generator) -> draw.Inputs:
        *rest, x, width = source(rng)
        if isinstance(width, int):
            return *rest, x, x + math.ceil(width * draw.decades(rng, -3, 0.5))
        return *rest, x, x + max(width * draw.decades(rng, -4, 0.5), 1e-6 * abs(x))

    every = {
        "log_cdf": (
            lambda *x: make(*x[:-1]).log_cdf(x[-1]),
            lambda *x: tails.log_first(masses(*x)),
            point,
        ),
        "log_survival": (
            lambda *x: make(*x[:-1]).log_survival(x[-1]),
            lambda *x: tails.log_first(masses(*x)[::-1]),
            point,
        ),
        "log_prob_between": (
            lambda *x: make(*x[:-2]).log_prob_between(*x[-2:]),
            lambda *x: tails.log_between(masses(*x[:-1]), masses(*x[:-2], x[-1])),
            interval,
        ),
    }
    return [Case(f"{name} {x}", *every[x], parameters, digits=_DIGITS) for x in quantities or every]


def _depth(rng: Generator) -> float:
    """A number of standard deviations: near the middle, to where a tail underflows, or past it."""
    return rng.choice([rng.normal(), rng.uniform(-12, 12), draw.signed(rng, -2, 2)])


def _shape(rng: Generator) -> float:
    return draw.decades(rng, -3, 6) if rng.random() < 0.5 else draw.decades(rng, -0.5, 1.5)


def _gamma_point(rng: Generator, a: float) -> float:
    x = a + _depth(rng) * math.sqrt(a)
    return (
        x if x > 0 and a > 1 else rng.choice([draw.decades(rng, -20, 0), draw.decades(rng, -1, 2)])
    )


def _gamma(rng: Generator) -> tuple[Any, ...]:
    a, rate = _shape(rng), draw.decades(rng, -5, 5)
    x = _gamma_point(rng, a)
    return a, rate, x / rate, min(x, math.sqrt(a + 1)) / rate


def _beta(rng: Generator) -> tuple[Any, ...]:
    a, b = _shape(rng), _shape(rng)
    logit = math.log((a + 1) / (b + 1)) + _depth(rng) * math.sqrt(1 / (a + 1) + 1 / (b + 1))
    x = float(exact.sigmoid(np.clip(logit, -40, 11)))
    return a, b, x, x * (1 - x) / math.sqrt(min(a, b) + 1) / 4


def _count(rng: Generator, mean: float, variance: float) -> tuple[int, int]:
    return int(abs(mean + _depth(rng) * math.sqrt(variance + 1))), int(math.sqrt(variance)) + 2


def _poisson(rng: Generator) -> tuple[Any, ...]:
    rate = _shape(rng)
    return rate, *_count(rng, rate, rate)


def _binomial(rng: Generator) -> tuple[Any, ...]:
    n, p = int(draw.decades(rng, 0, 6)), float(exact.sigmoid(rng.normal() * 4))
    k, width = _count(rng, n * p, n * p * (1 - p))
    return n, p, min(k, n - 1), width


def _binomial_masses(n: Any, p: Any, k: Any) -> tails.Masses:
    return (1, 0) if k >= n else tails.beta(k + 1, n - k, p, 1 - p)[::-1]


def _negative_binomial(rng: Generator) -> tuple[Any, ...]:
    mean, r = draw.decades(rng, -2, 5), draw.decades(rng, -2, 6)
    return np.array([mean, r]), *_count(rng, mean, mean + mean**2 / r)


def _standardized(shape: Callable[[Generator], float], stretch: float) -> Any:
    """A location, a scale and a shape as one vector, since their gradients have one size."""

    def source(rng: Generator) -> tuple[Any, ...]:
        scale = draw.decades(rng, -1, 1)
        loc = scale * draw.signed(rng, -2, 3)
        return (
            np.array([loc, scale, shape(rng)]),
            loc + scale * _depth(rng) * rng.choice([1, stretch]),
            scale,
        )

    return source


def _level(rng: Generator) -> float:
    return rng.choice(
        [rng.uniform(0.05, 0.95), draw.decades(rng, -4, -1), 1 - draw.decades(rng, -4, -1)]
    )


def _loss(name: str, make: Any, log_density: Any, masses: Any, source: Any) -> list[Case]:
    own = Case(
        f"{name} log_prob",
        lambda p, x: make(p).log_prob(x),
        lambda p, x: log_density(p[2], (x - p[0]) / p[1]) - mp.log(p[1]),
        lambda rng: source(rng)[:2],
        (0, 1),
        1,
    )
    found = _cases(name, make, lambda p, x: masses(p[2], (x - p[0]) / p[1]), source, (0,))
    return [own, *found] if log_density else found


def _pinball_pair(rng: Generator) -> draw.Inputs:
    (loc, scale), level = draw.location_scale(rng), _level(rng)
    other = level + min(level, 1 - level) * math.tanh(draw.nudge(rng)) / 2
    return (
        loc,
        scale,
        level,
        loc + scale * draw.nudge(rng),
        scale * math.exp(draw.nudge(rng)),
        other,
    )


def _claims(rng: Generator) -> draw.Inputs:
    power, mean, count = (
        rng.uniform(1.02, 1.98),
        draw.decades(rng, -3, 6),
        draw.decades(rng, -3, rng.choice([2, 2, 5])),
    )
    dispersion, shape = mean ** (2 - power) / (count * (2 - power)), (2 - power) / (power - 1)
    y = rng.gamma(max(rng.poisson(count), rng.integers(2)) * shape) * mean / (count * shape)
    return mean, dispersion, power, y * rng.choice([1, draw.decades(rng, -1, 0.3)]) * (y > 1e-25)


def _squashed(rng: Generator) -> tuple[Any, ...]:
    loc, scale = draw.signed(rng, -2, 0.7), draw.decades(rng, -2, 0.5)
    x = math.tanh(np.clip(loc + scale * _depth(rng), -7, 7))
    return loc, scale, x, (1 - x * x) * min(scale, 0.1)


def _truncated_normal(rng: Generator) -> draw.Inputs:
    lower = rng.choice([rng.uniform(-5, 5), draw.signed(rng, 0, 3)])
    width = draw.decades(rng, -2.5, 1)
    parameters = np.array([rng.normal(), rng.uniform(0.7, 2), lower, lower + width])
    return parameters, lower + width * rng.uniform(0.1, 0.9)


def _truncated(p: Any, x: Any) -> Any:
    ends = (tails.normal((end - p[0]) / p[1]) for end in p[2:])
    return exact.normal(*p[:2], x) - tails.log_between(*ends)


def _positive_count(rng: Generator) -> draw.Inputs:
    rate = draw.decades(rng, -8, 3)
    return rate, max(1, rng.poisson(rate)) + rng.choice([0, 0, 1])


def _logistic_masses(_: Any, z: Any) -> tails.Masses:
    return exact.sigmoid(z), exact.sigmoid(-z)


TAIL_CASES = [
    *_cases("Gamma", jaxobj.Gamma, lambda a, r, x: tails.gamma(a, r * x), _gamma, (0, 1, 2)),
    *_cases("Beta", jaxobj.Beta, lambda a, b, x: tails.beta(a, b, x, 1 - x), _beta, (0, 1, 2)),
    *_cases(
        "Poisson(rate)",
        lambda r: jaxobj.Poisson(rate=r),
        lambda r, k: tails.gamma(k + 1, r)[::-1],
        _poisson,
        (0,),
    ),
    *_cases(
        "Poisson(log_rate)",
        lambda t: jaxobj.Poisson(log_rate=t),
        lambda t, k: tails.gamma(k + 1, mp.exp(t))[::-1],
        converted(_poisson, 0, to=math.log),
        (0,),
        "log_cdf",
    ),
    *_cases(
        "Binomial(probs)",
        lambda n, p: jaxobj.Binomial(n, probs=p),
        _binomial_masses,
        _binomial,
        (1,),
    ),
    *_cases(
        "Binomial(logits)",
        lambda n, z: jaxobj.Binomial(n, logits=z),
        lambda n, z, k: _binomial_masses(n, exact.sigmoid(z), k),
        converted(_binomial, 1, to=lambda p: math.log(p / (1 - p))),
        (1,),
        "log_survival",
    ),
    *_cases(
        "NegativeBinomial(mean)",
        lambda p: jaxobj.NegativeBinomial(mean=p[0], concentration=p[1]),
        lambda p, k: tails.beta(p[1], k + 1, p[1] / sum(p), p[0] / sum(p)),
        _negative_binomial,
        (0,),
    ),
    *_loss(
        "StudentT(scale)",
        lambda p: jaxobj.StudentT(p[2], p[0], p[1]),
        None,
        tails.student_t,
        _standardized(lambda rng: draw.decades(rng, -1, rng.choice([1.5, 8])), 1e4),
    ),
    *_loss(
        "AsymmetricLaplace",
        lambda p: jaxobj.AsymmetricLaplace(p[0], p[1], level=p[2]),
        tails.pinball,
        tails.pinball_masses,
        _standardized(_level, 10),
    ),
    Case(
        "AsymmetricLaplace KL",
        lambda m, s, a, n, t, b: jaxobj.kl_divergence(
            jaxobj.AsymmetricLaplace(m, s, level=a), jaxobj.AsymmetricLaplace(n, t, level=b)
        ),
        tails.pinball_kl,
        _pinball_pair,
        tuple(range(6)),
    ),
    *_loss(
        "Huber",
        lambda p: jaxobj.Huber(p[0], p[1], delta=p[2]),
        tails.huber,
        tails.huber_masses,
        _standardized(lambda rng: draw.decades(rng, -2, 1.2), 5),
    ),
    *_loss(
        "Logistic",
        lambda p: jaxobj.Logistic(p[0], p[1]),
        lambda _, z: -2 * mp.log(2 * mp.cosh(z / 2)),
        _logistic_masses,
        _standardized(lambda rng: 0, 6),
    ),
    *(
        Case(
            f"Tweedie({form}) log_prob",
            lambda m, d, p, y, form=form: jaxobj.Tweedie(
                **{form: m}, dispersion=d, power=p
            ).log_prob(y),
            lambda m, *rest, back=back: tails.tweedie(back(m), *rest),
            converted(_claims, 0, to=to),
            (0, 1, 2),
            1,
            _DIGITS,
        )
        for form, to, back in (("mean", float, mp.mpf), ("log_mean", math.log, mp.exp))
    ),
    *_cases(
        "Normal(scale)",
        lambda p: jaxobj.Normal(p[0], p[1]),
        lambda p, x: tails.normal((x - p[0]) / p[1]),
        _standardized(lambda rng: 0, 1),
        (0, 1, 2),
        "log_prob_between",
    ),
    *_cases(
        "TanhNormal",
        jaxobj.TanhNormal,
        lambda m, s, x: tails.normal((mp.atanh(x) - m) / s),
        _squashed,
        (0, 1, 2),
        "log_cdf",
    ),
    Case(
        "TanhNormal log_prob",
        lambda m, s, x: jaxobj.TanhNormal(m, s).log_prob(x),
        lambda m, s, x: exact.normal(m, s, mp.atanh(x)) - mp.log(1 - x * x),
        lambda rng: _squashed(rng)[:3],
        (0, 1, 2),
        1,
    ),
    Case(
        "Truncated Normal log_prob",
        lambda p, x: jaxobj.Truncated(jaxobj.Normal(*p[:2]), lower=p[2], upper=p[3]).log_prob(x),
        _truncated,
        _truncated_normal,
        (0,),
        1,
    ),
    Case(
        "Truncated Poisson log_prob",
        lambda r, k: jaxobj.Truncated(jaxobj.Poisson(rate=r), lower=1).log_prob(k),
        lambda r, k: exact.poisson(r, k) - mp.log(-mp.expm1(-r)),
        _positive_count,
        (0,),
    ),
]
