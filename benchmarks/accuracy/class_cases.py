"""The cases of a sparse target, and of the JS divergence between rows of classes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.accuracy import inputs as draw
from benchmarks.accuracy import oracles as exact
from benchmarks.accuracy.case import Case
from jaxobj import Categorical, TopK, cross_entropy, js_divergence, kl_divergence

_INDICES = [3, 0, 1]


def _top_k(name: str, measure: Callable[..., Any], oracle: Callable[..., Any]) -> Case:
    def ours(t: Any, z: Any) -> Any:
        target = TopK(_INDICES, draw.CLASSES, logits=t[np.array(_INDICES)])
        return measure(target, Categorical(logits=z))

    def true(t: Any, z: Any) -> Any:
        probs = dict(zip(_INDICES, exact.softmax([t[i] for i in _INDICES]), strict=True))
        return oracle([probs.get(i, 0) for i in range(draw.CLASSES)], exact.softmax(z))

    return Case(f"TopK {name}", ours, true, draw.logit_pair, (0, 1))


def _js(form: str, normalize: Callable[..., Any], pair: Callable[..., Any]) -> Case:
    return Case(
        f"Categorical({form}) JS",
        lambda p, q, w: js_divergence(Categorical(**{form: p}), Categorical(**{form: q}), weight=w),
        lambda p, q, w: exact.js(normalize(p), normalize(q), w),
        lambda rng: (*pair(rng), rng.choice([0.5, rng.random(), 1e-4])),
        (0, 1),
    )


CLASS_CASES = [
    _top_k("cross-entropy", cross_entropy, exact.cross_entropy),
    _top_k("KL", kl_divergence, exact.kl),
    _js("logits", exact.softmax, draw.logit_pair),
    _js("probs", exact.normalize, draw.prob_pair),
]
