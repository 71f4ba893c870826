# Every target but test-gpu sets up what it needs in .venv and build/. None of them needs root.

DEFAULT_MODEL := HuggingFaceTB/SmolLM2-1.7B-Instruct
VENV := .venv
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# Each test process starts servers and loads models of its own.
TEST_JOBS ?= 2

SHELL := bash
export PATH := $(abspath $(VENV))/bin:$(PATH)
export MODEL PYTHON
# Container images often set this, and then each process would compile all of the checkout again.
unexport PYTHONDONTWRITEBYTECODE

INSTALL := $(VENV)/bin/python -m pip install --disable-pip-version-check
# Without isolation the build folder stays valid, so only what has changed is compiled again.
INSTALL_PROJECT := $(INSTALL) --no-build-isolation --editable
NATIVE_SOURCES := CMakeLists.txt $(shell find csrc)

.PHONY: help serve build test test-python test-native test-asan test-tsan test-arm test-gpu lint \
	format docs fuzz surface dist check-dist clean
.NOTPARALLEL:

help:
	@echo "make serve        serve a model on 127.0.0.1:8000; MODEL=ID picks it, ARGS=... adds flags"
	@echo "make build        only set up $(VENV) and compile"
	@echo "make test         run the native and the Python tests; ARGS=... goes to pytest"
	@echo "make test-asan    run the native tests under AddressSanitizer and UBSan"
	@echo "make test-tsan    run them under ThreadSanitizer"
	@echo "make test-arm     cross-compile them for Arm and run them under qemu"
	@echo "make test-gpu     test and measure the CUDA backend on a GPU, with no network"
	@echo "make fuzz         fuzz each parser for ten minutes; ARGS=... picks targets and --seconds"
	@echo "make lint         run ruff, mypy and import-linter"
	@echo "make format       format the Python code"
	@echo "make docs         write the reference in docs/settings.md again"
	@echo "make surface      write the snapshot of defaults and public names again"
	@echo "make dist         write a source package and a wheel to dist/"
	@echo "make check-dist   install that wheel afresh, serve from it, and try it on an old CPU"
	@echo "make clean        remove $(VENV) and build/"

serve: build
	exec $(VENV)/bin/ebbtide serve "$${MODEL:-$(DEFAULT_MODEL)}" $(ARGS)

build: $(VENV)/.built

test: test-native test-python

# Files go out in the order of their paths, so that a package's servers are started only once.
test-python: $(VENV)/.extra-test
	$(VENV)/bin/python -m pytest --numprocesses $(TEST_JOBS) --dist loadfile \
		--no-loadscope-reorder $(ARGS)

# It installs nothing, so that it works where there is no network.
test-gpu:
	@scripts/test_gpu.sh $(ARGS)

fuzz: $(VENV)/.extra-fuzz
	$(VENV)/bin/python -m fuzz $(ARGS)

lint: $(VENV)/.extra-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

format: $(VENV)/.extra-lint
	$(VENV)/bin/ruff check --select I --fix .
	$(VENV)/bin/ruff format .

docs: build
	$(VENV)/bin/python scripts/settings_reference.py

surface: build
	$(VENV)/bin/python -m scripts.public_surface

dist: $(VENV)/.extra-release
	scripts/build_release.sh $(VENV)/bin/python

check-dist: $(VENV)/.tools
	.ci/check_base_install dist/*.whl

clean:
	rm -rf $(VENV) build

# The environment. Each stamp file records a step that has been done.

$(VENV)/.tools: pyproject.toml
	@scripts/set_up_venv.sh $(VENV)
	@touch $@

$(VENV)/.built: $(VENV)/.tools $(NATIVE_SOURCES)
	@scripts/check_compiler.sh $(VENV)/bin/python
	@echo "Installing the dependencies and compiling. The first time takes a minute or two."
	$(INSTALL_PROJECT) . --quiet
	@touch $@

# Most of an extra's modules are never imported, so none is compiled ahead.
$(VENV)/.extra-%: pyproject.toml | $(VENV)/.built
	@echo "Installing the $* extra."
	$(INSTALL_PROJECT) '.[$*]' --quiet --no-compile
	@touch $@

# The native tests, built in a folder for each way of running them.

SANITIZE := -g1 -O1 -fno-omit-frame-pointer -fno-sanitize-recover=all
ARM_COMPILER := aarch64-linux-gnu-g++

test-native: OPTIONS := -DCMAKE_BUILD_TYPE=Release
test-asan: OPTIONS := -DCMAKE_CXX_FLAGS="$(SANITIZE) -fsanitize=address,undefined"
test-tsan: OPTIONS := -DCMAKE_CXX_FLAGS="$(SANITIZE) -fsanitize=thread"
test-arm: OPTIONS := -DCMAKE_CXX_FLAGS="-O3" -DCMAKE_CXX_COMPILER=$(ARM_COMPILER) \
	-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	-DCMAKE_CROSSCOMPILING_EMULATOR="qemu-aarch64;-L;/usr/aarch64-linux-gnu"
# The sanitizers of older compilers crash at random with the address randomisation of new kernels.
test-asan test-tsan: LAUNCH = $(shell setarch -R true 2>/dev/null && echo setarch -R)
test-arm: arm-tools

test-native test-asan test-tsan test-arm: $(VENV)/.tools
	@scripts/check_compiler.sh
	cmake -S . -B build/$@ -G Ninja --log-level=WARNING -DEBBTIDE_NATIVE_TESTS=ON $(OPTIONS)
	cmake --build build/$@ --parallel $(JOBS)
	cd build/$@ && $(LAUNCH) ctest --output-on-failure --no-tests=error --timeout 600 -j $(JOBS)

.PHONY: arm-tools
arm-tools:
	@hash $(ARM_COMPILER) qemu-aarch64 2>/dev/null || { \
		echo "error: no Arm cross-compiler or emulator. On Debian or Ubuntu:" \
			"sudo apt-get install g++-aarch64-linux-gnu qemu-user" >&2; exit 1; }
