# Every target sets up its environment by itself. `make test TORCH=2.6.0` picks another torch.
TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= .venv
ECOSYSTEM_VENV ?= .venv-ecosystem
HISTORY_VENV ?= .venv-history
OLDEST_VENV ?= .venv-oldest

BIN := $(VENV)/bin
PYTEST := pytest -q -n auto --maxprocesses 4 --dist worksteal
# A bare version or a whole requirement, such as "torch>=2.14".
TORCH_REQUIREMENT := $(if $(filter torch%,$(TORCH)),$(TORCH),torch==$(TORCH))
INSTALLED := $(VENV)/.installed-$(firstword $(shell echo '$(TORCH_REQUIREMENT)' | cksum))

# The tests start hundreds of interpreters, which should not each compile the lab again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-all test-oldest baseline lint bench ecosystem history

run: $(INSTALLED)
	$(BIN)/subclass-lab check

test: $(INSTALLED)
	$(BIN)/$(PYTEST) -m "not slow"

test-all: test
	$(BIN)/$(PYTEST) -m slow

# With the oldest release of each dependency that pyproject.toml admits.
test-oldest:
	test -x $(OLDEST_VENV)/bin/python || $(PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python -m pip install --quiet uv
	$(OLDEST_VENV)/bin/uv pip install --quiet --python $(OLDEST_VENV)/bin/python --resolution lowest-direct --editable '.[dev]'
	$(OLDEST_VENV)/bin/$(PYTEST) -m "not slow"
	$(OLDEST_VENV)/bin/$(PYTEST) -m slow -k "libraries or scenario or reports or fuzz"

baseline: $(INSTALLED)
	$(BIN)/subclass-lab check --baseline tests/zoo/baseline.toml --update-baseline

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A missed target fails it, but only once all have run.
bench: $(INSTALLED)
	status=0; for name in reducers bases watch real_sizes runs handlers; do \
	  $(BIN)/python benchmarks/$$name.py || status=1; \
	done; exit $$status

ecosystem:
	test -x $(ECOSYSTEM_VENV)/bin/python || $(PYTHON) -m venv $(ECOSYSTEM_VENV)
	$(ECOSYSTEM_VENV)/bin/python -m pip install --quiet -r examples/ecosystem/requirements.txt -e '.[libraries]'
	$(ECOSYSTEM_VENV)/bin/python examples/ecosystem/survey.py

history:
	test -x $(HISTORY_VENV)/bin/python || $(PYTHON) -m venv $(HISTORY_VENV)
	$(HISTORY_VENV)/bin/python -m pip install --quiet -r examples/history/requirements.txt -e .
	$(HISTORY_VENV)/bin/python examples/history/run.py

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH_REQUIREMENT)' --editable '.[dev]'
	rm -f $(VENV)/.installed-*
	touch $@
