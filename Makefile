PYTHON ?= python3
VENV ?= .venv
# More requirements for the environment, such as PINS='jax==0.10.*'.
PINS ?=
# With SLOW=1 the tests marked slow run too, as they do in CI.
SLOW ?=
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m uv pip install --quiet --python $(BIN)/python

.PHONY: demo test lint bench gpu docs

demo: $(VENV)/.product
	$(BIN)/likelihood-engine run configs/quickstart.toml --output results/quickstart --overwrite

test: $(VENV)/.tools
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
		$(if $(SLOW),,-m 'not slow') $(TESTS)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.tools
	$(BIN)/mkdocs build

bench: $(VENV)/.product
	$(BIN)/python -m benchmarks.compare $(ARGS)

# The environment needs JAX for the card: PINS='jax[cuda12]', or see the README for CUDA 13.
gpu: $(VENV)/.tools
	$(if $(PINS),$(INSTALL) $(foreach pin,$(PINS),'$(pin)'))
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) --editable '.[all]' $(foreach pin,$(PINS),'$(pin)')
	touch $@

$(VENV)/.tools: $(VENV)/.product
	$(INSTALL) --group test --group lint --group docs
	touch $@
