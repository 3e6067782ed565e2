"""The user's objective and data, as a function of one flat vector. All of this is traced by JAX."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import cast_like, working_dtype
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import PyTree
from jaxobj._solver.backend import xp
from jaxobj.objectives.objective import Objective, Terms, trainable_kinks
from jaxobj.priors.kinks import Kinks


@jax.tree_util.register_static
class Layout:
    """Where each fitted leaf of a tree lies in the flat vector. Leaves are float32 at least."""

    def __init__(self, params: PyTree) -> None:
        leaves, self.structure = jax.tree.flatten(trainable(params))
        self.shapes, self.dtypes = [x.shape for x in leaves], [*map(working_dtype, leaves)]
        self.dtype = np.result_type(*self.dtypes)
        self.ends = [*itertools.accumulate(map(math.prod, self.shapes))]
        self.size = self.ends[-1]

    def ravel(self, leaves: PyTree) -> Any:
        """The flat vector of a tree of the fitted leaves, of JAX's arrays or NumPy's."""
        return xp.concatenate([x.ravel().astype(self.dtype) for x in jax.tree.leaves(leaves)])

    def unravel(self, x: Any) -> PyTree:
        """The tree of the fitted leaves, with `None` for the others. Leading axes are kept."""
        parts = zip(xp.split(x, self.ends[:-1], -1), self.shapes, self.dtypes, strict=True)
        leaves = (part.reshape(x.shape[:-1] + shape).astype(dtype) for part, shape, dtype in parts)
        return self.structure.unflatten(leaves)

    def spread(self, settings: list[Any], default: float) -> Array:
        """The flat vector of a setting for each leaf, which broadcasts to it or is `None`."""
        leaves = (jnp.full(shape, default, self.dtype) for shape in self.shapes)
        return self.ravel(
            [
                x if setting is None else jnp.broadcast_to(cast_like(x, setting), x.shape)
                for x, setting in zip(leaves, settings, strict=True)
            ]
        )


class FlatObjective(NamedTuple):
    """A pytree of all that an objective depends on, so that compiled functions can take it."""

    source: Any
    """The objective, or a function that makes a MAP objective of `hyper`."""
    initial_params: PyTree
    data: tuple[Any, ...]
    weights: Array | None
    layout: Layout
    hyper: PyTree = None
    given_data: tuple[Any, ...] | None = None
    """With weights, the data before any padding was replaced."""

    @property
    def objective(self) -> Objective:
        return self.source if self.hyper is None else self.source(self.hyper)

    @property
    def rows(self) -> int:
        """The length of the longest array in the data."""
        return max((len(x) for x in jax.tree.leaves(self.data) if np.ndim(x)), default=1)

    def params(self, x: Array) -> PyTree:
        """The user's tree at `x`."""
        return merged(self.layout.unravel(x), self.initial_params)

    def terms(self, x: Array, smooth: bool) -> Terms:
        """The parts of the objective."""
        return self.objective.split(self.params(x), self.data, self.weights, {}, smooth=smooth)[0]

    def smooth(self, x: Array) -> Array:
        """The objective without its L1 terms."""
        return self.terms(x, smooth=True).total.astype(x.dtype)

    def value_and_grad(self, x: Array) -> tuple[Array, Array]:
        """Of the objective without its L1 terms."""
        return jax.value_and_grad(self.smooth)(x)

    def l1_terms(self) -> Kinks:
        """The L1 term of each fitted leaf, or `None`."""
        params = self.params(jnp.zeros(self.layout.size, self.layout.dtype))
        return trainable_kinks(self.objective, params)

    def log_probs(self, x: Array) -> Array:
        """The log-probability of each observation, for an objective that has a likelihood."""
        likelihood = self.objective.likelihood
        assert likelihood is not None
        return likelihood.log_probs(self.params(x), self.data, {})[0]

    def distribution(self, x: Array) -> Any:
        """The model's distribution, or `None` if the objective does not show one."""
        likelihood = self.objective.likelihood
        return likelihood and likelihood.distribution(self.params(x), self.data, {})
