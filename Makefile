# Each target does its own set-up: system packages when missing, then .venv, then build/.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
JOBS ?= $(shell nproc)
export PATH := $(VENV)/bin:$(PATH)
export PYTHONPATH := $(CURDIR)/build/python
# Lets ccache work with precompiled headers.
export CCACHE_SLOPPINESS := pch_defines,time_macros,include_file_mtime,include_file_ctime
# Lets the wheel of `test-package` reuse the objects of build/.
export CCACHE_BASEDIR := $(CURDIR)
# uv installs no bytecode. Unless Python may keep it, each process of the tests compiles PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

SYSTEM_PACKAGES := ccache g++ libboost-context-dev libgmock-dev libgtest-dev python3-dev python3-venv
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
INSTALL := $(VENV)/bin/uv pip install --quiet --python $(VENV)
CONFIGURE := cmake -S . -G Ninja --fresh -DPython_EXECUTABLE=$(VENV)/bin/python
TOOLKIT := $(strip $(foreach root,$(CUDA_HOME) /usr/local/cuda, \
  $(and $(wildcard $(root)/lib64/libnvrtc.so.13),$(wildcard $(root)/bin/nvcc))))
GPU := $(wildcard /dev/nvidiactl /dev/dxg)
CXX_FILES = $(shell find bench examples include python src tests -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')
# Idle OpenMP threads would spin on the cores that the other workers need.
PYTEST := OMP_WAIT_POLICY=passive \
  pytest --numprocesses $(JOBS) --maxprocesses 4 --dist worksteal --timeout 600
TORCH_TESTS = $(wildcard $(patsubst %,tests/python/test_%.py, \
  autograd backend* inside_compile opinfo torch transformers))

.PHONY: demo test build bench bench-wide lint lint-quick lint-tidy format clean
.PHONY: test-cpp test-downloads test-newest-torch test-package plan-dumps system-packages

demo: build/build.ninja
	ninja -C build -j $(JOBS) demo
	build/examples/demo

build: build/build.ninja
	ninja -C build -j $(JOBS)

# PyTorch and JAX download while the C++ builds and runs.
test:
	$(MAKE) --no-print-directory -j 2 test-cpp $(VENV)/test.stamp
	$(PYTEST)

test-downloads: build $(VENV)/test.stamp
	$(PYTEST) -m downloads

# The kernels do not depend on PyTorch's release, so this run does not compile them for each GPU.
test-newest-torch: build $(VENV)/test.stamp
	$(INSTALL) --target $(VENV)/newest-torch --upgrade torch
	PYTHONPATH=$(VENV)/newest-torch:$(PYTHONPATH) WARPFUSE_ALSO_COMPILE= $(PYTEST) $(TORCH_TESTS)

test-cpp: build
	ctest --test-dir build --parallel $(JOBS) --output-on-failure --no-tests=error

test-package: build $(VENV)/test.stamp
	tests/package/check

# The tests fail, since no call runs. See docs/development.md.
plan-dumps: export WARPFUSE_PLAN_DUMPS := $(CURDIR)/build/plan-dumps
plan-dumps: build $(VENV)/test.stamp
	rm -rf $(WARPFUSE_PLAN_DUMPS)
	python bench/plans.py
	-$(PYTEST) --quiet --tb=no --timeout 20 -m 'not distributed and not downloads'

bench: build $(VENV)/test.stamp
	python bench/run.py $(OPTIONS)

bench-wide: build $(VENV)/bench.stamp
	python bench/wide.py $(OPTIONS)

lint: lint-quick lint-tidy

lint-quick: $(VENV)/lint.stamp
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff check
	ruff format --check
	mypy

lint-tidy: $(VENV)/lint.stamp
	$(CONFIGURE) -B build/lint --log-level WARNING
	run-clang-tidy.py -quiet -j $(JOBS) -p build/lint '^$(CURDIR)/(bench|examples|python|src|tests)/'

format: $(VENV)/lint.stamp
	clang-format -i $(CXX_FILES)
	ruff check --select I --fix
	ruff format

clean:
	rm -rf build $(VENV)

build/build.ninja: $(VENV)/build.stamp
	$(CONFIGURE) -B build -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_UNITY_BUILD=ON

system-packages:
	@if command -v dpkg-query > /dev/null && \
	  [ "$$(dpkg-query -Wf '$${db:Status-Status}\n' $(SYSTEM_PACKAGES) 2>&1 | sort -u)" != installed ]; \
	then $(SUDO) apt-get update && \
	  $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y $(SYSTEM_PACKAGES); fi

$(VENV)/pyvenv.cfg: | system-packages
	$(PYTHON) -m venv $(VENV)

# The build requirements of pyproject.toml, less NVIDIA's wheels where a toolkit has their contents.
$(VENV)/build.stamp: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install --quiet --no-compile 'uv>=0.8'
	$(INSTALL) cmake ninja tomli
	$(VENV)/bin/python -c 'import sys, tomli; \
	  print(*tomli.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
	  < pyproject.toml > $(VENV)/build.txt
	$(if $(TOOLKIT),sed -i /^nvidia-/d $(VENV)/build.txt)
	$(INSTALL) --requirements $(VENV)/build.txt
	touch $@

# PyTorch pins an older CUDA runtime, which must not replace the one that belongs to our nvcc.
$(VENV)/test.stamp: $(VENV)/build.stamp
	$(INSTALL) --overrides $(VENV)/build.txt --group test $(if $(GPU),--group gpu-test)
	touch $@

$(VENV)/bench.stamp: $(VENV)/test.stamp
	$(INSTALL) --overrides $(VENV)/build.txt --group test --group bench
	touch $@

$(VENV)/lint.stamp: $(VENV)/build.stamp
	$(INSTALL) --group lint
	touch $@
