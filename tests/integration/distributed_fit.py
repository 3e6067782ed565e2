"""One process's part in a MAP fit over two: `python distributed_fit.py ADDRESS RANK`."""

import json
import sys

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxobj
from jaxobj import fit


def data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 3)).astype(np.float32)
    return x, (x.sum(1) + rng.logistic(size=40) > 0).astype(np.float32)


def main(address, rank):
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,))
    rows = NamedSharding(mesh, PartitionSpec("rows"))
    x, y = (jax.make_array_from_process_local_data(rows, np.split(a, 2)[rank]) for a in data())
    objective = jaxobj.map_objective(
        lambda w, x, y: jaxobj.Bernoulli(logits=x @ w).log_prob(y), jaxobj.gaussian_prior(scale=0.5)
    )
    result = fit.train(objective, np.zeros(3, np.float32), x, y, optimizer=optax.sgd(2.0), steps=80)
    print(json.dumps(result.params.tolist()))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
