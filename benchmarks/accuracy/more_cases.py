"""The cases of the families on intervals, of tails, of combinations, and of information."""

import math
from typing import Any

import numpy as np
from mpmath import mp

import jaxobj
from benchmarks.accuracy import inputs as draw
from benchmarks.accuracy import oracles as exact
from benchmarks.accuracy.case import Case, converted, same, two
from jaxobj import cross_entropy, entropy, kl_divergence

_SCALES = {"scale": (same, same), "log_scale": (math.log, mp.exp)}
_CHANCES = {"logits": (exact.sigmoid, draw.logit), "probs": (same, draw.prob)}


def _closed_forms(name: str, make: Any, cross: Any, pair: Any, size: int) -> list[Case]:
    """The entropy, cross-entropy and KL of a density with `size` parameters."""

    def both(quantity: Any) -> Any:
        return lambda *x: quantity(make(*x[:size]), make(*x[size:]))

    own, every = tuple(range(size)), tuple(range(2 * size))
    return [
        Case(
            f"{name} entropy",
            lambda *x: entropy(make(*x)),
            lambda *x: cross(*x, *x),
            lambda rng: pair(rng)[:size],
            own,
            1,
        ),
        Case(f"{name} cross-entropy", both(cross_entropy), cross, pair, every, 1),
        Case(
            f"{name} KL",
            both(kl_divergence),
            lambda *x: cross(*x) - cross(*x[:size], *x[:size]),
            pair,
            every,
        ),
    ]


def _tails(name: str, make: Any, log_cdf: Any, log_survival: Any, source: Any) -> list[Case]:
    return [
        Case(f"{name} log_cdf", lambda a, b, x: make(a, b).log_cdf(x), log_cdf, source, (0, 1, 2)),
        Case(
            f"{name} log_survival",
            lambda a, b, x: make(a, b).log_survival(x),
            log_survival,
            source,
            (0, 1, 2),
        ),
    ]


def _symmetric_tails(family: Any, form: str, log_cdf: Any, source: Any, of: Any = same) -> Any:
    to, back = _SCALES[form]
    return _tails(
        f"{family.__name__}({form})",
        lambda m, s: family(m, **{form: s}),
        lambda m, s, x: log_cdf((of(x) - m) / back(s)),
        lambda m, s, x: log_cdf((m - of(x)) / back(s)),
        converted(source, 1, to=to),
    )


def _log_normal(form: str) -> list[Case]:
    def make(loc: Any, scale: Any) -> Any:
        return jaxobj.LogNormal(loc, **{form: scale})

    def cross(m: Any, s: Any, n: Any, t: Any) -> Any:
        return m + exact.normal_entropy(m, back(s)) + exact.normal_kl(m, back(s), n, back(t))

    name, (to, back) = f"LogNormal({form})", _SCALES[form]
    return [
        Case(
            f"{name} log_prob",
            lambda m, s, x: make(m, s).log_prob(x),
            lambda m, s, x: exact.normal(m, back(s), mp.log(x)) - mp.log(x),
            converted(draw.log_normal_observed, 1, to=to),
            (0, 1, 2),
            1,
        ),
        *_closed_forms(name, make, cross, converted(draw.log_normal_pair, 1, 3, to=to), 2),
        *_symmetric_tails(
            jaxobj.LogNormal, form, exact.normal_log_cdf, draw.log_normal_observed, mp.log
        ),
    ]


def _weibull(form: str, sharpest: float) -> list[Case]:
    def make(k: Any, scale: Any) -> Any:
        return jaxobj.Weibull(k, **{form: scale})

    name, (to, back) = f"Weibull({form})", _SCALES[form]
    source = converted(lambda rng: draw.weibull_observed(rng, sharpest), 1, to=to)
    return [
        Case(
            f"{name} log_prob",
            lambda k, s, x: make(k, s).log_prob(x),
            lambda k, s, x: exact.weibull(k, back(s), x),
            source,
            (0, 1, 2),
            1,
        ),
        *_closed_forms(
            name,
            make,
            lambda k, s, m, t: exact.weibull_cross_entropy(k, back(s), m, back(t)),
            converted(draw.weibull_pair, 1, 3, to=to),
            2,
        ),
        *_tails(
            name,
            make,
            lambda k, s, x: mp.log(-mp.expm1(-((x / back(s)) ** k))),
            lambda k, s, x: -((x / back(s)) ** k),
            source,
        ),
    ]


def _with_a_chance(form: str, pair: Any) -> list[Case]:
    chance, one = _CHANCES[form]

    def binomial_entropy(n: Any, z: Any) -> Any:
        p = chance(z)
        first, ratio = (
            (lambda k: exact.binomial(n, p, k)),
            lambda k: (n - k) * p / (k + 1) / (1 - p),
        )
        return exact.count_entropy(n * p, n * p * (1 - p), n, first, ratio)

    def trials(rng: np.random.Generator) -> draw.Inputs:
        p = draw.prob(rng)
        p = 0.4 if abs(p - 0.5) < 0.05 else p  # At ½ the gradient crosses 0.
        n = round(draw.decades(rng, 0, min(8, 4.3 - math.log10(p * (1 - p)))))
        return n, p if form == "probs" else math.log(p / (1 - p))

    def inflated(rng: np.random.Generator) -> draw.Inputs:
        rate, k = draw.poisson(rng)
        return one(rng), rate, k * rng.integers(2)

    return [
        Case(
            f"Binomial({form}) entropy",
            lambda n, z: entropy(jaxobj.Binomial(n, **{form: z})),
            binomial_entropy,
            trials,
            (1,),
        ),
        Case(
            f"Bernoulli({form}) JS",
            lambda z, y, w: jaxobj.js_divergence(
                jaxobj.Bernoulli(**{form: z}), jaxobj.Bernoulli(**{form: y}), weight=w
            ),
            lambda z, y, w: exact.js(two(chance(z)), two(chance(y)), w),
            lambda rng: (*pair(rng), rng.choice([0.5, 1e-4, rng.random()])),
            (0, 1),
        ),
        Case(
            f"ZeroInflated({form}) log_prob",
            lambda z, r, k: jaxobj.ZeroInflated(jaxobj.Poisson(rate=r), **{form: z}).log_prob(k),
            lambda z, r, k: exact.mixture(
                two(chance(z)), [0 if k == 0 else -mp.inf, exact.poisson(r, k)]
            ),
            inflated,
            (0, 1),
        ),
    ]


def _mixtures(form: str, weights: Any, source: Any) -> list[Case]:
    def counts(rng: np.random.Generator) -> draw.Inputs:
        rates = draw.decades(rng, -9, 1) * 10 ** rng.uniform(-1, 1, draw.CLASSES)
        return source(rng), rates, rng.poisson(rates[0])

    return [
        Case(
            f"Mixture({form}) of Normals log_prob",
            lambda z, m, s, x: jaxobj.Mixture(jaxobj.Normal(m, s), **{form: z}).log_prob(x),
            lambda z, m, s, x: exact.mixture(
                weights(z), [exact.normal(*row, x) for row in zip(m, s, strict=True)]
            ),
            lambda rng: (source(rng), *draw.normal_mixture(rng)),
            (0, 1, 2, 3),
            1,
        ),
        Case(
            f"Mixture({form}) of Poissons log_prob",
            lambda z, r, k: jaxobj.Mixture(jaxobj.Poisson(rate=r), **{form: z}).log_prob(k),
            lambda z, r, k: exact.mixture(weights(z), [exact.poisson(rate, k) for rate in r]),
            counts,
            (0, 1),
        ),
    ]


def _censored(m: Any, s: Any, x: Any) -> Any:
    return exact.normal_log_cdf(-m / s) if x <= 0 else exact.normal(m, s, x)


def _mutual_information(entries: Any) -> Any:
    both, rows, columns = exact.entropies(entries, 4)
    return rows + columns - both


MORE_CASES = [
    Case(
        "Beta log_prob",
        lambda a, x: jaxobj.Beta(a[0], a[1]).log_prob(x),
        lambda a, x: exact.dirichlet(a, two(x)),
        converted(lambda rng: draw.shares_observed(rng, 2), 1, to=lambda x: x[0]),
        (0, 1),
        1,
    ),
    *_closed_forms(
        "Beta",
        lambda a: jaxobj.Beta(a[0], a[1]),
        exact.dirichlet_cross_entropy,
        lambda rng: draw.concentration_pair(rng, 2),
        1,
    ),
    Case(
        "Dirichlet log_prob",
        lambda a, x: jaxobj.Dirichlet(a).log_prob(x),
        exact.dirichlet,
        lambda rng: draw.shares_observed(rng, 4),
        (0,),
        1,
    ),
    *_closed_forms(
        "Dirichlet",
        jaxobj.Dirichlet,
        exact.dirichlet_cross_entropy,
        lambda rng: draw.concentration_pair(rng, 4),
        1,
    ),
    *(
        case
        for form in _SCALES
        for case in _symmetric_tails(jaxobj.Normal, form, exact.normal_log_cdf, draw.in_a_tail)
        + _symmetric_tails(jaxobj.Laplace, form, exact.laplace_log_cdf, draw.in_a_tail)
        + _log_normal(form)
    ),
    *_weibull("scale", 5),
    *_weibull("log_scale", 1.5),
    *_with_a_chance("logits", draw.coin_logits),
    *_with_a_chance("probs", draw.coin_probs),
    Case(
        "Poisson(rate) entropy",
        lambda r: entropy(jaxobj.Poisson(rate=r)),
        lambda r: exact.count_entropy(
            r, r, mp.inf, lambda k: exact.poisson(r, k), lambda k: r / (k + 1)
        ),
        lambda rng: (draw.decades(rng, rng.choice([-20, 0]), 4.3),),
        (0,),
    ),
    *_mixtures("logits", exact.softmax, draw.logits),
    *_mixtures("probs", exact.normalize, draw.probs),
    Case(
        "Censored log_prob",
        lambda m, s, x: jaxobj.Censored(jaxobj.Normal(m, s), lower=0.0).log_prob(x),
        _censored,
        lambda rng: (*draw.location_scale(rng), 0),
        (0, 1),
    ),
    Case("mutual information", jaxobj.mutual_information, _mutual_information, draw.table, (0,)),
    Case(
        "conditional entropy",
        jaxobj.conditional_entropy,
        lambda entries: mp.fsub(*exact.entropies(entries, 4)[:2]),
        draw.table,
        (0,),
    ),
]
