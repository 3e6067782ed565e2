"""An invalid number stays NaN in large arrays.

From 4,096 entries on, the CPU kernels of some JAX versions drop a NaN from a maximum or a minimum.
"""

import jax
import numpy as np
import pytest

from jaxobj import Categorical, Mixture, Normal, OneHot, TopK, js_divergence
from tests.families import FAMILIES, families, measures, quick_jit

SIZE = 5001


@pytest.mark.slow
@families()
def test_one_invalid_distribution_among_many_makes_every_total_nan(family):
    @quick_jit
    def totals(columns, valid, x):
        p, q = family(*columns), family(*valid)
        found = measures(family, p, q, x) | {"draws": p.sample(jax.random.key(0))}
        reverse = measures(family, q, p, x)
        found |= {f"reverse {name}": reverse[name] for name in {"kl", "cross_entropy"} & {*reverse}}
        found |= {
            name: getattr(p, name) for name in ("mean", "variance", "mode") if hasattr(p, name)
        }
        return {name: value.sum() for name, value in found.items() if value.dtype.kind == "f"}

    *valid, x = (np.repeat(column[:1], SIZE, 0) for column in family.batch())
    for name, value in family.invalid.items():
        columns = [column.copy() for column in valid]
        columns[list(family.p).index(name)][SIZE // 2] = value
        assert not {key for key, total in totals(columns, valid, x).items() if not np.isnan(total)}


@pytest.mark.parametrize("form", ["logits", "probs"])
def test_one_nan_makes_a_wide_row_nan_and_leaves_it_no_mode_or_draw(form):
    @quick_jit
    def results(values, valid):
        p, q = Categorical(**{form: values}), Categorical(logits=valid)
        labels, row = np.zeros(4, np.int32), FAMILIES["Categorical(logits)"]
        found = [
            *measures(row, p, q, labels).values(),
            *(measures(row, q, p, labels)[name] for name in ("cross_entropy", "kl")),
            measures(row, OneHot(labels, SIZE, smoothing=0.1), p, labels)["cross_entropy"],
            measures(row, TopK(labels[:, None], SIZE, logits=valid[:, :1]), p, labels)["kl"],
            js_divergence(p, q),
            p.log_normalizer,
            p.probs[:, 1],
            Mixture(Normal(valid, 1.0), **{form: values}).log_prob(0.0),
            Mixture(Normal(values, 1.0), **{form: valid}).log_prob(0.0),
        ]
        return found, (p.mode, p.sample(jax.random.key(0)), *p.sample(jax.random.key(0), (2,)))

    valid = np.float32(np.random.default_rng(0).uniform(1, 2, (4, SIZE)))
    values = valid.copy()
    values[[0, 1, 2], [0, SIZE // 2, SIZE - 1]] = np.nan
    found, classes = results(values, valid)
    np.testing.assert_array_equal(np.isnan(found), [[True, True, True, False]] * len(found))
    np.testing.assert_array_equal(np.equal(classes, -1), [[True, True, True, False]] * 4)
