# Needs Rust 1.89, a C++ compiler and Python 3.11. Everything else is installed under $(ENVS).
# `make test` also needs git, pkg-config and 8 GB of memory. It, `make bench` and `make dist` need
# x86-64 Linux and micromamba, for some hosts and the cross compilers.
# `make lint` needs rustfmt and clippy.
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

# conda-forge's Rust, which has the standard libraries of the other platforms.
cross := $(envs)/cross
cross_cargo = PATH="$(cross)/bin:$$PATH" ROIKIT_CUDA=0 CARGO_TARGET_DIR=target/cross cargo
arm := aarch64-unknown-linux-gnu
for_arm := --target $(arm) --config "target.$(arm).linker='$(cross)/bin/aarch64-conda-linux-gnu-gcc'"

# The longest come first, for `make -j`.
suites := rust cuda arm-quick install torch torch26 bench c mxnet libtorch tensorflow caffe2 mobula numpy
suites += released mmcv detectron2 onnxruntime readme transformers crate cross platforms

.PHONY: demo test fuzz bench lint wheel dist abi fit-costs gpu-kit arm-loops clean
.PHONY: test-arm test-dist $(suites:%=test-%)

demo: wheel $(envs)/mxnet/.ready
	PYTHONPATH=$(site):benches $(envs)/mxnet/bin/python examples/demo.py

test: $(suites:%=test-%)

fuzz:
	ROIKIT_CUDA=0 cargo +nightly fuzz run $(fuzz_build) attributes -- $(fuzzing)
	ROIKIT_CUDA=0 cargo +nightly fuzz run $(fuzz_build) tensors -- $(fuzzing)

bench test-bench: wheel $(foreach env,torch mxnet caffe2 tensorflow mmcv detectron2,$(envs)/$(env)/.ready)
	$(call python,torch) benches/run.py $(ARGS)

# The sweep is left out, as it builds the library again.
test-bench: ARGS = --smoke --json build/smoke.json --suites \
	roi_align roi_align_max roi_align_rotated crop_and_resize deform_conv deform_pool onnxruntime search \
	attention dcn_v3 nms paste

# The Rust code is the same without the GPU kernels.
lint: export ROIKIT_CUDA = 0
lint: $(envs)/tools/.ready $(envs)/torch/.ready
	cargo fmt --check --all
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --no-default-features -- -D warnings
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir target --no-default-features -- -D warnings
	$(tools)/ruff format --check
	$(tools)/ruff check
	$(tools)/mypy --python-executable $(envs)/torch/bin/python

wheel: $(envs)/tools/.ready
	rm -rf build/dist $(site)
	$(tools)/uv build --wheel --python $(tools)/python --out-dir build/dist
	$(tools)/python -m zipfile -e build/dist/*.whl $(site)

# The packages of a release, in dist/. They are built on x86-64 Linux, with micromamba.
dist: $(foreach env,tools cross nvcc12 dist,$(envs)/$(env)/.ready)
	$(tools)/python tools/release/build.py $(envs)

# Tests what `make dist` has written.
test-dist: $(foreach env,tools cross dist torch mxnet,$(envs)/$(env)/.ready)
	$(packages) tests/packages/test_dist.py

# Fits the factors of the CPU cost model to this machine, and writes them into the source.
fit-costs: $(envs)/fit/.ready
	ROIKIT_CUDA=0 PYTHONPATH=benches $(envs)/fit/bin/python tools/fit_costs.py $(ARGS)

# Records what include/roikit.h and the Python package have gained.
abi: wheel $(foreach env,torch mxnet caffe2,$(envs)/$(env)/.ready)
	$(tools)/python tests/packages/abi.py
	$(call python,torch) tests/released/interface.py

test-rust:
	cargo test --locked

test-crate: $(envs)/tools/.ready
	$(packages) tests/crate

# The operators' tests on aarch64, under qemu. ARGS are those of Rust's test runner. With QEMU_EXECVE,
# a test that starts its own binary again stays under qemu.
test-arm test-arm-quick: export QEMU_EXECVE = $(cross)/bin/qemu-execve-aarch64
test-arm test-arm-quick: export QEMU_LD_PREFIX = $(cross)/aarch64-conda-linux-gnu/sysroot
test-arm test-arm-quick: export QEMU_SET_ENV = \
	LD_LIBRARY_PATH=$(shell echo $(cross)/lib/gcc/aarch64-conda-linux-gnu/*)
test-arm test-arm-quick: $(cross)/.ready
	$(cross_cargo) test --locked $(for_arm) --config "target.$(arm).runner='$(QEMU_EXECVE)'" \
		--test ops -- $(ARGS)

test-arm-quick: export ROIKIT_TEST_CASES = 8
test-arm-quick: ARGS = random_cases strategies_run strategy_runs halves:: neon float_mode

# Checks the disassembly of the NEON kernels.
arm-loops: $(envs)/tools/.ready $(cross)/.ready
	RUSTFLAGS=-Csymbol-mangling-version=v0 $(cross_cargo) build --locked --release $(for_arm)
	$(cross)/bin/aarch64-conda-linux-gnu-objdump -dC --no-show-raw-insn \
		target/cross/$(arm)/release/libroikit.so | $(tools)/python tools/arm_loops.py

# Nothing is linked or run.
test-platforms: $(cross)/.ready
	RUSTFLAGS=-Dwarnings $(cross_cargo) check --locked --workspace --all-features \
		--target x86_64-pc-windows-msvc --target aarch64-apple-darwin

# After the wheel, whose build of the library it shares.
test-c: wheel
	$(tools)/cmake -S . -B build/c -G Ninja -DCMAKE_MAKE_PROGRAM=$(tools)/ninja -DROIKIT_TESTS=ON
	$(tools)/cmake --build build/c
	$(tools)/ctest --test-dir build/c --output-on-failure
	$(packages) $(foreach name,abi c cmake one_library,tests/packages/test_$(name).py)

test-cross: $(envs)/tools/.ready $(envs)/cross/.ready
	$(packages) tests/packages/test_cross.py

# Under NumPy 1 and NumPy 2.
test-numpy: wheel $(envs)/mxnet/.ready $(envs)/torch/.ready
	$(call pytest,mxnet) tests/python/numpy
	$(call pytest,torch) tests/python/numpy

test-mxnet: wheel $(envs)/mxnet/.ready $(envs)/mxnet2/.ready
	$(call pytest,mxnet) tests/python/mxnet tests/released/test_mxnet*.py
	$(call pytest,mxnet2) tests/python/mxnet/test_roi_align.py tests/python/mxnet/test_stand_in.py \
		tests/python/mxnet/test_install.py tests/python/mxnet/test_bare.py tests/released/test_mxnet*.py

test-torch: wheel $(envs)/torch/.ready
	$(call pytest,torch) tests/python/torch

test-transformers: wheel $(envs)/torch/.ready
	$(call pytest,torch) tests/python/transformers

# An older PyTorch, which still has TorchScript, runs the tests that depend most on the version.
test-torch26: wheel $(envs)/torch26/.ready
	$(call pytest,torch26) $(addprefix tests/python/torch/,$(torch26_tests))
torch26_tests = test_install.py test_install_nms.py test_revert.py test_roi_align.py test_gradients.py
torch26_tests += test_paste.py

# Against the C package that test-c has built.
test-libtorch: test-c $(envs)/torch/.ready
	$(call pytest,torch) tests/packages/test_libtorch.py

# Each host's environment lists the signatures of its own modules.
test-released: wheel $(foreach env,torch mxnet caffe2,$(envs)/$(env)/.ready)
	$(call pytest,torch) tests/released/test_interface.py tests/released/test_torch_files.py

test-readme: wheel $(envs)/mxnet/.ready $(envs)/torch/.ready
	$(call pytest,torch) tests/readme

test-tensorflow: wheel $(envs)/tensorflow/.ready $(envs)/torch/.ready
	$(call pytest,tensorflow) tests/python/tensorflow

test-mmcv test-detectron2: test-%: wheel $(envs)/%/.ready
	$(call pytest,$*) tests/python/$*

# The newest release is in PyTorch's environment, with the exporters.
test-onnxruntime: wheel $(foreach env,torch onnxruntime_oldest onnxruntime_c,$(envs)/$(env)/.ready)
	$(call pytest,torch) tests/python/onnxruntime tests/released/test_onnx_files.py
	$(call pytest,onnxruntime_oldest) -k 'not opset_22' tests/released/test_onnx_files.py \
		$(foreach name,roi_align deform_conv node_cases domain sessions float16 saving,tests/python/onnxruntime/test_$(name).py)

# The kernels and their launch code, on a stand-in for the driver.
test-cuda: wheel $(envs)/torch/.ready
	$(call pytest,torch) tests/cuda

gpu-kit: wheel
	PYTHONPATH=tests/cuda $(PYTHON) tools/gpu_kit/assemble.py build/dist/*.whl build/gpu-kit

wheel test-rust: $(nvcc)

# The other environments lend NVIDIA's headers.
test-caffe2: wheel $(foreach env,caffe2 nvcc torch curand,$(envs)/$(env)/.ready)
	$(call pytest,caffe2) tests/python/caffe2 tests/released/test_caffe2*.py

test-mobula: wheel $(envs)/mxnet/.ready $(envs)/torch/.ready
	$(call pytest,mxnet) tests/python/mobula/test_mxnet.py
	$(call pytest,torch) tests/python/mobula/test_numpy_and_torch.py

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

# Installs conda-forge's packages into the folder $(1); $(2) names them. Installs take turns, as
# micromamba can fail when several fill its package cache at once.
define conda_install
	@command -v $(MICROMAMBA) > /dev/null || { echo "$(notdir $(@D)) comes from conda-forge. Install" \
		"micromamba, or name a tool like it, as in: make MICROMAMBA=conda $(MAKECMDGOALS)" >&2; exit 1; }
	mkdir -p $(envs)
	flock $(envs)/conda.lock $(MICROMAMBA) $(if $(wildcard $(1)/conda-meta),install,create) -qy -p $(1) \
		--override-channels -c conda-forge $(2)
endef

$(foreach env,caffe2 torch26 detectron2 onnxruntime_c cross nvcc12,$(envs)/$(env)/.ready): $(envs)/%/.ready: requirements/%.txt
	$(call conda_install,$(@D),--file $<)
	touch $@

# mmcv-lite and mmdet. A compiled mmcv, which is their oracle, stays off the import path.
$(envs)/mmcv/.ready: $(addprefix requirements/,mmcv.txt mmcv-conda.txt common.txt) | $(envs)/tools/.ready
	$(call conda_install,$(@D),--file requirements/mmcv-conda.txt)
	$(call conda_install,$(@D)/compiled,--no-deps mmcv=2.2.0=cpu_py311h7c9f3be_8)
	$(tools)/uv pip install --quiet --python $(@D) -r $< --excludes requirements/excluded.txt
	touch $@

$(envs)/%/.ready: requirements/%.txt requirements/common.txt | $(envs)/tools/.ready
	test -d $(@D) || $(tools)/uv venv --quiet --python $(tools)/python $(@D)
	$(tools)/uv pip install --quiet --python $(@D) -r $< --excludes requirements/excluded.txt
	touch $@

clean:
	rm -rf build target fuzz/target
