"""PyTorch files that a release saved still load, and give the values that were stored with them."""

import pickle
import re
from pathlib import Path

import pytest
import torch

import torch_files

HERE = Path(__file__).resolve().parent
FOLDERS = sorted(HERE.glob("torch-*"))
each_release = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
each_later_release = pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)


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


def test_the_second_release_adds_both_of_attentions():
    program = torch.export.load(HERE / "torch-0.1.1/attention.pt2")
    assert len(set(re.findall(r"torch\.ops\.roikit\.(\w+)", program.graph_module.code))) == 2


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


@each_later_release
def test_exported_and_traced_attention(folder):
    exported = torch.export.load(folder / "attention.pt2").module()
    traced = pickle.loads((folder / "traced_attention.pickle").read_bytes())
    check(folder, "attention", lambda **x: exported(*torch_files.attention_inputs(**x)))
    check(folder, "traced_attention", lambda **x: traced(*torch_files.attention_inputs(**x)))


@each_later_release
def test_converted_attention_and_a_pyramid_with_a_gap_give_their_hosts_values(folder):
    modules = torch.load(folder / "converted_hosts.pt", weights_only=False)
    assert all(type(module).__module__.startswith("roikit.") for module in modules.values())
    check(folder, "converted_hosts", lambda **x: torch_files.run_host_modules(modules, **x))


@each_later_release
def test_modules_that_were_saved_whole(folder):
    modules = torch.load(folder / "whole_modules.pt", weights_only=False)
    check(folder, "whole_modules", lambda **x: torch_files.run_whole_modules(modules, **x))


def test_a_dilated_dcn_and_the_pooling_of_the_edition_for_pytorch_0_4():
    saved = torch.load(HERE / "torch-0.1.1/centernet.pt", weights_only=False)
    (got,) = torch_files.run_dcn_modules(**saved)
    torch.testing.assert_close(got, saved["result"])
