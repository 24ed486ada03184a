PYTHON ?= python3
BIN := .venv/bin
FASHION_MNIST ?= /usr/share/datasets/fashion-mnist
# Most of the dependencies' modules are never imported. So pip compiles none, and Python caches bytecode on first import.
INSTALL := $(BIN)/python -m pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint embedded

demo: .venv/.installed
	$(BIN)/python -m experiments.search --model resnet

test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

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

.venv/.installed-dev: .venv/.installed
	$(INSTALL) --quiet -e ".[dev]"
	touch $@
