PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PEER := .venv-trl
# Without a GPU, the release that the tests and benchmarks are run with.
TORCH := $(shell nvidia-smi -L >/dev/null 2>&1 && echo 'torch>=2.11,<2.15' || echo 'torch==2.13.0')

.PHONY: help install run test test-install lint format proto bench

help: ## List these targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 14

install: $(INSTALLED) ## Install into .venv

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

run: install ## Train recipes/quickstart.yaml
	$(BIN)/millrace run recipes/quickstart.yaml

test: install ## Run the tests
	$(BIN)/pytest

test-install: install ## Install the wheel and the last commit afresh, and train with each
	$(BIN)/pytest tests/install

lint: install ## Check style, types and layering
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install ## Fix what ruff can
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

proto: install ## Regenerate the code for proto/
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -Iproto \
		--python_out=services --mypy_out=quiet:services proto/millrace/*/v1/*.proto
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -Iproto \
		--grpc_python_out=services --mypy_grpc_out=quiet:services proto/millrace/weights/v1/*.proto

bench: install $(PEER)/installed ## Time a step beside TRL; WORKLOADS=short runs one row
	$(BIN)/python benchmarks/step_time.py --peer $(PEER)/bin/python $(WORKLOADS)

$(PEER)/installed: benchmarks/peer-requirements.txt
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install --quiet '$(TORCH)'
	$(PEER)/bin/pip install --quiet --requirement $<
	touch $@
