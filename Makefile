PYTHON ?= python3
BIN := .venv/bin
UV ?= uv
VERSIONS ?= build/versions
NEWEST_PYTHON ?= >=3.12
OLDEST_PYTHON ?= 3.11
AARCH64 ?= build/aarch64
AARCH64_CPU ?= neoverse-n1

.PHONY: demo test lint format bench bench-docs bench-autograd bench-sharding bench-startup
.PHONY: bench-revision strain conformance fuzz fuzz-files fuzz-sizes test-long test-browser bench-loops
.PHONY: test-remote fuzz-remote bench-remote test-libraries bench-pieces bench-sizes fuzz-state
.PHONY: bench-generation bench-real bench-distributed test-distributed
.PHONY: gpu-check gpu-plan gpu-compile test-triton test-wgpu test-newest test-oldest test-aarch64

# pip compiles nothing below, so Python has to keep the bytecode of what it imports.
unexport PYTHONDONTWRITEBYTECODE

# No measurement or sweep is served by the user's cache, or fills it.
bench-autograd bench-distributed bench-pieces bench-sharding strain conformance: export WHOLESTEP_CACHE_MB = 0
test-remote fuzz-remote bench-remote: export WHOLESTEP_CACHE_MB = 0
fuzz fuzz-files fuzz-sizes fuzz-state gpu-check test-wgpu: export WHOLESTEP_CACHE_MB = 0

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

# OpenVINO's one other dependency is its telemetry.
.venv/.engines: .venv/.bench
	$(BIN)/python -m pip install --no-compile --editable '.[dev,bench,engines]'
	$(BIN)/python -m pip install --no-compile --no-deps openvino
	touch $@

.venv/.libraries: .venv/.dev
	$(BIN)/python -m pip install --no-compile --editable '.[dev,libraries]'
	touch $@

demo: .venv/.base
	$(BIN)/wholestep demo

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2

# Jobs from public libraries against eager. It ends with the compiled share of each.
test-libraries: .venv/.libraries
	WHOLESTEP_TEST_LIBRARIES=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile tests/libraries $(ARGS)

# mypy and import-linter cannot see through the editable install's folder mapping, so they check a copy.
lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lib build/types
	$(BIN)/python -m pip install --quiet --no-deps --target build/types .
	MYPYPATH=build/types $(BIN)/mypy -p wholestep
	PYTHONPATH=build/types $(BIN)/lint-imports --no-cache

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# ARGS="--help" lists the parts. bench-docs puts the results into docs/performance.md.
bench: .venv/.bench
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-real: .venv/.engines
	$(BIN)/python benchmarks/real.py $(ARGS)

bench-docs: .venv/.bench
	$(BIN)/python benchmarks/report.py --write-docs

# ARGS names a git revision, and then any workloads.
bench-revision: .venv/.dev
	$(BIN)/python benchmarks/compare_revisions.py $(ARGS)

bench-autograd: .venv/.dev
	$(BIN)/python benchmarks/autograd.py $(ARGS)

bench-pieces: .venv/.dev
	$(BIN)/python benchmarks/pieces.py $(ARGS)

bench-distributed: .venv/.dev
	$(BIN)/python benchmarks/torch_distributed.py $(ARGS)

bench-sharding: .venv/.dev
	$(BIN)/python benchmarks/sharding.py $(ARGS)

bench-startup: .venv/.bench
	$(BIN)/python benchmarks/startup.py $(ARGS)

bench-remote: .venv/.dev
	PYTHONPATH=tests $(BIN)/python benchmarks/remote.py $(ARGS)

bench-loops: .venv/.dev
	$(BIN)/python benchmarks/loops.py $(ARGS)

bench-generation: .venv/.bench
	$(BIN)/python benchmarks/generation.py $(ARGS)

bench-sizes: .venv/.bench
	$(BIN)/python benchmarks/sizes.py $(ARGS)

strain: .venv/.dev
	$(BIN)/python benchmarks/strain.py

conformance: .venv/.dev
	$(BIN)/python tests/conformance/sweep.py --device cpu flex --inherit --samples 3 --write-docs $(ARGS)

fuzz: .venv/.dev
	$(BIN)/python tests/fuzz/run.py $(ARGS)

# Programs over Python state, each against eager over ten calls.
fuzz-state: .venv/.dev
	$(BIN)/python tests/fuzz/run_state.py $(ARGS)

fuzz-files: .venv/.dev
	$(BIN)/python tests/runtime/artifact/fuzz_reader.py $(ARGS)

fuzz-remote: .venv/.dev
	PYTHONPATH=tests $(BIN)/python tests/runtime/backends/remote/fuzz_messages.py $(ARGS)
	PYTHONPATH=tests $(BIN)/python tests/runtime/backends/remote/fuzz_messages.py --device cpu --rounds 1000 --seed 1

fuzz-sizes: .venv/.dev
	$(BIN)/python tests/fuzz/sizes.py
	$(BIN)/python tests/capture/dynamic/opinfo_sizes.py $(ARGS)

# Real models on XLA, pretrained weights (downloaded), a tensor of over 2**31 elements, gradients
# on every back end, and jobs of several processes that lose one.
test-long: .venv/.dev
	WHOLESTEP_TEST_MODELS=xla:cpu WHOLESTEP_TEST_PRETRAINED=1 $(BIN)/python -m pytest -q tests/models tests/test_docs.py
	WHOLESTEP_LARGE_TESTS=1 $(BIN)/python -m pytest -q tests/api/test_pitfalls.py -k 32_bits
	WHOLESTEP_TEST_DEVICES="cpu xla:cpu tch triton:interpret" $(BIN)/python -m pytest -q tests/capture/autodiff
	WHOLESTEP_TEST_ARCHITECTURES=1 $(BIN)/python -m pytest -q tests/capture/autodiff/test_real_models.py
	WHOLESTEP_TEST_SHARDING=1 $(BIN)/python -m pytest -q -s tests/runtime/sharding

# Jobs on torch.distributed: two and four processes, lost ones, and two network namespaces.
test-distributed: .venv/.dev
	WHOLESTEP_TEST_DISTRIBUTED=1 $(BIN)/python -m pytest -q -rs -s tests/torch_distributed $(ARGS)

# Every test that takes a device, and the random programs, through a server on loopback.
test-remote: .venv/.dev
	WHOLESTEP_TEST_DEVICES=remote $(BIN)/python tests/remote_support.py $(BIN)/python -m pytest -q -k remote
	$(BIN)/python tests/remote_support.py $(BIN)/python tests/fuzz/run.py --devices remote --count 300

# The tests with the newest release of every dependency, in an environment of their own. Needs uv.
test-newest:
	$(UV) venv --allow-existing --python '$(NEWEST_PYTHON)' $(VERSIONS)/newest
	$(UV) pip install --python $(VERSIONS)/newest --upgrade --editable '.[dev]'
	$(VERSIONS)/newest/bin/python -m pytest -q $(ARGS)

# The same with each lower bound in pyproject.toml as the exact release.
test-oldest:
	$(UV) venv --allow-existing --python '$(OLDEST_PYTHON)' $(VERSIONS)/oldest
	grep -oE '[a-z_-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > $(VERSIONS)/oldest.txt
	$(UV) pip install --python $(VERSIONS)/oldest --constraints $(VERSIONS)/oldest.txt --editable '.[dev]'
	$(VERSIONS)/oldest/bin/python -m pytest -q $(ARGS)

# Debian's Python for AArch64, unpacked and not installed. Needs Debian's mmdebstrap.
$(AARCH64)/root:
	mkdir -p $(AARCH64)
	mmdebstrap --variant=extract --architectures=arm64 --include=python3.11,libstdc++6 bookworm $@.part
	mv $@.part $@

# The CPU's kernels, generated and run by an emulated AArch64 process. Needs uv and qemu-user.
# These tests need no torch, apart from conftest.py.
test-aarch64: $(AARCH64)/root
	$(UV) pip install --python-platform aarch64-manylinux_2_28 --python-version 3.11 \
		--target $(AARCH64)/packages llvmlite numpy 'ml_dtypes!=0.7.0' networkx tqdm xxhash pytest
	rm -rf build/lib
	$(UV) pip install --no-deps --reinstall --target $(AARCH64)/packages .
	WHOLESTEP_VERIFY=1 PYTHONPATH=$(AARCH64)/packages qemu-aarch64 -cpu $(AARCH64_CPU) -L $(AARCH64)/root \
		$(AARCH64)/root/usr/bin/python3.11 -m pytest -q --noconftest $(or $(ARGS),tests/lowering/cpu)

# The page that ws.explain saves, in a real browser. Needs chromium on PATH.
test-browser: .venv/.dev
	$(BIN)/python -m pip install --no-compile --editable '.[dev,browser]'
	WHOLESTEP_TEST_BROWSER=1 $(BIN)/python -m pytest -q tests/api/explanation/test_explain.py -k browser

# Installs nothing: with no .venv, it uses the packages that $(PYTHON) has.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu_check.py $(ARGS)

gpu-plan: .venv/.dev
	$(BIN)/python benchmarks/gpu_plan.py $(ARGS)

# Triton keeps each kernel on disk, so a run that was cut short goes on where it stopped.
gpu-compile: .venv/.dev
	$(BIN)/python benchmarks/gpu_plan.py --compile $(ARGS)

# Every test that takes a device, the random programs and OpInfo, in Triton's interpreter.
test-triton: .venv/.dev
	WHOLESTEP_TEST_DEVICES=triton:interpret $(BIN)/python -m pytest -q -k "triton and not other_back_ends"
	$(BIN)/python tests/fuzz/run.py --devices triton:interpret --count 500
	$(BIN)/python tests/conformance/sweep.py --device triton:interpret --samples 1 --results build/triton.jsonl

# The same on a WebGPU adapter: with its own features and limits, and with WebGPU's defaults.
# Unlike `cpu`, these devices run a custom op, so the test that it is refused is left out.
test-wgpu: .venv/.dev
	WHOLESTEP_TEST_DEVICES="wgpu wgpu:baseline" $(BIN)/python -m pytest -q -k "(wgpu or wgsl) and not other_back_ends"
	$(BIN)/python tests/fuzz/run.py --devices wgpu wgpu:baseline --count 100
	$(BIN)/python tests/conformance/sweep.py --device wgpu wgpu:baseline --samples 1 --results build/wgpu.jsonl
