"""A fixed number of optax steps, compiled as one loop."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxobj._core.checks import as_key, is_concrete, whole_number
from jaxobj._core.compilation import compiled
from jaxobj._core.data import Dataset, as_data, explaining_frames
from jaxobj._core.display import brief
from jaxobj._core.progress import Progress
from jaxobj._core.trees import merged
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj.fit.batches import Shuffle, count_rows, scan_batches
from jaxobj.fit.resuming import check_step_count, require_state, steps_taken
from jaxobj.fit.solution import params_of
from jaxobj.fit.steps import Record, State, stepper
from jaxobj.fit.weight_decay import require_optimizer
from jaxobj.objectives.functions import as_objective
from jaxobj.objectives.objective import Objective, Terms, prepared, reads_padding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Training:
    """What `train` returns."""

    params: PyTree
    """The parameters after the last step."""
    opt_state: optax.OptState
    """The optimiser's state, from which `train` resumes."""
    values: Array
    """The objective on each step's batch, before that step."""
    terms: Terms
    """The parts of each value. `terms.data` is the learning curve."""
    aux: Any
    """Each step's auxiliary output, stacked; `None` without `has_aux`."""

    def __repr__(self) -> str:
        curve = self.terms.data
        ends = brief(curve)
        if is_concrete(curve) and np.ndim(curve) == 1 and len(curve):
            ends = f"{brief(curve[0])} -> {brief(curve[-1])} in {len(curve):,} steps"
        return f"Training(params={brief(self.params)}, data term: {ends})"


def train(
    objective: Callable[..., Any],
    params: PyTree,
    *data: Any,
    optimizer: optax.GradientTransformation,
    steps: int,
    sample_weight: ArrayLike | None = None,
    batch_size: int | None = None,
    shuffle_key: Array | None = None,
    key: Array | None = None,
    opt_state: optax.OptState | None = None,
    first_step: int | None = None,
    has_aux: bool = False,
    progress: bool = False,
) -> Training:
    """Takes a fixed number of optax steps on a scalar function.

    An MLE or MAP objective is divided by the number of observations, as by `minibatch`, so one
    learning rate suits any amount of data. Without `sample_weight` an observation is a row. A model
    with state, such as batch statistics, needs a loop of your own.

    An objective that is not finite makes the parameters NaN. If the data are the cause, as with a
    label outside the support, a call outside `jit` raises instead.

    Args:
        objective: `objective(params, *data)`.
        params: The starting point. Its floating-point leaves are trained and returned in float32
            or wider. The Python floats of an Equinox module, such as a dropout rate, stay fixed.
        *data: Arrays, columns, frames or trees of them, with rows on the first axis.
        optimizer: An optax optimiser. Line searches, SAM and Sophia get the extra arguments that
            they need. `optax.lookahead`, which has two sets of parameters, raises an error.
        steps: The number of steps.
        sample_weight: A weight for each observation.
        batch_size: The rows in each step; by default all. The rows are shuffled in each epoch, and
            an epoch's last batch is filled up from the next epoch.
        shuffle_key: The key for shuffling; by default `jax.random.key(0)`.
        key: If given, the objective gets a fresh `key=` at each step, as for dropout.
        opt_state: The state to resume from. With the same keys, two runs equal one long run.
        first_step: The number of steps already taken, which determines the next batches and keys.
            By default it is the count in `opt_state`. Pass it for an optimiser that does not count
            every step, such as SGD or `optax.MultiSteps`.
        has_aux: Whether the function returns `(value, aux)`. Not needed for a jaxobj objective.
        progress: Whether to show a progress bar, with the data term.

    Returns:
        A `Training`, with the last parameters, the optimiser's state, and the objective's `values`
        of shape (steps,).

    Examples:
        >>> result = train(lambda w: (w - 3.0) ** 2, 0.0, optimizer=optax.sgd(0.1), steps=100)
        >>> print(f"{result.params:.3f}")
        3.000
    """
    require_optimizer(optimizer)
    objective = as_objective(objective, "objective", has_aux)
    params = params_of(params)
    steps = whole_number(steps, "steps", 0)
    key = None if key is None else as_key(key, "key")
    order = jax.random.key(0) if shuffle_key is None else as_key(shuffle_key, "shuffle_key")
    given, (data, weights) = data, as_data(data, sample_weight)
    size = None
    if batch_size is not None:
        size = whole_number(batch_size, "batch_size", 1)
        if weights is not None and weights.shape[:1] == (1,):
            weights = jnp.broadcast_to(weights, (count_rows(data), *weights.shape[1:]))
        size = size if size < count_rows((data, weights)) else None

    first = 0 if first_step is None else whole_number(first_step, "first_step", 0)
    counted = first_step is None and opt_state is not None and (size is not None or key is not None)
    if counted:
        first = steps_taken(opt_state)
    shuffle = None
    if size is not None:
        shuffle = Shuffle(order, *map(jnp.asarray, divmod(first * size, count_rows(data))))
    run = objective, params, (data, weights), optimizer, opt_state, jnp.asarray(first), key, shuffle
    with explaining_frames(given):
        (trained, state), (terms, aux), values, misread = _train(
            *run, steps=steps, size=size, shown=progress
        )
    if progress:
        jax.effects_barrier()
    if is_concrete(misread) and misread:
        raise ValueError(
            "The trained model reads entries in rows of zero sample_weight, which it did not read "
            "at the start and which were replaced as padding. Give those rows ordinary values."
        )
    if is_concrete(values) and not np.isfinite(values).all():
        _check_start(objective, params, data, weights, _keywords(key, 0))
    if counted:
        trained = check_step_count(trained, steps_taken(state) - first, steps)
    return Training(merged(trained, params), state, values, terms, aux)


@compiled
def _train(
    objective: Objective,
    params: PyTree,
    dataset: Dataset,
    optimizer: optax.GradientTransformation,
    opt_state: optax.OptState | None,
    first: Array,
    key: Array | None,
    shuffle: Shuffle | None,
    *,
    steps: int,
    size: int | None,
    shown: bool,
) -> tuple[State, Record, Array, Array]:
    keywords = _keywords(key, 0)
    given, weights = dataset
    dataset = prepared(objective, params, given, weights, size, **keywords), weights
    share = 1.0 if size is None else size / count_rows(dataset)
    state, step = stepper(objective, params, dataset, keywords, optimizer, share)
    if opt_state is not None:
        require_state(opt_state, state[1])
        state = state[0], opt_state
    bar = Progress(shown and steps > 0, "data", steps)

    def advance(state: State, index: Array, batch: Dataset = dataset) -> tuple[State, Record]:
        state, record = step(state, batch, _keywords(key, first + index))
        bar.report(index, record[0].data)
        return state, record

    if shuffle is None or size is None or steps == 0:
        state, record = lax.scan(advance, state, jnp.arange(steps))
    else:
        state, record = scan_batches(advance, state, dataset, shuffle, steps, size)
    bar.close(jnp.asarray(steps), record[0].data[-1:].sum())
    misread = reads_padding(objective, merged(state[0], params), given, *dataset, size, **keywords)
    trained = jax.tree.map(lambda x: x * jnp.where(misread, jnp.nan, 1).astype(x.dtype), state[0])
    return (trained, state[1]), record, record[0].total, misread


def _keywords(key: Array | None, step: Array | int) -> dict[str, Any]:
    return {} if key is None else {"key": jax.random.fold_in(key, step)}


def _check_start(
    objective: Objective,
    params: PyTree,
    data: tuple[Any, ...],
    weights: Array | None,
    keywords: dict[str, Any],
) -> None:
    """Raises if the objective is not finite at the start. Otherwise training has diverged."""
    advice = (
        "Check that the labels lie in the model's support (a Bernoulli's are 0 and 1) and that no "
        "input is NaN, or give such rows a sample_weight of 0."
    )
    data = prepared(objective, params, data, weights, **keywords)
    if objective.likelihood is None:
        value = objective.evaluate(params, data, weights, keywords, smooth=False)[0]
        if not jnp.isfinite(value):
            raise ValueError(f"The objective is {value} at the starting parameters. {advice}")
        return
    log_probs = np.asarray(objective.likelihood.log_probs(params, data, keywords)[0])
    bad = np.argwhere(~np.isfinite(log_probs) & (weights is None or np.asarray(weights) != 0))
    if len(bad):
        raise ValueError(
            f"Row {bad[0][0]} has log-probability {log_probs[*bad[0]]} at the starting parameters, "
            f"as one of {len(bad)} observations that are not finite. {advice}"
        )
