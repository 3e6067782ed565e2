"""Tails in mpmath, by continued fractions, which jaxobj does not use; and the robust losses."""

import itertools
from collections.abc import Callable

from mpmath import mp

from benchmarks.accuracy.oracles import Number

Masses = tuple[Number, Number]
"""P(X ≤ x) and P(X > x). The smaller is computed first."""


def log_first(masses: Masses) -> Number:
    return mp.log(masses[0]) if masses[0] < 0.5 else mp.log1p(-masses[1])


def log_between(start: Masses, end: Masses) -> Number:
    within = end[0] - start[0] if end[0] < start[1] else start[1] - end[1]
    return log_first((within, start[0] + end[1]))


def symmetric(z: Number, tail: Callable[[Number], Number]) -> Masses:
    mass = tail(abs(z))
    return (mass, 1 - mass) if z < 0 else (1 - mass, mass)


def normal(z: Number) -> Masses:
    return mp.ncdf(z), mp.ncdf(-z)


def gamma(a: Number, x: Number) -> Masses:
    front = mp.exp(a * mp.log(x) - x - mp.loggamma(a))
    if x > a + 1:
        above = front / _fraction(x + 1 - a, lambda n: (n * (a - n), x + 2 * n + 1 - a))
        return 1 - above, above
    below = front / _fraction(a, lambda n: (-(a + n // 2) * x if n % 2 else n // 2 * x, a + n))
    return below, 1 - below


def beta(a: Number, b: Number, x: Number, y: Number) -> Masses:
    if x * (a + b + 2) > a + 1 and y * (a + b + 2) <= b + 1:
        return beta(b, a, y, x)[::-1]

    def term(n: int) -> tuple[Number, int]:
        m = n // 2
        top = -(a + m) * (a + b + m) if n % 2 else m * (b - m)
        return top * x / ((a + n - 1) * (a + n)), 1

    log_beta = mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)
    below = mp.exp(a * mp.log(x) + b * mp.log(y) - log_beta) / (a * _fraction(mp.one, term))
    return below, 1 - below


def student_t(df: Number, z: Number) -> Masses:
    return symmetric(
        z, lambda t: beta(df / 2, mp.mpf(0.5), df / (df + t * t), t * t / (df + t * t))[0] / 2
    )


def pinball(level: Number, z: Number) -> Number:
    return mp.log(level * (1 - level)) - max(level * z, (level - 1) * z)


def pinball_masses(level: Number, z: Number) -> Masses:
    mass = mp.exp(pinball(level, z)) / (1 - level if z < 0 else level)
    return (mass, 1 - mass) if z < 0 else (1 - mass, mass)


def pinball_kl(m: Number, s: Number, a: Number, n: Number, t: Number, b: Number) -> Number:
    if n < m:
        return pinball_kl(-m, s, 1 - a, -n, t, 1 - b)
    over = (1 - a) * s / a * mp.exp(-a * (n - m) / s)  # E max(X − n, 0)
    under = over + n - m - s * (1 - 2 * a) / (a * (1 - a))
    return mp.log(a * (1 - a) * t / (b * (1 - b) * s)) - 1 + (b * over + (1 - b) * under) / t


def huber(delta: Number, z: Number) -> Number:
    loss = z * z / 2 if abs(z) <= delta else delta * (abs(z) - delta / 2)
    total = mp.sqrt(2 * mp.pi) * mp.erf(delta / mp.sqrt(2)) + 2 * mp.exp(-(delta**2) / 2) / delta
    return -loss - mp.log(total)


def huber_masses(delta: Number, z: Number) -> Masses:
    def tail(t: Number) -> Number:
        middle = mp.sqrt(2 * mp.pi) * (mp.ncdf(-min(t, delta)) - mp.ncdf(-delta))
        return mp.exp(huber(delta, max(t, delta))) / delta + middle * mp.exp(huber(delta, mp.zero))

    return symmetric(z, tail)


def tweedie(mean: Number, dispersion: Number, power: Number, y: Number) -> Number:
    """The Poisson mixture of gammas, summed over every count that matters."""
    rate, shape = mean ** (2 - power) / (dispersion * (2 - power)), (2 - power) / (power - 1)
    if y == 0:
        return -rate
    peak = y ** (2 - power) / (dispersion * (2 - power))
    reach, inverse = 12 * mp.sqrt(peak * (power - 1)) + 30, shape * rate / mean
    counts = range(max(1, int(peak - reach)), int(peak + reach))
    growth = mp.log(rate) + shape * mp.log(inverse * y)
    terms = (j * growth - mp.loggamma(j + 1) - mp.loggamma(j * shape) for j in counts)
    return mp.log(mp.fsum(map(mp.exp, terms)) / y) - rate - inverse * y


def _fraction(start: Number, term: Callable[[int], tuple[Number, Number]]) -> Number:
    """start + a₁/(b₁ + a₂/(b₂ + …)) by Lentz's method, where term(n) is (aₙ, bₙ)."""
    value, c, d, change = start, start, mp.zero, mp.zero
    for n in itertools.count(1):
        top, bottom = term(n)
        d, c = 1 / (bottom + top * d or mp.eps), bottom + top / c or mp.eps
        value, last, change = value * c * d, change, c * d
        if abs(change - 1) + abs(last - 1) < 1000 * mp.eps:
            break
    return value
