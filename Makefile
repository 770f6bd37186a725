# Every target sets up what it needs in .venv. Python 3.11, a Rust toolchain, g++ and make must be installed.

PYTHON ?= python3.11
OTHER_PYTHON ?= python3.13
FREE_THREADED_PYTHON ?= python3.14t
BIN := .venv/bin
FREE_THREADED := $(CURDIR)/target/free-threaded
QUICK_TESTS := tests/actors tests/streams tests/sharing/test_load.py tests/training/test_usual_loop.py \
	$(addprefix tests/calls/test_,functions.py references.py event_loop.py) \
	$(addprefix tests/values/test_,plain_values.py simple_objects.py) tests/package/test_structure.py
MANIFESTS := Cargo.toml benchmarks/rust/Cargo.toml fuzz/Cargo.toml
# pyo3 builds against the interpreter that it finds, and builds again whenever that changes.
export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)

.PHONY: build demo bench quick test test-rust test-loom test-python test-cudasim test-slow test-release test-free-threaded test-gpu soak conformance freeze-release lint lint-rust lint-python format
.NOTPARALLEL:

build: .venv/installed
	$(BIN)/maturin develop --release --locked

demo: build
	$(BIN)/farcall run python examples/parameter_server.py

# For example: make bench ARGS="compare --link tcp --strict"
bench: build
	$(BIN)/python -m pip install --quiet --requirement requirements-bench.txt
	$(BIN)/python -m benchmarks $(ARGS)

# About a minute, for use while editing. Its build of the extension is quick to make, and too slow to time.
quick: export CARGO_TARGET_DIR := target/quick
quick: export CARGO_INCREMENTAL := 1
quick: export CARGO_PROFILE_RELEASE_LTO := off
quick: export CARGO_PROFILE_RELEASE_CODEGEN_UNITS := 16
quick: export CARGO_PROFILE_RELEASE_OPT_LEVEL := 1
quick: build lint-python
	cargo fmt --all --check
	$(BIN)/pytest --numprocesses 2 --quiet $(QUICK_TESTS)

# Installing torch and linking the release build each take minutes of one core, so Rust is checked meanwhile.
test: $(BIN)/python
	$(MAKE) lint-python build & building=$$!; \
		$(MAKE) lint-rust test-rust; checked=$$?; \
		wait $$building && exit $$checked
	$(MAKE) test-python test-cudasim conformance

# Many tests wait, so more threads than cores are worthwhile.
test-rust:
	RUST_TEST_THREADS=4 cargo test --locked --workspace --exclude farcall-python

# A target directory of its own keeps the flag from invalidating every other build.
test-loom:
	RUSTFLAGS="--cfg loom" cargo test --locked --target-dir target/loom -p farcall-link --lib ring

# Many tests wait, so a third process keeps two cores busy.
test-python: build
	$(BIN)/pytest --numprocesses 3 --dist worksteal

test-cudasim: build
	tests/cudasim/run pytest --numprocesses 2 -m gpu tests/gpu tests/channels

# Four of torch's CUDA tests multiply large matrices, which takes the simulator minutes.
test-slow: build test-loom
	$(BIN)/python -m pip install --quiet --requirement requirements-libraries.txt
	$(BIN)/pytest -m slow
	tests/cudasim/run python tests/conformance/run.py --tier cuda -j 1 --limit 600

# Needs Python 3.13 too. It makes three release builds, and installs a second torch under target/.
test-release: .venv/installed
	$(OTHER_PYTHON) -m venv target/oldest-torch
	target/oldest-torch/bin/python -m pip install --quiet --requirement requirements-oldest-torch.txt
	OLDEST_TORCH=$(CURDIR)/target/oldest-torch/bin/python $(BIN)/pytest tests/release/release.py --timeout=3600

# Needs a free-threaded Python 3.14. It installs a second torch, and the wheel that it builds, under target/.
# For example: make test-free-threaded ARGS="tests/calls"
test-free-threaded: export VIRTUAL_ENV := $(FREE_THREADED)/venv
test-free-threaded: export PATH := $(FREE_THREADED)/venv/bin:$(PATH)
# Parts of torch import triton, which would turn the GIL on.
test-free-threaded: export PYTHON_GIL := 0
test-free-threaded: $(FREE_THREADED)/venv/installed
	rm -rf $(FREE_THREADED)/wheel
	$(VIRTUAL_ENV)/bin/maturin build --release --locked --interpreter $(VIRTUAL_ENV)/bin/python \
		--target-dir $(FREE_THREADED)/build --out $(FREE_THREADED)/wheel
	$(VIRTUAL_ENV)/bin/python -m pip install --quiet --force-reinstall --no-deps $(FREE_THREADED)/wheel/*.whl
	$(VIRTUAL_ENV)/bin/pytest --numprocesses 3 --dist worksteal $(ARGS)

# Needs root, iproute2 and nftables. For example: SOAK_SECONDS=60 SOAK_GROUP=fixed make soak
soak: build
	$(BIN)/pytest tests/soak/soak.py --timeout=0

# Needs a real GPU. Most of torch's tests need two or more.
test-gpu: build
	$(BIN)/python tests/gpu/check.py
	$(BIN)/python tests/conformance/run.py --tier cuda sparse --allow-skips -j 1 $(ARGS)

# Many of these wait too.
conformance: build
	$(BIN)/python tests/conformance/run.py -j 3 $(ARGS)

# Run on the commit of a release: later ones are tested against what it records.
freeze-release: build
	$(BIN)/python tests/released/freeze.py .

lint: lint-rust lint-python

lint-rust: $(BIN)/python
	set -e; for manifest in $(MANIFESTS); do \
		cargo fmt --manifest-path $$manifest --all --check; \
		cargo clippy --manifest-path $$manifest --target-dir target --locked --workspace --all-targets -- -D warnings; \
	done

lint-python: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: .venv/installed
	set -e; for manifest in $(MANIFESTS); do cargo fmt --manifest-path $$manifest --all; done
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: requirements-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	touch $@

$(FREE_THREADED)/venv/bin/python:
	$(FREE_THREADED_PYTHON) -m venv $(FREE_THREADED)/venv

$(FREE_THREADED)/venv/installed: requirements-free-threaded.txt requirements-dev.txt | $(FREE_THREADED)/venv/bin/python
	$(FREE_THREADED)/venv/bin/python -m pip install --quiet --requirement requirements-free-threaded.txt
	touch $@
