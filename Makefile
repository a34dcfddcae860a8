# Each target sets up what it needs in .venv, so any of them works on a fresh machine.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Passed on to the target's command: make bench ARGS="--only echo"
ARGS ?=
# The oldest Python that we support, and the newest that there is.
CONDA_PYTHONS ?= 3.10 3.15
# The tests that need no extra.
CORE_TESTS := $(addprefix tests/,api arena core embedding repository scheduling wire) tests/instances/test_preload.py

# Makes an environment of conda-forge's packages in the target's folder.
define CONDA_CREATE
@command -v micromamba >/dev/null || \
	{ echo "this target needs micromamba on PATH, to install from conda-forge" >&2; exit 1; }
rm -rf $(@D)
micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels --channel conda-forge
endef

.PHONY: test test-conda test-installs test-clients test-cupy test-gpu test-examples test-ray
.PHONY: test-faults test-monitoring test-preload test-torch test-storage test-deploy
.PHONY: lint demo bench chaos soak fuzz

# A file's tests share their runtimes, so each file stays on one worker.
# GPUs are hidden, since a model with no instance_group gets an instance on each.
test: $(VENV)/.dev
	$(BIN)/python tests/authoring/second_environment.py
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -n 2 --dist loadfile \
		$(addprefix --ignore tests/,faults monitoring storage) $(ARGS)

test-faults: $(VENV)/.dev
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -n 2 --dist loadfile tests/faults $(ARGS)

# conda-forge's Pythons lack system calls that others have. They get the core alone, with no extra.
test-conda: $(CONDA_PYTHONS:%=$(VENV)/conda-%/.core)
	status=0; for home in $(^D); do \
		CUDA_VISIBLE_DEVICES= $$home/bin/python -m pytest -n 2 --dist loadfile \
			$(CORE_TESTS) $(ARGS) || status=1; \
	done; exit $$status

test-installs: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 -m installs tests/packaging $(ARGS)

test-clients: $(VENV)/.dev $(VENV)/clients/.installed
	PATH="$(abspath $(VENV))/clients/bin:$$PATH" NODE_PATH=$(abspath $(VENV))/clients/js/node_modules \
		$(BIN)/python -m pytest -m clients tests/clients $(ARGS)

test-monitoring: $(VENV)/.dev $(VENV)/monitoring/.installed
	PATH="$(abspath $(VENV))/monitoring/bin:$$PATH" CUDA_VISIBLE_DEVICES= \
		$(BIN)/python -m pytest -m "" tests/monitoring $(ARGS)

# CuPy is half a GiB, and the other tests show that nothing needs it, so it lies apart.
test-cupy: $(VENV)/.dev $(VENV)/.cupy
	PYTHONPATH=$(VENV)/cupy $(BIN)/python -m pytest tests/gpu/test_cupy.py $(ARGS)

# PyTorch is large, and the other tests show that nothing else needs it, so it lies apart.
test-torch: $(VENV)/torch/.installed
	CUDA_VISIBLE_DEVICES= $(<D)/bin/python -m pytest -n 2 --dist loadfile -m torch tests/backends $(ARGS)

# Buckets, and environments that are built from requirements.
test-storage: $(VENV)/.dev $(VENV)/storage/.installed
	PATH="$(abspath $(VENV))/storage/bin:$$PATH" CUDA_VISIBLE_DEVICES= \
		$(BIN)/python -m pytest -n 2 --dist loadfile tests/storage $(ARGS)

test-deploy: $(VENV)/.dev $(VENV)/deploy/.installed
	PYTHONPATH=$(VENV)/deploy $(BIN)/python -m pytest -m deploy tests/deploy $(ARGS)

# KServe's SDK is only read, for its types, so it needs none of its dependencies.
$(VENV)/deploy/.installed: | $(BIN)/python
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --target $(@D) \
		dockerfile-parse 'kubernetes-validate>=1.37'
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --target $(@D) --no-deps kserve
	@touch $@

# The one target that installs nothing: a GPU machine has its own CuPy and PyTorch, in PYTHON.
test-gpu:
	sh tests/gpu/run.sh $(PYTHON) $(ARGS)

test-examples: $(VENV)/.examples
	$(BIN)/python -m pytest -m downloads tests/examples $(ARGS)

# transformers needs an older tokenizers than the other examples do, so it lies apart.
test-preload: $(VENV)/preload/.installed
	$(<D)/bin/python -m pytest -m downloads tests/examples/test_preload.py $(ARGS)

test-ray: $(VENV)/.ray
	sh tests/ray/loopback_only.sh $(BIN)/python -m pytest -m ray tests/ray $(ARGS)

# Plain chaos kills stubs and connected processes. ARGS=--pools kills templates and forks, and
# ARGS=--served sets bad clients on a server.
chaos soak: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m faults.$@ $(ARGS)

PB_FUZZ ?= 50
fuzz: $(VENV)/.dev
	PB_FUZZ=$(PB_FUZZ) $(BIN)/python -m pytest --timeout 0 -k "damaged or protocol" tests/faults $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(VENV)/.runtime
	$(BIN)/python examples/demo/demo.py $(ARGS)

# The JSON rows are loaded by wrk, and one of them has Mosec for its peer.
bench: $(VENV)/.dev $(VENV)/bench/.installed
	PATH="$$PATH:$(abspath $(VENV))/bench/bin" $(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ $(VENV)/.runtime

$(VENV)/conda-%/.core: pyproject.toml | $(BIN)/python
	$(CONDA_CREATE) python=$* pip
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --root-user-action=ignore \
		--only-binary=:all: --editable . hypothesis ml_dtypes pytest pytest-timeout pytest-xdist
	@touch $@

$(VENV)/clients/.installed: | $(BIN)/python
	$(CONDA_CREATE) grpcurl nodejs
	PATH="$(abspath $(@D))/bin:$$PATH" npm install --silent --prefix $(@D)/js \
		@grpc/grpc-js@1 @grpc/proto-loader@0.8
	@touch $@

$(VENV)/monitoring/.installed: Makefile | $(BIN)/python
	$(CONDA_CREATE) prometheus otel-tui
	@touch $@

$(VENV)/bench/.installed: | $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --disable-pip-version-check mosec
	if ! command -v wrk && command -v micromamba; then micromamba create --yes --quiet \
		--prefix $(abspath $(@D)) --override-channels --channel conda-forge wrk; fi
	@mkdir -p $(@D) && touch $@

$(VENV)/storage/.installed: | $(BIN)/python
	$(CONDA_CREATE) seaweedfs
	@touch $@

$(VENV)/torch/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[dev,torch]' \
		torch==2.13.0
	@touch $@

$(VENV)/.cupy: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --upgrade \
		--target $(VENV)/cupy cupy-cuda12x
	@touch $@

$(VENV)/preload/.installed: examples/preload/requirements.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]' \
		--requirement $< scikit-learn
	@touch $@

$(VENV)/.ray: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[ray]'
	@touch $@

$(VENV)/.examples: $(filter-out examples/preload/%,$(wildcard examples/*/requirements.txt)) \
		$(VENV)/.dev
	$(BIN)/python -m pip install --quiet --disable-pip-version-check \
		$(addprefix --requirement=,$(filter %.txt,$^))
	@touch $@
