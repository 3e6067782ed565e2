"""Every quantity in every parameterisation: jaxobj's spelling, its oracle and its inputs."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from mpmath import mp

from benchmarks.accuracy import inputs as draw
from benchmarks.accuracy import oracles as exact
from benchmarks.accuracy.case import Case, converted, same, two
from benchmarks.accuracy.class_cases import CLASS_CASES
from benchmarks.accuracy.more_cases import MORE_CASES
from benchmarks.accuracy.tail_cases import TAIL_CASES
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
)


def _categorical(form: str, probs: Any, one: Any, pair: Any) -> list[Case]:
    def make(x: Any) -> Categorical:
        return Categorical(**{form: x})

    name = f"Categorical({form})"
    return [
        Case(
            f"{name} log_prob",
            lambda z, y: make(z).log_prob(y),
            lambda z, y: mp.log(probs(z)[int(y)]),
            lambda rng: draw.labelled(rng, one(rng)),
            (0,),
        ),
        Case(
            f"{name} shared row",
            lambda z, y: make(z).log_prob(jnp.stack([y, y]))[0],
            lambda z, y: mp.log(probs(z)[int(y)]),
            lambda rng: draw.labelled(rng, one(rng)),
            (0,),
        ),
        Case(
            f"{name} entropy",
            lambda z: entropy(make(z)),
            lambda z: exact.cross_entropy(probs(z), probs(z)),
            lambda rng: (one(rng),),
            (0,),
        ),
        Case(
            f"{name} cross-entropy",
            lambda z, w: cross_entropy(make(z), make(w)),
            lambda z, w: exact.cross_entropy(probs(z), probs(w)),
            pair,
            (0, 1),
        ),
        Case(
            f"{name} KL",
            lambda z, w: kl_divergence(make(z), make(w)),
            lambda z, w: exact.kl(probs(z), probs(w)),
            pair,
            (0, 1),
        ),
    ]


def _coins(form: str, prob: Any, one: Any, pair: Any, trials: Any) -> list[Case]:
    def make(x: Any) -> Bernoulli:
        return Bernoulli(**{form: x})

    name = f"Bernoulli({form})"
    return [
        Case(
            f"{name} log_prob",
            lambda z, y: make(z).log_prob(y),
            lambda z, y: -exact.cross_entropy(two(y), two(prob(z))),
            lambda rng: (one(rng), draw.soft_label(rng)),
            (0,),
        ),
        Case(
            f"{name} entropy",
            lambda z: entropy(make(z)),
            lambda z: exact.cross_entropy(two(prob(z)), two(prob(z))),
            lambda rng: (one(rng),),
            (0,),
        ),
        Case(
            f"{name} cross-entropy",
            lambda z, w: cross_entropy(make(z), make(w)),
            lambda z, w: exact.cross_entropy(two(prob(z)), two(prob(w))),
            pair,
            (0, 1),
        ),
        Case(
            f"{name} KL",
            lambda z, w: kl_divergence(make(z), make(w)),
            lambda z, w: exact.kl(two(prob(z)), two(prob(w))),
            pair,
            (0, 1),
        ),
        Case(
            f"Binomial({form}) log_prob",
            lambda n, z, k: Binomial(n, **{form: z}).log_prob(k),
            lambda n, z, k: exact.binomial(n, prob(z), k),
            trials,
            (1,),
        ),
        Case(
            f"Binomial({form}) KL",
            lambda z, w: kl_divergence(Binomial(1e6, **{form: z}), Binomial(1e6, **{form: w})),
            lambda z, w: 10**6 * exact.kl(two(prob(z)), two(prob(w))),
            pair,
            (0, 1),
        ),
    ]


def _location_scale(family: Any, form: str, log_prob: Any, own: Any, kl: Any) -> list[Case]:
    def make(loc: Any, scale: Any) -> Any:
        return family(loc, **{form: scale})

    name = f"{family.__name__}({form})"
    to, back = (math.log, mp.exp) if form == "log_scale" else (same, same)
    pair = converted(draw.location_scale_pair, 1, 3, to=to)
    return [
        Case(
            f"{name} log_prob",
            lambda m, s, x: make(m, s).log_prob(x),
            lambda m, s, x: log_prob(m, back(s), x),
            converted(draw.observed, 1, to=to),
            (0, 1, 2),
            1,
        ),
        Case(
            f"{name} entropy",
            lambda m, s: entropy(make(m, s)),
            lambda m, s: own(m, back(s)),
            converted(draw.location_scale, 1, to=to),
            (1,),
            1,
        ),
        Case(
            f"{name} cross-entropy",
            lambda m, s, n, t: cross_entropy(make(m, s), make(n, t)),
            lambda m, s, n, t: own(m, back(s)) + kl(m, back(s), n, back(t)),
            pair,
            (0, 1, 2, 3),
            1,
        ),
        Case(
            f"{name} KL",
            lambda m, s, n, t: kl_divergence(make(m, s), make(n, t)),
            lambda m, s, n, t: kl(m, back(s), n, back(t)),
            pair,
            (0, 1, 2, 3),
        ),
    ]


def _positive_forms(prefix: str, to: Any, back: Any) -> list[Case]:
    def poisson(x: Any) -> Poisson:
        return Poisson(**{f"{prefix}rate": x})

    def student(df: Any, loc: Any, scale: Any) -> StudentT:
        return StudentT(df, loc, **{f"{prefix}scale": scale})

    def rates(rng: np.random.Generator) -> draw.Inputs:
        rate = draw.poisson(rng)[0]
        return to(rate), to(rate * math.exp(draw.nudge(rng)))

    def outliers(rng: np.random.Generator) -> draw.Inputs:
        loc, scale, x = draw.observed(rng, outliers=rng.choice([1, 20]))
        return draw.decades(rng, -1, 8), loc, to(scale), x

    return [
        Case(
            f"StudentT({prefix}scale) log_prob",
            lambda df, m, s, x: student(df, m, s).log_prob(x),
            lambda df, m, s, x: exact.student_t(df, m, back(s), x),
            outliers,
            (0, 1, 2, 3),
            1,
        ),
        Case(
            f"StudentT({prefix}scale) entropy",
            lambda df, m, s: entropy(student(df, m, s)),
            lambda df, m, s: exact.student_t_entropy(df, m, back(s)),
            lambda rng: outliers(rng)[:3],
            (0, 2),
            1,
        ),
        Case(
            f"Poisson({prefix}rate) log_prob",
            lambda r, k: poisson(r).log_prob(k),
            lambda r, k: exact.poisson(back(r), k),
            converted(draw.poisson, 0, to=to),
            (0,),
        ),
        Case(
            f"Poisson({prefix}rate) KL",
            lambda p, q: kl_divergence(poisson(p), poisson(q)),
            lambda p, q: exact.poisson_kl(back(p), back(q)),
            rates,
            (0, 1),
        ),
        Case(
            f"NegativeBinomial({prefix}mean) log_prob",
            lambda m, r, k: NegativeBinomial(**{f"{prefix}mean": m}, concentration=r).log_prob(k),
            lambda m, r, k: exact.negative_binomial(back(m), r, k),
            converted(draw.negative_binomial, 0, to=to),
            (0, 1),
        ),
    ]


CASES = [
    *_categorical("logits", exact.softmax, draw.logits, draw.logit_pair),
    *_categorical("probs", exact.normalize, draw.probs, draw.prob_pair),
    Case(
        "Categorical(logits) smoothed labels",
        lambda z, y, e: cross_entropy(OneHot(y, draw.CLASSES, smoothing=e), Categorical(logits=z)),
        lambda z, y, e: exact.cross_entropy(exact.smoothed(y, draw.CLASSES, e), exact.softmax(z)),
        lambda rng: (
            *draw.labelled(rng, draw.logits(rng, masks=False)),
            draw.decades(rng, -6, -0.5),
        ),
        (0, 2),
    ),
    Case(
        "Categorical(logits) soft labels",
        lambda p, z: cross_entropy(Categorical(probs=p), Categorical(logits=z)),
        lambda p, z: exact.cross_entropy(exact.normalize(p), exact.softmax(z)),
        lambda rng: (draw.probs(rng), draw.logits(rng, masks=False)),
        (0, 1),
    ),
    *_coins(
        "logits",
        exact.sigmoid,
        draw.logit,
        draw.coin_logits,
        converted(draw.binomial, 1, to=lambda p: math.log(p / (1 - p))),
    ),
    *_coins("probs", same, draw.prob, draw.coin_probs, draw.binomial),
    *(
        case
        for form in ("scale", "log_scale")
        for case in _location_scale(
            Normal, form, exact.normal, exact.normal_entropy, exact.normal_kl
        )
        + _location_scale(Laplace, form, exact.laplace, exact.laplace_entropy, exact.laplace_kl)
    ),
    *_positive_forms("", same, same),
    *_positive_forms("log_", math.log, mp.exp),
    Case(
        "Gamma log_prob",
        lambda a, r, x: Gamma(a, r).log_prob(x),
        exact.gamma,
        draw.gamma_observed,
        (0, 1, 2),
        1,
    ),
    Case(
        "Gamma entropy",
        lambda a, r: entropy(Gamma(a, r)),
        exact.gamma_entropy,
        draw.gamma,
        (0, 1),
        1,
    ),
    Case(
        "Gamma cross-entropy",
        lambda a, r, b, s: cross_entropy(Gamma(a, r), Gamma(b, s)),
        lambda a, r, b, s: exact.gamma_entropy(a, r) + exact.gamma_kl(a, r, b, s),
        draw.gamma_pair,
        (0, 1, 2, 3),
        1,
    ),
    Case(
        "Gamma KL",
        lambda a, r, b, s: kl_divergence(Gamma(a, r), Gamma(b, s)),
        exact.gamma_kl,
        draw.gamma_pair,
        (0, 1, 2, 3),
    ),
    Case(
        "MultivariateNormal(scale_tril) log_prob",
        lambda m, f, x: MultivariateNormal(m, scale_tril=f).log_prob(x),
        lambda m, f, x: exact.multivariate_normal(m, exact.covariance(f, True), x),
        draw.multivariate_observed,
        (0, 1, 2),
        1,
    ),
    Case(
        "MultivariateNormal(covariance) log_prob",
        lambda m, c, x: MultivariateNormal(m, covariance=c).log_prob(x),
        lambda m, c, x: exact.multivariate_normal(m, exact.covariance(c, False), x),
        converted(draw.multivariate_observed, 1, to=lambda f: f @ f.T),
        (0, 1, 2),
        1,
    ),
    Case(
        "MultivariateNormal(scale_tril) entropy",
        lambda m, f: entropy(MultivariateNormal(m, scale_tril=f)),
        lambda m, f: exact.multivariate_normal_entropy(exact.covariance(f, True)),
        lambda rng: draw.multivariate_observed(rng)[:2],
        (1,),
        1,
    ),
    Case(
        "MultivariateNormal(covariance) entropy",
        lambda m, c: entropy(MultivariateNormal(m, covariance=c)),
        lambda m, c: exact.multivariate_normal_entropy(exact.covariance(c, False)),
        converted(lambda rng: draw.multivariate_observed(rng)[:2], 1, to=lambda f: f @ f.T),
        (1,),
        1,
    ),
    Case(
        "MultivariateNormal(scale_tril) KL",
        lambda m, f, n, g: kl_divergence(
            MultivariateNormal(m, scale_tril=f), MultivariateNormal(n, scale_tril=g)
        ),
        lambda m, f, n, g: exact.multivariate_normal_kl(
            m, exact.covariance(f, True), n, exact.covariance(g, True)
        ),
        draw.multivariate_pair,
        (0, 1, 2, 3),
    ),
    *CLASS_CASES,
    *MORE_CASES,
    *TAIL_CASES,
]
