PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= $(shell python$(PYTHON_VERSION) -V >/dev/null 2>&1 && echo python$(PYTHON_VERSION) || echo python3)
VENV ?= .venv
BIN = $(VENV)/bin
COMMA = ,

# PACKAGE:COMMAND, for the programs that do not come from conda-forge.
TEST_PACKAGES = chromium:chromium curl:curl git:git systemd:systemd-analyze util-linux:setpriv

.PHONY: run check lint test-no-servers test test-setup test-packages soak bench bench-quick

run: $(VENV)/installed
	$(BIN)/python -m coordinator run $(ARGS)

# The linters and the tests that need no server, in parallel.
check: test-setup
	$(MAKE) --no-print-directory -j2 -o test-setup lint test-no-servers

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-no-servers: test-setup
	$(BIN)/pytest --no-servers $(ARGS)

test: test-setup lint
	$(BIN)/pytest $(ARGS)

# The downloads happen here, where no test's timeout applies.
test-setup: test-packages $(VENV)/installed-dev
	$(BIN)/python -m tests.deploy.tools

test-packages:
	@deploy/ensure-packages.sh $(TEST_PACKAGES)

soak: test-setup
	$(BIN)/pytest -m soak -s $(ARGS)

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks.comparison $(ARGS)

bench-quick: $(VENV)/installed
	$(BIN)/python -m benchmarks.comparison --quick $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < ($(subst .,$(COMMA),$(PYTHON_VERSION))))' || { \
		echo "gradchord requires Python $(PYTHON_VERSION) or later. Install it, or pass PYTHON=/path/to/python." >&2; \
		exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || deploy/ensure-packages.sh \
		"$$($(PYTHON) -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')"
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ $(VENV)/installed
