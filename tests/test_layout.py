"""Imports point down the layout, private names stay in their package, and types catch mistakes."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "_core",
    "_special",
    "_kernels",
    "distributions",
    "information",
    "priors",
    "objectives",
    "extend",
    "_solver",
    "fit",
    "posterior",
    "__init__",
    "demo",
]
FILES = {path: ast.parse(path.read_text("utf-8")) for path in (ROOT / "jaxobj").rglob("*.py")}


def layer(path):
    return Path(path.relative_to(ROOT / "jaxobj").parts[0]).stem


def nodes(*kinds):
    return [
        (path, x) for path, tree in FILES.items() for x in ast.walk(tree) if isinstance(x, kinds)
    ]


def test_imports_point_down_the_layout():
    assert {layer(path) for path in FILES} == set(LAYERS)
    for path, node in nodes(ast.Import, ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for package, *parts in ((prefix + name.name).split(".") for name in node.names):
            if package == "jaxobj":
                target = parts[0] if parts and parts[0] in LAYERS else "__init__"
                assert LAYERS.index(target) <= LAYERS.index(layer(path)), (path, parts)
                private = [x for x in parts[1:] if x.startswith("_")]
                assert target == layer(path) or not private, (path, parts)


def test_no_package_reads_anothers_underscore_attributes():
    own = {(layer(path), x.name) for path, x in nodes(ast.FunctionDef)}
    own |= {(layer(path), x.id) for path, x in nodes(ast.Name) if isinstance(x.ctx, ast.Store)}
    own |= {(layer(p), x.attr) for p, x in nodes(ast.Attribute) if isinstance(x.ctx, ast.Store)}
    of_named_tuples = ("_replace", "_fields", "_asdict", "_make")
    for path, node in nodes(ast.Attribute):
        if node.attr.startswith("_") and not node.attr.startswith(("__", *of_named_tuples)):
            assert (layer(path), node.attr) in own, (path, node.lineno, node.attr)


@pytest.mark.slow
def test_pyright_accepts_array_likes_and_refuses_the_rest(tmp_path):
    pytest.importorskip("pyright")
    lines = [
        "import jax.numpy as jnp, numpy as np, pandas as pd, jaxobj",
        "jaxobj.Normal(np.zeros(2), pd.Series([1.0, 2.0])).log_prob([[0, 1.5]]).sum()",
        "jaxobj.Normal(pd.DataFrame({'a': [1]}), np.float32(1)).mean.shape",
        "jaxobj.mse(jnp.zeros(2), (1, True))",
        "def widen(x: jaxobj.ArrayLike, select: jaxobj.Select) -> jaxobj.PyTree: ...",
        "jaxobj.Normal('abc', object())  # refused",
        "jaxobj.mse(None, {'a': 1})  # refused",
    ]
    (tmp_path / "user.py").write_text("\n".join(lines))
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = json.loads(report[report.index("{") :])["generalDiagnostics"]
    assert [x["range"]["start"]["line"] for x in errors] == [5, 5, 6, 6], errors
