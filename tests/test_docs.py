"""Runs each page's Python blocks, in order and in one namespace."""

import functools
import re
import sys
import types
from pathlib import Path

import jax
import optax
import pytest

import jaxobj
from jaxobj import extend, fit, posterior
from tests.integration.flax_support import import_nnx

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OF_OTHER_LIBRARIES = {"MixedLM", "QuantReg", "QuantileRegressor", "in_shardings", "pos_weight"}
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


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda x: x.name
)
def test_every_name_and_file_that_the_manual_mentions_exists(page):
    """Names with their module, and any word in a name's form that no source or example holds."""
    text = page.read_text(encoding="utf-8")
    modules = {"jaxobj": jaxobj, "fit": fit, "posterior": posterior, "extend": extend}
    prose = " ".join(re.findall(r"`([^`\n]+)`", re.sub(r"(?s)```.*?```", "", text)))
    dotted = r"(?<![\w./])(?:jaxobj\.)?(jaxobj|fit|posterior|extend)\.(?!md\b|py\b)(\w+)"
    missing = [
        f"{module}.{name}"
        for module, name in re.findall(dotted, prose + " ".join(BLOCK.findall(text)))
        if not hasattr(modules[module], name) and name != "demo"
    ]
    files = re.findall(r"\b(?:jaxobj|benchmarks|tests|docs)/[\w/]+\.\w+", prose)
    missing += [name for name in files if not (ROOT / name).exists()]
    if page.name != "translation.md":  # Its names are other libraries', and are evaluated.
        words = re.findall(r"(?<![\w.])(?:[a-z]+_\w+|[A-Z][a-z]+[A-Za-z]*)\b", prose)
        missing += sorted(set(words) - known_words() - OF_OTHER_LIBRARIES)
    assert not missing


@functools.cache
def known_words():
    sources = [x for name in ("jaxobj", "benchmarks") for x in (ROOT / name).rglob("*.py")]
    texts = [x.read_text("utf-8") for x in sources]
    texts += [block for page in PAGES for block in BLOCK.findall(page.read_text("utf-8"))]
    return set(re.findall(r"\w+", " ".join(texts))) | {*dir(jax), *dir(jax.nn), *dir(optax)}
