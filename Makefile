PYTHON ?= python3
BIN := .venv/bin
FASHION_MNIST ?= /usr/share/datasets/fashion-mnist
# Most of the dependencies' modules are never imported. So pip compiles none, and Python caches bytecode on first import.
INSTALL := $(BIN)/python -m pip install --no-compile
PYTEST := pytest --numprocesses 2 --dist loadfile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest lint embedded

demo: .venv/.installed
	$(BIN)/python -m experiments.search --model resnet

test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m $(PYTEST)

# Runs the tests in an environment of its own, with the oldest versions that pyproject.toml allows for users.
test-oldest:
	$(PYTHON) -m venv build/oldest
	sed -n '/^dependencies/,/^ray/p' pyproject.toml | grep -oE '[a-z0-9-]+>=[0-9.]+' | sed 's/>=/==/' > build/oldest.txt
	build/oldest/bin/python -m pip install --no-compile --quiet --constraint build/oldest.txt -e ".[dev]"
	OMP_NUM_THREADS=1 build/oldest/bin/python -m $(PYTEST)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rebuilds the Fashion-MNIST sample and retrains the three networks in models/embedded.
embedded: .venv/.installed
	$(BIN)/python -m models.embedded.split $(FASHION_MNIST) build/fashion-mnist
	set -e; for name in resnet mobilenet vgg; do \
		rm -f build/$$name.safetensors; \
		$(BIN)/python -m experiments.train --model $$name --data build/fashion-mnist --out build/$$name.safetensors; \
		mv build/$$name.safetensors models/embedded/; \
	done

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --progress-bar off -e .
	touch $@

.venv/.installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --progress-bar off -e ".[dev]"
	touch .venv/.installed $@
