"""A linear head over a large vocabulary, whose logits are never stored whole."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_float, with_rank, working_dtype
from jaxobj._core.checks import POSITIVE, class_mask, common_shape, fits, whole_number
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._kernels.platform import is_static
from jaxobj._kernels.projection import project
from jaxobj._kernels.rows import Rows
from jaxobj._kernels.tokens import Tiling, map_tokens, tiling
from jaxobj.distributions.base import Distribution
from jaxobj.distributions.categorical import Categorical
from jaxobj.distributions.classes import Classes
from jaxobj.distributions.one_hot import OneHot
from jaxobj.distributions.registry import CROSS_ENTROPY, ENTROPY, JS, KL
from jaxobj.distributions.top_k import TopK


class LinearCategorical(Classes):
    """`Categorical(logits=hidden @ kernel + bias)`, computed a tile of tokens at a time.

    The batch shape is `hidden.shape[:-1]`, and each entry of the batch is called a token.

    A mean over the tokens, by `nll` or `streamed_mean`, takes three matrix products with its
    gradient. A result for each token, such as `log_prob`, takes four. bfloat16 products stay
    bfloat16 and accumulate in float32; float16 is computed in float32.

    Args:
        hidden: The features, of shape (..., features).
        kernel: The output matrix, of shape (features, classes).
        bias: Of shape (classes,).
        soft_cap: A number c, which maps each logit z to c·tanh(z/c).
        where: A mask that broadcasts to (..., classes), and is True for the possible classes.
        tile_size: The largest number of tokens in a tile. A small one saves memory and costs time.

    Examples:
        >>> q = LinearCategorical(hidden=[[1.0, 2.0]], kernel=[[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]])
        >>> print(f"{q.log_prob([1])[0]:.4f}")
        -0.4076
    """

    event_ndims = {"hidden": 1, "kernel": 2, "_wide_kernel": 2, "bias": 1, "where": 1}
    static_fields = ("tile_size",)

    def __init__(
        self,
        hidden: ArrayLike,
        kernel: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        soft_cap: ArrayLike | None = None,
        where: ArrayLike | None = None,
        tile_size: int | None = None,
    ) -> None:
        self.hidden, self.kernel = as_float(hidden, "hidden"), as_float(kernel, "kernel")
        self.bias = None if bias is None else as_float(bias, "bias")
        self.soft_cap = None if soft_cap is None else POSITIVE.parameter(soft_cap, "soft_cap")
        if self.kernel.ndim != 2 or self.hidden.shape[-1:] != self.kernel.shape[:1]:
            raise ValueError(
                f"hidden has shape {self.hidden.shape} and kernel {self.kernel.shape}, but they "
                "must be (..., features) and (features, classes). For a tied embedding pass "
                "its .T."
            )
        if self.bias is not None and self.bias.shape != (self.num_classes,):
            raise ValueError(
                f"bias has shape {self.bias.shape}. Give one for each class: ({self.num_classes},)."
            )
        if self.soft_cap is not None and self.soft_cap.ndim:
            raise ValueError(f"soft_cap has shape {self.soft_cap.shape}. Pass one number.")
        self.where = class_mask(where, (*self.hidden.shape[:-1], self.num_classes))
        self.tile_size = None if tile_size is None else whole_number(tile_size, "tile_size", 1)
        self._wide_kernel: Array | None = None

    @property
    def num_classes(self) -> int:
        return self.kernel.shape[-1]

    @property
    def log_normalizer(self) -> Array:
        """logsumexp of each token's logits over the possible classes. A z-loss squares it."""
        return _for_each_token(_read_property("log_normalizer"), self)

    @property
    def mode(self) -> Array:
        return _for_each_token(_read_property("mode"), self)

    @property
    def mean(self) -> Array:
        return _for_each_token(_read_property("mean"), self)

    @property
    def variance(self) -> Array:
        return _for_each_token(_read_property("variance"), self)

    def log_density(self, x: Array) -> Array:
        return -_for_each_token(CROSS_ENTROPY, OneHot(x, self.num_classes), self)

    def _rows(self, dtype: np.dtype) -> Rows:
        return self._prepared()._dense().aligned()._rows(dtype)

    def _quantile(self, level: Array) -> Array:
        return _for_each_token(Categorical._quantile, self, level=level)

    def _tokens_to_a_tile(self) -> int:
        """The tile size.

        Each tile reads and writes the kernel's gradient, so it should have about as many logits as
        the kernel has entries. It also needs enough rows for an efficient matrix product.
        """
        features, classes = self.kernel.shape[-2:]
        return self.tile_size or max(min(max(2 * features, 128), 1024), 2**20 // classes)

    def _prepared(self) -> Self:
        """The same head, after the casts that every tile would repeat."""
        dtype = working_dtype(self)
        narrow = dtype == jnp.float32 and self.hidden.dtype == self.kernel.dtype == jnp.bfloat16
        wide = {name: x.astype(dtype) for name, x in self._parameters().items() if name != "where"}
        if narrow:
            kernel = jax.lax.stop_gradient(self.kernel)
            wide |= {"hidden": self.hidden, "kernel": kernel, "_wide_kernel": wide["kernel"]}
        return self._replace(wide)

    def _dense(self) -> Categorical:
        """The stored logits of a head that is aligned and prepared."""
        kernels = jax.tree.map(lambda x: x.reshape(x.shape[-2:]), (self.kernel, self._wide_kernel))
        logits = project(self.hidden, *kernels)
        if self.bias is not None:
            logits += self.bias
        if self.soft_cap is not None:
            cap = POSITIVE.or_nan(self.soft_cap)[..., None]
            logits = cap * jnp.tanh(logits / cap)
        if self.where is not None:
            logits = jnp.broadcast_to(logits, jnp.broadcast_shapes(logits.shape, self.where.shape))
        return Categorical(logits=logits, where=self.where)


def heads(arguments: Any) -> list[LinearCategorical]:
    """The `LinearCategorical`s in a tree."""
    return [x for x in jax.tree.leaves(arguments, is_leaf=_is_head) if _is_head(x)]


def token_shape(arguments: Any) -> Shape:
    """The shape of the tokens of the heads in a tree."""
    return common_shape({f"head {i}": x.batch_shape for i, x in enumerate(heads(arguments), 1)})


@jax.jit(static_argnums=0)
def _for_each_token(
    function: Callable[..., Any], *operands: Distribution, **settings: Array
) -> Any:
    """Calls the function with each head as one tile's `Categorical` after another."""
    batch: Any = jnp.broadcast_shapes(
        *(x.batch_shape for x in operands), *map(jnp.shape, settings.values())
    )
    arguments = [x.aligned(rank=len(batch)) for x in operands], with_rank(settings, len(batch))
    if any(map(_stacked, heads(operands))):
        each = jax.tree.map(lambda x: jnp.broadcast_to(x, batch[:1] + x.shape[1:]), arguments)
        return jax.vmap(functools.partial(_for_each_token, function))(*each[0], **each[1])

    def call(operands: list[Distribution], settings: dict[str, Array]) -> Array:
        return function(*operands, **settings)

    if is_static(batch) and all(
        math.prod(x.batch_shape) <= x._tokens_to_a_tile() for x in heads(operands)
    ):
        return densely(call, *arguments)
    return map_tokens(tiled(call, arguments, batch))


def densely(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function with each head's logits stored."""
    return function(*map_heads(lambda x: x.aligned()._prepared()._dense(), arguments))


def tiled(function: Callable[..., Any], arguments: tuple[Any, ...], batch: Shape) -> Tiling:
    """The call in which the function gets each head as a tile's `Categorical`."""
    return tiled_heads(
        lambda *tile: function(*map_heads(LinearCategorical._dense, tile)), arguments, batch
    )


def tiled_heads(function: Callable[..., Any], arguments: tuple[Any, ...], batch: Shape) -> Tiling:
    """The call in which the function gets each argument cut to a tile."""

    def align(path: Any, x: Any) -> Any:
        is_distribution = isinstance(x, Distribution)
        if is_distribution:
            x = x.aligned(rank=max(len(batch), len(x.batch_shape)))
        shape = x.batch_shape if is_distribution else getattr(x, "shape", ())
        if shape and not (len(shape) >= len(batch) and fits(shape[: len(batch)], batch)):
            raise ValueError(
                f"arguments{jax.tree_util.keystr(path)} has shape {shape}, but the tokens have "
                f"shape {batch}. Put the tokens on its leading axes, with size 1 along one where "
                "it repeats, as x[:, None] does. If all tokens share it, close over it. "
                "A random key must come from jax.random.key."
            )
        return x

    aligned = jax.tree.map_with_path(
        align, arguments, is_leaf=lambda x: isinstance(x, Distribution)
    )
    if any(map(_stacked, heads(aligned))):
        raise ValueError("This is a batch of heads, each with its own kernel. Use jax.vmap.")
    most = min(x._tokens_to_a_tile() for x in heads(aligned))
    return tiling(function, map_heads(LinearCategorical._prepared, aligned), batch, most)


def _is_head(x: Any) -> bool:
    return isinstance(x, LinearCategorical)


def map_heads(function: Callable[[LinearCategorical], Any], tree: Any) -> Any:
    """Applies a function to the heads in a tree."""
    return jax.tree.map(lambda x: function(x) if _is_head(x) else x, tree, is_leaf=_is_head)


def _stacked(head: LinearCategorical) -> bool:
    """Whether this is several heads, as `vmap` returns them."""
    return math.prod(head.kernel.shape[:-2]) != 1


# The same function object for each name, so that `jit` finds it in its cache.
_read_property = functools.cache(operator.attrgetter)

ENTROPY.register(LinearCategorical)(functools.partial(_for_each_token, ENTROPY))
for _quantity in (CROSS_ENTROPY, KL, JS):
    _quantity.register(LinearCategorical, Classes)(functools.partial(_for_each_token, _quantity))
    for _target in (Classes, OneHot, TopK):
        _quantity.register(_target, LinearCategorical)(
            functools.partial(_for_each_token, _quantity)
        )
