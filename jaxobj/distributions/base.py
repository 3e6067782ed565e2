"""The protocol that every family follows, in this package or outside it."""

import abc
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_array, as_exact, is_float, promote, with_rank, working_dtype
from jaxobj._core.checks import as_key, common_shape, require_one_index, whole_number
from jaxobj._core.derivatives import constant
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._core.value import Value
from jaxobj._kernels.platform import map_batch, map_entries

_Family = TypeVar("_Family", bound="Distribution")


class Distribution(Value, abc.ABC):
    """A batch of distributions of one family: an immutable pytree of its parameters.

    A family sets its parameters as attributes in `__init__`, and implements `log_density`. Its
    entropy, cross-entropy and KL are registered with `jaxobj.extend`.

    The built-in families have the properties `mean`, `variance` and `mode` where those exist. They
    have the shape of one draw, and are NaN for parameters at which they do not exist. A parameter
    can be read in each of its forms, whichever it was given in.
    """

    event_ndims: Mapping[str, int] = {}
    """For each parameter, the number of axes that one distribution's has; 0 if left out.

    The axes before those are the batch. A parameter may itself be a distribution, and the number
    then counts its batch axes.
    """

    discrete: bool | None = None
    """Whether `log_prob` is the logarithm of a mass, not of a density; `None` if not declared."""

    _short_formulas: tuple[str, ...] = ()  # These cost less than a change of layout would.
    _has_wide_rows = False  # Its formulas are row kernels, of any batch axes.
    _built_ranks: tuple[tuple[str, int], ...] = ()

    __slots__ = ("_pandas",)  # A slot is no part of the pytree.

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

        It is −inf outside the support and NaN for a NaN observation, both with zero gradient.
        """
        return self._at(x, "log_density")

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Independent draws, of shape `shape + batch_shape + event_shape`.

        Continuous draws are differentiable in the parameters. Counts are floats, so that an
        invalid parameter can give NaN and a large count cannot overflow.
        """
        sizes = shape if isinstance(shape, Sequence) else (shape,)
        return _sample(self, as_key(key, "key"), tuple(whole_number(x, "shape", 0) for x in sizes))

    @abc.abstractmethod
    def log_density(self, x: Array) -> Array:
        """The formula behind `log_prob`, which checks `x`, and compiles this on `aligned` inputs.

        Integer observations stay integers, so that none is rounded.
        """

    def draw(self, key: Array, shape: Shape) -> Array:
        """The sampler behind `sample`. The parameters are `aligned`, and broadcast to `shape`."""
        raise NotImplementedError(
            f"{type(self).__name__} has no sampler. Give it a method draw(self, key, shape)."
        )

    def fisher_form(self) -> Callable[[Self], Array] | None:
        """KL(self‖self + change) to second order, if that is much cheaper than the KL's Hessian."""
        return None

    def check_observation(self, shape: Shape) -> None:
        """Raises unless observations of this shape can be scored."""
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
        """The same distributions, with their parameters ready for arithmetic.

        Floats have the `dtype`, and every parameter has `rank` batch axes. By default those are
        the working dtype, float32 at least, and the batch's own rank.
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

    def _at(self, x: ArrayLike, formula: str) -> Array:
        """Checks observations, and runs the method of this name on `aligned` inputs."""
        if hasattr(x, "iloc") and np.ndim(x) > len(self.event_shape):
            require_one_index(self._labelled() | {"the observation": x})
        x = (as_exact if self.discrete else as_array)(x, "the observation")
        self.check_observation(x.shape)
        return _evaluate(self, x, formula)

    def _apply(self, formula: str, x: Array) -> Array:
        """Runs the method of this name, on inputs that are `aligned` already."""
        if formula in self._short_formulas:
            return getattr(self, formula)(x)
        return laid_out(lambda q, x: getattr(q, formula)(x), (self,), x)

    def _labelled(self) -> dict[str, Any]:
        """The pandas objects that gave the batch its rows, until a transformation rebuilds it."""
        return getattr(self, "_pandas", {})

    def _cast(self, x: Any, dtype: np.dtype) -> Array:
        return jnp.asarray(x).astype(dtype) if is_float(x) else jnp.asarray(x)

    def _as_float(self, x: Array) -> Array:
        return x.astype(working_dtype(self))

    def _store(self, **parameters: Any) -> None:
        """Sets parameters whose names are also those of properties, which read them by `_given`."""
        vars(self).update(parameters)

    def _given(self, name: str) -> Any:
        """A parameter as it was given, or `None` if it came in another form."""
        return vars(self)[name]

    def _read(self, name: str, otherwise: Callable[[Self], Array]) -> Array:
        """A parameter as it was given, or else worked out from the form that was."""
        given = self._given(name)
        return otherwise(jax.tree.map(promote, self)) if given is None else given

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
        """How many axes `vmap`, `scan` or stacking has put in front of each short parameter.

        Those stay in front, where broadcasting would pair them with another parameter's last.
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
    """−inf outside the support, and NaN for a missing observation or an invalid parameter.

    `log_prob` must have been computed with a harmless stand-in for such observations.
    """
    outside = jnp.where(missing | jnp.isnan(log_prob), jnp.nan, -jnp.inf).astype(log_prob.dtype)
    return jnp.where(inside, log_prob, outside)


def flat_unless_finite(log_prob: Array) -> Array:
    """Gives zero gradient to the log-probabilities that are not finite."""
    return jnp.where(jnp.isfinite(log_prob), log_prob, constant(log_prob))


def unless_invalid(value: Array, *parameters: Array) -> Array:
    """`value`, but NaN wherever one of the parameters is."""
    invalid = functools.reduce(jnp.logical_or, map(jnp.isnan, parameters))
    return jnp.where(invalid, jnp.nan, value)


def statistic(formula: Callable[[_Family], Array]) -> Callable[[_Family], Array]:
    """Compiles a formula in `aligned` parameters, and gives its result the shape of one draw."""

    @jax.jit
    def compute(q: _Family) -> Array:
        return jnp.broadcast_to(formula(q.aligned()), q.batch_shape + q.event_shape)

    return functools.wraps(formula)(lambda q: compute(q))


def independent_draws(q: Distribution, key: Array, shape: Shape) -> Array:
    """A draw for each element of `shape`, to which q's batch, of that rank, broadcasts."""
    grown = tuple(axis for axis, size in enumerate(q.batch_shape) if size != shape[axis])
    draws = q.sample(key, tuple(shape[axis] for axis in grown))
    draws = draws.squeeze(tuple(len(grown) + axis for axis in grown))
    return jnp.moveaxis(draws, tuple(range(len(grown))), grown)


def direct_unless_close(direct: Array, entropy: Array, kl: Array) -> Array:
    """The cross-entropy of two densities, given its direct formula.

    Near p = q that formula's gradient in q cancels, while the KL's does not. Far away it is the
    entropy and the KL that cancel.
    """
    return jnp.where(kl < 1, entropy + kl, direct)


def _checking_shapes(init: Callable[..., None]) -> Any:
    """Ends a family's `__init__` with a check of its shapes, and a note of the short ones."""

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
def _evaluate(q: Distribution, x: Array, formula: str) -> Array:
    dtype, events = working_dtype((q, x)), len(q.event_shape)
    rank = max(len(q.batch_shape), x.ndim - events)
    x = x if jnp.issubdtype(x.dtype, jnp.integer) else x.astype(dtype)
    return q.aligned(dtype, rank)._apply(formula, with_rank(x, rank + events))
