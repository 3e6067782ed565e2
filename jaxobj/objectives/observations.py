"""The log-probability of each observation, and the model that gives it."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxobj._core.arrays import as_float
from jaxobj._core.display import name_of
from jaxobj._core.types import PyTree
from jaxobj._core.value import Value, as_pytree
from jaxobj.information import require_distribution, self_information
from jaxobj.objectives.calls import split_aux


def log_likelihood(model: Callable[..., Any]) -> "LogLikelihood":
    """Turns `model(params, *inputs) -> distribution` into `loglik(params, *inputs, y)`.

    `fit.minimize` and `posterior` can then see the distribution, and so use the Fisher matrix.

    Args:
        model: Returns a batch of distributions, one for each observation.

    Returns:
        A function that gives `model(params, *inputs).log_prob(y)`, for `map_objective` or
        `mle_objective`.

    Examples:
        >>> from jaxobj import Poisson
        >>> loglik = log_likelihood(lambda w, x: Poisson(log_rate=w * x))
        >>> print(f"{loglik(0.5, 2.0, 3):.4f}")
        -1.5100
    """
    return LogLikelihood(model)


class LogLikelihood(Value):
    """The result of `log_likelihood`. Solvers can read its `model`."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self.model = as_pytree(model, "model")

    def __repr__(self) -> str:
        return f"log_likelihood({name_of(self.model)})"

    def __call__(self, params: PyTree, *data: Any, **kwargs: Any) -> Array:
        q = self.distribution(params, data, kwargs)
        return -self_information(q, data[-1])

    def distribution(self, params: PyTree, data: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not data:
            raise TypeError("The observations are missing. Call it as loglik(params, *inputs, y).")
        q = self.model(params, *data[:-1], **kwargs)
        require_distribution(q, "The model's output")
        return q


class Likelihood(Value):
    """A user's `loglik`, as solvers see it."""

    static_fields = ("has_aux",)

    def __init__(self, loglik: Callable[..., Any], has_aux: bool) -> None:
        self.loglik = loglik
        self.has_aux = has_aux

    @property
    def model(self) -> Callable[..., Any] | None:
        """The function from parameters and inputs to a distribution, or `None` if it is unknown."""
        return self.loglik.model if isinstance(self.loglik, LogLikelihood) else None

    def distribution(self, params: PyTree, data: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The model's distribution for the observations, or `None` if the model is unknown."""
        if not isinstance(self.loglik, LogLikelihood):
            return None
        return self.loglik.distribution(params, data, kwargs)

    def log_probs(
        self, params: PyTree, data: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Array, Any]:
        """One log-probability for each observation, and the auxiliary output."""
        output, aux = split_aux(self.loglik(params, *data, **kwargs), self.has_aux, "loglik")
        if hasattr(output, "log_prob"):
            raise TypeError(
                "loglik returned a distribution. Return its log_prob(y), or wrap the function in "
                "log_likelihood()."
            )
        log_probs = as_float(output, "loglik's result")
        if not log_probs.ndim:
            raise ValueError(
                "loglik returned a scalar, but must return one log-probability per observation: "
                "a sum cannot be told from a mean, and a mean makes the prior N times too strong. "
                "Drop the .sum() or .mean(). If the likelihood does not factorise, return "
                "total[None]."
            )
        return log_probs, aux
