"""Prints every library's worst float32 errors as Markdown, and draws the figure for the docs."""

import argparse
import importlib.metadata
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

from benchmarks.accuracy.cases import CASES, Case
from benchmarks.accuracy.measure import TOLERANCES, Errors, errors, truth
from benchmarks.accuracy.peers import PEERS

FIGURE = Path(__file__).parents[2] / "docs" / "figures" / "accuracy.png"
STYLES = {
    "jaxobj": ("o", "black"),
    "optax": ("s", "#E69F00"),
    "jax.scipy.stats": ("D", "#009E73"),
    "distrax": ("^", "#0072B2"),
    "NumPyro": ("v", "#CC79A7"),
}
Results = dict[str, dict[str, Errors]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="inputs for each case")
    parser.add_argument("--figure", type=Path, default=FIGURE, help="where to save the figure")
    options = parser.parse_args()

    packages = ("jax", "optax", "distrax", "numpyro")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"{versions}, on {jax.default_backend()}; {options.count} inputs for each case.")
    print("Worst error of the value / of the gradient. ∞ is a NaN or a wrong infinity.\n")
    print(_line("case", *STYLES), _line(*["---"] * (1 + len(STYLES))), sep="\n")
    results: Results = {}
    for case in CASES:
        row = results[case.name] = _measure(case, options.count)
        print(_line(case.name, *(_worst(row.get(library)) for library in STYLES)), flush=True)

    print("\n" + _line("library", "inputs", "values within 1e-5", "gradients within 1e-4"))
    print(_line(*["---"] * 4))
    for library in STYLES:
        found = np.hstack([row[library] for row in results.values() if library in row])
        shares = [
            np.mean(x <= bound) for x, bound in zip(found, TOLERANCES["float32"], strict=True)
        ]
        print(_line(library, str(found.shape[1]), *(f"{share:.2%}" for share in shares)))

    options.figure.parent.mkdir(parents=True, exist_ok=True)
    _draw(results, options.count).savefig(options.figure, dpi=110)
    print(f"\nSaved {options.figure}")


def _measure(case: Case, count: int) -> dict[str, Errors]:
    true = truth(case, count, "float32")
    offered = {name: peer[case.name] for name, peer in PEERS.items() if case.name in peer}
    functions = {"jaxobj": case.function, **offered}
    return {name: errors(case, function, true) for name, function in functions.items()}


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _worst(found: Errors | None) -> str:
    worst = [x.max() for x in found or ()]
    return " / ".join("∞" if np.isinf(x) else "≥1" if x >= 1 else f"{x:.0e}" for x in worst)


def _draw(results: Results, count: int) -> Figure:
    """One row for each case that a peer offers, with values on the left and gradients right."""
    shared = {name: row for name, row in results.items() if len(row) > 1}
    figure = Figure(figsize=(11, 0.25 * len(shared) + 1.5), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for side, (axes, bound) in enumerate(zip(panels, TOLERANCES["float32"], strict=True)):
        axes.axvspan(3e-9, bound, color="#E4F2E4", label="within jaxobj's rule")
        for place, (library, (marker, color)) in enumerate(STYLES.items()):
            rows = [(y, row[library]) for y, row in enumerate(shared.values()) if library in row]
            worst = np.array([found[side].max() for _, found in rows])
            x = np.where(np.isinf(worst), 100, worst.clip(1e-8, 1))
            y = [y + 0.14 * (place - 2) * (place > 0) for y, _ in rows]
            axes.scatter(x, y, s=24, c=color, marker=marker, label=library, zorder=3)
        axes.set_xscale("log")
        ticks = ["≤1e-8", "1e-6", "1e-4", "1e-2", "≥1", "NaN or ∞"]
        axes.set_xticks(np.logspace(-8, 2, 6), ticks)
        axes.set(xlim=(3e-9, 500), xlabel=f"worst relative error of the {Errors._fields[side]}")
        axes.minorticks_off()
        axes.grid(color="0.9")
    panels[0].set_yticks(range(len(shared)), list(shared), fontsize=9)
    panels[0].set_ylim(len(shared), -1)
    figure.suptitle(f"float32 against mpmath, worst of {count} inputs (further left is better)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    return figure


if __name__ == "__main__":
    main()
