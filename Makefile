PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin
# In the order that tests/conftest.py gives. By default, the file with the most tests goes first.
BY_FILE := --dist loadfile --no-loadscope-reorder
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: up demo screenshot check test test-long test-gpu bench lint protos

# Options go in ARGS: make up ARGS=--lan
up: .venv/.run
	@$(BIN)/outrider up $(MODEL) $(ARGS)

# A simulated fleet, in which one card freezes and another slows down.
demo: .venv/.dev
	@$(BIN)/python -m tests.demo $(ARGS)

# Retakes docs/admin-page.png from that fleet.
screenshot: .venv/.dev
	@$(BIN)/python -m tests.demo.screenshot

# Before each commit: lint, types, and the tests that start no real engine or daemon.
check: lint
	$(BIN)/pytest -m "not engine" --numprocesses 4 $(BY_FILE) tests/agent tests/cli tests/docs tests/protos tests/proxy

test: .venv/.dev
	@.ci/install-tools --quick
	$(BIN)/pytest -m "not gpu and not long" --numprocesses 4 $(BY_FILE) $(ARGS)

test-long: .venv/.dev
	$(BIN)/pytest -m long --numprocesses 3 --dist loadfile $(ARGS)

# Checks this machine's GPU, and ends with a report: docs/troubleshooting.md
test-gpu: .venv/.run
	@$(INSTALL) --editable '.[test-gpu]'
	@$(BIN)/pytest tests/gpu --verbose --tb=short $(ARGS)

# 80 minutes or more. Parts go in ARGS: make bench ARGS="requests tokens"
bench: .venv/.dev
	@bench/speed/install-peers
	@$(BIN)/python -m bench.speed $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python protos/generate.py --check

protos: .venv/.dev
	$(BIN)/python protos/generate.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("Outrider needs Python 3.11+: make PYTHON=python3.11" \
		if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

# After a pull too, because the version comes from git.
.venv/.run: pyproject.toml constraints.txt $(wildcard .git/logs/HEAD) | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.run
