"""PyTorch files that a release saved still load, and give the values that were stored with them."""

import pickle
import re
from pathlib import Path

import pytest
import torch

import torch_files

HERE = Path(__file__).resolve().parent
each_release = pytest.mark.parametrize(
    "folder", sorted(HERE.glob("torch-*")), ids=lambda folder: folder.name
)


def check(folder, name, run):
    values = torch.load(folder / "values.pt")
    with torch.no_grad():
        results = run(**values["inputs"])
    assert len(results) == len(values[name])
    for got, expected in zip(results, values[name]):
        assert expected.any()
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
        assert got.is_contiguous() == expected.is_contiguous()


def test_the_first_program_holds_every_operator_of_its_release():
    program = torch.export.load(HERE / "torch-0.1.0/program.pt2")
    assert len(set(re.findall(r"torch\.ops\.roikit\.(\w+)", program.graph_module.code))) == 15


@each_release
def test_an_exported_program(folder):
    module = torch.export.load(folder / "program.pt2").module()
    check(folder, "program", lambda **inputs: module(*inputs.values()))


@each_release
def test_a_converted_model_gives_torchvisions_values(folder):
    modules = torch.load(folder / "converted.pt", weights_only=False)
    assert all(repr(module).startswith("roikit.torch.") for module in modules.values())
    check(folder, "converted", lambda **x: torch_files.run_torchvision_modules(modules, **x))


@each_release
def test_pickled_modules(folder):
    modules = pickle.loads((folder / "modules.pickle").read_bytes())
    check(folder, "modules", lambda **inputs: torch_files.run_own_modules(modules, **inputs))


@each_release
def test_modules_traced_by_fx(folder):
    modules = pickle.loads((folder / "traced.pickle").read_bytes())
    assert all(isinstance(module, torch.fx.GraphModule) for module in modules.values())
    check(folder, "converted", lambda **x: torch_files.run_torchvision_modules(modules, **x))
    check(folder, "modules", lambda **inputs: torch_files.run_own_modules(modules, **inputs))


@each_release
def test_a_dcn_state_dict(folder):
    modules = torch_files.dcn_modules()
    modules.load_state_dict(torch.load(folder / "dcn_state_dict.pt"), strict=True)
    check(folder, "dcn", lambda **inputs: torch_files.run_dcn_modules(modules, **inputs))
