"""Runs each page's Python blocks, in order and in one namespace."""

import re
import sys
import types
from pathlib import Path

import jax
import pytest

import jaxobj
from tests.integration.flax_support import import_nnx

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text(encoding="utf-8"))
]


def marked(page):
    compiles_much = page.stem in ("fitting", "posterior", "networks") or "recipes-" in page.stem
    return pytest.param(page, id=page.name, marks=pytest.mark.slow if compiles_much else ())


@pytest.mark.parametrize("page", [*map(marked, PAGES)])
def test_the_examples_run_and_their_claims_hold(page, monkeypatch, tmp_path):
    text, module, skipped = page.read_text(encoding="utf-8"), types.ModuleType("page"), None
    monkeypatch.setitem(sys.modules, "page", module)  # Dataclasses look their module up.
    monkeypatch.chdir(tmp_path)
    x64 = jax.config.jax_enable_x64
    try:
        for block in BLOCK.finditer(text):
            if re.search(r"\bnnx\b", block[1]):
                try:
                    import_nnx()
                except pytest.skip.Exception as reason:
                    skipped = reason
                    continue
            # Blank lines in front make a traceback point at the page's own line.
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            # Pages are written for JAX's default, on which the model libraries rely.
            with jax.numpy_rank_promotion("allow"):
                exec(compile(source, page, "exec"), vars(module))
    finally:
        jax.config.update("jax_enable_x64", x64)
    if skipped:
        pytest.skip(f"Every block passed but those that need NNX. {skipped}")


def test_every_public_name_is_in_the_reference():
    listed = re.findall(
        r"^::: (.+)$", (ROOT / "docs/reference.md").read_text("utf-8"), re.MULTILINE
    )
    # A module's entry shows all that it exports.
    public = [f"jaxobj.{name}" for name in (*jaxobj.__all__, "fit", "posterior", "extend")]
    assert sorted(listed) == sorted(public)
