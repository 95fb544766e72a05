# Every target works with only Python 3.11+ and make. The linters that come from npm are the exception.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP ?= $(BIN)/python -m pip
OF ?= asr
BUF_VERSION := 1.76.0
BUF := .tools/node_modules/.bin/buf
RELEASED := proto/released.binpb
PEERS := tests/services/adapters/peers/requirements

.PHONY: install peers test test-install test-gpu lint lint-proto lint-deploy demo docs proto release-proto bench bench-page lock

install: $(VENV)/.has-dev peers

# Other makers' clients, which the protocols' tests run.
peers: .tools/peers/.ready

test: install
	$(BIN)/python -m pytest $(ARGS)

# Installs with no lock, at the newest and the lowest versions. It downloads several gigabytes.
test-install: $(VENV)/.has-dev
	$(BIN)/python -m pytest tests/packaging -m fresh_install -o faulthandler_timeout=1800 $(ARGS)

# Installs and downloads nothing. docs/gpu.md lists the few packages that it needs.
test-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python proto/generate.py --check

lint-proto: $(BUF)
	$(BUF) lint
	$(BUF) format --diff --exit-code
	$(BUF) breaking --against $(RELEASED)

lint-deploy: $(BUF)
	for file in deploy/Dockerfile.*; do \
		found=$$($(dir $(BUF))dockerfile-utils lint $$file) && test -z "$$found" || { echo "$$file $$found"; exit 1; }; \
	done

# Run this at each release. Later changes must then stay compatible with it.
release-proto: $(BUF)
	$(BUF) build --exclude-source-info --output $(RELEASED)

demo: $(VENV)/.has-server
	$(BIN)/python examples/demo.py

# Rewrites the option tables of the reference from their declarations.
docs: install
	$(BIN)/python docs/generate.py

proto: install
	$(BIN)/python proto/generate.py

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.$(OF) $(ARGS)

# Runs the commands in docs/benchmarks.md, and writes their output there.
bench-page: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Keeps the versions that are locked already. ARGS=--upgrade moves them.
lock:
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --quiet \
		--no-header --no-annotate --output-file constraints.txt $(ARGS)
	$(BIN)/uv pip compile $(PEERS).in --universal --python-version 3.11 --quiet \
		--no-header --no-annotate --output-file $(PEERS).txt $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Foretell needs Python 3.11 or later")'
	$(PYTHON) -m venv $(VENV)

# The server extra and one other, at the locked versions.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) install --quiet --constraint constraints.txt --editable '.[server,$*]'
	@touch $@

.tools/peers/.ready: $(PEERS).txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-deps --no-compile --requirement $<
	@touch $@

$(BUF):
	npm install --silent --no-save --prefix .tools @bufbuild/buf@$(BUF_VERSION) dockerfile-utils@0.16.3
