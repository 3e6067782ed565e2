# Needs only Python 3.11 or newer. Choose another with: make test PYTHON=python3.13 VENV=.venv313
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each worker has one core, on which idle BLAS threads would spin.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal
# See conftest.py. To compile every test as a user's code is compiled: make test COMPILE=
COMPILE ?= --quick-compile

.PHONY: demo test test-slow test-core lint bench accuracy notebooks docs wheel clean
.PRECIOUS: $(VENV)/.group-%

demo: $(VENV)/.installed
	$(BIN)/python -m jaxobj.demo

test: $(VENV)/.group-test
	$(PYTEST) $(COMPILE) -m "not slow" $(ARGS)

# Every certified problem, several devices, the largest fits, and whatever takes long to compile.
test-slow: $(VENV)/.group-test
	$(PYTEST) $(COMPILE) -m slow $(ARGS)

# The tests that need no other JAX library, since those set lower bounds of their own.
test-core: $(VENV)/.group-test-core
	$(PYTEST) -m "not slow" jaxobj tests/objectives tests/priors tests/test_demo.py \
		tests/distributions/test_hard_cases.py tests/distributions/test_linear_categorical.py \
		tests/fit/test_training.py tests/fit/test_weight_decay.py $(ARGS)

lint: $(VENV)/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

# ARGS=gpu gets an environment of its own, since JAX's CUDA plugin would take over the other runs.
ifeq ($(ARGS) $(filter %-gpu,$(VENV)),gpu )
bench:
	$(MAKE) bench VENV=$(VENV)-gpu
else
bench: $(VENV)/.group-$(if $(filter gpu,$(ARGS)),gpu,bench)
	$(BIN)/python -m benchmarks $(ARGS)
endif

accuracy: $(VENV)/.group-test
	$(BIN)/python -m benchmarks.accuracy

# Runs copies. To refresh the committed outputs: make notebooks ARGS=--inplace
notebooks: $(VENV)/.group-notebooks
	$(BIN)/jupyter nbconvert --to notebook --execute --ExecutePreprocessor.record_timing=False \
		$(or $(ARGS),--output-dir build/notebooks) notebooks/*.ipynb

docs: $(VENV)/.group-docs
	$(BIN)/mkdocs build --strict

wheel: $(VENV)/.installed
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

clean:
	rm -rf $(VENV) .cache build dist site

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxobj needs Python 3.11 or newer. Set PYTHON=.")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --editable ".[demo]" $(PINS)
	touch $@

$(VENV)/.group-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --group $* $(PINS)
	touch $@
