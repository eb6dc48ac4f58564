BIN := .venv/bin
CPP := $(shell find benchmarks kernels/src tests -name '*.cpp' -o -name '*.h' | grep -v node_modules)
MANIFEST ?= examples/smollm2.yaml

.PHONY: run install install-dev test test-all test-upgrade test-release lint format generate lock images push release bench bench-cluster

run: install
	@$(BIN)/modelserver run $(MANIFEST)

install:
	@scripts/install serving

install-dev:
	@scripts/install dev

# Several engines share the cores, so an idle OpenMP thread must sleep, not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest

test: lint
	$(PYTEST) -n 3 --dist loadfile -m "not slow and not cluster and not upgrade and not release" $(TESTS)

# One build of llama.cpp then serves both .venv and the images.
test-all test-upgrade test-release bench-cluster: export LLAMA_CPP_BUILD = portable

test-all: test
	@scripts/test-tools
	$(BIN)/python -m tests.cluster.sandbox scripts/test-slow-and-cluster

test-upgrade: install-dev
	@scripts/test-tools
	$(BIN)/pytest tests/upgrade

test-release: install-dev
	@scripts/test-tools
	$(BIN)/pytest tests/release

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/python kernels/lint_kernels.py

format: install-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CPP)

generate: install
	$(BIN)/python -m modelserver_core.codegen.crd > crds/modelservers.yaml
	$(BIN)/python -m modelserver_core.codegen.docs > docs/resource.md
	$(BIN)/python scripts/list-architectures > serving/modelserver_serving/weights/known_architectures.json
	cp crds/modelservers.yaml charts/modelserver/generated/crd.yaml

lock:
	scripts/lock

images:
	@scripts/images build

push: images
	@scripts/images push $(REGISTRY)

release:
	@scripts/release build $(REGISTRY)
	@scripts/release publish $(REGISTRY)

bench: install-dev
	$(BIN)/python -m benchmarks $(ARGS)

bench-cluster: install-dev images
	@scripts/test-tools
	$(BIN)/python -m benchmarks.cluster $(ARGS)
