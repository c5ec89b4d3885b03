PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
CLUSTER_ENV ?= .cluster
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
SOURCES := pyproject.toml setup.py constraints.txt $(shell find engine_bridge -name '*.[ch]')

# The tests start hundreds of processes, each of which would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-vllm test-cluster test-image lint clean

run: $(VENV)/installed
	@$(BIN)/stepdeck $(ARGS)

test: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile $(ARGS)

test-vllm: $(VENV)/installed-dev $(VLLM_VENV)/installed
	VLLM_VENV=$(abspath $(VLLM_VENV)) $(BIN)/pytest --numprocesses=2 --dist=loadfile tests/vllm $(ARGS)

# Needs a real Kubernetes API server and Prometheus, in $(CLUSTER_ENV)/bin or on PATH.
test-cluster: export PATH := $(abspath $(CLUSTER_ENV))/bin:$(PATH)
test-cluster: $(VENV)/installed-dev
	@for program in kube-apiserver kubectl etcd prometheus; do \
		command -v $$program >/dev/null && continue; \
		echo "There is no $$program. Get all four from conda-forge, with micromamba or conda:"; \
		echo "  micromamba create -p $(abspath $(CLUSTER_ENV)) -c conda-forge" \
			"kubernetes-server kubernetes-client etcd prometheus"; \
		exit 1; \
	done >&2
	$(BIN)/pytest tests/cluster $(ARGS)

# Runs the Dockerfile's install steps in a fresh environment, and tries what they install.
test-image: $(VENV)/installed-dev
	$(BIN)/pytest tests/image $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf $(VENV) $(VLLM_VENV) build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(SOURCES) | $(BIN)/python
	@echo "Installing stepdeck into $(VENV); the first time takes a few minutes." >&2
	@$(INSTALL) torch >&2
	@$(INSTALL) -e . >&2
	@touch $@

$(VENV)/installed-dev: $(SOURCES) | $(BIN)/python
	$(INSTALL) torch
	$(INSTALL) -e '.[dev]'
	@touch $@ $(VENV)/installed

$(VLLM_VENV)/installed: tests/vllm/install.sh constraints.txt
	PYTHON=$(PYTHON) tests/vllm/install.sh $(VLLM_VENV)
	@touch $@
