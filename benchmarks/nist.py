"""The solver on NIST's Statistical Reference Datasets, which are not part of this repository.

Each problem is a JSON file in `linear/` or `nonlinear/` below the folder named by `NIST_DATA`,
with the keys `name`, `model` (a Python expression in `b` and `x`), `x`, `y`, `starts`, `params`,
`std_errors` and `residual_std`.
"""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxobj
from benchmarks.timing import heading, row
from jaxobj import fit

FOLDER = Path(os.environ.get("NIST_DATA", Path(__file__).parents[2] / "shared" / "nist"))
ABSENT = "NIST's reference problems are absent. Set NIST_DATA to their folder."


def problems(kind: str) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted((FOLDER / kind).glob("*.json"))]


def objective(problem: dict[str, Any]) -> Any:
    """Gaussian noise about the problem's model. Call it with `(params, units, noise, x, y)`."""
    names = {name: getattr(jnp, name) for name in ("exp", "sin", "cos", "arctan", "pi")}
    curve = eval(f"lambda b, x: {problem['model']}", names)

    def model(b: Any, units: Any, noise: Any, x: Any) -> jaxobj.Normal:
        return jaxobj.Normal(curve(b * units, x), noise)

    return jaxobj.mle_objective(jaxobj.log_likelihood(model))


def digits(found: Any, certified: Any) -> float:
    """The number of correct digits in the worst entry."""
    return float(-np.log10(np.abs(np.asarray(found) / certified - 1).max() + 1e-16))


def main() -> None:
    if not FOLDER.is_dir():
        print(f"\n{ABSENT}")
        return
    for kind in ("nonlinear", "linear"):
        heading(f"NIST, {kind}", "problem", "status", "steps", "digits")
        for problem in problems(kind):
            nll, data = objective(problem), (1.0, 1.0, problem["x"], problem["y"])
            for start in problem["starts"]:
                with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
                    found = fit.minimize(nll, np.array(start, float), *data)
                correct = digits(found.params, problem["params"])
                row(
                    problem["name"],
                    fit.Status(int(found.status)).name,
                    found.steps,
                    f"{correct:.1f}",
                )


if __name__ == "__main__":
    main()
