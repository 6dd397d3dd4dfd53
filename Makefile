# Needs Rust 1.89, a C++ compiler and Python 3.11. Everything else is installed under $(ENVS).
# `make test` also needs git, pkg-config and 8 GB of memory; it and `make bench` need micromamba, for
# Caffe2. `make lint` needs rustfmt and clippy.
ENVS ?= build/envs
PYTHON ?= python3
MICROMAMBA ?= micromamba
# A checkout of MobulaOP, which no package index has. Without one, the tests that need it skip.
MOBULA ?=
# `make fuzz` needs a nightly toolchain and cargo-fuzz. It runs each target for so many seconds.
FUZZ_SECONDS ?= 900

envs := $(abspath $(ENVS))
tools := $(envs)/tools/bin
# The wheel is unpacked once, and every environment finds it here.
site := $(CURDIR)/build/site
python = PYTHONPATH=$(site)$(MOBULA:%=:%) $(envs)/$(1)/bin/python
pytest = $(call python,$(1)) -m pytest -q
packages = PATH="$(tools):$$PATH" $(tools)/python -m pytest -q
# Tracing comparisons would take over half of the time.
fuzz_build = --codegen-units 16 --no-trace-compares
fuzzing = -max_total_time=$(FUZZ_SECONDS) -max_len=256 -len_control=0 -print_final_stats=1 -print_funcs=0

export PATH := $(PATH):$(tools)
export ROIKIT_ENVS := $(envs)
# Cargo and CMake choose their own number of jobs.
unexport MAKEFLAGS MFLAGS
# Or each of the tests' many processes would compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

# NVIDIA's wheels supply nvcc on Linux, unless ROIKIT_CUDA=0. build.rs prefers a toolkit to them.
ifeq ($(shell uname -s)$(filter 0,$(ROIKIT_CUDA)),Linux)
nvcc := $(envs)/nvcc/.ready
export ROIKIT_FALLBACK_NVCC := $(envs)/nvcc/nvidia/cu13/bin/nvcc
endif

.PHONY: demo test fuzz bench lint wheel abi clean
.PHONY: test-rust test-c test-numpy test-mxnet test-torch test-caffe2 test-mobula test-install
.PHONY: gpu-kit test-cuda test-tensorflow test-bench

demo: wheel $(envs)/mxnet/.ready
	PYTHONPATH=$(site):benches $(envs)/mxnet/bin/python examples/demo.py

# The longest come first, for `make -j`.
test: test-rust wheel test-cuda test-install test-torch test-bench test-c test-mxnet
test: test-tensorflow test-caffe2 test-mobula test-numpy

fuzz:
	ROIKIT_CUDA=0 cargo +nightly fuzz run $(fuzz_build) attributes -- $(fuzzing)
	ROIKIT_CUDA=0 cargo +nightly fuzz run $(fuzz_build) tensors -- $(fuzzing)

bench test-bench: wheel $(foreach env,torch mxnet caffe2 tensorflow,$(envs)/$(env)/.ready)
	$(call python,torch) benches/run.py $(ARGS)

# The sweep is left out, as it builds the library again.
test-bench: ARGS = --smoke --json build/smoke.json --suites roi_align crop forms deform_conv deform_pool

# The Rust code is the same without the GPU kernels.
lint: export ROIKIT_CUDA = 0
lint: $(envs)/tools/.ready
	cargo fmt --check
	cargo clippy --all-targets -- -D warnings
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --manifest-path fuzz/Cargo.toml --target-dir target --no-default-features -- -D warnings
	$(tools)/ruff format --check
	$(tools)/ruff check
	$(tools)/mypy

wheel: $(envs)/tools/.ready
	rm -rf build/dist $(site)
	$(tools)/uv build --quiet --wheel --python $(tools)/python --out-dir build/dist
	$(tools)/python -m zipfile -e build/dist/*.whl $(site)

# Records what include/roikit.h has gained.
abi: $(envs)/tools/.ready
	$(tools)/python tests/packages/abi.py

test-rust:
	cargo test

# After the wheel, whose build of the library it shares.
test-c: wheel
	$(tools)/cmake -S . -B build/c -G Ninja -DCMAKE_MAKE_PROGRAM=$(tools)/ninja -DROIKIT_TESTS=ON
	$(tools)/cmake --build build/c
	$(tools)/ctest --test-dir build/c --output-on-failure
	$(packages) tests/packages/test_abi.py tests/packages/test_c.py

# Under NumPy 1 and NumPy 2.
test-numpy: wheel $(envs)/mxnet/.ready $(envs)/torch/.ready
	$(call pytest,mxnet) tests/python/test_numpy*.py
	$(call pytest,torch) tests/python/test_numpy*.py

test-mxnet: wheel $(envs)/mxnet/.ready $(envs)/mxnet2/.ready
	$(call pytest,mxnet) tests/python/test_mxnet*.py
	$(call pytest,mxnet2) tests/python/test_mxnet.py

test-torch: wheel $(envs)/torch/.ready
	$(call pytest,torch) tests/python/test_torch*.py

test-tensorflow: wheel $(envs)/tensorflow/.ready $(envs)/torch/.ready
	$(call pytest,tensorflow) tests/python/test_tensorflow*.py

# The kernels and their launch code, on a stand-in for the driver.
test-cuda: wheel $(envs)/torch/.ready
	$(call pytest,torch) tests/cuda

gpu-kit:
	$(PYTHON) tests/cuda/artifacts.py build/gpu-kit

wheel test-rust gpu-kit: $(nvcc)

test-caffe2: wheel $(envs)/caffe2/.ready
	$(call pytest,caffe2) tests/python/test_caffe2*.py

test-mobula: wheel $(envs)/mxnet/.ready $(envs)/torch/.ready
	$(call pytest,mxnet) tests/python/test_mobula_mxnet.py
	$(call pytest,torch) tests/python/test_mobula_glue.py

# Caffe2's environment lends its Python 3.8.
test-install: wheel $(envs)/caffe2/.ready
	$(packages) tests/packages/test_install.py

$(envs)/tools/.ready: requirements/tools.txt
	test -d $(@D) || $(PYTHON) -m venv $(@D)
	$(tools)/python -m pip install --quiet -r $<
	touch $@

$(envs)/nvcc/.ready: requirements/nvcc.txt | $(envs)/tools/.ready
	$(tools)/uv pip install --quiet --python $(tools)/python --target $(@D) -r $<
	touch $@

$(envs)/caffe2/.ready: requirements/caffe2.txt
	@command -v $(MICROMAMBA) > /dev/null || { echo "Caffe2 comes from conda-forge. Install" \
		"micromamba, or name a tool like it, as in: make MICROMAMBA=conda $(MAKECMDGOALS)" >&2; exit 1; }
	$(MICROMAMBA) $(if $(wildcard $(@D)/conda-meta),install,create) -qy -p $(@D) \
		--override-channels -c conda-forge --file $<
	touch $@

$(envs)/%/.ready: requirements/%.txt requirements/common.txt | $(envs)/tools/.ready
	test -d $(@D) || $(tools)/uv venv --quiet --python $(tools)/python $(@D)
	$(tools)/uv pip install --quiet --python $(@D) -r $< --excludes requirements/excluded.txt
	touch $@

clean:
	rm -rf build target fuzz/target
