PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DEV := .venv/.dev
INSTALL := $(BIN)/python -m pip install --quiet --constraint envs/constraints.txt --editable

.PHONY: demo setup test test-all test-fast lint format schema constraints

demo: $(READY)
	$(BIN)/quantmill run

setup: $(READY)

# The two workers share cores, so idle threads must sleep and not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2

# These tests skip on the packaged engine, or depend most on the engine's version.
ENGINE_TESTS := $(addprefix tests/integration/,runtimes cli/test_make.py evaluate/test_chat.py evaluate/test_parity.py \
	evaluate/test_speculative.py methods/test_first_tokens.py methods/test_prediction_layers.py \
	methods/test_two_bit.py)

# A file's tests share its runs, so they stay on one worker. The slowest files go first, so that none is left to the end.
test: $(DEV)
	$(PYTEST) --dist loadfile --no-loadscope-reorder -m "not slow" \
		tests/workflow tests/integration tests/compatibility tests/unit

test-all: test
	$(PYTEST) --dist worksteal -m slow
	engine=$$($(BIN)/python -m support.recent_engine) && $(PYTEST) --dist loadfile --engine "$$engine" $(ENGINE_TESTS)

test-fast: $(DEV)
	$(PYTEST) --dist worksteal tests/unit tests/compatibility

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PATH="$(CURDIR)/$(BIN):$$PATH" snakefmt --check Snakefile workflow
	$(BIN)/lint-imports --no-cache

format: $(DEV)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	PATH="$(CURDIR)/$(BIN):$$PATH" snakefmt Snakefile workflow

schema: $(READY)
	$(BIN)/python docs/generate.py

# Pin what the environment holds now. A local version such as +cpu is dropped, so that any build of torch fits.
constraints: $(DEV)
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > envs/constraints.txt

$(READY): pyproject.toml envs/constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11+ is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

# Only the targets that need them install the lint and test tools.
$(DEV): $(READY)
	$(INSTALL) '.[dev]'
	touch $@
