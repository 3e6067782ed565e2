"""Seeded random inputs over the whole range of every family, against mpmath."""

import jax
import numpy as np
import pytest

from benchmarks.accuracy.cases import CASES
from benchmarks.accuracy.measure import TOLERANCES, errors, truth

COUNT = 40


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
def test_values_and_gradients_keep_their_digits(case, dtype):
    true = truth(case, COUNT, dtype)
    # Both precisions take the same path when eager, so one of them covers it.
    for compiled in (True, False) if dtype == "float32" else (True,):
        with jax.enable_x64(dtype == "float64"):
            found = errors(case, case.function, true, compiled)
        for name, error, bound in zip(found._fields, found, TOLERANCES[dtype], strict=True):
            worst = [x[np.argmax(error)].tolist() for x in true.inputs]
            assert error.max() <= bound, f"the {name} at {worst}, {compiled=}"
