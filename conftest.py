"""Settings for every test, the docstrings' examples included.

Most of the suite's time goes to compiling. So compiled programs are cached on disk, and the option
`--quick-compile` turns off LLVM's optimisations for the tests that do not depend on them.
"""

import gc
import os
from pathlib import Path

import jax
import pytest

# These test rounding, or what XLA makes of a program. They always compile as a user's code does.
ALWAYS_OPTIMIZED = (
    "tests/distributions/test_accuracy.py",
    "tests/distributions/test_hard_cases.py",
    "tests/distributions/test_large_invalid.py",
    "tests/distributions/test_wrong_answers.py",
    "tests/fit/test_converged_means_right.py",
    "tests/kernels/",
    "tests/special/",
)
# Each flag's default value, and the value that compiles faster.
XLA_FLAGS = {"xla_backend_optimization_level": (3, 0)}
if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it no longer has.
    XLA_FLAGS["xla_cpu_use_fusion_emitters"] = ("true", "false")

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".cache" / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
gc.set_threshold(100_000)  # Tracing makes many small objects.


def pytest_addoption(parser):
    parser.addoption("--quick-compile", action="store_true", help="see conftest.py")


def pytest_configure(config):
    if config.getoption("quick_compile"):
        config.pluginmanager.register(QuickCompile())


def pytest_runtest_logfinish():
    """JAX's caches grow until a full collection takes 15 seconds. So skip what outlives a test."""
    gc.collect()
    gc.freeze()


class QuickCompile:
    """Sets XLA's flags for each test. `--xla_flags_reset` makes XLA read them at every compile."""

    def __init__(self):
        self.given = os.environ.get("XLA_FLAGS", "")
        self.set_flags(quick=False)

    def set_flags(self, quick):
        flags = [f"--{name}={values[quick]}" for name, values in XLA_FLAGS.items()]
        os.environ["XLA_FLAGS"] = " ".join([self.given, "--xla_flags_reset=true", *flags])
        self.quick = quick

    def pytest_collection_modifyitems(self, items):
        items.sort(key=lambda item: not item.nodeid.startswith(ALWAYS_OPTIMIZED))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        quick = not item.nodeid.startswith(ALWAYS_OPTIMIZED)
        if self.quick and not quick:
            jax.clear_caches()  # The in-memory caches do not know the flags.
        self.set_flags(quick)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
