"""Seeded random inputs over the ranges that users reach. Each function draws one case."""

import math

import numpy as np
from numpy.random import Generator

Inputs = tuple[np.ndarray | float, ...]
CLASSES = 5


def decades(rng: Generator, low: float, high: float) -> float:
    return 10 ** rng.uniform(low, high)


def signed(rng: Generator, low: float, high: float) -> float:
    return rng.choice([-1, 1]) * decades(rng, low, high)


def nudge(rng: Generator) -> float:
    """A difference between two distributions: none, tiny, or far."""
    return 0.0 if rng.random() < 0.1 else signed(rng, -6, 1)


def logits(rng: Generator, masks: bool = True) -> np.ndarray:
    """Nearly flat to confident, with offsets, ties and masks. Class 0 is never masked."""
    z = rng.normal(size=CLASSES) * decades(rng, -4, 0.7)
    if rng.random() < 0.5:
        z[rng.integers(CLASSES)] += rng.uniform(0, 70)
    if rng.random() < 0.15:
        z[rng.integers(CLASSES)] = z.max()
    if rng.random() < 0.4:
        z += signed(rng, 0, 6)
    if masks and rng.random() < 0.3:
        z[rng.integers(1, CLASSES)] = rng.choice([-np.inf, -1e9, np.finfo(np.float32).min])
    return z


def probs(rng: Generator) -> np.ndarray:
    z = logits(rng, masks=False)
    weights = np.exp(np.maximum(z - z.max(), -60))
    return weights / weights.sum() * (1 if rng.random() < 0.7 else decades(rng, -3, 6))


def labelled(rng: Generator, z: np.ndarray) -> Inputs:
    return z, rng.choice([0, z.argmax()])


def logit_pair(rng: Generator) -> Inputs:
    z = logits(rng)
    if rng.random() < 0.25:
        return z, logits(rng, masks=False)
    offset = signed(rng, -1, 4) if rng.random() < 0.3 else 0
    return z, z + offset + nudge(rng) * rng.normal(size=CLASSES)


def prob_pair(rng: Generator) -> Inputs:
    p = probs(rng)
    factor = decades(rng, -2, 2) if rng.random() < 0.3 else 1
    near = p * factor * np.exp(0.2 * nudge(rng) * rng.normal(size=CLASSES))
    return p, probs(rng) if rng.random() < 0.25 else near


def logit(rng: Generator) -> float:
    return signed(rng, -4, math.log10(70))


def prob(rng: Generator) -> float:
    return rng.choice([decades(rng, -20, 0), rng.uniform(0.01, 0.99), 1 - decades(rng, -6.5, -1)])


def soft_label(rng: Generator) -> float:
    return rng.choice([0, 1, rng.random()], p=[0.4, 0.4, 0.2])


def coin_logits(rng: Generator) -> Inputs:
    z = logit(rng)
    return z, logit(rng) if rng.random() < 0.25 else z + nudge(rng)


def coin_probs(rng: Generator) -> Inputs:
    p = prob(rng)
    near = p + min(p, 1 - p) * np.tanh(nudge(rng)) / 2
    return p, prob(rng) if rng.random() < 0.25 else near


def location_scale(rng: Generator) -> tuple[float, float]:
    scale = decades(rng, -20, 20) if rng.random() < 0.6 else decades(rng, -1, 1)
    return scale * signed(rng, -2, 3), scale


def observed(rng: Generator, outliers: float = 2) -> tuple[float, float, float]:
    loc, scale = location_scale(rng)
    return loc, scale, loc + min(scale * decades(rng, -2, outliers), 1e30) * rng.choice([-1, 1])


def location_scale_pair(rng: Generator) -> tuple[float, float, float, float]:
    loc, scale = location_scale(rng)
    return loc, scale, loc + scale * nudge(rng), scale * math.exp(nudge(rng))


def count_near(rng: Generator, mean: float, variance: float) -> float:
    """Usually a likely count; sometimes 0, a remote count or a fractional one."""
    k = abs(mean + math.sqrt(variance) * rng.normal() * rng.choice([1, 5]))
    k = rng.choice([k, 0, decades(rng, -1, 8)], p=[0.75, 0.1, 0.15])
    return round(k, 2) if rng.random() < 0.15 else round(k)


def poisson(rng: Generator) -> tuple[float, float]:
    rate = decades(rng, -2, 8) if rng.random() < 0.85 else decades(rng, -20, -2)
    return rate, count_near(rng, rate, rate)


def binomial(rng: Generator) -> tuple[float, float, float]:
    n, p = round(decades(rng, 0, 8)), prob(rng)
    return n, p, min(n, count_near(rng, n * p, n * p * (1 - p)))


def negative_binomial(rng: Generator) -> tuple[float, float, float]:
    mean, r = poisson(rng)[0], decades(rng, -2, 8)
    return mean, r, count_near(rng, mean, mean + mean**2 / r)


def gamma(rng: Generator) -> tuple[float, float]:
    return decades(rng, -3, 8), decades(rng, -20, 20) if rng.random() < 0.5 else decades(rng, -1, 1)


def gamma_observed(rng: Generator) -> Inputs:
    a, rate = gamma(rng)
    scaled = max(rng.gamma(a), 1e-10) if rng.random() < 0.8 else a * decades(rng, -3, 2)
    return a, rate, scaled / rate


def gamma_pair(rng: Generator) -> Inputs:
    (a, rate), both = gamma(rng), math.exp(nudge(rng) / 2)
    return a, rate, a * both * math.exp(nudge(rng) / 4), rate * both * math.exp(nudge(rng) / 4)


def factor(rng: Generator) -> np.ndarray:
    """A well-conditioned lower factor, whose rows have very different scales."""
    lower = np.tril(rng.uniform(-0.5, 0.5, (3, 3)), -1) + np.eye(3)
    return lower * 10 ** rng.uniform(-4, 4, (3, 1))


def multivariate_observed(rng: Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    lower = factor(rng)
    return lower @ rng.normal(size=3), lower, lower @ rng.normal(size=3)


def multivariate_pair(rng: Generator) -> Inputs:
    loc, lower, _ = multivariate_observed(rng)
    change = np.exp(np.tanh(nudge(rng)) * rng.normal(size=(3, 3)))
    return loc, lower, loc + nudge(rng) * lower @ rng.normal(size=3), lower * change


def concentrations(rng: Generator, size: int) -> np.ndarray:
    """Of one size or of very different ones, and sometimes exactly 1."""
    a = 10 ** (rng.uniform(-2, 7) + rng.uniform(-1, 1, size))
    a = 10 ** rng.uniform(-3, 8, size) if rng.random() < 0.4 else a
    return np.where(np.arange(size) < rng.choice(2, p=[0.85, 0.15]), 1, a)


def shares_observed(rng: Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    a = concentrations(rng, size)
    x = np.maximum(rng.dirichlet(a if rng.random() < 0.8 else np.ones(size)), 1e-20)
    return a, np.minimum(x, 1 - 1e-7)


def concentration_pair(rng: Generator, size: int) -> Inputs:
    a = concentrations(rng, size)
    near = a * np.exp(nudge(rng) / 4 + nudge(rng) / 4 * rng.normal(size=size))
    return a, concentrations(rng, size) if rng.random() < 0.2 else near


def in_a_tail(rng: Generator) -> tuple[float, float, float]:
    loc, scale = location_scale(rng)
    return loc, scale, loc + scale * rng.choice([signed(rng, -2, 4), rng.uniform(-12, 12)])


def log_location_scale(rng: Generator) -> tuple[float, float]:
    return signed(rng, -2, 1.5), decades(rng, -2.5, 0.5)


def log_normal_observed(rng: Generator) -> Inputs:
    loc, scale = log_location_scale(rng)
    return loc, scale, math.exp(loc + scale * rng.choice([rng.normal(), rng.uniform(-11, 11)]))


def log_normal_pair(rng: Generator) -> Inputs:
    loc, scale = log_location_scale(rng)
    return loc, scale, loc + scale * nudge(rng), scale * math.exp(nudge(rng))


def weibull_observed(rng: Generator, sharpest: float) -> Inputs:
    k, scale = decades(rng, -0.7, sharpest), decades(rng, -10, 10)
    hazard = rng.choice([rng.exponential(), decades(rng, -30, 0), rng.uniform(1, 70)])
    return k, scale, max(scale * hazard ** (1 / k), 1e-25)


def weibull_pair(rng: Generator) -> Inputs:
    k, scale = decades(rng, -0.7, 3), decades(rng, -10, 10)
    return k, scale, k * math.exp(nudge(rng) / 5), scale * math.exp(nudge(rng) / max(k, 1) / 4)


def normal_mixture(rng: Generator) -> Inputs:
    locs, scales = rng.normal(size=CLASSES) * 3, 10 ** rng.uniform(-1, 1, CLASSES)
    return locs, scales, rng.normal() * rng.choice([3, 30])


def table(rng: Generator) -> Inputs:
    """From nearly independent to nearly determined, as counts or as probabilities."""
    margins = np.outer(10 ** rng.uniform(-3, 0, 3), 10 ** rng.uniform(-3, 0, 4))
    entries = margins * np.exp(decades(rng, -6, 1) * rng.normal(size=(3, 4)))
    return (entries * decades(rng, -3, 9),)
