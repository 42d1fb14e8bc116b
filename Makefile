PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint format bench bench-docs bench-autograd bench-sharding bench-startup
.PHONY: strain conformance fuzz fuzz-files test-long test-browser

# Each stamp is remade when the dependencies change.
.venv/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile --editable .
	touch $@

.venv/.dev: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile --editable '.[dev]'
	touch $@ .venv/.base

.venv/.bench: .venv/.dev
	$(BIN)/python -m pip install --no-compile --editable '.[dev,bench]'
	touch $@

demo: .venv/.base
	$(BIN)/wholestep demo

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2

# mypy cannot see through the editable install's folder mapping, so it checks a copy.
lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lib build/types
	$(BIN)/python -m pip install --quiet --no-deps --target build/types .
	MYPYPATH=build/types $(BIN)/mypy -p wholestep

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# ARGS="--help" lists the parts. bench-docs puts the results into docs/performance.md.
bench: .venv/.bench
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-docs: .venv/.bench
	$(BIN)/python benchmarks/report.py --write-docs

bench-autograd: .venv/.dev
	$(BIN)/python benchmarks/autograd.py $(ARGS)

bench-sharding: .venv/.dev
	$(BIN)/python benchmarks/sharding.py $(ARGS)

bench-startup: .venv/.bench
	$(BIN)/python benchmarks/startup.py $(ARGS)

strain: .venv/.dev
	$(BIN)/python benchmarks/strain.py

conformance: .venv/.dev
	$(BIN)/python tests/conformance/sweep.py --device cpu flex --inherit --samples 3 --write-docs $(ARGS)

fuzz: .venv/.dev
	$(BIN)/python tests/fuzz/run.py $(ARGS)

fuzz-files: .venv/.dev
	$(BIN)/python tests/artifacts/fuzz_reader.py $(ARGS)

# Real models on XLA, pretrained weights (downloaded), a tensor of over 2**31 elements, and jobs
# of several processes that lose one.
test-long: .venv/.dev
	WHOLESTEP_TEST_MODELS=cpu WHOLESTEP_TEST_PRETRAINED=1 $(BIN)/python -m pytest -q tests/models
	WHOLESTEP_LARGE_TESTS=1 $(BIN)/python -m pytest -q tests/api/test_pitfalls.py -k 32_bits
	WHOLESTEP_TEST_SHARDING=1 $(BIN)/python -m pytest -q -s tests/runtime/sharding

# The page that ws.explain saves, in a real browser. Needs chromium on PATH.
test-browser: .venv/.dev
	$(BIN)/python -m pip install --no-compile --editable '.[dev,browser]'
	WHOLESTEP_TEST_BROWSER=1 $(BIN)/python -m pytest -q tests/api/test_explain.py -k browser
