"""Writes the page of every library's worst float32 errors, and draws its figure."""

import argparse
import importlib.metadata
import platform
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

from benchmarks.accuracy.cases import CASES, Case
from benchmarks.accuracy.measure import TOLERANCES, Errors, errors, truth
from benchmarks.accuracy.peers import PEERS

DOCS = Path(__file__).parents[2] / "docs"
STYLES = {
    "jaxobj": ("o", "black"),
    "optax": ("s", "#E69F00"),
    "jax.scipy.stats": ("D", "#009E73"),
    "distrax": ("^", "#0072B2"),
    "NumPyro": ("v", "#CC79A7"),
}
PAGE = """# Accuracy: results

`make accuracy` writes this page. [Accuracy](accuracy.md) has the rule, the method and the limits.

Measured in float32 on the device {device}, with {versions}.
Each case has {count} inputs, and each library is scored on the cases that it offers.

{summary}

Each cell below gives the worst error of the value, then that of the gradient. ∞ means a NaN or a
wrong infinity.

{rows}
"""
Results = dict[str, dict[str, Errors]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="inputs for each case")
    parser.add_argument("--docs", type=Path, default=DOCS, help="where to write")
    options = parser.parse_args()

    results: Results = {}
    rows = [_line("case", *STYLES), _line(*["---"] * (1 + len(STYLES)))]
    for case in CASES:
        row = results[case.name] = _measure(case, options.count)
        rows.append(_line(case.name, *(_worst(row.get(library)) for library in STYLES)))
        print(rows[-1], flush=True)

    summary = [
        _line("library", "inputs", "values within 1e-5", "gradients within 1e-4"),
        _line(*["---"] * 4),
    ]
    for library in STYLES:
        found = np.hstack([row[library] for row in results.values() if library in row])
        shares = np.mean(TOLERANCES["float32"] >= found.T, 0)
        summary.append(_line(library, str(found.shape[1]), *(f"{share:.2%}" for share in shares)))
    print("", *summary, sep="\n")

    packages = ("jax", "optax", "distrax", "numpyro")
    page = PAGE.format(
        versions=", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages),
        device=f"{jax.devices()[0].device_kind} ({platform.machine()})",
        count=options.count,
        summary="\n".join(summary),
        rows="\n".join(rows),
    )
    (options.docs / "figures").mkdir(parents=True, exist_ok=True)
    (options.docs / "accuracy-results.md").write_text(page, encoding="utf-8")
    _draw(results, options.count).savefig(options.docs / "figures" / "accuracy.png", dpi=110)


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
