"""The mean of any function of a head's tokens, in one pass over the vocabulary."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import as_exact, as_float, working_dtype
from jaxobj._core.checks import fits, is_concrete
from jaxobj._core.compilation import compiled
from jaxobj._core.data import as_data
from jaxobj._core.pseudo_random import irregular
from jaxobj._core.reduction import as_count, as_weights, per_count, total_weight, weighted_mean
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._kernels.streaming import as_aux, couples_tokens, sum_tokens
from jaxobj.distributions.categorical import Categorical
from jaxobj.distributions.linear_categorical import (
    LinearCategorical,
    densely,
    heads,
    map_heads,
    tiled,
    tiled_heads,
    token_shape,
)


def streamed_mean(
    function: Callable[..., Any],
    *arguments: Any,
    sample_weight: ArrayLike | None = None,
    count: ArrayLike | None = None,
    has_aux: bool = False,
) -> Any:
    """`weighted_mean(function(*arguments))`, computed a tile of tokens at a time.

    The value and its gradient take three matrix products for any function and any weights, two if
    the kernel is frozen, and one more for a frozen teacher. Tokens of zero weight are never read.

    The function is checked on a few tokens. If a token's result depends on the others, as with
    `a - a.mean()`, or on its place in the tile, the call raises; under `jit` the mean is NaN.

    Args:
        function: Gets each `LinearCategorical` as a tile's `Categorical`, and the other arguments
            cut to that tile, with its tokens on one axis. It returns one value for each token, and
            treats the tokens independently. It may close over values being differentiated.
        *arguments: `LinearCategorical`s, whose batch is the tokens; other distributions, arrays
            and trees of them, with the tokens on their leading axes; and scalars. A key from
            `jax.random.key` is split, so that each tile gets its own.
        sample_weight: A weight for each token, as for `weighted_mean`.
        count: The divisor; by default the total weight.
        has_aux: Whether `function` also returns a tree of arrays with an entry for each token.
            They are returned for all tokens, without a gradient, and are 0 at a zero weight.

    Returns:
        A scalar, or with `has_aux` the pair `(scalar, aux)`.

    Examples:
        >>> from jaxobj import LinearCategorical
        >>> head = LinearCategorical([[1.0, 2.0], [1.0, 0.0]], [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]])
        >>> def scores(q, labels):
        ...     return -q.log_prob(labels), q.mode == labels
        >>> loss, correct = streamed_mean(scores, head, [1, 2], has_aux=True)
        >>> print(f"{loss:.4f}", correct)
        0.9795 [ True False]
    """
    arguments, weights = as_data(arguments, sample_weight)
    if not heads(arguments):  # There is nothing to stream.
        return _whole(*_scoring(function, has_aux)(*arguments), weights, count, has_aux)
    weights = as_weights(weights, token_shape(arguments))
    run = compiled(functools.partial(_checked_mean, function, has_aux=has_aux))
    result, coupled = run(arguments, weights, as_count(count))
    if is_concrete(coupled) and coupled:
        raise ValueError(
            "The function must treat its tokens independently, but a token's result depends on "
            "the other tokens of its tile, or on its place there. Compute whatever needs all the "
            "tokens, such as a - a.mean(), before the call. Pass every array that has an entry "
            "for each token among the arguments, and a random key too."
        )
    return result


def streamed_nll(
    q: LinearCategorical, x: ArrayLike, sample_weight: ArrayLike | None, count: ArrayLike | None
) -> Array:
    """`nll` of a head."""
    labels, weights = as_exact(x, "x"), sample_weight
    q.check_observation(labels.shape)
    if q.kernel.ndim > 2 or not fits(labels.shape, q.batch_shape):  # Labels share a token.
        return weighted_mean(-q.log_prob(labels), sample_weight=weights, count=count)
    return _nll(q, labels, as_weights(weights, q.batch_shape), as_count(count))


@jax.jit
def _nll(q: LinearCategorical, labels: Array, weights: Array | None, count: Array | None) -> Array:
    arguments = q, jnp.broadcast_to(labels, q.batch_shape)
    return _mean(lambda q, labels: -q.log_prob(labels), arguments, weights, count)


def _checked_mean(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    weights: Array | None,
    count: Array | None,
    has_aux: bool,
) -> tuple[Any, Array | bool]:
    """`_mean` of a user's function, and whether a token's result depends on other tokens."""
    batch = token_shape(arguments)
    if 0 in batch:
        return _mean(function, arguments, weights, count, has_aux), False
    random, numbers = any(map(_is_key, jax.tree.leaves(arguments))), jnp.arange(math.prod(batch))

    def with_keys(number: Array, tile: tuple[Any, ...]) -> Any:
        return function(*_folded(tile, number[0]))

    def probe(number: Array, tile: tuple[Any, ...]) -> Any:
        labels = [x for x in jax.tree.leaves(tile) if _is_labels(x, number.shape)]
        patterns = (number + 31 * step for step in itertools.count(1))  # Heads must differ.
        tile = map_heads(lambda q: _probe(q, next(patterns), labels), tile)
        return _scoring(function, has_aux)(*tile)

    numbered = numbers.reshape(batch), arguments
    try:
        result = _mean(
            *((with_keys, numbered) if random else (function, arguments)), weights, count, has_aux
        )
    except (TypeError, ValueError) as error:
        error.add_note(
            "streamed_mean calls the function on a tile of tokens. An array that has an entry for "
            "each token must be among the arguments, and not closed over."
        )
        raise
    coupled = couples_tokens(tiled_heads(probe, numbered, batch), weights, random)
    mean, *aux = result if has_aux else (result,)
    mean *= jnp.where(coupled, jnp.nan, 1).astype(mean.dtype)
    return (mean, *aux) if has_aux else mean, coupled


def _probe(head: LinearCategorical, number: Array, labels: list[Array]) -> Categorical:
    """Synthetic logits for the check, which need no matrix product and are never all zero.

    The labels get high probability, as under a trained model. Otherwise a probability ratio would
    be lost in the rounding of the other terms.
    """
    dtype, size = working_dtype(head), head.num_classes
    logits = (9 + number[:, None] % 97).astype(dtype) * irregular((1, size), dtype)
    logits = 3 * (logits - jnp.floor(logits))
    for x in labels:
        logits = jnp.where(x[:, None] == jnp.arange(size)[None], logits + math.log(size), logits)
    return Categorical(logits=logits, where=head.where)


def _is_labels(x: Any, shape: Shape) -> bool:
    return isinstance(x, Array) and x.shape == shape and jnp.issubdtype(x.dtype, jnp.integer)


def _is_key(x: Any) -> bool:
    return isinstance(x, Array) and not x.ndim and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _folded(tree: Any, number: Array) -> Any:
    return jax.tree.map(lambda x: jax.random.fold_in(x, number) if _is_key(x) else x, tree)


def _mean(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    weights: Array | None,
    count: Array | None,
    has_aux: bool = False,
) -> Any:
    """`streamed_mean`, of arguments that are converted already."""
    batch, dtype = token_shape(arguments), working_dtype(heads(arguments))
    checked = _scoring(function, has_aux)
    if 0 in batch:
        values, aux = densely(checked, *arguments)
        return _whole(values, aux, weights, count, has_aux)

    def of_tile(own: list[Array], common: list[Array]) -> tuple[Array, Any]:
        values, aux = call.function(own, common)
        tokens = own[0].shape[:1]
        _require_tokens("values", values.shape, tokens)
        for x in jax.tree.leaves(aux):
            _require_tokens("an aux", x.shape[:1], tokens)
        return values, aux

    call = tiled(checked, arguments, batch)
    factor = per_count(jnp.ones((), dtype), total_weight(jnp.zeros(batch, dtype), weights), count)
    mean, aux = sum_tokens(call._replace(function=of_tile), weights, factor)
    return (mean, aux) if has_aux else mean


def _scoring(function: Callable[..., Any], has_aux: bool) -> Callable[..., tuple[Array, Any]]:
    """The user's function, with its result checked and made a pair."""

    def checked(*arguments: Any) -> tuple[Array, Any]:
        output = function(*arguments)
        if isinstance(output, tuple) != has_aux or (has_aux and len(output) != 2):
            raise TypeError(
                "The function must return the tokens' values alone, or with has_aux=True the "
                "pair (values, aux)."
            )
        values, aux = output if has_aux else (output, None)
        return as_float(values, "the function's result"), jax.tree.map(jnp.asarray, aux)

    return checked


def _whole(
    values: Array, aux: Any, weights: Array | None, count: ArrayLike | None, has_aux: bool
) -> Any:
    mean = weighted_mean(values, sample_weight=weights, count=count)
    return (mean, as_aux(aux, as_weights(weights, values.shape))) if has_aux else mean


def _require_tokens(name: str, shape: Shape, tokens: Shape) -> None:
    if shape != tokens:
        raise ValueError(
            f"For a tile of {tokens[0]} tokens the function returned {name} of shape {shape}. "
            "Return an entry for each token: sum over the classes, and leave the mean over the "
            "tokens to streamed_mean."
        )
