PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the figures in docs/ were measured with. The package itself also accepts others.
TORCH ?= torch==2.13.0
# Where torch comes from, if not from pip's usual index.
TORCH_INDEX ?=
CPU_INDEX := https://download.pytorch.org/whl/cpu
# Twice as quick as the pip that comes with Python 3.11. Later ones print pages of setuptools' remarks.
QUICK_PIP := pip==26.1.*

IS_SUPPORTED := -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))'
HAS_PIP := $(BIN)/python -m pip --version
PIP := $(BIN)/python -m pip install --quiet --no-compile
# pip makes bytecode on one core, compileall on all. Like pip, we pass over files written for a newer Python.
COMPILE := $(BIN)/python -m compileall -qq -j0 -x '/tests/' $(VENV)/lib modeling_tattention tattention_cli tattention_runtime configuration || true
# By default xdist keeps the files with the fewest tests for last, and those are our longest.
PYTEST := $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-slow test-gpu format docs

install: $(VENV)/installed

# The package and what it needs to run. An environment that cannot be given a working pip is made anew.
$(VENV)/runnable: pyproject.toml $(BIN)/python
	@{ $(BIN)/python $(IS_SUPPORTED) && { $(HAS_PIP) || { $(BIN)/python -m ensurepip && $(HAS_PIP); }; }; } >/dev/null 2>&1 || { \
	    $(PYTHON) $(IS_SUPPORTED) 2>/dev/null || { \
	        echo "tattention needs Python 3.11 to 3.14, but $(PYTHON) is $$($(PYTHON) --version 2>&1)." \
	            "Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }; \
	    $(PYTHON) -m venv $$(test -f $(VENV)/pyvenv.cfg && echo --clear) $(VENV); }
	@if [ "$$(uname -s)" = Linux ] && [ -z "$(TORCH_INDEX)" ] && ! nvidia-smi >/dev/null 2>&1 \
	    && ! $(BIN)/python -m pip show torch >/dev/null 2>&1; then \
	    echo "No NVIDIA GPU was found, but torch for Linux comes with gigabytes of CUDA. To do without them," \
	        "press Ctrl-C and run: make $(MAKECMDGOALS) TORCH_INDEX=$(CPU_INDEX)" >&2; fi
	$(PIP) "$(QUICK_PIP)"
	$(PIP) $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) "$(TORCH)"
	$(PIP) --editable .
	$(COMPILE)
	touch $@

# If the interpreter has gone, as after an upgrade of Python, this empty rule puts the environment out of date.
$(BIN)/python:

# The tools for development too.
$(VENV)/installed: $(VENV)/runnable
	$(PIP) --editable ".[dev]"
	$(COMPILE)
	touch $@

# A new folder each time, so that no model is ever overwritten.
demo: $(VENV)/runnable
	@output=runs/demo; number=1; \
	while [ -e $$output ]; do number=$$((number + 1)); output=runs/demo-$$number; done; \
	$(BIN)/tattention train lm --recipe demo --output $$output && echo && \
	$(BIN)/tattention generate $$output --prompt "def " --seed 0

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers auto
	$(PYTEST)

# The tests that `make test` skips for their length.
test-slow: install
	$(PYTEST) --slow -m slow

# The tests that need a GPU, and a training step against Llama's. It ends within ten minutes, and writes runs/gpu.json.
test-gpu: install
	$(BIN)/python scripts/benchmarks/gpu.py

format: install
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .

$(VENV)/documented: $(VENV)/runnable
	$(PIP) --editable ".[docs]"
	touch $@

# The manual as a site, in site/. The reference and the cards' figures are written anew first.
docs: $(VENV)/documented
	$(BIN)/python scripts/manual/reference.py
	$(BIN)/python scripts/manual/cards.py
	$(BIN)/python -m mkdocs build
