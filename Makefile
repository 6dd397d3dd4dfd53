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

.PHONY: demo test bench lint wheel clean
.PHONY: test-rust test-c test-numpy test-mxnet test-torch test-install

demo: wheel $(envs)/mxnet/.ready
	PYTHONPATH=$(site):benches $(envs)/mxnet/bin/python examples/demo.py

test: test-rust test-c test-numpy test-mxnet test-torch test-install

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

# What a user does: pip, in an empty environment.
test-install:
	$(PYTHON) -m venv --clear build/install
	build/install/bin/pip install --quiet .
	build/install/bin/python -I -m roikit

$(envs)/tools/.ready: requirements/tools.txt
	test -d $(@D) || $(PYTHON) -m venv $(@D)
	$(tools)/python -m pip install --quiet -r $<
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
