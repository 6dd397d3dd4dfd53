"""The GPU kit, as far as it can run without a GPU."""

import importlib.util
import os
import re
import subprocess
import sys

import artifacts

SOURCES = artifacts.ROOT / "tools/gpu_kit"


def test_it_rehearses_on_the_cpu_with_its_own_wheel_and_cffi(tmp_path):
    kit, log = tmp_path / "kit", tmp_path / "log"
    (wheel,) = artifacts.ROOT.glob("build/dist/*.whl")
    assemble = [sys.executable, SOURCES / "assemble.py", wheel, kit]
    subprocess.run(assemble, check=True, env={**os.environ, "PYTHONPATH": str(artifacts.HERE)})
    assert sum(file.stat().st_size for file in kit.rglob("*")) < 50e6
    assert len(list(kit.glob("cffi/*/_cffi_backend*.so"))) == 6

    # What the machine has under these names must not be used.
    for name in ("roikit", "_cffi_backend"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not the copy in the kit')")
    command = [sys.executable, kit / "gpu_kit.py", "--cpu", "--log", log]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True).stdout
    assert output.endswith("all results are right\n") and " nan" not in output, output
    assert log.read_text() == output
    for row in ("pyramid-8", "decoder", "crop rgb", "rotated", "pool box"):
        assert re.search(rf"^{row} +backward \w+ float\d+ .*\dx", output, re.M), row
    targets = re.findall(r"^NMS of \d\d?,000 +\d+ +(\d+) .*\dx", output, re.M)
    assert targets == ["250", "300", "1000"]
    assert re.search(r"^Mask R-CNN, inference .* 2\.50x", output, re.M)
    stages = ["targets", "roi-align-times", "other-times", "wall-times", "detection"]
    stages += ["package", "tester", "results"]
    assert re.findall(r"== (\S+): ok", output) == stages


def test_no_failure_stops_the_later_stages_or_loses_a_line():
    spec = importlib.util.spec_from_file_location("gpu_kit", SOURCES / "gpu_kit.py")
    kit = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(kit)
    assert sum(stage.seconds for stage in kit.stages("cuda:0", "compute-sanitizer")) < 600

    def shell(name, script, seconds=60):
        return kit.Stage(name, seconds, ["sh", "-c", f"echo from {name}; {script}"])

    stages = [
        shell("hangs", "sleep 600 & wait", seconds=2),
        shell("fails", "exit 3"),
        shell("crashes", "kill -KILL $$"),
        shell("empty", "echo running 0 tests"),
        kit.Stage("missing", 60, [str(SOURCES / "no-such-program")]),
        shell("passes", "true"),
    ]
    lines = []
    assert not kit.run_all(stages, dict(os.environ), lines.append)
    assert lines[-1] == "FAILED: hangs, fails, crashes, empty, missing"
    started = [line[5:] for line in lines if line.startswith("from ")]
    assert started == ["hangs", "fails", "crashes", "empty", "passes"]
