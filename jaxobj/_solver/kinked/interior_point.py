"""Mehrotra's primal-dual interior-point method, for a quadratic plus kinked terms.

It minimises g·d + ½·d·B·d + Σ above·max(r + J·d, 0) + below·max(−r − J·d, 0) over the step d. A
row's residual is split as p − n, with p, n ≥ 0. Its multiplier λ lies between −below and above, and
at the solution p·(above − λ) = n·(below + λ) = 0. A row with an infinite `below` is a bound.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxobj._solver.backend import ZERO, Array, matvec, repeat, select, while_loop, xp
from jaxobj._solver.krylov import Product, positive
from jaxobj._solver.quadratic import Dense

MAX_ITERATIONS = 80
"""It takes 10 to 25, and twice as many where a row is on its kink with no force holding it."""

_TO_BOUNDARY = 0.9995  # the share of the way to the nearest p, n or slack of 0 that a step goes
_REFINEMENTS = 3


class Terms(NamedTuple):
    """The kinked terms. A row whose `weight` is 0 is left out."""

    residual: Array
    below: Array
    above: Array
    weight: Array  # The row's complementarity follows this multiple of the barrier parameter.
    length: Array  # the size of a typical residual


class Jacobian(NamedTuple):
    """What the method needs of J."""

    matvec: Callable[[Array], Array]
    rmatvec: Callable[[Array], Array]
    normal_matrix: Callable[[Array], Array]
    """Jᵀ·diag(D)·J."""


class Iterate(NamedTuple):
    """The arrays of two rows hold p's side first, and then n's."""

    step: Array
    parts: Array  # p and n
    slacks: Array  # above − λ and below + λ
    infeasibility: Array  # the share of the start's that is left
    stiffness: Array  # D in the last linear system,
    system: Array  # and that system's matrix
    iterations: Array = ZERO
    failed: Array = np.False_


def solve(
    gradient: Array, matrix: Array, terms: Terms, jacobian: Jacobian, tol: Array, most: Array
) -> Iterate:
    """Iterates until each row's residual or one of its slacks is within `tol` of 0, relatively."""
    live = terms.weight > 0
    exists = xp.stack([live, live & (terms.below < np.inf)])
    weights, signs = xp.where(exists, terms.weight[None], 0), xp.stack([live, live]) * _SIGNS
    parts, slacks = _central_start(terms, exists)
    offset = terms.residual - parts[0] + parts[1]
    force = xp.where(live, terms.weight / terms.length, 1)

    def advance(old: Iterate) -> Iterate:
        parts, slacks = old.parts, old.slacks
        stiffness = xp.where(live, 1 / (parts / slacks).sum(0), 0)
        system = matrix + jacobian.normal_matrix(stiffness)
        inverse = inverse_of(system)
        multiplier = xp.where(live, terms.above - slacks[0], 0)
        smooth, products = gradient + matvec(matrix, old.step), parts * slacks

        def direction(target: Array) -> tuple[Array, Array, Array, Array]:
            """Newton's step towards parts·slacks = target, and how far it can go."""
            ratios = (target - products) / slacks
            shift = old.infeasibility * offset - ratios[0] + ratios[1]
            step = -inverse(smooth + jacobian.rmatvec(multiplier + stiffness * shift))
            in_slacks = exists * signs * (stiffness * (jacobian.matvec(step) + shift))[None]
            in_parts = ratios - parts * in_slacks / slacks
            shrinking = xp.minimum(in_slacks / slacks, in_parts / xp.where(exists, parts, 1))
            return step, in_parts, in_slacks, 1 / xp.maximum(-shrinking.min(), 1e-3)

        # The predictor aims at 0. How far it gets sets the corrector's aim.
        _, in_parts, in_slacks, longest = direction(0.0)
        length = xp.minimum(longest, 1)
        reached = ((parts + length * in_parts) * (slacks + length * in_slacks)).sum()
        barrier = (reached / products.sum()) ** 3 * products.sum() / weights.sum()
        second_order = length * in_parts * in_slacks
        step, in_parts, in_slacks, longest = direction(barrier * weights - second_order)
        length = xp.minimum(_TO_BOUNDARY * longest, 1)
        new = Iterate(
            old.step + length * step,
            parts + length * in_parts,
            slacks + length * in_slacks,
            (1 - length) * old.infeasibility,
            stiffness,
            system,
            old.iterations + 1,
        )
        is_finite = xp.isfinite(new.step).all() & xp.isfinite(length)
        return select(is_finite, new, old._replace(iterations=new.iterations, failed=np.True_))

    def unfinished(state: Iterate) -> Array:
        slack = xp.where(exists, state.slacks, np.inf).min(0) / force
        error = xp.where(live, xp.minimum(state.parts.sum(0) / terms.length, slack), 0).max()
        is_open = (error > tol) | (state.infeasibility > tol)
        return is_open & ~state.failed & (state.iterations < xp.minimum(most, MAX_ITERATIONS))

    zeros = xp.zeros_like(gradient)
    first = Iterate(zeros, parts, slacks, 1 + zeros[0], 0 * force, xp.diag(1 + zeros))
    last = while_loop(unfinished, advance, first)
    inverse = inverse_of(last.system)

    def refine(_: Array, old: Iterate) -> Iterate:
        """Each iteration's solve leaves an error in the multipliers, which this removes."""
        multiplier = xp.where(live, terms.above - old.slacks[0], 0)
        step = -inverse(gradient + matvec(matrix, old.step) + jacobian.rmatvec(multiplier))
        slacks = old.slacks + exists * signs * (old.stiffness * jacobian.matvec(step))[None]
        return old._replace(step=old.step + step, slacks=slacks)

    last = repeat(_REFINEMENTS, refine, last)
    return last._replace(slacks=xp.maximum(last.slacks, 0))


_SIGNS = np.array([[-1], [1]], np.int8)  # how each side's slack moves with λ


def inverse_of(system: Array) -> Product:
    """Solves with a matrix, to whose diagonal is added enough to cover its roundoff."""
    scale = positive(system.diagonal()) ** -0.5
    solve = Dense(system).preconditioner(scale, float(np.finfo(system.dtype).eps))
    return lambda v: scale * solve(scale * v)


def _central_start(terms: Terms, exists: Array) -> tuple[Array, Array]:
    """p, n and the slacks, with each product equal to the row's weight. A bound starts inside."""
    r, size = terms.residual, abs(terms.residual)
    least = terms.weight / (terms.below + terms.above)
    small = least + 2 * least * least / (xp.hypot(r, 2 * least) + size)
    p = xp.where(exists[1], small + xp.maximum(r, 0), xp.maximum(r, terms.length))
    parts = xp.where(exists, xp.stack([p, small + xp.maximum(-r, 0)]), 0)
    return parts, xp.where(exists, terms.weight[None] / parts, 1)
