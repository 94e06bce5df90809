PYTHON ?= python3
BIN := .venv/bin
GENERATOR := .tools/generator
CONDA_TOOLS := grpcurl=1.9.3 mesa-lavapipe=26.2.3 libvulkan-loader=1.4.357.0

.PHONY: install run test test-large test-tools lint generate check-generated bench clean

install: .venv/.installed

run: install
	@$(BIN)/outboard demo

test: install
	PATH="$(CURDIR)/$(BIN):$$PATH:$(CURDIR)/.tools/conda/bin" $(BIN)/pytest -m "not large"

test-large: install
	PATH="$(CURDIR)/$(BIN):$$PATH:$(CURDIR)/.tools/conda/bin" $(BIN)/pytest -m large

# What some tests need beside Python packages, and skip without. It needs micromamba.
test-tools: .tools/conda/.installed .tools/tflite-runtime/.installed

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code

generate: $(GENERATOR)/.installed
	scripts/generate.sh $(GENERATOR) clients/python

check-generated: $(GENERATOR)/.installed
	scripts/check-generated.sh $(GENERATOR)

bench: install
	$(BIN)/python -m benchmarks $(ROWS)

clean:
	rm -rf .venv .tools dist

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Outboard needs Python 3.11 or later; pass PYTHON=python3.11")'
	@echo "Installing the four runtimes into .venv. The first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[all,dev]'
	@touch $@

# An old generator, apart from .venv: its output loads on protobuf 5, 6 and 7.
$(GENERATOR)/.installed: scripts/generator-requirements.txt
	$(PYTHON) -m venv $(GENERATOR)
	$(GENERATOR)/bin/pip install --quiet --requirement $<
	@touch $@

.tools/conda/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge $(CONDA_TOOLS)
	@touch $@

.tools/tflite-runtime/.installed: pyproject.toml constraints-tflite-runtime.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints-tflite-runtime.txt --editable '.[tflite-runtime]'
	@touch $@
