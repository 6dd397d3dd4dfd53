"""The real kernel source and launch code on the stand-in, and proof that faults in them show."""

import ctypes as c
import re
import subprocess

import artifacts
import pytest

# Selects every test of tests/ops that can run on a GPU: see the naming rule in its main.rs.
GPU_TESTS = "gpu"
QUICK = "::quick_"
# On so narrow a grid each block takes several tasks, and reuses its shared memory.
ORDERS = ({"max_grid": 3}, {"max_grid": 3, "reversed": 1})
BARRIERS = [
    f"{file}:{number}"
    for file in sorted(artifacts.ROOT.glob("cuda/*/*"))
    for number, line in enumerate(file.read_text().splitlines(), 1)
    if "__syncthreads" in line
]


def of_all_modules(generated, extension):
    return "".join(file.read_text() for file in generated.glob(f"modules/*.{extension}"))


def test_every_test_that_needs_a_gpu_is_named_so():
    listing = subprocess.check_output([artifacts.tester()[0], "--list", "--ignored"], text=True)
    needs_gpu = set(re.findall(r"(\S+): test", listing))
    assert needs_gpu and [name for name in needs_gpu if GPU_TESTS not in name] == []


@pytest.mark.parametrize("settings", [{"sanitized": True}, ORDERS[1]], ids=["asan", "reversed"])
def test_the_shared_tester_passes(tester, settings):
    passed, output = tester(GPU_TESTS, **settings)
    assert passed, output


def test_the_quick_tests_pass_with_every_barrier(tester):
    assert all(tester(QUICK, drop_barrier="nowhere:1", **order)[0] for order in ORDERS)


@pytest.mark.parametrize("barrier", BARRIERS, ids=lambda site: site.rsplit("/", 1)[1])
def test_removing_a_barrier_fails(tester, barrier):
    assert not all(tester(QUICK, drop_barrier=barrier, **order)[0] for order in ORDERS)


def test_swapping_two_arguments_fails(tester, generated):
    found = re.findall(
        r"offsetof\(RoiAlignArgs, (\w+)\) == (\d+)", (generated / "abi.h").read_text()
    )
    at = dict(found)
    assert tester(QUICK, swap=f"{at['aligned']},{at['aligned']}")[0]
    assert not tester(QUICK, swap=f"{at['aligned']},{at['sampling_ratio']}")[0]


def test_a_misaligned_vector_is_refused(tester):
    passed, output = tester("quick_every_way", nudge=4)
    assert not passed and "MISALIGNED_ADDRESS" in output


def test_an_old_driver_is_named(tester):
    assert tester("says_what_is_missing", version=11040)[0]
    passed, output = tester("quick_every_way", version=11040)
    # The least version is that of the nvcc, whose kernels no older driver loads.
    needed = int(re.search(r"is for CUDA 11\.4, expected (\d+)\.0 or later", output)[1])
    assert not passed and needed >= 12
    passed, output = tester("quick_every_way", version=needed * 1000 - 910)
    assert not passed and f"is for CUDA {needed - 1}.9, expected {needed}.0" in output


def test_a_missing_cublas_is_named_and_only_convolution_needs_it(tester, tmp_path):
    # Empty files hide the stand-in, and any copy that the machine has.
    for suffix in ("", ".11", ".12", ".13"):
        (tmp_path / f"libcublas.so{suffix}").touch()
    assert tester("deform_pool::gpu::a_bad_row", libraries=[tmp_path])[0]
    passed, output = tester("deform_conv::gpu::quick_", libraries=[tmp_path])
    assert not passed and "needs cuBLAS" in output


def test_tf32_is_asked_for_when_it_is_allowed_and_only_then(tester):
    assert tester("deform_conv::gpu::quick_", refuse_tf32=1)[0]
    passed, output = tester("tf32_is_used_only_where_it_is_allowed", refuse_tf32=1)
    assert not passed and "CUBLAS_STATUS_NOT_SUPPORTED" in output


def test_the_stand_in_refuses_bad_products(driver, context, stand_in):
    invalid_value, not_supported = 7, 15
    cublas, handle = c.CDLL(str(stand_in / "plain/libcublas.so.13")), c.c_void_p()
    size, memory, one = c.c_size_t(1 << 16), c.c_void_p(), c.byref(c.c_float(1))
    assert cublas.cublasCreate_v2(c.byref(handle)) == 0
    assert driver.cuMemAlloc_v2(c.byref(memory), size) == 0

    def multiply(ops=(0, 0), sizes=(2, 3, 4), steps=(2, 4, 2), compute=69, dtype=0):
        a, b, to = ((memory, dtype, step, c.c_longlong(0)) for step in steps)
        arguments = (*ops, *sizes, one, *a, *b, one, *to, 1, compute, -1)
        return cublas.cublasGemmStridedBatchedEx(handle, *arguments)

    assert multiply() == not_supported
    assert cublas.cublasSetWorkspace_v2(handle, c.c_void_p(memory.value + 8), size) == invalid_value
    assert cublas.cublasSetWorkspace_v2(handle, memory, size) == 0
    assert multiply() == driver.cuStreamSynchronize(None) == 0
    steps = [{"steps": steps} for steps in [(1, 4, 2), (2, 3, 2), (2, 4, 1)]]
    for bad in [*steps, {"ops": (1, 0)}, {"ops": (3, 0)}, {"sizes": (2, -1, 4)}]:
        assert multiply(**bad) == invalid_value, bad
    # The environment could turn the first into TF32, and cuBLAS could sum the second in halves.
    assert multiply(compute=68) == multiply(compute=68, dtype=2) == not_supported
    assert cublas.cublasSetMathMode(handle, 16) == 0
    assert multiply(compute=64, dtype=2) == not_supported
    assert multiply(compute=68, dtype=2) == driver.cuStreamSynchronize(None) == 0


def test_the_stand_in_refuses_bad_launches(driver, context, generated):
    invalid_value, invalid_context = 1, 201
    module, function = c.c_void_p(), c.c_void_p()
    image = (generated / "modules/boxes.fatbin").read_bytes()
    assert driver.cuModuleLoadData(c.byref(module), image) == 0
    assert driver.cuModuleGetFunction(c.byref(function), module, b"pack_pixels_float32") != 0
    assert driver.cuModuleGetFunction(c.byref(function), module, b"store_zeros_float32") == 0
    view_size = int(re.search(r"sizeof\(View\) == (\d+)", (generated / "abi.h").read_text())[1])

    def launch(grid=(1, 1), threads=256, shared=0, size=view_size):
        empty_view, size = c.create_string_buffer(size), c.c_size_t(size)
        extra = (c.c_void_p * 5)(1, c.addressof(empty_view), 2, c.addressof(size), 0)
        shape = map(c.c_uint, (*grid, 1, threads, 1, 1, shared))
        return driver.cuLaunchKernel(function, *shape, None, None, extra)

    assert launch() == 0
    assert driver.cuStreamSynchronize(None) == 0
    grids = [{"grid": grid} for grid in [(0, 1), (2**31, 1), (1, 65536)]]
    for bad in [*grids, {"threads": 288}, {"shared": 49153}, {"size": view_size + 8}]:
        assert launch(**bad) == invalid_value, bad
    driver.cuCtxPopCurrent_v2(c.byref(c.c_void_p()))
    status = launch()
    driver.cuCtxPushCurrent_v2(context)
    assert status == invalid_context


def test_only_double_kernels_may_spill(generated):
    pattern = r"entry function '(\w+)' for '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill"
    report = re.findall(pattern, (generated / "ptxas.txt").read_text(), re.DOTALL)
    kernels = of_all_modules(generated, "cu").count("KERNEL(")
    assert len(report) == kernels * len({row[1] for row in report}) > 0
    assert [row for row in report if row[2:] != ("0", "0") and "float64" not in row[0]] == []


def test_the_ptx_loads_vectors_and_has_no_float_atomics(generated):
    ptx = of_all_modules(generated, "ptx")
    assert "ld.global.nc.v4.u32" in ptx
    assert set(re.findall(r"(?<=\s)(?:atom|red)\.\S+", ptx)) == {
        "atom.shared.add.u32",
        "atom.global.max.u32",
    }


def test_the_library_links_no_cuda_library():
    dynamic = subprocess.check_output(["readelf", "-d", artifacts.release()[0]], text=True)
    assert "libc.so" in dynamic and "NODELETE" in dynamic
    assert not re.search(r"\[lib(cu|nv)", dynamic)
