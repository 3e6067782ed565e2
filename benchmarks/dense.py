"""Cross-entropy and KL on stored logits: value and gradient, beside optax."""

import jax
import optax
from jax import Array

import jaxobj
from benchmarks.timing import check_equal, geometric_mean, heading, ms, race, row
from jaxobj import Categorical, OneHot

SHAPES = [(65536, 10), (8192, 1000), (1024, 32768)]


def smoothed_by_optax(z: Array, y: Array, _: Array) -> Array:
    target = optax.smooth_labels(jax.nn.one_hot(y, z.shape[-1]), 0.1)
    return optax.softmax_cross_entropy(z, target).mean()


# Each takes the logits, the labels and a teacher's logits.
WORK = {
    "integer labels": (
        lambda z, y, t: jaxobj.nll(Categorical(logits=z), y),
        lambda z, y, t: optax.softmax_cross_entropy_with_integer_labels(z, y).mean(),
    ),
    "smoothed labels": (
        lambda z, y, t: jaxobj.cross_entropy(
            OneHot(y, z.shape[-1], smoothing=0.1), Categorical(logits=z)
        ).mean(),
        smoothed_by_optax,
    ),
    "KL between logits": (
        lambda z, y, t: jaxobj.kl_divergence(Categorical(logits=t), Categorical(logits=z)).mean(),
        lambda z, y, t: optax.losses.kl_divergence(jax.nn.log_softmax(z), jax.nn.softmax(t)).mean(),
    ),
}


def main() -> None:
    heading(
        "Stored logits",
        "work",
        "shape",
        "jaxobj ms",
        "optax ms",
        "copy ms",
        "speed",
        "temporary MiB (optax)",
    )
    for name, (ours, theirs) in WORK.items():
        ratios = []
        for shape in SHAPES:
            z, t = jax.random.normal(jax.random.key(0), (2, *shape))
            y = jax.random.randint(jax.random.key(1), shape[:1], 0, shape[1])
            functions = {
                "jaxobj": jax.value_and_grad(ours),
                "optax": jax.value_and_grad(theirs),
                "copy": lambda z, y, t: -z,
            }
            a, b, copy = race(functions, z, y, t).values()
            check_equal(a.output, b.output)
            ratios.append(b.seconds / a.seconds)
            memory = f"{a.temporary_mib:.0f} ({b.temporary_mib:.0f})"
            row(
                name,
                "{}×{}".format(*shape),
                ms(a.seconds),
                ms(b.seconds),
                ms(copy.seconds),
                f"{ratios[-1]:.2f}",
                memory,
            )
        row(name, "geometric mean", "", "", "", geometric_mean(ratios), "")


if __name__ == "__main__":
    main()
