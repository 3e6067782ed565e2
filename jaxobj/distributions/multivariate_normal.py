"""The multivariate Gaussian distribution."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import as_float, is_float
from jaxobj._core.checks import exactly_one
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special.deviance import Magnitude, magnitude
from jaxobj._special.exact import as_pair, rounded_here, stored
from jaxobj._special.stirling import HALF_LOG_2PI
from jaxobj.distributions.base import (
    Distribution,
    direct_unless_close,
    on_support,
    statistic,
    unless_invalid,
)
from jaxobj.distributions.location_scale import as_loc
from jaxobj.distributions.normal import scale_divergence
from jaxobj.distributions.registry import register_cross_entropy, register_entropy, register_kl

_ROUNDING = 0.01  # bfloat16 arithmetic can leave a matrix this far from symmetric or triangular.


class MultivariateNormal(Distribution):
    """A Gaussian over vectors, on the last axis. A shared covariance is factorised once.

    log_prob(x) = −½·(x − loc)ᵀ·Σ⁻¹·(x − loc) − ½·log det(2π·Σ), where Σ is the covariance.

    A covariance that is not symmetric and positive definite gives NaN, and so does a
    `scale_tril` that is not lower triangular with a positive diagonal.

    Args:
        loc: The mean, of shape (..., d).
        covariance: The covariance, of shape (..., d, d).
        scale_tril: Its lower Cholesky factor, in place of `covariance`.

    Examples:
        >>> q = MultivariateNormal([0.0, 0.0], covariance=[[2.0, 1.0], [1.0, 2.0]])
        >>> print(f"{q.log_prob([1.0, -1.0]):.4f}")
        -3.3872
    """

    discrete = False
    event_ndims = {"loc": 1, "covariance": 2, "scale_tril": 2}

    def __init__(
        self,
        loc: ArrayLike,
        *,
        covariance: ArrayLike | None = None,
        scale_tril: ArrayLike | None = None,
    ) -> None:
        exactly_one("MultivariateNormal", covariance=covariance, scale_tril=scale_tril)
        self.store(
            covariance=None if covariance is None else as_float(covariance, "covariance"),
            scale_tril=None if scale_tril is None else as_float(scale_tril, "scale_tril"),
        )
        self.loc = as_loc(loc, lambda: _diagonal(self.scale_tril).value.min(initial=jnp.inf))
        if not self.loc.ndim or self._matrix.shape[-2:] != 2 * self.event_shape:
            raise ValueError(
                f"loc has shape {self.loc.shape} and the matrix {self._matrix.shape}, but they "
                "must be (..., d) and (..., d, d). For a diagonal covariance use Normal."
            )

    @property
    def event_shape(self) -> Shape:
        return self.loc.shape[-1:]

    @property
    def covariance(self) -> Array:
        """The covariance matrix."""
        return self.read("covariance", lambda q: _outer(q._factor()))

    @property
    def scale_tril(self) -> Array:
        """The lower Cholesky factor of the covariance."""
        return self.read("scale_tril", lambda q: q._factor())

    @property
    @statistic
    def mean(self) -> Array:
        """The mean."""
        return unless_invalid(self.loc, self._factor()[..., 0])

    @property
    @statistic
    def variance(self) -> Array:
        """The variance of each coordinate."""
        return unless_invalid(jnp.square(self._factor()).sum(-1), self.loc)

    @property
    @statistic
    def mode(self) -> Array:
        """The point of highest density."""
        return self.mean

    @property
    def _matrix(self) -> Array:
        covariance = self.given("covariance")
        return self.given("scale_tril") if covariance is None else covariance

    def draw(self, key: Array, shape: Shape) -> Array:
        noise = jax.random.normal(key, shape + self.event_shape, self.loc.dtype)
        return self.loc + jnp.einsum("...ij,...j->...i", self._factor(), noise, precision="highest")

    def log_density(self, x: Array) -> Array:
        (high, low), factor = as_pair(x, self.loc.dtype), self._factor()
        offset = high - self.loc if is_float(x) else rounded_here(high - self.loc) + low
        # If x is large enough to overflow, as a fill value may be, give it zero gradient like inf.
        z_at_least = offset / jnp.abs(factor).sum(-1)
        inside = (jnp.isfinite(x) & ~jnp.isinf(0.5 * z_at_least * z_at_least)).all(-1)
        z = _whiten(factor, jnp.where(inside[..., None], offset, 0)[..., None])[..., 0]
        log_prob = -stored(0.5 * z * z).sum(-1) - (_diagonal(factor).log + HALF_LOG_2PI).sum(-1)
        return on_support(log_prob, inside, jnp.isnan(x).any(-1))

    def _against(self, q: "MultivariateNormal") -> tuple[Array, Array, Array]:
        """Both factors, and the difference of the means in q's whitened coordinates."""
        own, other, offset = self._factor(), q._factor(), self.loc - q.loc
        return own, other, _whiten(other, offset[..., None])[..., 0]

    def _factor(self) -> Array:
        """The lower Cholesky factor, or NaN if the matrix is not a valid covariance or factor."""
        matrix = self._matrix
        size = jnp.abs(jnp.diagonal(matrix, axis1=-2, axis2=-1))
        if self.given("covariance") is None:
            factor, stray, unit = jnp.tril(matrix), jnp.triu(matrix, 1), size[..., :, None]
        else:
            factor, stray = jnp.linalg.cholesky(matrix), matrix - matrix.mT
            unit = jnp.sqrt(size[..., :, None]) * jnp.sqrt(size[..., None, :])
        valid = (jnp.abs(stray) <= _ROUNDING * unit) & jnp.isfinite(factor)
        valid &= jnp.diagonal(factor, axis1=-2, axis2=-1)[..., None] > 0
        valid = valid.all((-2, -1), keepdims=True)
        return factor * jnp.where(valid, 1, jnp.nan).astype(factor.dtype)


@register_entropy(MultivariateNormal)
def _entropy(p: MultivariateNormal) -> Array:
    entropy = (_diagonal(p._factor()).log + (0.5 + HALF_LOG_2PI)).sum(-1)
    return jnp.broadcast_to(entropy, p.batch_shape)


@register_cross_entropy(MultivariateNormal, MultivariateNormal)
def _cross_entropy(p: MultivariateNormal, q: MultivariateNormal) -> Array:
    own, other, z = p._against(q)
    direct = 0.5 * (jnp.square(_whiten(other, own)).sum((-2, -1)) + (z * z).sum(-1))
    direct += (_diagonal(other).log + HALF_LOG_2PI).sum(-1)
    return direct_unless_close(direct, _entropy(p), _kl_divergence(p, q))


@register_kl(MultivariateNormal, MultivariateNormal)
def _kl_divergence(p: MultivariateNormal, q: MultivariateNormal) -> Array:
    own, other, z = p._against(q)
    # Below the diagonal other⁻¹·own equals this, which is exactly 0 when the two agree.
    shear = jnp.tril(_whiten(other, own - other), -1)
    scales = scale_divergence(_diagonal(own), _diagonal(other)).sum(-1)
    return scales + 0.5 * ((shear * shear).sum((-2, -1)) + (z * z).sum(-1))


def _outer(factor: Array) -> Array:
    return jnp.matmul(factor, factor.mT, precision="highest")


def _diagonal(factor: Array) -> Magnitude:
    return magnitude(jnp.diagonal(factor, axis1=-2, axis2=-1))


def _whiten(factor: Array, columns: Array) -> Array:
    """factor⁻¹·columns. Batch axes that share a factor become columns of one solve."""
    batch = jnp.broadcast_shapes(factor.shape[:-2], columns.shape[:-2])
    columns = jnp.broadcast_to(columns, batch + columns.shape[-2:])
    shared = tuple(axis for axis in range(len(batch)) if factor.shape[axis] == 1)
    last = tuple(range(-len(shared), 0))
    moved, factor = jnp.moveaxis(columns, shared, last), factor.squeeze(shared)
    kept = moved.shape[: factor.ndim - 1]
    flat = moved.reshape(*kept, math.prod(moved.shape[len(kept) :]))
    solved = jax.lax.linalg.triangular_solve(factor, flat, left_side=True, lower=True)
    return jnp.moveaxis(solved.reshape(moved.shape), last, shared)
