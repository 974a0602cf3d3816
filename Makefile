PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-fast lint format schema constraints

demo: $(READY)
	$(BIN)/quantmill run

# The two workers share cores, so idle threads must sleep and not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The slowest files go first, so that neither worker is left with one at the end.
test: $(READY)
	$(PYTEST) tests/workflow tests/integration tests/compatibility tests/unit

test-fast: $(READY)
	$(PYTEST) tests/unit tests/compatibility

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PATH="$(CURDIR)/$(BIN):$$PATH" snakefmt --check Snakefile workflow
	$(BIN)/lint-imports --no-cache

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	PATH="$(CURDIR)/$(BIN):$$PATH" snakefmt Snakefile workflow

schema: $(READY)
	$(BIN)/python docs/generate.py

# Pin what the environment holds now. A local version such as +cpu is dropped, so that any build of torch fits.
constraints: $(READY)
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > envs/constraints.txt

$(READY): pyproject.toml envs/constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11+ is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint envs/constraints.txt --editable '.[dev]'
	touch $@
