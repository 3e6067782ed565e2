"""Evaluates a function at a sparse vector, on the columns of the data that the vector uses."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

Result = TypeVar("Result")


def on_columns(function: Callable[[Array], Result], x: Array, chosen: Array) -> Result:
    """`function(x)`, for an `x` that is 0 outside the `chosen` entries.

    Each product of a matrix with a stretch of `x`, as in `features @ w`, is replaced by one with
    the chosen columns alone. The rest of the program stays as it is.
    """
    closed, shapes = jax.make_jaxpr(lambda x, _: function(x), return_shape=True)(x, chosen)
    whole, indices = closed.jaxpr.invars
    offsets, steps = {whole: 0}, []
    for step in closed.jaxpr.eqns:
        found = [None if isinstance(v, Literal) else offsets.get(v) for v in step.invars]
        if found and found[0] is not None:
            offsets |= _stretches(step, found[0])
        if step.primitive.name == "dot_general" and found.count(None) == 1:
            step = _on_chosen(step, found, indices)
        steps.append(step)
    rewritten = ClosedJaxpr(closed.jaxpr.replace(eqns=steps), closed.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(rewritten)(x, chosen))


def _stretches(step: Any, offset: int) -> dict[Any, int]:
    """The outputs that are consecutive entries of the vector too, and where each starts."""
    name, outputs = step.primitive.name, step.outvars
    if name not in ("split", "reshape", "convert_element_type") or outputs[0].aval.ndim != 1:
        return {}
    starts = itertools.accumulate((v.aval.size for v in outputs), initial=offset)
    return dict(zip(outputs, starts, strict=False))


def _on_chosen(step: Any, offsets: list[int | None], indices: Any) -> Any:
    (axes, batch), place = step.params["dimension_numbers"], 1 - offsets.index(None)
    if len(axes[place]) != 1 or any(batch):
        return step
    names = ("dimension_numbers", "precision", "preferred_element_type")
    dot = functools.partial(lax.dot_general, **{name: step.params[name] for name in names})

    @jax.jit
    def product(chosen: Array, *operands: Array) -> Array:
        local = chosen - (offsets[place] or 0)
        inside = (local >= 0) & (local < len(operands[place]))
        cut = [
            jnp.take(a, local, axis, mode="clip") for a, (axis,) in zip(operands, axes, strict=True)
        ]
        cut[place] = jnp.where(inside, cut[place], 0)
        return dot(*cut)

    inputs = [indices, *step.invars]
    shapes = (jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in inputs)
    (call,) = jax.make_jaxpr(product)(*shapes).jaxpr.eqns
    return call.replace(invars=inputs, outvars=step.outvars)
