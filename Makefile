PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the figures in docs/ were measured with. The package itself also accepts others.
TORCH ?= torch==2.13.0

.PHONY: install demo test format

install: $(VENV)/installed

# pip makes bytecode on one core, compileall on all. Like pip, we pass over files written for a newer Python.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile "$(TORCH)"
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	$(BIN)/python -m compileall -qq -j0 -x '/tests/' $(VENV)/lib || true
	touch $@

# A new folder each time, so that no model is ever overwritten.
demo: install
	@output=runs/demo; number=1; \
	while [ -e $$output ]; do number=$$((number + 1)); output=runs/demo-$$number; done; \
	$(BIN)/tattention train lm --recipe demo --output $$output && echo && \
	$(BIN)/tattention generate $$output --prompt "A class definition" --seed 0

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist loadgroup

format: install
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .
