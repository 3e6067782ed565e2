"""What every objective shares."""

import abc
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.checks import require_one_index
from jaxobj._core.data import explaining_frames, from_frames
from jaxobj._core.derivatives import divide_or_zero
from jaxobj._core.integers import refuse_integer_starts
from jaxobj._core.padding import changes_value, without_padding
from jaxobj._core.rows import rows_of
from jaxobj._core.trees import floating
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._core.value import Value
from jaxobj.objectives.observations import Likelihood
from jaxobj.priors.kinks import Kinks
from jaxobj.priors.prior import Prior


class Terms(NamedTuple):
    """The parts of an objective, which add up to it."""

    data: Array
    """The loss, or the negative log-likelihood."""
    penalty: Array
    """The part of a prior or penalty that depends on the parameters."""
    constant: Array
    """The rest: a prior's normaliser, which for a network may be far larger than the others."""

    @property
    def total(self) -> Array:
        """The objective."""
        return self.data + self.penalty + self.constant


class Objective(Value, abc.ABC):
    """`objective(params, *data, sample_weight=None, **kwargs)` is a scalar to minimise.

    With `has_aux` it is `(scalar, aux)`. Other keywords go to the log-likelihood or loss.

    The properties and methods below tell a solver about the objective's structure. A wrapper such
    as `minibatch` forwards them. If an objective has a `likelihood`, then apart from its L1 terms,
    which `kinks` describes, it equals

        scale(total weight) · Σ sample_weight · −likelihood.log_probs + regularizer(params).
    """

    static_fields = ("has_aux",)
    has_aux: bool

    @property
    def likelihood(self) -> Likelihood | None:
        """The log-probability of each observation, and the model behind it, if they are known."""
        return None

    @property
    def prior(self) -> Prior | None:
        """The prior that the objective holds."""
        return None

    @property
    def is_log_joint(self) -> bool:
        """Whether this is exactly −log p(data, params), summed over all the data passed."""
        return False

    @property
    def is_per_observation(self) -> bool:
        """Whether the likelihood is divided by the total weight, or by the keyword `count`."""
        return False

    def scale(self, total_weight: Array) -> Array:
        """Returns the scalar factor that multiplies the weighted sum over the observations."""
        one = jnp.ones_like(total_weight)
        return divide_or_zero(one, total_weight) if self.is_per_observation else one

    def regularizer(self, params: PyTree) -> Array | float:
        """Returns the scalar sum of the smooth terms that do not depend on the data."""
        return 0.0

    def __call__(
        self, params: PyTree, *data: Any, sample_weight: ArrayLike | None = None, **kwargs: Any
    ) -> Any:
        terms, aux = self._called(params, data, sample_weight, kwargs)
        return (terms.total, aux) if self.has_aux else terms.total

    def terms(
        self, params: PyTree, *data: Any, sample_weight: ArrayLike | None = None, **kwargs: Any
    ) -> Terms:
        """The parts of the objective, for the same arguments as a call.

        Returns:
            The scalars `.data`, `.penalty` and `.constant`. They are computed separately, so a
            large constant does not round away the other two.
        """
        return self._called(params, data, sample_weight, kwargs)[0]

    def evaluate(
        self,
        params: PyTree,
        data: tuple[Any, ...],
        sample_weight: ArrayLike | None,
        kwargs: dict[str, Any],
        *,
        smooth: bool,
    ) -> tuple[Array, Any]:
        """Returns the scalar value and the auxiliary output, for the arguments of `split`."""
        terms, aux = self.split(params, data, sample_weight, kwargs, smooth=smooth)
        return terms.total, aux

    @abc.abstractmethod
    def split(
        self,
        params: PyTree,
        data: tuple[Any, ...],
        sample_weight: ArrayLike | None,
        kwargs: dict[str, Any],
        *,
        smooth: bool,
    ) -> tuple[Terms, Any]:
        """Returns the `Terms` and the auxiliary output. `smooth` leaves out the L1 terms."""

    def kinks(self, params: PyTree) -> Kinks:
        """Returns a list with the L1 term of each leaf of the parameters, or `None` for none."""
        return [None] * len(jax.tree.leaves(params))

    def _called(
        self, params: PyTree, data: tuple[Any, ...], weights: Any, kwargs: dict[str, Any]
    ) -> tuple[Terms, Any]:
        """Checks and converts a user's arguments, and calls `split`."""
        named = {f"data{jax.tree_util.keystr(k)}": x for k, x in jax.tree.leaves_with_path(data)}
        require_one_index(named | {"sample_weight": weights})
        params, weights = from_frames(params, "params"), from_frames(weights, "sample_weight")
        with explaining_frames(data):
            return self.split(params, from_frames(data, "data"), weights, kwargs, smooth=False)


def trainable_kinks(objective: Objective, params: PyTree) -> Kinks:
    """The objective's kinks, for the floating leaves alone."""
    pairs = zip(objective.kinks(params), floating(params), strict=True)
    return [kink for kink, moved in pairs if moved]


def prepared(
    objective: Objective,
    params: PyTree,
    data: tuple[Any, ...],
    weights: Array | None,
    batch_size: int | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Returns the data with its padding replaced. Raises if an integer parameter should be a float.

    The objective is evaluated on at most `batch_size` rows at a time.
    """
    refuse_integer_starts(lambda x: _terms(objective, x, data, weights, kwargs).total, params)
    value = functools.partial(_data_term, objective, weights, batch_size, kwargs)
    return without_padding(value, params, data, weights)


def reads_padding(
    objective: Objective,
    params: PyTree,
    given: tuple[Any, ...],
    replaced: tuple[Any, ...],
    weights: Array | None,
    batch_size: int | None = None,
    **kwargs: Any,
) -> Array:
    """Whether, at the end of a fit, the objective reads entries that `prepared` replaced."""
    value = functools.partial(_data_term, objective, weights, batch_size, kwargs, params)
    return changes_value(value, given, replaced)


def _data_term(
    objective: Objective,
    weights: Array | None,
    batch_size: int | None,
    kwargs: dict[str, Any],
    params: PyTree,
    data: tuple[Any, ...],
) -> Array:
    if batch_size is None or weights is None:
        return _terms(objective, params, data, weights, kwargs).data
    rows = len(weights)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def of_batch(first: Array) -> Array:
        batch, own = rows_of((data, weights), rows, (first + jnp.arange(batch_size)) % rows)
        return _terms(objective, params, batch, own, kwargs).data

    return lax.map(of_batch, jnp.arange(0, rows, batch_size)).sum()


def _terms(objective: Objective, params: PyTree, data: Any, weights: Any, kwargs: Any) -> Terms:
    count = {"count": 1.0} if objective.is_per_observation else {}
    return objective.split(params, data, weights, kwargs | count, smooth=True)[0]
