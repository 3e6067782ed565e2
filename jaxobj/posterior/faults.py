"""Says why a point has no error bars, and names the parameters or rows at fault."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxobj._core.labels import bad_rows, blamed
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import PyTree
from jaxobj.objectives.objective import Objective
from jaxobj.posterior.expansion import NEAR, Expansion, Fault

_REFIT = "Pass fit.minimize(objective, params, *data).params, after checking that it converged"


def explain(
    expansion: Expansion,
    objective: Objective,
    params: PyTree,
    data: tuple[Any, ...],
    weights: Array | None,
) -> str:
    """The message for an expansion's fault."""
    matrix, gradient = np.asarray(expansion.matrix), np.asarray(expansion.gradient)
    diagonal, eps = np.abs(np.diag(matrix)), np.finfo(matrix.dtype).eps
    if int(expansion.fault) == Fault.NOT_FINITE:
        assert objective.likelihood is not None
        rows = bad_rows(objective.likelihood.log_probs(params, data, {})[0], data, weights)
        names = blamed(params, ~np.isfinite(gradient + diagonal))
        found = rows or f"The derivatives in {names} are at fault." * bool(names)
        return f"The objective or its derivatives are not finite at params. {found} {_REFIT}."

    if not diagonal.all():
        x, unravel = ravel_pytree(trainable(params))
        moved = np.where(diagonal == 0, -1 - 2 * np.asarray(x), x)
        here, there = (
            objective.evaluate(merged(unravel(y), params), data, weights, {}, smooth=True)[0]
            for y in (x, jax.numpy.asarray(moved, x.dtype))
        )
        names = blamed(params, diagonal == 0)
        if here == there:
            return (
                f"The curvature is singular: the objective does not depend on {names}, as when a "
                "column is all 0. Remove what is unused, or give it a prior."
            )
        return (
            f"The curvature is singular: it is 0 in {names}. The objective has kinks there, as "
            "under Laplace noise, or is on a plateau, as with separable data. For kinks use a "
            "smooth family such as StudentT, or a bootstrap; for a plateau, a prior."
        )

    scale = diagonal**-0.5
    values, vectors = np.linalg.eigh(scale[:, None] * matrix * scale[None, :])
    pull = np.abs(gradient) * scale
    if int(expansion.fault) == Fault.NOT_A_MINIMUM or pull.max() > 1 / NEAR**0.5:
        return (
            f"params is not a minimum of the objective, which still falls along "
            f"{blamed(params, pull) or 'some direction'}. {_REFIT}; separable data need a prior. "
            "At an active bound no Gaussian describes the error: fix that parameter at its bound "
            "and leave it out of params, or fit its logarithm."
        )
    names = blamed(params, vectors[:, 0])
    if values[0] < -(eps**0.5) or expansion.blur < eps**0.5:
        along = f" along {names}" * bool(values[0] < 0)
        return (
            f"The curvature is indefinite: the objective curves downwards{along}, so params is a "
            f"saddle or a maximum, or rests on a bound. {_REFIT}."
        )
    return (
        f"The curvature is singular in {matrix.dtype}: {names} are redundant, as the weights of "
        "collinear columns are, and only a combination of them is determined. Remove one, centre "
        "the columns, or give them a prior."
    )
