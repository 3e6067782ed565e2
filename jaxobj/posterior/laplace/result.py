"""The Gaussian that `laplace_approximation` returns, and what can be read from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.special import ndtri
from scipy import special

from jaxobj._core.arrays import working_dtype
from jaxobj._core.checks import Range, is_concrete, whole_number
from jaxobj._core.display import brief
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import PyTree
from jaxobj._core.value import Value
from jaxobj.posterior.laplace.delta_method import propagate
from jaxobj.posterior.laplace.summary import Summary, labels

_LEVEL = Range("between 0 and 1, such as 0.95", lambda x: (x > 0) & (x < 1))


class Figures(NamedTuple):
    """The numbers of an approximation. After a plain call they are NumPy's, in float64."""

    center: PyTree  # the fitted leaves
    root: Any  # The covariance is rootᵀ·root.
    log_evidence: Any
    log_likelihood: Any
    observations: Any


class Kind(NamedTuple):
    """What an approximation is of."""

    errors: str
    no_evidence: str | None  # why it has none
    no_criteria: str | None


class LaplaceApproximation(Value):
    """A Gaussian over the floating-point leaves of the parameters."""

    static_fields = ("_kind",)

    def __init__(self, mean: PyTree, std: PyTree, figures: Figures, kind: Kind) -> None:
        self.mean = mean
        """The minimiser."""
        self.std = std
        """The standard errors: a tree like the parameters, with `None` for leaves not fitted."""
        self._figures = figures
        self._kind = kind

    def __repr__(self) -> str:
        errors = self._kind.errors
        return f"LaplaceApproximation(mean={brief(self.mean)}, std={brief(self.std)}, {errors=})"

    @property
    def covariance(self) -> Array:
        """The covariance of all entries, in the order of the flattened leaves."""
        root = self._result(self._figures.root)
        return jnp.matmul(root.mT, root, precision="highest")

    @property
    def log_evidence(self) -> Array:
        """log p(data). It needs a normalised prior; a leaf with a flat one counts at density 1."""
        if self._kind.no_evidence is not None:
            raise ValueError(self._kind.no_evidence)
        return self._result(self._figures.log_evidence)

    @property
    def log_likelihood(self) -> Array:
        """The weighted log-likelihood at the minimiser, without any prior."""
        return self._result(self._figures.log_likelihood)

    @property
    def aic(self) -> Array:
        """Akaike's criterion of an MLE objective: 2·parameters − 2·log-likelihood."""
        return self._criterion(2.0)

    @property
    def bic(self) -> Array:
        """Schwarz's criterion: log(total weight of the observations) in place of Akaike's 2."""
        return self._criterion(jnp.log(self._result(self._figures.observations)))

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """Each entry's central interval, mean ± z·std.

        Args:
            level: The probability inside the interval.

        Returns:
            The lower and the upper ends, as trees like `mean`.
        """
        _LEVEL.parameter(level, "level")
        z, mean = -ndtri(self._result((1 - level) / 2)), trainable(self.mean)

        def end(z: Array) -> PyTree:
            moved = jax.tree.map(lambda x, std: x + z.astype(std.dtype) * std, mean, self.std)
            return merged(moved, self.mean)

        return end(-z), end(z)

    def propagate(self, function: Callable[[PyTree], Any]) -> tuple[PyTree, PyTree]:
        """The value of `function(params)` and its standard error, by the delta method.

        The variance is J·covariance·Jᵀ, where J is the function's Jacobian at `mean`.

        Args:
            function: Returns an array or a tree of them, such as predictions for new rows.

        Returns:
            The value and the standard error. Both have the shape of the function's result.
        """
        self._require_one("propagate")
        center, root, *_ = self._figures
        return propagate(function, merged(center, self.mean), root, working_dtype(self.std))

    def sample(self, key: Array, n: int) -> PyTree:
        """Draws from the Gaussian.

        Args:
            key: A random key.
            n: The number of draws.

        Returns:
            A tree like the parameters, with a new first axis of length `n` on each fitted leaf.
        """
        self._require_one("sample")
        root = self._result(self._figures.root)
        center, unravel = ravel_pytree(trainable(self.mean))
        noise = jax.random.normal(key, (whole_number(n, "n", 0), len(root)), root.dtype)
        draws = center[None] + jnp.matmul(noise, root, precision="highest")
        return merged(jax.vmap(unravel)(draws), self.mean)

    def table(self, level: float = 0.95, names: PyTree = None) -> dict[str, np.ndarray]:
        """The estimates with their errors, tests and intervals, for `pandas.DataFrame`.

        Args:
            level: The probability inside each interval.
            names: A prefix tree of labels, such as `{"w": frame.columns}`; by default the paths.

        Returns:
            The columns `name`, `estimate`, `std_error`, `z`, `p_value`, `lower` and `upper`, with
            a row for each entry of the parameters. `z` is estimate / std_error, and `p_value` is
            its two-sided tail probability under a standard normal.
        """
        self._require_one("table")
        if not is_concrete(self):
            raise TypeError("A table needs the numbers. Call it outside jit, vmap and grad.")
        estimate, std_error, lower, upper = (
            np.concatenate([np.ravel(x) for x in jax.tree.leaves(trainable(tree))])
            for tree in (self.mean, self.std, *self.interval(level))
        )
        with np.errstate(all="ignore"):
            z = estimate / std_error
        return {
            "name": np.array(labels(self.std, names), object),
            "estimate": estimate,
            "std_error": std_error,
            "z": z,
            "p_value": 2 * special.ndtr(-np.abs(z.astype(float))),
            "lower": lower,
            "upper": upper,
        }

    def summary(self, level: float = 0.95, names: PyTree = None) -> Summary:
        """The estimates, errors and intervals, for reading. The arguments are those of `table`.

        Returns:
            A string, which a notebook shows as an HTML table.
        """
        table = self.table(level, names)
        lower, upper = (f"{50 * (1 + sign * level):.6g}%" for sign in (-1, 1))
        titles = {"estimate": "estimate", "std error": "std_error", lower: "lower", upper: "upper"}
        columns = {title: table[name] for title, name in titles.items()}
        figures = {"log-likelihood": self.log_likelihood}
        if self._kind.no_criteria is None:
            figures |= {"AIC": self.aic, "BIC": self.bic}
        if self._kind.no_evidence is None:
            figures["log evidence"] = self.log_evidence
        notes = [
            f"{float(self._figures.observations):,.10g} observations; errors: {self._kind.errors}",
            ", ".join(f"{name} {float(x):.7g}" for name, x in figures.items()),
        ]
        return Summary.of(columns, [*table["name"]], notes)

    def _criterion(self, price: Array | float) -> Array:
        if self._kind.no_criteria is not None:
            raise ValueError(self._kind.no_criteria)
        return price * np.shape(self._figures.root)[-1] - 2 * self.log_likelihood

    def _result(self, figure: Any) -> Array:
        return jnp.asarray(figure, working_dtype(self.std))

    def _require_one(self, name: str) -> None:
        if self._figures.root.ndim > 2:
            raise ValueError(
                f"This is a batch of approximations. Call {name} on one of them, taken with "
                "jax.tree.map(lambda x: x[i], batch), or inside jax.vmap."
            )
