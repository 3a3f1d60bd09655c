PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Few of the installed modules are ever imported, so they are compiled on first use and not by pip.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup lint test test-all demo bench bench-jobs bench-gpu

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -q -n 2

# With the long sweeps, and the real DeepSpeed on CPU.
test-all: lint
	$(BIN)/pip install --quiet torch==2.13.0 deepspeed
	$(BIN)/pytest -q -n 2 -m ""

# make demo FILES="data/*.jsonl" trains on your own files.
demo: setup
	$(BIN)/python examples/demo.py $(FILES)

# make bench ARGS="--jobs table --loaders ours loop" measures a part. ARGS=--help lists the options.
# It downloads GPT-2's tokenizer.
bench bench-jobs: .venv-bench/.ready
	.venv-bench/bin/python -m benchmarks.jobs $(ARGS)

# Each loader's share of what a GPU can take. Run it with the PYTHON that has your build of torch.
bench-gpu:
	$(if $(filter file,$(origin PYTHON)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu $(ARGS)

# torch comes first, so that nothing else chooses a build of it.
.venv-bench/.ready: pyproject.toml $(wildcard benchmarks/jobs/requirements*.txt)
	test -x .venv-bench/bin/python || $(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet torch==2.13.0
	.venv-bench/bin/pip install --quiet -r benchmarks/jobs/requirements.txt
	.venv-bench/bin/pip install --quiet --no-deps -r benchmarks/jobs/requirements-no-deps.txt
	touch $@
