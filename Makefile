PYTHON ?= python3
BIN := .venv/bin
GENERATOR := .tools/generator
PYTEST := PATH="$(CURDIR)/$(BIN):$$PATH:$(CURDIR)/.tools/conda/bin" $(BIN)/pytest \
	--numprocesses 2 --dist loadfile
RIVALS := $(patsubst %,.tools/rivals/%/.installed,triton kserve mlserver onnx2tf)
CONDA_TOOLS := grpcurl=1.9.3 mesa-lavapipe=26.2.3 libvulkan-loader=1.4.357.0 seaweedfs=4.18

# Folders of tests that have a target of their own.
APART := manual faults hostile
RELEASED := tests/promises/released
DEVICE ?= cuda:0
WHEELS ?= .tools/wheels
WHEELS_PYTHON ?= 3.12
CUDA_WHEELS := googleapis-common-protos grpcio grpcio-health-checking grpcio-reflection nvidia-ml-py \
	obstore pillow prometheus-client protobuf psutil setproctitle webencodings
SEED ?= $(or $(OUTBOARD_SEED),0)
SOAK = OUTBOARD_SOAK=1 OUTBOARD_SEED=$(SEED) $(PYTEST) --numprocesses 0 --verbose --capture no --timeout 1800

.PHONY: install compiled run test test-large $(APART:%=test-%) baseline test-tools lint generate \
	soak soak-faults soak-inputs test-cuda cuda-wheels \
	check-generated check-packaging bench clean

install: .venv/.installed

run: install
	@$(BIN)/outboard demo

# The tests start hundreds of processes, which may be set not to cache their bytecode.
compiled: install
	@$(BIN)/python -m compileall -q clients/python services examples

test: compiled
	$(PYTEST) -m "not large" $(APART:%=--ignore=tests/%)

test-large: compiled
	$(PYTEST) -m large $(APART:%=--ignore=tests/%)

$(APART:%=test-%): test-%: compiled
	$(PYTEST) tests/$*

# These tests kill and overload their workers, so they run one at a time.
test-faults: PYTEST += --numprocesses 0

# For a machine that has PyTorch, a GPU and no network, so it uses neither .venv nor pip.
test-cuda: export PYTHONPATH = $(CURDIR)/clients/python:$(CURDIR)/services:$(CURDIR)/examples:$(abspath $(WHEELS))/unpacked
test-cuda:
	@for wheel in $(wildcard $(WHEELS)/*.whl); do $(PYTHON) -m zipfile -e $$wheel $(WHEELS)/unpacked; done
	OUTBOARD_TEST_DEVICE=$(DEVICE) $(PYTHON) -m pytest tests/cuda tests/pytorch/base $(PYTEST_ARGS)
	$(PYTHON) -m benchmarks.cuda $(DEVICE)

# What the worker needs beyond PyTorch and transformers. Run it where there is a network.
cuda-wheels:
	$(PYTHON) -m pip download --quiet --dest $(WHEELS) --no-deps --only-binary :all: \
		--python-version $(WHEELS_PYTHON) --constraint constraints.txt $(CUDA_WHEELS)

# The same faults, load and bad input, for much longer. SEED=7 takes another path.
soak: soak-faults soak-inputs

soak-faults: compiled
	$(SOAK) tests/faults

soak-inputs: compiled
	$(SOAK) tests/interchange/test_conformance.py tests/hostile tests/manual/test_guides.py \
		tests/tensorflow/onnx/test_caffe_nets.py

# Records what the manual promises at a release, unless a break lacks its upgrade step.
baseline: install
	$(PYTEST) tests/promises/test_surface.py
	$(BIN)/buf build --exclude-source-info --output $(RELEASED)/protos.binpb.gz
	$(BIN)/python -m tests.promises.promised >$(RELEASED)/surface.txt

# What some tests need beside Python packages, and skip without. It needs micromamba.
test-tools: $(patsubst %,.tools/%/.installed,conda tflite-runtime caffe inference-clients generator)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code

generate: install $(GENERATOR)/.installed
	scripts/generate.sh $(GENERATOR) clients/python
	$(BIN)/python scripts/generate_errors.py
	$(BIN)/python -m scripts.java_types clients/java/src/main/generated/outboard
	$(BIN)/python -m scripts.reference docs/reference

check-generated: install $(GENERATOR)/.installed
	scripts/check-generated.sh $(GENERATOR)
	$(BIN)/python scripts/generate_errors.py --check

check-packaging: install
	scripts/check-packaging.sh

bench: install .tools/inference-clients/.installed $(RIVALS)
	$(BIN)/python -m benchmarks $(ROWS)

clean:
	rm -rf .venv .tools dist clients/java/target clients/node/node_modules clients/node/dist \
		clients/node/src/gen clients/go/.gopath clients/go/*.tar.gz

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

.tools/caffe/.installed: scripts/install-caffe-oracle.sh
	scripts/install-caffe-oracle.sh $(@D)
	@touch $@

# Other projects' clients, which need an older protobuf than the workers run on.
.tools/inference-clients/.installed: pyproject.toml constraints-inference-clients.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints-inference-clients.txt \
		--editable . cohere kserve openai psutil 'tritonclient[grpc,http]'
	@touch $@

# It needs Python 3.12.
.tools/rivals/onnx2tf/.installed: benchmarks/onnx2tf-requirements.txt
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge python=3.12 pip
	$(@D)/bin/pip install --quiet --no-deps --requirement $<
	@touch $@

.tools/rivals/%/.installed: benchmarks/serving/requirements/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --requirement $<
	@touch $@

include clients/clients.mk deploy/deploy.mk
