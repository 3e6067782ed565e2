"""The Gaussian, Laplace and elastic-net priors, and priors from any distribution."""

import collections
import copy
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.arrays import cast_like, promote
from jaxobj._core.checks import NON_NEGATIVE, POSITIVE, exactly_one, is_concrete
from jaxobj._core.derivatives import divide, reciprocal, refined
from jaxobj._core.types import PyTree
from jaxobj._special.stirling import HALF_LOG_2PI
from jaxobj.information import require_distribution, self_information
from jaxobj.priors.kinks import Kink, Kinks, as_l1_term
from jaxobj.priors.prior import Moments, Prior
from jaxobj.priors.selection import Select
from jaxobj.priors.terms import Selective, add_up, as_setting, copied


def gaussian_prior(
    *, scale: PyTree = None, precision: PyTree = None, loc: PyTree = 0.0, select: Select = None
) -> Prior:
    """The prior N(loc, scale²) on each selected entry. It is the L2 penalty, or weight decay.

    Each entry w adds −½·((w − loc)/scale)² − log(scale) − ½·log 2π.

    Args:
        scale: The standard deviation: a scalar, or a tree that is a prefix of the parameters.
        precision: 1/scale², in place of `scale`. Entries with precision 0 have a flat prior.
        loc: The mean, such as a tree of pretrained weights.
        select: The leaves covered: a glob, a list of globs, a prefix tree of bools or a function
            that returns one. By default, every floating-point leaf.

    Returns:
        A `Prior`. Called on the parameters, it gives their log-density as one number.

    Examples:
        >>> prior = gaussian_prior(scale=0.5, select="w")
        >>> print(f"{prior({'w': jnp.array([1.0, 0.0]), 'b': 7.0}):.4f}")
        -2.4516
    """
    exactly_one("gaussian_prior", scale=scale, precision=precision)
    return GaussianPrior(scale, precision, loc, select)


def laplace_prior(
    *, scale: PyTree = None, rate: PyTree = None, loc: PyTree = 0.0, select: Select = None
) -> Prior:
    """Laplace(loc, scale) on each selected entry: the L1 penalty, which gives exact zeros.

    Each entry adds log(rate/2) − rate·|w − loc|.

    Args:
        scale: The mean absolute deviation: a scalar, or a tree that is a prefix of the parameters.
        rate: 1/scale, in place of `scale`. Entries with rate 0 have a flat prior.
        loc: The value that entries are pulled to.
        select: The leaves covered, as for `gaussian_prior`.

    Returns:
        A `Prior`. Called on the parameters, it gives their log-density as one number.

    Examples:
        >>> print(f"{laplace_prior(rate=2.0)(jnp.array([1.0, -0.5])):.1f}")
        -3.0
    """
    exactly_one("laplace_prior", scale=scale, rate=rate)
    return LaplacePrior(scale, rate, loc, select)


def elastic_net_prior(*, rate: PyTree, precision: PyTree, select: Select = None) -> Prior:
    """The normalised density ∝ exp(−rate·|w| − precision·w²/2) on each selected entry.

    Args:
        rate: The strength of the L1 term: a scalar, or a tree that is a prefix of the parameters.
        precision: The strength of the L2 term, likewise. Either may be 0.
        select: The leaves covered, as for `gaussian_prior`.

    Returns:
        A `Prior`. Called on the parameters, it gives their log-density as one number.

    Examples:
        >>> print(f"{elastic_net_prior(rate=1.0, precision=1.0)(0.0):.4f}")
        -0.2711
    """
    if rate is None or precision is None:
        raise TypeError("elastic_net_prior needs both rate= and precision=. Either may be 0.")
    return ElasticNetPrior(rate, precision, select)


def prior_from(distribution: Any, *, select: Select = None) -> Prior:
    """A distribution, independently on every selected entry: Σ distribution.log_prob(w).

    Args:
        distribution: Any object with a `log_prob`, whose parameters broadcast to each leaf. One
            with a kink, such as `AsymmetricLaplace`, gives entries that are exactly its `loc`.
        select: The leaves covered, as for `gaussian_prior`.

    Returns:
        A `Prior`. Called on the parameters, it gives their log-density as one number.

    Examples:
        >>> from jaxobj import StudentT
        >>> print(f"{prior_from(StudentT(3.0, 0.0, 1.0))(jnp.zeros(2)):.4f}")
        -2.0018
    """
    require_distribution(distribution, "distribution")
    return DistributionPrior(distribution, select)


class _Density(Selective, Prior):
    """A built-in prior, which implements `split`."""

    normalized = True

    def __call__(self, params: PyTree) -> Array:
        return -add_up(self.split(params))


class GaussianPrior(_Density):
    _builder = "gaussian_prior"

    def __init__(self, scale: PyTree, precision: PyTree, loc: PyTree, select: Select) -> None:
        super().__init__(select)
        self.scale = as_setting(scale, "scale", POSITIVE)
        self.precision = as_setting(precision, "precision", NON_NEGATIVE)
        self.loc = _as_loc(loc)

    def split(self, params: PyTree) -> tuple[Array, Array]:
        if precision := self._ordinary_precision():
            rows = self._leaves(params, loc=self.loc)
            normalizer = 0.5 * math.log(precision) - HALF_LOG_2PI
            cost = _shared_squares(rows, precision)
            return cost, jnp.full_like(cost, -normalizer * sum(w.size for w, _ in rows))
        if self.scale is None:
            rows = self._leaves(params, loc=self.loc, precision=self.precision)
            return _total(rows, _squares, _gaussian_normalizer)
        rows = self._leaves(params, loc=self.loc, scale=self.scale)
        return _total(rows, _scaled_squares, lambda x: -jnp.log(x) - HALF_LOG_2PI)

    def moments(self, params: PyTree) -> list[Moments | None]:
        return [x and (x[0], x[1] * reciprocal(x[2]) ** 2) for x in self.moments_in_units(params)]

    def moments_in_units(self, params: PyTree) -> list[tuple[Array | None, Array, Array] | None]:
        """Each leaf's mean, precision·unit² and unit, which stay in range at any scale."""
        if self.scale is None:
            rows = self._leaves(params, loc=self.loc, precision=self.precision)
            found = ((loc, NON_NEGATIVE.or_nan(x), jnp.ones_like(x)) for _, loc, x in rows)
        else:
            rows = self._leaves(params, loc=self.loc, scale=self.scale)
            scales = ((loc, POSITIVE.or_nan(promote(x))) for _, loc, x in rows)
            found = ((loc, jnp.ones_like(x), x) for loc, x in scales)
        return self._place(params, found)

    def sharpened(self, factor: Array) -> "GaussianPrior":
        new = copy.copy(self)
        vars(new).update(
            scale=jax.tree.map(lambda x: x * lax.rsqrt(factor), self.scale),
            precision=jax.tree.map(lambda x: x * factor, self.precision),
        )
        return new

    def _ordinary_precision(self) -> float | None:
        """The precision, if it is one concrete number and not so extreme that squares overflow."""
        width = self.precision if self.scale is None else self.scale
        if not isinstance(width, Array) or width.ndim or not is_concrete(width):
            return None
        number = float(width)
        if not 1e-8 < number < 1e8:
            return None
        return number if self.scale is None else number**-2


class LaplacePrior(_Density):
    _builder = "laplace_prior"

    def __init__(self, scale: PyTree, rate: PyTree, loc: PyTree, select: Select) -> None:
        super().__init__(select)
        self.scale = as_setting(scale, "scale", POSITIVE)
        self.rate = as_setting(rate, "rate", NON_NEGATIVE)
        self.loc = _as_loc(loc)

    def split(self, params: PyTree) -> tuple[Array, Array]:
        if self.scale is None:
            rows = self._leaves(params, loc=self.loc, rate=self.rate)
            return _total(rows, _distances, _laplace_normalizer)
        rows = self._leaves(params, loc=self.loc, scale=self.scale)
        return _total(rows, _scaled_distances, lambda x: -jnp.log(x) - math.log(2))

    def smooth_part(self, params: PyTree) -> Array:
        return jnp.asarray(0.0)

    def kinks(self, params: PyTree) -> Kinks:
        if self.scale is None:
            rows = self._leaves(params, loc=self.loc, rate=self.rate)
            return self._place(params, (Kink(NON_NEGATIVE.or_nan(x), loc) for _, loc, x in rows))
        rows = self._leaves(params, loc=self.loc, scale=self.scale)
        return self._place(params, (Kink(_inverse(x), loc) for _, loc, x in rows))


class ElasticNetPrior(_Density):
    _builder = "elastic_net_prior"

    def __init__(self, rate: PyTree, precision: PyTree, select: Select) -> None:
        super().__init__(select)
        self.rate = as_setting(rate, "rate", NON_NEGATIVE)
        self.precision = as_setting(precision, "precision", NON_NEGATIVE)

    def split(self, params: PyTree) -> tuple[Array, Array]:
        def cost(w: Array, loc: None, rate: Array, precision: Array) -> Array:
            return _distances(w, loc, rate) + _squares(w, loc, precision)

        rows = self._leaves(params, loc=None, rate=self.rate, precision=self.precision)
        return _total(rows, cost, _elastic_normalizer)

    def smooth_part(self, params: PyTree) -> Array:
        rows = self._leaves(params, loc=None, precision=self.precision)
        return -add_up(_squares(*row) for row in rows)

    def kinks(self, params: PyTree) -> Kinks:
        rows = self._leaves(params, rate=self.rate)
        return self._place(params, (Kink(NON_NEGATIVE.or_nan(rate), None) for _, rate in rows))


class DistributionPrior(_Density):
    _builder = "prior_from"

    def __init__(self, distribution: Any, select: Select) -> None:
        super().__init__(select)
        # An object that is not a pytree is stored as static data.
        plain = jax.tree_util.all_leaves([distribution])
        self.distribution = _Opaque(distribution) if plain else copied(distribution)

    def _show(self, setting: Any) -> str:
        return repr(setting)

    def split(self, params: PyTree) -> tuple[Array, Array]:
        terms = []
        for (w,) in self._leaves(params):
            surprise = self_information(self.distribution, w)
            if surprise.shape != w.shape[: surprise.ndim]:
                raise ValueError(
                    f"The distribution scores a leaf of shape {w.shape} with shape "
                    f"{surprise.shape}. Its parameters must broadcast to every selected leaf."
                )
            terms.append(surprise.sum())
        cost = add_up(terms)
        return cost, jnp.zeros_like(cost)

    def kinks(self, params: PyTree) -> Kinks:
        kink = as_l1_term(getattr(self.distribution, "kink", None))
        return self._place(params, (kink for _ in self._leaves(params)))


@jax.tree_util.register_static
class _Opaque:
    def __init__(self, distribution: Any) -> None:
        self.distribution, self.log_prob = distribution, distribution.log_prob

    def __repr__(self) -> str:
        return repr(self.distribution)


def _as_loc(loc: PyTree) -> PyTree:
    """`None` stands for a mean known to be 0."""
    return None if isinstance(loc, int | float) and loc == 0 else as_setting(loc, "loc")


def _total(
    rows: list[tuple[Any, ...]], cost: Callable[..., Array], normalizer: Callable[..., Array]
) -> tuple[Array, Array]:
    """Σ cost and −Σ normalizer. Leaves that share their settings share one normaliser."""
    sizes, settings = collections.Counter(), {}
    for w, _, *setting in rows:
        key = (w.dtype, *map(id, setting))
        sizes[key] += w.size
        settings[key] = setting
    constants = [
        float(sizes[key])
        * normalizer(*jnp.broadcast_arrays(*(x.astype(key[0]) for x in setting))).mean()
        for key, setting in settings.items()
        if sizes[key]
    ]
    total = add_up(cost(*row) for row in rows)
    return total, -add_up([*constants, jnp.zeros_like(total)])


def _offset(w: Array, loc: Array | None) -> Array:
    return w if loc is None else w - cast_like(w, loc)


def _inverse(scale: Array) -> Array:
    return reciprocal(POSITIVE.or_nan(scale))


@jax.jit
def _shared_squares(rows: list[tuple[Any, ...]], precision: float) -> Array:
    """½·precision·Σ (w − loc)²."""
    # On a CPU, XLA sums plain squares in place, but stores a scaled copy of the weights.
    plain = 0.5 * precision * add_up(jnp.square(_offset(*row)).sum() for row in rows)

    def scaled_first(rows: list[tuple[Any, ...]], precision: Array, _: Array) -> Array:
        return add_up(_squares(*row, precision) for row in rows)

    known = lax.stop_gradient((rows, precision, plain))
    return refined(plain, lax.cond(plain == jnp.inf, scaled_first, lambda *x: x[-1], *known))


@jax.jit
def _squares(w: Array, loc: Array | None, precision: Array) -> Array:
    offset = _offset(w, loc)
    return (0.5 * NON_NEGATIVE.or_nan(cast_like(w, precision)) * offset * offset).sum()


@jax.jit
def _scaled_squares(w: Array, loc: Array | None, scale: Array) -> Array:
    return 0.5 * jnp.square(divide(_offset(w, loc), POSITIVE.or_nan(cast_like(w, scale)))).sum()


@jax.jit
def _distances(w: Array, loc: Array | None, rate: Array) -> Array:
    offset = _offset(w, loc)
    return (NON_NEGATIVE.or_nan(cast_like(w, rate)) * offset * jnp.sign(offset)).sum()


@jax.jit
def _scaled_distances(w: Array, loc: Array | None, scale: Array) -> Array:
    offset = _offset(w, loc)
    return divide(offset * jnp.sign(offset), POSITIVE.or_nan(cast_like(w, scale))).sum()


def _gaussian_normalizer(precision: Array) -> Array:
    flat = precision == 0
    return jnp.where(flat, 0, 0.5 * jnp.log(jnp.where(flat, 1, precision)) - HALF_LOG_2PI)


def _laplace_normalizer(rate: Array) -> Array:
    return jnp.log(jnp.where(rate == 0, 2, rate) / 2)


@jax.jit
def _elastic_normalizer(rate: Array, precision: Array) -> Array:
    """−log ∫ exp(−rate·|w| − precision·w²/2) dw, which is a Gaussian's Mills ratio."""
    flat = (rate == 0) & (precision == 0)
    # Beyond three standard deviations the erfc form cancels, and the continued fraction is fast.
    steep = rate > 3 * jnp.sqrt(precision)
    gentle_precision = jnp.where(steep | flat, 1, precision)
    x = jnp.where(steep, 0, rate) / jnp.sqrt(2 * gentle_precision)
    gentle = _gaussian_normalizer(gentle_precision) - x * x - jnp.log(jax.scipy.special.erfc(x))
    steep_rate = jnp.where(steep, rate, 1)
    # Without the barrier XLA would divide once by rate², which may be out of range.
    ratio = lax.optimization_barrier(divide(jnp.where(steep, precision, 0), steep_rate))
    t = divide(ratio, steep_rate)
    fraction = jnp.zeros_like(t)
    for depth in range(48 if t.dtype == jnp.float64 else 16, 0, -1):
        fraction = depth * t / (1 + fraction)
    sharp = jnp.log(steep_rate) - math.log(2) + jnp.log1p(fraction)
    return jnp.where(flat, 0, jnp.where(steep, sharp, gentle))
