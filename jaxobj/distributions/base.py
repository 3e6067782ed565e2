"""The protocol that every family follows, in this package or outside it."""

import abc
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_array, as_exact, is_float, promote, with_rank, working_dtype
from jaxobj._core.checks import UNIT_INTERVAL, as_key, common_shape, require_one_index, whole_number
from jaxobj._core.derivatives import constant
from jaxobj._core.listening import reported
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._core.value import Value
from jaxobj._kernels.platform import map_batch, map_entries
from jaxobj._special.tails import Level, Tails
from jaxobj.distributions.intervals import log_mass_between
from jaxobj.distributions.quantiles import solve_quantile

_Family = TypeVar("_Family", bound="Distribution")
_TAIL_METHODS = ("log_cdf", "log_survival")


class Kink(NamedTuple):
    """A corner in a negative log-density. Declaring it lets a solver handle it exactly.

    −log_prob(x) is below·max(loc − x, 0) + above·max(x − loc, 0), plus a smooth function.

    Attributes:
        loc: The position of the corner.
        below: The cost per unit of distance below `loc`.
        above: The cost per unit of distance above `loc`. All three broadcast with `x`.
    """

    loc: Array
    below: Array
    above: Array

    @property
    def rate(self) -> Array:
        """The factor of |x − loc|. The rest of the corner is linear, and so smooth."""
        return (self.below + self.above) / 2


class Distribution(Value, abc.ABC):
    """A batch of distributions of one family, as an immutable pytree of its parameters.

    Parameters broadcast together to `batch_shape`, and the result must be the shape of one of them.
    One observation has the shape `event_shape`, which is `()` for a scalar family.

    The built-in families have the properties `mean`, `variance` and `mode` where those exist. These
    have the shape `batch_shape + event_shape`, and are NaN for parameters where they do not exist.
    You can read a parameter in either form, such as `scale` or `log_scale`, whichever you passed.

    To write a family, set its parameters as attributes in `__init__`, and implement `log_density`.
    Register its entropy, cross-entropy and KL with `jaxobj.extend`.
    """

    event_ndims: Mapping[str, int] = {}
    """For each parameter, how many last axes belong to a single distribution. The default is 0.

    The axes before those are the batch. If a parameter is itself a distribution, the number counts
    that distribution's batch axes.
    """

    discrete: bool | None = None
    """True if `log_prob` is a log-mass, False if it is a log-density, `None` if not declared."""

    cheap_density = False
    """Set this if `log_density` is so cheap that reshaping the batch would not make it faster."""

    _has_wide_rows = False  # Its formulas are row kernels, which accept any batch axes.
    _built_ranks: tuple[tuple[str, int], ...] = ()

    __slots__ = ("_pandas",)  # A slot is not part of the pytree.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __init_subclass__(cls) -> None:
        cls.static_fields = tuple(dict.fromkeys((*cls.static_fields, "_built_ranks")))
        super().__init_subclass__()
        if "__init__" in vars(cls):
            cls.__init__ = _checking_shapes(cls.__init__)

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of distributions."""
        shapes = self._batch_shapes()
        rank = max(map(len, shapes.values()), default=0)
        for name, added in self._added_axes().items():
            shape = shapes[name]
            shapes[name] = (*shape[:added], *(1,) * (rank - len(shape)), *shape[added:])
        label = {name: f"{name}'s batch" for name, ndim in self.event_ndims.items() if ndim}
        return common_shape({label.get(name, name): x for name, x in shapes.items()} or {"": ()})

    @property
    def event_shape(self) -> Shape:
        """The shape of one observation."""
        return ()

    def log_prob(self, x: ArrayLike) -> Array:
        """The log-probability of each observation, with no constant dropped.

        Args:
            x: Observations of shape `(..., *event_shape)`. The leading axes must broadcast to
                `batch_shape`, or `batch_shape` must broadcast to them.

        Returns:
            One value for each observation: the logarithm of a probability for a discrete family,
            and of a density otherwise. It is −inf outside the support and NaN for a NaN
            observation, both with zero gradient.
        """
        return reported(self, x, lambda x: self._at(x, "log_density"))

    def log_cdf(self, x: ArrayLike) -> Array:
        """log P(X ≤ x), for a scalar distribution.

        It is accurate in both tails, also where the probability underflows or rounds to 1.

        Args:
            x: Points that broadcast with the batch. They may be infinite.

        Returns:
            An array of the common shape. Where it is −inf, or `x` is NaN, its gradient is 0.

        Examples:
            >>> from jaxobj import Poisson
            >>> print(f"{Poisson(rate=1000.0).log_cdf(10):.2f}")
            -946.02
        """
        return self.require_tails("log_cdf")._at(x, "_log_cdf")

    def log_survival(self, x: ArrayLike) -> Array:
        """log P(X > x), for a scalar distribution. It is as accurate as `log_cdf`.

        Args:
            x: Points that broadcast with the batch. They may be infinite.

        Returns:
            An array of the common shape. Where it is −inf, or `x` is NaN, its gradient is 0.

        Examples:
            >>> from jaxobj import Gamma
            >>> print(f"{Gamma(2.0, 1.0).log_survival(1000.0):.2f}")
            -993.09
        """
        return self.require_tails("log_survival")._at(x, "_log_survival")

    def log_prob_between(self, lower: ArrayLike, upper: ArrayLike) -> Array:
        """log P(lower < X ≤ upper), accurate for a narrow interval and far out in a tail.

        It is the likelihood of an interval-censored time, a rounded measurement, a pixel or an
        ordinal label.

        Args:
            lower: The open ends, which broadcast with the batch. They may be −inf.
            upper: The closed ends, likewise. They may be inf.

        Returns:
            An array of the common shape. It is −inf for an empty interval and NaN for a NaN
            end, both with zero gradient.

        Examples:
            >>> from jaxobj import Normal
            >>> print(f"{Normal(0.0, 1.0).log_prob_between(30.0, 30.125):.3f}")
            -454.345
        """
        self.require_tails("log_prob_between")
        ends = self._observed(lower, "lower"), self._observed(upper, "upper")
        require_one_index({"lower": lower, "upper": upper})
        common_shape(
            {"lower": ends[0].shape, "upper": ends[1].shape, "the batch": self.batch_shape}
        )
        return _evaluate(self, "log_mass_between", *ends)

    def quantile(self, level: ArrayLike) -> Array:
        """The smallest x with P(X ≤ x) ≥ level. Levels 0 and 1 give the ends of the support.

        Args:
            level: Probabilities that broadcast with the batch.

        Returns:
            Floats of the common shape. A continuous quantile is differentiable in the level and
            in the parameters.

        Examples:
            >>> from jaxobj import StudentT
            >>> print(f"{StudentT(5.0, 0.0, 1.0).quantile(0.975):.4f}")
            2.5706
        """
        self.require_tails("quantile")
        UNIT_INTERVAL.parameter(level, "level", "A level is a probability, such as 0.95.")
        return _evaluate(self, "_at_level", self._observed(level, "level"))

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Independent random draws.

        Args:
            key: A random key.
            shape: The number of draws, or a shape.

        Returns:
            An array of shape `shape + batch_shape + event_shape`. Continuous draws are
            differentiable in the parameters. Counts are floats, so that an invalid parameter can
            give NaN and a large count cannot overflow.
        """
        return _sample(self, as_key(key, "key"), _as_shape(shape))

    def sample_and_log_prob(
        self, key: Array, shape: int | Sequence[int] = ()
    ) -> tuple[Array, Array]:
        """The draws of `sample`, and the log-probability that each had before it was rounded.

        Use it to estimate an entropy or a KL. `log_prob` sees only the rounded draw. That gives the
        wrong value if the draw underflowed or saturated, as for a sparse `Beta` or a `TanhNormal`.

        Args:
            key: A random key.
            shape: The number of draws, or a shape.

        Returns:
            The draws, and an array of shape `shape + batch_shape`. Both are differentiable in
            the parameters, through continuous draws too.

        Examples:
            >>> from jaxobj import Beta
            >>> _, log_prob = Beta(0.1, 0.1).sample_and_log_prob(jax.random.key(0), 100_000)
            >>> print(f"{-log_prob.mean():.0f}")
            -6
        """
        return _sample_and_log_prob(self, as_key(key, "key"), _as_shape(shape))

    @abc.abstractmethod
    def log_density(self, x: Array) -> Array:
        """The formula for `log_prob`, which checks `x` and then calls this under `jit`.

        Args:
            x: Observations, with the same number of batch axes and the same float dtype as the
                parameters (see `aligned`). Integers stay integers, so that they are not rounded.

        Returns:
            The log-probability of each observation, with the broadcast batch shape.
        """

    def draw(self, key: Array, shape: Shape) -> Array:
        """The sampler that `sample` calls.

        Args:
            key: A random key.
            shape: The sample axes followed by the batch axes. The parameters broadcast to it.

        Returns:
            An array of shape `shape + event_shape`.
        """
        if self._overrides("exact_draw"):
            return self.exact_draw(key, shape)[0]
        if not self._overrides("sample"):
            raise NotImplementedError(
                f"{type(self).__name__} has no sampler. Give it a method draw(self, key, shape)."
            )
        grown = tuple(axis for axis, size in enumerate(self.batch_shape) if size != shape[axis])
        draws = self.sample(key, tuple(shape[axis] for axis in grown))
        draws = draws.squeeze(tuple(len(grown) + axis for axis in grown))
        return jnp.moveaxis(draws, tuple(range(len(grown))), grown)

    def exact_draw(self, key: Array, shape: Shape) -> tuple[Array, ...]:
        """Like `draw`, for a family whose draws can underflow or saturate. Implement only one.

        Returns:
            A tuple of arrays of one shape: the draws, and then any arrays that keep the information
            lost to rounding, such as the logarithms of the draws.
        """
        return (self.draw(key, shape),)

    def exact_log_density(self, *draw: Array) -> Array:
        """Returns the log-density of a result of `exact_draw`, possibly from other parameters."""
        return self.log_density(draw[0])

    def log_tails(self, x: Array) -> Tails:
        """The formula for `log_cdf` and `log_survival`. A family may implement those two instead.

        Args:
            x: Points, prepared as for `log_density`.

        Returns:
            log P(X ≤ x) and log P(X > x), each with the broadcast batch shape.
        """
        x = self._as_float(x)
        point = jnp.where(jnp.isfinite(x), jnp.floor(x) if self.discrete else x, 1)
        point = jnp.broadcast_to(point, jnp.broadcast_shapes(x.shape, self.batch_shape))
        given = [getattr(self, name)(point) for name in _TAIL_METHODS if self._overrides(name)]
        lower = self._overrides("log_cdf")
        tails = Tails(*given) if len(given) == 2 else Tails.from_one(lower, *given)
        return tails.at_ends(x, x == -jnp.inf, x == jnp.inf)

    def log_mass_between(self, lower: Array, upper: Array) -> Array:
        """Returns log P(lower < X ≤ upper), for inputs prepared as for `log_density`.

        This is the formula for `log_prob_between`. The default uses the tails and the density.
        """
        return log_mass_between(self, lower, upper)

    def log_density_within(self, x: Array, lower: Array, upper: Array, plain: Array) -> Array:
        """Returns the log-density of `x` given lower < X ≤ upper, for `Truncated`.

        The default is `plain`, which is log p(x) − log P(lower < X ≤ upper). Its two terms cancel
        if the bounds are far into a tail, so override this if the family has a better formula.
        """
        return plain

    def inverse_cdf(self, level: Level) -> Array:
        """Returns the quantiles at levels strictly between 0 and 1. The default finds a root."""
        return solve_quantile(self, level)

    @property
    def has_tails(self) -> bool:
        """Whether this has `log_cdf`, `log_survival`, `log_prob_between` and `quantile`."""
        return not self.event_shape and any(map(self._overrides, ("log_tails", *_TAIL_METHODS)))

    def require_tails(self, user: str) -> Self:
        """Returns `self` if it `has_tails`, and else raises an error that names `user`."""
        if not self.has_tails:
            inner = [x for x in self._parameters().values() if isinstance(x, Distribution)]
            name = " of ".join(type(x).__name__ for x in (self, *inner))
            raise TypeError(
                f"{user} needs a distribution of single numbers that has a log_cdf and a "
                f"log_survival, but this {name} has none. Estimate a tail or a quantile from the "
                "draws of sample, or give your own family those two methods."
            )
        return self

    @property
    def endpoints(self) -> tuple[Array | float, Array | float]:
        """The ends of the support, which are the quantiles at the levels 0 and 1."""
        return -np.inf, np.inf

    @property
    def point_masses(self) -> tuple[Array | float, ...]:
        """The points at which a continuous family has a probability mass."""
        return ()

    @property
    def kink(self) -> Kink | None:
        """The corner of −`log_prob`, if it has one, with arrays that broadcast to one draw."""
        return None

    @property
    def breakpoints(self) -> tuple[Array, ...]:
        """The points where the density is not smooth, in order. Integrals are split at them."""
        return () if self.kink is None else (self.kink.loc,)

    def fisher_form(self) -> Callable[[Self], Array] | None:
        """Returns the function change ↦ KL(self‖self + change) to second order, or `None`.

        Override this if it is much cheaper than the KL's Hessian, or if the family has no KL.
        """
        return None

    def check_observation(self, shape: Shape) -> None:
        """Raises unless `log_prob` accepts observations of this shape."""
        check_observation(self, shape)

    def check_pair(self, q: "Distribution") -> None:
        """Raises unless this can be compared with `q`."""
        if self.event_shape != q.event_shape:
            raise ValueError(
                f"p is over events of shape {self.event_shape} but q of {q.event_shape}. "
                "Compare distributions over the same space."
            )
        sides = ("p", self._labelled()), ("q", getattr(q, "_pandas", {}))
        require_one_index({f"{side}'s {name}": x for side, own in sides for name, x in own.items()})
        common_shape({"p's batch": self.batch_shape, "q's batch": q.batch_shape})

    def aligned(self, dtype: np.dtype | None = None, rank: int | None = None) -> Self:
        """Prepares the parameters for arithmetic with each other.

        Args:
            dtype: The dtype for float parameters. By default, their common dtype, at least float32.
            rank: The number of batch axes for every parameter. By default, that of `batch_shape`.

        Returns:
            The same distributions, with the parameters cast and given leading axes of size 1.
        """
        dtype, shapes = dtype or working_dtype(self), self._batch_shapes()
        own_rank, added = max(map(len, shapes.values()), default=0), self._added_axes()
        rank = own_rank if rank is None else rank

        def align(name: str, x: Any) -> Any:
            ndim = len(shapes[name]) + self.event_ndims.get(name, 0)
            if isinstance(x, Distribution):
                x = x.aligned(dtype, ndim)
            else:
                x = with_rank(jax.tree.map(lambda leaf: self._cast(leaf, dtype), x), ndim)
            start = rank - own_rank + added.get(name, 0)
            axes = (*range(rank - own_rank), *range(start, start + own_rank - len(shapes[name])))
            return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, axes), x)

        return self._replace({name: align(name, x) for name, x in self._parameters().items()})

    def store(self, **parameters: Any) -> None:
        """Sets parameters that have a property of the same name. Pass `None` for an unused form."""
        vars(self).update(parameters)

    def given(self, name: str) -> Any:
        """Returns a parameter as `store` received it, or `None` if it was given in another form."""
        return vars(self)[name]

    def read(self, name: str, otherwise: Callable[[Self], Array]) -> Array:
        """Returns a parameter as it was given, or else `otherwise(self)` in float32 or wider."""
        given = self.given(name)
        return otherwise(jax.tree.map(promote, self)) if given is None else given

    def _at(self, x: ArrayLike, formula: str) -> Array:
        """Checks observations, and runs the method of this name on `aligned` inputs."""
        return _evaluate(self, formula, self._observed(x, "the observation"))

    def _observed(self, x: ArrayLike, name: str) -> Array:
        if hasattr(x, "iloc") and np.ndim(x) > len(self.event_shape):
            require_one_index(self._labelled() | {name: x})
        x = (as_exact if self.discrete else as_array)(x, name)
        self.check_observation(x.shape)
        return x

    def _apply(self, formula: str, *points: Array) -> Array:
        """Runs the method of this name, on inputs that are `aligned` already."""
        if self.cheap_density and formula == "log_density":
            return self.log_density(*points)
        return laid_out(lambda q, points: getattr(q, formula)(*points), (self,), points)

    def _log_cdf(self, x: Array) -> Array:
        return self.log_tails(x).below

    def _log_survival(self, x: Array) -> Array:
        return self.log_tails(x).above

    def _at_level(self, level: Array) -> Array:
        level, (first, last) = self._as_float(level), self.endpoints
        inside = (level > 0) & (level < 1)
        x = self.inverse_cdf(Level.of(jnp.where(inside, level, 0.5)))
        end = jnp.where(level == 0, first, jnp.where(level == 1, last, jnp.nan)).astype(x.dtype)
        return jnp.where(inside | jnp.isnan(x), x, end)

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Distribution, method)

    def _labelled(self) -> dict[str, Any]:
        """The pandas objects that gave the batch its rows, until a transformation rebuilds it."""
        return getattr(self, "_pandas", {})

    def _cast(self, x: Any, dtype: np.dtype) -> Array:
        return jnp.asarray(x).astype(dtype) if is_float(x) else jnp.asarray(x)

    def _as_float(self, x: Array) -> Array:
        return x.astype(working_dtype(self))

    def _parameters(self) -> dict[str, Any]:
        fields = vars(self).items()
        return {name: x for name, x in fields if name not in self.static_fields and x is not None}

    def _replace(self, parameters: dict[str, Any]) -> Self:
        new = object.__new__(type(self))
        vars(new).update(vars(self) | parameters)
        return new

    def _batch_shapes(self) -> dict[str, Shape]:
        def batch(name: str, x: Any) -> Shape:
            shape = x.batch_shape if isinstance(x, Distribution) else np.shape(x)
            return shape[: max(len(shape) - self.event_ndims.get(name, 0), 0)]

        return {name: batch(name, x) for name, x in self._parameters().items()}

    def _added_axes(self) -> dict[str, int]:
        """How many leading axes `vmap`, `scan` or stacking has added to each lower-rank parameter.

        They must stay in front. Broadcasting would match them with another parameter's last axes.
        """
        shapes = self._batch_shapes() if self._built_ranks else {}
        added = {name: len(shapes.get(name, ())) - rank for name, rank in self._built_ranks}
        return {name: count for name, count in added.items() if count > 0}


def map_parameters(function: Callable[[Array, int], Any], q: Distribution, extra: int = 0) -> Any:
    """`q`, with each array replaced by `function(array, its number of event axes)`."""

    def each(name: str, x: Any) -> Any:
        ndim = extra + q.event_ndims.get(name, 0)
        if isinstance(x, Distribution):
            return map_parameters(function, x, ndim)
        return jax.tree.map(lambda leaf: function(leaf, ndim), x)

    return q._replace({name: each(name, x) for name, x in q._parameters().items()})


def laid_out(formula: Callable[..., Any], operands: tuple[Distribution, ...], other: Any) -> Any:
    """`formula(*operands, other)`, of aligned inputs, in the layout that runs fastest."""
    if all(map(is_elementwise, operands)):
        return map_entries(formula, *operands, other)
    if all(q._has_wide_rows for q in operands):
        return map_batch(formula, len(operands[0].batch_shape), *operands, other)
    return formula(*operands, other)


def is_elementwise(q: Distribution) -> bool:
    """Whether neither the observations nor any parameter has an event axis."""
    return not q.event_shape and not any(jax.tree.leaves(map_parameters(lambda _, n: n, q)))


def as_distribution(q: Any, name: str) -> Distribution:
    """Checks a parameter that is itself a distribution."""
    if not isinstance(q, Distribution):
        raise TypeError(
            f"{name} must be one jaxobj distribution, with any batch in its parameters, but is a "
            f"{type(q).__name__}. Another library's can be wrapped in a subclass of Distribution."
        )
    return q


def check_observation(q: Any, shape: Shape) -> None:
    """Checks observations against anything with a `batch_shape` and an `event_shape`."""
    event, name = tuple(q.event_shape), type(q).__name__
    split = len(shape) - len(event)
    if split < 0 or shape[split:] != event:
        raise ValueError(
            f"One observation of this {name} has shape {event}, but the observations have shape "
            f"{shape}. Put each observation on the last axes."
        )
    common_shape({"the batch of observations": shape[:split], f"the {name}": tuple(q.batch_shape)})


def on_support(log_prob: Array, inside: Array, missing: Array) -> Array:
    """Sets the log-probability of observations that are outside the support or missing.

    Args:
        log_prob: Your formula's result. Compute it with a safe value in place of such observations,
            so that its gradient is finite.
        inside: True where the observation is in the support.
        missing: True where the observation is NaN. The three arguments broadcast together.

    Returns:
        `log_prob` where `inside` is True. Elsewhere it is −inf, or NaN if the observation is
        missing or `log_prob` is NaN. The shape is the broadcast shape.
    """
    outside = jnp.where(missing | jnp.isnan(log_prob), jnp.nan, -jnp.inf).astype(log_prob.dtype)
    return jnp.where(inside, log_prob, outside)


def flat_unless_finite(log_prob: Array) -> Array:
    """Gives zero gradient to the log-probabilities that are not finite."""
    return jnp.where(jnp.isfinite(log_prob), log_prob, constant(log_prob))


def unless_invalid(value: Array, *parameters: Array) -> Array:
    """Makes a result NaN for invalid parameters, even if its formula does not use them.

    Args:
        value: The result.
        *parameters: One or more arrays that broadcast with `value`.

    Returns:
        `value` with the broadcast shape, and NaN wherever any of the parameters is NaN.
    """
    invalid = functools.reduce(jnp.logical_or, map(jnp.isnan, parameters))
    return jnp.where(invalid, jnp.nan, value)


def statistic(formula: Callable[[_Family], Array]) -> Callable[[_Family], Array]:
    """A decorator for the formula of a property such as `mean`. Put it under `@property`.

    Args:
        formula: A method that takes only `self`, whose parameters will be `aligned`.

    Returns:
        The compiled method, whose result is broadcast to `batch_shape + event_shape`.
    """

    @jax.jit
    def compute(q: _Family) -> Array:
        return jnp.broadcast_to(formula(q.aligned()), q.batch_shape + q.event_shape)

    return functools.wraps(formula)(lambda q: compute(q))


def is_point_mass(q: Distribution, x: Array) -> Array:
    """Where q's `log_density` at `x` is that of a probability, and not of a density."""
    found = (x == point for point in q.point_masses)
    return functools.reduce(jnp.logical_or, found, jnp.full_like(x, bool(q.discrete), bool))


def just_below(q: Distribution, x: Array) -> Array:
    """The point at which q's `log_cdf` is log P(X < x): the float before `x`, if `x` has mass."""
    if not q.discrete and not q.point_masses:
        return x
    fixed = constant(x)
    step = jnp.maximum(fixed - jnp.nextafter(fixed, -jnp.inf), jnp.finfo(x.dtype).tiny)
    return x - jnp.where(is_point_mass(q, x) & jnp.isfinite(x), step, 0)


def direct_unless_close(direct: Array, entropy: Array, kl: Array) -> Array:
    """The cross-entropy of two densities, given its direct formula.

    Near p = q that formula's gradient in q cancels, while the KL's does not. Far away it is the
    entropy and the KL that cancel.
    """
    return jnp.where(kl < 1, entropy + kl, direct)


def _checking_shapes(init: Callable[..., None]) -> Any:
    """Wraps a family's `__init__` to check its shapes, and record its lower-rank parameters."""

    @functools.wraps(init)
    def checked(self: Distribution, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if type(self).__init__ is checked:  # not a base class's, half way through
            rank, shapes = len(self.batch_shape), self._batch_shapes().items()
            self._built_ranks = tuple(sorted((name, len(x)) for name, x in shapes if len(x) < rank))
            if any(map(_has_labels, (*args, *kwargs.values()))):
                _note_labels(self, inspect.signature(init).bind(self, *args, **kwargs).arguments)

    return checked


def _has_labels(x: Any) -> bool:
    return bool(x._labelled()) if isinstance(x, Distribution) else hasattr(x, "iloc")


def _note_labels(q: Distribution, arguments: Mapping[str, Any]) -> None:
    """Checks that the pandas arguments with a batch axis agree, and keeps them for later checks."""
    found = {}
    for name, x in filter(lambda entry: _has_labels(entry[1]), arguments.items()):
        if isinstance(x, Distribution):
            found |= x._labelled() if len(x.batch_shape) > q.event_ndims.get(name, 0) else {}
        elif x.ndim > q.event_ndims.get(name, 0):
            found[name] = x
    require_one_index(found)
    object.__setattr__(q, "_pandas", found)


@jax.jit(static_argnums=2)
def _sample(q: Distribution, key: Array, shape: Shape) -> Array:
    shape += q.batch_shape
    return q.aligned(rank=len(shape)).draw(key, shape)


@jax.jit(static_argnums=2)
def _sample_and_log_prob(q: Distribution, key: Array, shape: Shape) -> tuple[Array, Array]:
    shape += q.batch_shape
    q = q.aligned(rank=len(shape))
    draw = q.exact_draw(key, shape)
    return draw[0], q.exact_log_density(*draw)


@jax.jit(static_argnums=1)
def _evaluate(q: Distribution, formula: str, *points: Array) -> Array:
    dtype, events = working_dtype((q, points)), len(q.event_shape)
    rank = max(len(q.batch_shape), *(x.ndim - events for x in points))
    cast = [x if jnp.issubdtype(x.dtype, jnp.integer) else x.astype(dtype) for x in points]
    return q.aligned(dtype, rank)._apply(formula, *with_rank(cast, rank + events))


def _as_shape(shape: int | Sequence[int]) -> Shape:
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    return tuple(whole_number(size, "shape", 0) for size in sizes)
