"""The L2 and L1 penalties."""

import jax.numpy as jnp
from jax import Array

from jaxobj._core.types import PyTree
from jaxobj.priors.kinks import Kink, Kinks
from jaxobj.priors.selection import Select
from jaxobj.priors.terms import Selective, add_up


def l2_penalty(select: Select = None) -> "Penalty":
    """penalty(params) = ½‖w‖². Because of the ½, its weight α is the precision or decay rate.

    Args:
        select: The leaves covered, as for `gaussian_prior`.

    Returns:
        A `Penalty`, for `regularized_objective`. Called on the parameters, it gives one number.

    Examples:
        >>> print(l2_penalty("w")({"w": jnp.array([3.0, 4.0]), "b": 1.0}))
        12.5
    """
    return L2Penalty(select)


def l1_penalty(select: Select = None) -> "Penalty":
    """penalty(params) = ‖w‖₁. Its gradient at 0 is 0.

    Args:
        select: The leaves covered, as for `gaussian_prior`.

    Returns:
        A `Penalty`, for `regularized_objective`. Called on the parameters, it gives one number.

    Examples:
        >>> print(l1_penalty()(jnp.array([3.0, -4.0])))
        7.0
    """
    return L1Penalty(select)


class Penalty(Selective):
    """`penalty(params)` is a cost on the selected leaves, for `regularized_objective`."""


class L2Penalty(Penalty):
    _builder = "l2_penalty"

    def __call__(self, params: PyTree) -> Array:
        return 0.5 * add_up(jnp.square(w).sum() for (w,) in self._leaves(params))


class L1Penalty(Penalty):
    _builder = "l1_penalty"

    def __call__(self, params: PyTree) -> Array:
        return add_up((w * jnp.sign(w)).sum() for (w,) in self._leaves(params))

    def smooth_part(self, params: PyTree) -> Array:
        return jnp.asarray(0.0)

    def kinks(self, params: PyTree) -> Kinks:
        return self._place(
            params, (Kink(jnp.ones((), w.dtype), None) for (w,) in self._leaves(params))
        )
