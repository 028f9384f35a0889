# vLLM needs the release in .python-version. All else runs on a newer one too.
PYTHON ?= $(or $(shell command -v python$(shell cat .python-version)),python3)
BIN := .venv/bin
INSTALLED := .venv/installed
PEER := .venv-trl
VLLM := .venv-vllm
BENCH := step_time learning limits transfer pipeline operations features
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
WITH_VLLM := dev,vllm
EXTRAS := $(if $(GPU),$(WITH_VLLM),dev)
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: help install run test test-browser test-faults test-install test-deploy test-vllm test-gpu
.PHONY: chaos lint format docs proto bench bench-gpu

help: ## List these targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 14

install: $(INSTALLED) ## Install into .venv

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	$(BIN)/pip install --quiet --editable '.[reasoning-gym]' \
		|| echo "Going on without reasoning-gym, which needs a C compiler and Python's headers."
	touch $@

run: install ## Train recipes/quickstart.yaml
	$(BIN)/millrace run recipes/quickstart.yaml

test: install ## Run the tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-faults: install ## Test stalls, signals, ranks, memory, disks, partitions and bad requests
	$(BIN)/pytest tests/faults

test-install: install ## Install the wheel and the last commit afresh, and train with each
	$(BIN)/pytest tests/install

test-deploy: install ## Test the images' steps, Compose, the chart and monitoring; installs 1 GB
	$(BIN)/pip install --quiet --requirement tests/deploy/requirements.txt
	$(BIN)/pytest tests/deploy

test-vllm: $(VLLM)/installed ## Test the vLLM engine, on the CPU; installs 9 GB
	PYTHONPATH=$(CURDIR) $(VLLM)/bin/pytest tests/on_vllm

$(VLLM)/installed: pyproject.toml
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/pip install --quiet uv
	$(VLLM)/bin/uv pip install --quiet --python $(VLLM) --editable '.[vllm]' pytest pytest-timeout
	touch $@

test-browser: install ## Test the report in Chromium, which apt installs if PATH has none
	command -v chromium || { $(SUDO) apt-get update -qq && $(SUDO) env DEBIAN_FRONTEND=noninteractive \
		apt-get install -qq --yes --no-install-recommends chromium fonts-liberation; }
	$(BIN)/pip install --quiet --requirement tests/browser/requirements.txt
	$(BIN)/pytest tests/browser

test-gpu: install ## Test the CUDA paths; skips without a GPU
	$(BIN)/pytest tests/gpu

chaos: install ## Kill, freeze and wipe under real jobs, and check that nothing is lost
	$(BIN)/python -m tests.faults.chaos $(CHAOS)

lint: install ## Check style, types and layering
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install ## Fix what ruff can
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

docs: install ## Regenerate the settings in docs/job-file.md from the schema
	$(BIN)/python -m tests.docs.reference

proto: install ## Regenerate the code for proto/
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -Iproto \
		--python_out=services --mypy_out=quiet:services proto/millrace/*/v1/*.proto
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -Iproto \
		--grpc_python_out=services --mypy_grpc_out=quiet:services proto/millrace/weights/v1/*.proto

bench: install $(PEER)/installed ## Run the benchmarks, for 1-2 hours; BENCH=step_time ROWS=short runs one row
	for name in $(BENCH); do $(BIN)/python benchmarks/$$name.py $(ROWS) || exit; done

bench-gpu: install ## Time the learner on a GPU; skips without one
	$(BIN)/python benchmarks/learner.py

$(PEER)/installed: benchmarks/peer-requirements.txt
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install --quiet --requirement $<
	touch $@
