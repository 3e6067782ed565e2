"""The textbook formulas, in mpmath's arbitrary precision. They share no code with jaxobj."""

from collections.abc import Sequence
from typing import Any

from mpmath import mp

Number = Any
Row = Sequence[Number]


def xlogy(x: Number, y: Number) -> Number:
    return mp.zero if x == 0 else x * mp.log(y)


def sigmoid(z: Number) -> Number:
    return 1 / (1 + mp.exp(-z))


def softmax(logits: Row) -> Row:
    top = max(logits)
    return normalize([mp.exp(z - top) for z in logits])


def normalize(weights: Row) -> Row:
    total = mp.fsum(weights)
    return [w / total for w in weights]


def cross_entropy(p: Row, q: Row) -> Number:
    return -mp.fsum(map(xlogy, p, q))


def kl(p: Row, q: Row) -> Number:
    return mp.fsum(xlogy(a, a / b) for a, b in zip(p, q, strict=True) if a != 0)


def smoothed(label: Number, size: int, smoothing: Number) -> Row:
    return [smoothing / size + (1 - smoothing) * (k == label) for k in range(size)]


def normal(loc: Number, scale: Number, x: Number) -> Number:
    return -(((x - loc) / scale) ** 2) / 2 - mp.log(scale * mp.sqrt(2 * mp.pi))


def normal_entropy(loc: Number, scale: Number) -> Number:
    return mp.log(2 * mp.pi * mp.e * scale**2) / 2


def normal_kl(m: Number, s: Number, n: Number, t: Number) -> Number:
    return mp.log(t / s) + (s**2 + (m - n) ** 2) / (2 * t**2) - 0.5


def laplace(loc: Number, scale: Number, x: Number) -> Number:
    return -abs(x - loc) / scale - mp.log(2 * scale)


def laplace_entropy(loc: Number, scale: Number) -> Number:
    return 1 + mp.log(2 * scale)


def laplace_kl(m: Number, s: Number, n: Number, t: Number) -> Number:
    return mp.log(t / s) + (abs(m - n) + s * mp.exp(-abs(m - n) / s)) / t - 1


def student_t(df: Number, loc: Number, scale: Number, x: Number) -> Number:
    constant = mp.loggamma((df + 1) / 2) - mp.loggamma(df / 2) - mp.log(scale * mp.sqrt(df * mp.pi))
    return constant - (df + 1) / 2 * mp.log1p(((x - loc) / scale) ** 2 / df)


def student_t_entropy(df: Number, loc: Number, scale: Number) -> Number:
    digammas = mp.digamma((df + 1) / 2) - mp.digamma(df / 2)
    return (df + 1) / 2 * digammas + mp.log(scale * mp.sqrt(df) * mp.beta(df / 2, 0.5))


def gamma(a: Number, rate: Number, x: Number) -> Number:
    return a * mp.log(rate) - mp.loggamma(a) + xlogy(a - 1, x) - rate * x


def gamma_entropy(a: Number, rate: Number) -> Number:
    return a - mp.log(rate) + mp.loggamma(a) + (1 - a) * mp.digamma(a)


def gamma_kl(a: Number, r: Number, b: Number, s: Number) -> Number:
    shapes = (a - b) * mp.digamma(a) - mp.loggamma(a) + mp.loggamma(b)
    return shapes + b * mp.log(r / s) + a * (s - r) / r


def poisson(rate: Number, k: Number) -> Number:
    return xlogy(k, rate) - rate - mp.loggamma(k + 1)


def poisson_kl(p: Number, q: Number) -> Number:
    return xlogy(p, p / q) + q - p


def binomial(n: Number, p: Number, k: Number) -> Number:
    choices = mp.loggamma(n + 1) - mp.loggamma(k + 1) - mp.loggamma(n - k + 1)
    return choices + xlogy(k, p) + xlogy(n - k, 1 - p)


def negative_binomial(mean: Number, r: Number, k: Number) -> Number:
    choices = mp.loggamma(k + r) - mp.loggamma(r) - mp.loggamma(k + 1)
    return choices + r * mp.log(r / (r + mean)) + xlogy(k, mean / (r + mean))


def covariance(entries: Row, is_factor: bool) -> Any:
    """From the row-major entries of a lower factor, or of a matrix that is symmetrised."""
    size = int(len(entries) ** 0.5)
    matrix = mp.matrix([entries[i * size : (i + 1) * size] for i in range(size)])
    if not is_factor:
        return (matrix + matrix.T) / 2
    lower = mp.matrix([[matrix[i, j] * (j <= i) for j in range(size)] for i in range(size)])
    return lower * lower.T


def multivariate_normal(loc: Row, cov: Any, x: Row) -> Number:
    offset = mp.matrix(x) - mp.matrix(loc)
    return -((offset.T * cov**-1 * offset)[0] + mp.log(mp.det(2 * mp.pi * cov))) / 2


def multivariate_normal_entropy(cov: Any) -> Number:
    return mp.log(mp.det(2 * mp.pi * mp.e * cov)) / 2


def multivariate_normal_kl(m: Row, p: Any, n: Row, q: Any) -> Number:
    offset, ratio = mp.matrix(m) - mp.matrix(n), q**-1 * p
    trace = mp.fsum(ratio[i, i] - 1 for i in range(len(m)))
    return (trace + (offset.T * q**-1 * offset)[0] - mp.log(mp.det(ratio))) / 2


def _log_beta(a: Row) -> Number:
    return mp.fsum(map(mp.loggamma, a)) - mp.loggamma(mp.fsum(a))


def dirichlet(a: Row, x: Row) -> Number:
    return mp.fsum(xlogy(c - 1, y) for c, y in zip(a, normalize(x), strict=True)) - _log_beta(a)


def dirichlet_cross_entropy(a: Row, b: Row) -> Number:
    whole = mp.digamma(mp.fsum(a))
    return _log_beta(b) - mp.fsum(
        (d - 1) * (mp.digamma(c) - whole) for c, d in zip(a, b, strict=True)
    )


def normal_log_cdf(z: Number) -> Number:
    return mp.log(mp.ncdf(z)) if z < 0 else mp.log1p(-mp.ncdf(-z))


def laplace_log_cdf(z: Number) -> Number:
    return z - mp.log(2) if z < 0 else mp.log1p(-mp.exp(-z) / 2)


def weibull(k: Number, scale: Number, x: Number) -> Number:
    return mp.log(k / scale) + (k - 1) * mp.log(x / scale) - (x / scale) ** k


def weibull_cross_entropy(k: Number, s: Number, m: Number, t: Number) -> Number:
    mean_log = mp.log(s / t) - mp.euler / k
    return mp.log(t / m) - (m - 1) * mean_log + (s / t) ** m * mp.gamma(1 + m / k)


def mixture(weights: Row, logs: Row) -> Number:
    return mp.log(mp.fsum(w * mp.exp(x) for w, x in zip(weights, logs, strict=True)))


def js(p: Row, q: Row, weight: Number) -> Number:
    mixed = [weight * a + (1 - weight) * b for a, b in zip(p, q, strict=True)]
    return weight * kl(p, mixed) + (1 - weight) * kl(q, mixed)


def entropies(entries: Row, columns: int) -> tuple[Number, Number, Number]:
    """Of a table's entries, of its rows and of its columns."""
    p = normalize(entries)
    rows = [mp.fsum(p[i : i + columns]) for i in range(0, len(p), columns)]
    sums = [mp.fsum(p[j::columns]) for j in range(columns)]
    return cross_entropy(p, p), cross_entropy(rows, rows), cross_entropy(sums, sums)


def count_entropy(mean: Number, variance: Number, most: Number, first: Any, ratio: Any) -> Number:
    """By summation, given the log-mass `first(k)` and `ratio(k)`, which is p(k + 1)/p(k)."""
    reach = 12 * mp.sqrt(variance) + 40
    start, stop = max(0, int(mean - reach)), int(min(most, mean + reach))
    masses = [mp.exp(first(start))]
    for k in range(start, stop):
        masses.append(masses[-1] * ratio(k))
    return cross_entropy(masses, masses)
