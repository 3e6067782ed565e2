"""A fixed number of optax steps, compiled as one loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxobj._core.checks import whole_number
from jaxobj._core.compilation import compiled
from jaxobj._core.data import as_data
from jaxobj._core.progress import Progress
from jaxobj._core.reduction import total_weight
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj.fit.updates import has_state, kinked_update
from jaxobj.fit.weight_decay import PriorState, require_optimizer
from jaxobj.objectives.functions import as_objective
from jaxobj.objectives.likelihood import LikelihoodObjective
from jaxobj.objectives.minibatch import MinibatchObjective
from jaxobj.objectives.objective import Objective, prepared, trainable_kinks

State = tuple[PyTree, optax.OptState]
Step = Callable[[State, Any], tuple[State, Array]]


class Training(NamedTuple):
    """What `train` returns."""

    params: PyTree
    """The parameters after the last step."""
    opt_state: optax.OptState
    """The optimiser's state."""
    values: Array
    """The objective on each step's batch, before that step."""


def train(
    objective: Callable[..., Any],
    params: PyTree,
    *data: Any,
    optimizer: optax.GradientTransformation,
    steps: int,
    sample_weight: ArrayLike | None = None,
    batch_size: int | None = None,
    shuffle_key: Array | None = None,
    progress: bool = False,
) -> Training:
    """Takes a fixed number of optax steps on a deterministic scalar function.

    An MLE or MAP objective is stepped on per observation, as by `minibatch`, so a learning rate
    suits any amount of data. Without `sample_weight` an observation is a row. Models with
    dropout or state belong in a loop of your own.

    Args:
        objective: `objective(params, *data)`.
        params: The starting point. Its floating-point leaves are trained.
        *data: Arrays, pandas objects or trees of them, with rows on the first axis.
        optimizer: Any optax optimiser.
        steps: The number of steps.
        sample_weight: A weight for each observation.
        batch_size: Rows to a step; by default all. The rows are shuffled anew each epoch, and a
            batch that an epoch cannot fill is completed from the next.
        shuffle_key: The key for shuffling; by default `jax.random.key(0)`.
        progress: Whether to show a progress bar.

    Examples:
        >>> result = train(lambda w: (w - 3.0) ** 2, 0.0, optimizer=optax.sgd(0.1), steps=100)
        >>> print(f"{result.params:.3f}")
        3.000
    """
    require_optimizer(optimizer)
    steps = whole_number(steps, "steps", 0)
    batch_size = None if batch_size is None else whole_number(batch_size, "batch_size", 1)
    if isinstance(shuffle_key, int):
        raise TypeError(f"shuffle_key is a seed, not a key. Pass jax.random.key({shuffle_key}).")
    data, weights = as_data(data, sample_weight)
    (trained, state), values = _train(
        as_objective(objective, "objective"),
        params,
        data,
        weights,
        optimizer,
        steps,
        batch_size,
        shuffle_key,
        progress,
    )
    if progress:
        jax.effects_barrier()
    return Training(merged(trained, params), state, values)


def stepper(
    objective: Objective,
    params: PyTree,
    data: tuple[Any, ...],
    weights: Array | None,
    optimizer: optax.GradientTransformation,
    share: float = 1.0,
) -> tuple[State, Step]:
    """The first state, and a step on `(data, weights)` that hold this `share` of the rows."""
    start = trainable(params)
    state = optimizer.init(start)
    _refuse_second_prior(objective, state)
    kwargs = {}
    if isinstance(objective, LikelihoodObjective):
        log_probs = shape_of_log_probs(objective, params, data)
        num_data = total_weight(jnp.zeros(log_probs.shape[:1], log_probs.dtype), weights)
        kwargs = {"count": share * num_data}
        if weights is None:
            objective = LikelihoodObjective(_by_row(objective), objective.prior, has_aux=False)
        objective = MinibatchObjective(objective, jnp.where(num_data == 0, 1, num_data))
    elif isinstance(objective, MinibatchObjective) and weights is not None:
        kwargs = {"count": share * total_weight(jnp.zeros(()), weights)}
    kinks = trainable_kinks(objective, params)

    def step(state: State, batch: Any) -> tuple[State, Array]:
        rows, weights = batch

        def value_fn(x: PyTree, smooth: bool = False) -> Array:
            whole = merged(x, params)
            return objective.evaluate(whole, rows, weights, kwargs, smooth=smooth)[0]

        x, opt_state = state
        value, grads = jax.value_and_grad(value_fn)(x, smooth=any(kinks))
        value = value_fn(x) if any(kinks) else value
        updates, opt_state = kinked_update(
            optimizer, grads, opt_state, x, kinks, value=value, grad=grads, value_fn=value_fn
        )
        return (optax.apply_updates(x, updates), opt_state), value

    return (start, state), step


def shape_of_log_probs(
    objective: LikelihoodObjective, params: PyTree, data: tuple[Any, ...]
) -> jax.ShapeDtypeStruct:
    """The shape and dtype of what the log-likelihood returns, without computing it."""
    return jax.eval_shape(lambda: objective.log_probs(params, data, {})[0])


@compiled
def _train(
    objective: Objective,
    params: PyTree,
    data: tuple[Any, ...],
    weights: Array | None,
    optimizer: optax.GradientTransformation,
    steps: int,
    batch_size: int | None,
    key: Array | None,
    progress: bool,
) -> tuple[State, Array]:
    data = prepared(objective, params, data, weights)
    rows = 1 if batch_size is None else _count_rows((data, weights))
    size = min(batch_size or rows, rows)
    state, step = stepper(objective, params, data, weights, optimizer, size / max(rows, 1))
    bar = Progress(progress and steps > 0, "objective", steps)

    def advance(state: State, index: Array, chosen: Array | None = None) -> tuple[State, Array]:
        batch = data, weights
        if chosen is not None:
            batch = jax.tree.map(lambda x: _take_rows(x, chosen) if jnp.ndim(x) else x, batch)
        state, value = step(state, batch)
        bar.report(index, value)
        return state, value

    if size == rows or steps == 0:
        state, values = lax.scan(advance, state, jnp.arange(steps))
    else:
        key = jax.random.key(0) if key is None else key
        state, values = _shuffled(advance, state, steps, rows, size, key)
    bar.close(jnp.asarray(steps), values[-1:].sum())
    return state, values


def _shuffled(
    advance: Callable[..., tuple[State, Array]],
    state: State,
    steps: int,
    rows: int,
    size: int,
    key: Array,
) -> tuple[State, Array]:
    """Takes consecutive batches from one random order of the rows after another.

    The loops are nested, and of fixed length, so that reverse mode works and a shuffle is never
    inside a `cond`, which `vmap` would run at every step.
    """
    slots = jnp.arange(min(-(-rows // size), steps))

    def order(epoch: Array | int) -> Array:
        return jax.random.permutation(jax.random.fold_in(key, epoch), rows)

    def one_epoch(carry: Any, epoch: Array) -> tuple[Any, Any]:
        state, done, first, current = carry
        following = order(epoch + 1)
        queue = jnp.concatenate([current, following[:size]])
        starts = first + slots * size
        taken = (starts < rows) & (done + slots < steps)

        def one_batch(state: State, slot: Array) -> tuple[State, Array]:
            def take() -> tuple[State, Array]:
                chosen = lax.dynamic_slice_in_dim(queue, starts[slot], size)
                return advance(state, done + slot, chosen)

            blank = jnp.zeros((), jax.eval_shape(take)[1].dtype)
            return lax.cond(taken[slot], take, lambda: (state, blank))

        state, values = lax.scan(one_batch, state, slots)
        count = taken.sum()
        return (state, done + count, first + count * size - rows, following), (values, taken)

    epochs = jnp.arange(-(-steps * size // rows))
    (state, *_), (values, taken) = lax.scan(one_epoch, (state, 0, 0, order(0)), epochs)
    return state, values.ravel()[jnp.flatnonzero(taken, size=steps)]


def _take_rows(x: Array, chosen: Array) -> Array:
    """x[chosen]. On an explicit mesh the rows stay sharded, if the shards divide them."""
    layout = jax.typeof(x).sharding
    if not any(layout.spec):
        return x[chosen]
    if len(chosen) % (len(x) // layout.shard_shape(x.shape)[0]):
        layout = layout.update(spec=jax.sharding.PartitionSpec(None, *tuple(layout.spec)[1:]))
    return x.at[chosen].get(out_sharding=layout)


def _by_row(objective: LikelihoodObjective) -> Callable[..., Array]:
    def loglik(params: PyTree, *data: Any) -> Array:
        log_probs = objective.log_probs(params, data, {})[0]
        return log_probs.sum(tuple(range(1, log_probs.ndim)))

    return loglik


def _count_rows(data: Any) -> int:
    sizes = [len(x) for x in jax.tree.leaves(data) if jnp.ndim(x)]
    if len(set(sizes)) != 1:
        raise ValueError(
            f"batch_size needs data whose arrays all have one number of rows, but they have "
            f"{sizes}. Pass the rows as data, and close over any other array."
        )
    return sizes[0]


def _refuse_second_prior(objective: Objective, state: optax.OptState) -> None:
    inner = objective.objective if isinstance(objective, MinibatchObjective) else objective
    if getattr(inner, "prior", None) is not None and has_state(state, PriorState):
        raise ValueError(
            "The objective and the optimiser both hold a prior, so it would be applied twice. Use "
            "map_objective with a plain optimiser, or mle_objective with with_prior."
        )
