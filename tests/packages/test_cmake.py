"""CMake's options, and roikit as a subproject. Cargo finds the library of build/c up to date."""

import re

import pytest

from commands import EXAMPLE_OUTPUT, ROOT, exports, files_in, run

VERSION = re.search(r'(?m)^version = "(.+)"', (ROOT / "Cargo.toml").read_text())[1]
PARENT = ROOT / "tests/packages/parent"
CORE = {
    "include/roikit.h",
    "include/roikit.hpp",
    "lib/libroikit.a",
    "lib/libroikit.so",
    "lib/libroikit.so.0",
    "lib/pkgconfig/roikit.pc",
    "share/licenses/roikit/LICENSE-APACHE",
    "share/licenses/roikit/LICENSE-MIT",
}
PLUGINS = {
    "ROIKIT_MXNET": {"lib/libroikit_mxnet.so", "lib/libroikit_mxnet_inference.so"},
    "ROIKIT_ONNXRUNTIME": {"lib/libroikit_onnxruntime.so"},
    "ROIKIT_CAFFE2": {"share/roikit/caffe2/engine.cc"},
    "ROIKIT_LIBTORCH": {
        "share/roikit/libtorch/roikit_torch.cc",
        f"lib/libroikit_torch-{VERSION}.so",
    },
}


def configure(source, build, **options):
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    run("cmake", "-G", "Ninja", "-S", source, "-B", build, *definitions, CARGO_TARGET_DIR=None)


def cached(build, name):
    found = re.search(rf"^{name}:\w+=(.*)", (build / "CMakeCache.txt").read_text(), re.MULTILINE)
    return found and found[1]


def build_and_install(source, folder, **options):
    """The installed files, but for the CMake package and the name with the whole version."""
    target_dir = cached(ROOT / "build/c", "ROIKIT_CARGO_TARGET_DIR")
    options.update(ROIKIT_CARGO_TARGET_DIR=target_dir, CMAKE_INSTALL_LIBDIR="lib")
    configure(source, folder / "build", **options)
    run("cmake", "--build", folder / "build")
    run("cmake", "--install", folder / "build", "--prefix", folder / "prefix")
    return {name for name in files_in(folder / "prefix") if not re.search(r"cmake|so\.0\.", name)}


def cargo_command(source, build, **options):
    configure(source, build, **options)
    return run("ninja", "-C", build, "-t", "commands", "roikit_cargo")


def test_everything_is_installed_by_default(prefix):
    names = {path.name for path in prefix.rglob("*")}
    assert {name.split("/")[-1] for name in CORE.union(*PLUGINS.values())} <= names


def test_every_plugin_can_be_left_out(tmp_path):
    assert build_and_install(ROOT, tmp_path, **dict.fromkeys(PLUGINS, "OFF")) == CORE
    targets = tmp_path / "prefix/lib/cmake/roikit/roikit-targets.cmake"
    assert "roikit::torch" not in targets.read_text()


def test_a_subproject_builds_only_what_is_linked_and_installs_nothing(tmp_path):
    assert build_and_install(PARENT, tmp_path) == {"bin/app"}
    build = tmp_path / "build"
    assert run(build / "app") == EXAMPLE_OUTPUT
    assert exports(build / "libplugin.so") == {"plugin_get_threads", "plugin_set_threads"}
    assert not list(build.rglob("libroikit*"))
    assert cached(build, "CMAKE_BUILD_TYPE") == ""
    assert cached(build, "CMAKE_CXX_COMPILER") is None

    run("cmake", "--build", build, "--target", "shared_app")
    assert run(build / "shared_app") == EXAMPLE_OUTPUT

    # What a target that links roikit::torch depends on.
    run("cmake", "--build", build, "--target", "roikit_torch_layer")
    assert "roikit_torch_load" in exports(build / f"roikit/libroikit_torch-{VERSION}.so")


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_subproject_installs_the_plugin_that_is_asked_for(tmp_path, plugin):
    installed = build_and_install(PARENT, tmp_path, TURN_ON=f"ROIKIT_INSTALL;{plugin}")
    assert installed == {"bin/app", *CORE, *PLUGINS[plugin]}


def test_a_subproject_compiles_one_crate_outside_the_sources(tmp_path):
    command = cargo_command(PARENT, tmp_path)
    assert f"--target-dir {tmp_path}/roikit/target " in command
    assert re.findall(r"--package (\S+)", command) == ["roikit"]


@pytest.mark.parametrize(
    ("options", "setting"),
    [({}, []), ({"TURN_ON": "ROIKIT_CUDA"}, ["1"]), ({"TURN_OFF": "ROIKIT_CUDA"}, ["0"])],
)
def test_the_cuda_option_reaches_the_build_script(tmp_path, options, setting):
    assert re.findall(r"ROIKIT_CUDA=(\S*)", cargo_command(PARENT, tmp_path, **options)) == setting


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ROIKIT_CUDA": "12"}, 'ROIKIT_CUDA: is "12", expected ON, OFF or AUTO'),
        (
            {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": "riscv64"},
            'ROIKIT_RUST_TARGET: there is no default for "Linux riscv64"',
        ),
    ],
)
def test_a_bad_setting_is_named(tmp_path, options, message):
    with pytest.raises(AssertionError, match=message):
        configure(PARENT, tmp_path, **options)


def test_a_named_target_and_a_sysroot_reach_cargo(tmp_path):
    target = "riscv64gc-unknown-linux-gnu"
    platform = {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": "riscv64"}
    sysroot = tmp_path / "sysroot"
    sysroot.symlink_to("/")
    command = cargo_command(
        PARENT, tmp_path / "build", ROIKIT_RUST_TARGET=target, CMAKE_SYSROOT=sysroot, **platform
    )
    assert f"--target {target} " in command
    assert f"target.{target}.rustflags=['-Clink-arg=--sysroot={sysroot}'" in command
