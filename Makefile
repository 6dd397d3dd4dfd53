# Needs Rust, a C++ compiler and Python 3.11. Everything else is installed under $(ENVS).
# `make bench` also needs micromamba, for Caffe2.
ENVS ?= build/envs
PYTHON ?= python3
MICROMAMBA ?= micromamba

envs := $(abspath $(ENVS))
tools := $(envs)/tools/bin
# The wheel is unpacked once, and every environment finds it here.
site := $(CURDIR)/build/site
python = PYTHONPATH=$(site) $(envs)/$(1)/bin/python
pytest = $(call python,$(1)) -m pytest -q

export PATH := $(PATH):$(tools)

# NVIDIA's wheels supply nvcc on Linux, unless ROIKIT_CUDA=0. build.rs prefers a toolkit to them.
ifeq ($(shell uname -s)$(filter 0,$(ROIKIT_CUDA)),Linux)
nvcc := $(envs)/nvcc/.ready
export ROIKIT_FALLBACK_NVCC := $(envs)/nvcc/nvidia/cu13/bin/nvcc
endif

.PHONY: demo test bench lint wheel clean
.PHONY: gpu-kit test-cuda
.PHONY: test-rust test-c test-numpy test-mxnet test-torch test-install

demo: wheel $(envs)/mxnet/.ready
	PYTHONPATH=$(site):benches $(envs)/mxnet/bin/python examples/demo.py

test: test-rust test-c test-numpy test-mxnet test-torch test-cuda test-install

bench: wheel $(envs)/torch/.ready $(envs)/mxnet/.ready $(envs)/caffe2/.ready
	ROIKIT_ENVS=$(envs) $(call python,torch) benches/run.py $(ARGS)

lint: $(envs)/tools/.ready
	cargo fmt --check
	cargo clippy --all-targets -- -D warnings
	$(tools)/ruff format --check
	$(tools)/ruff check
	$(tools)/mypy

wheel: $(envs)/tools/.ready
	rm -rf build/dist $(site)
	$(tools)/uv build --quiet --wheel --python $(tools)/python --out-dir build/dist
	$(tools)/python -m zipfile -e build/dist/*.whl $(site)

test-rust:
	cargo test

test-c: $(envs)/tools/.ready
	$(tools)/cmake -S . -B build/c -G Ninja -DCMAKE_MAKE_PROGRAM=$(tools)/ninja -DROIKIT_TESTS=ON
	$(tools)/cmake --build build/c
	$(tools)/ctest --test-dir build/c --output-on-failure

# Under NumPy 1 and NumPy 2.
test-numpy: wheel $(envs)/mxnet/.ready $(envs)/torch/.ready
	$(call pytest,mxnet) tests/python/test_numpy*.py
	$(call pytest,torch) tests/python/test_numpy*.py

test-mxnet: wheel $(envs)/mxnet/.ready
	$(call pytest,mxnet) tests/python/test_mxnet*.py

test-torch: wheel $(envs)/torch/.ready
	$(call pytest,torch) tests/python/test_torch*.py

# The kernels and their launch code, on a stand-in for the driver.
test-cuda: wheel $(envs)/torch/.ready
	$(call pytest,torch) tests/cuda

gpu-kit:
	$(PYTHON) tests/cuda/artifacts.py build/gpu-kit

lint wheel test-rust test-c gpu-kit: $(nvcc)

# What a user does: pip, in an empty environment.
test-install:
	$(PYTHON) -m venv --clear build/install
	env -u ROIKIT_FALLBACK_NVCC build/install/bin/pip install --quiet .
	build/install/bin/python -I -m roikit

$(envs)/tools/.ready: requirements/tools.txt
	test -d $(@D) || $(PYTHON) -m venv $(@D)
	$(tools)/python -m pip install --quiet -r $<
	touch $@

$(envs)/nvcc/.ready: requirements/nvcc.txt | $(envs)/tools/.ready
	$(tools)/uv pip install --quiet --python $(tools)/python --target $(@D) -r $<
	touch $@

$(envs)/caffe2/.ready: requirements/caffe2.txt
	$(MICROMAMBA) $(if $(wildcard $(@D)/conda-meta),install,create) -qy -p $(@D) -c conda-forge -f $<
	touch $@

$(envs)/%/.ready: requirements/%.txt requirements/common.txt | $(envs)/tools/.ready
	test -d $(@D) || $(tools)/uv venv --quiet --python $(tools)/python $(@D)
	$(tools)/uv pip install --quiet --python $(@D) -r $<
	touch $@

clean:
	rm -rf build target
