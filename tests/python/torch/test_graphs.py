"""`roikit.torch` under PyTorch's compilers and exporters."""

import io

import onnx
import onnxruntime
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import roikit.torch
from support import PYRAMID_SCALES
from torch_support import CASES, assert_all_close, assert_all_equal, both_ways

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
onnxruntime.disable_telemetry_events()


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch, tmp_path):
    """Caches on disk would hide a change to an operator's backward or fake kernel."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()


def varying_boxes(case):
    return ({0: torch.export.Dim.DYNAMIC}, *[None] * len(case.maps))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "roikit":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@each_case
def test_opcheck_in_both_directions(case):
    with Recorder() as recorder:
        both_ways(case.ours(), case.rois, case.leaves(memory_format=torch.channels_last))
    assert len(recorder.calls) == 2
    for op, (first, *rest) in recorder.calls:
        first = first if isinstance(first, list) else first.detach().requires_grad_()
        assert set(torch.library.opcheck(op, (first, *rest)).values()) == {"SUCCESS"}


@each_case
@pytest.mark.parametrize("dynamic", [None, True])
def test_one_compiled_graph_takes_any_number_of_boxes(case, dynamic):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(case.ours(), fullgraph=True, backend=counter, dynamic=dynamic)
    graphs = []
    for count in (24, 11, 17, 20):
        inputs = (case.rois[:count].clone(), case.leaves())
        assert_all_equal(both_ways(compiled, *inputs), both_ways(case.ours(), *inputs))
        graphs.append(counter.frame_count)
    assert graphs[1] == graphs[-1]


def test_inductor_on_all_operators_at_once():
    modules = [case.ours() for case in CASES.values()]
    (data,), maps = CASES["roi_align"].leaves(), CASES["multi_scale"].leaves()

    def model(rois, data, *maps):
        inputs = [(rois[0], data)] * 2 + [(rois[1], *maps)]
        return torch.cat([module(*each).flatten(1) for module, each in zip(modules, inputs)], 1)

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for count in (24, 10):
        rois = [CASES[name].rois[:count].clone() for name in ("roi_align", "multi_scale")]
        inputs = (rois, [data, *maps])
        assert_all_close(both_ways(compiled, *inputs), both_ways(model, *inputs))


@each_case
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_loaded_and_run(case, strict):
    inputs, file = (case.rois, *case.maps), io.BytesIO()
    shapes = varying_boxes(case)
    program = torch.export.export(case.ours(), inputs, dynamic_shapes=shapes, strict=strict)
    assert "torch.ops.roikit." in program.graph_module.code
    torch.export.save(program, file)
    file.seek(0)
    inputs = (case.rois[:9], *case.maps)
    assert_all_equal(torch.export.load(file).module()(*inputs), case.ours()(*inputs))


@each_case
def test_symbolic_tracing_leaves_the_module_usable(case):
    module = case.ours()
    traced = torch.fx.symbolic_trace(module)
    assert_all_equal(traced(case.rois, *case.maps), module(case.rois, *case.maps))


def check_onnx(module, inputs, other_inputs, path, **options):
    torch.onnx.export(module.eval(), inputs, path, verbose=False, **options)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = onnxruntime.InferenceSession(path)
    for tensors in (inputs, *other_inputs):
        feed = {slot.name: each.numpy() for slot, each in zip(session.get_inputs(), tensors)}
        assert_all_close([torch.from_numpy(session.run(None, feed)[0])], [module(*tensors)])


@each_case
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_onnx_runtime_runs_the_export(case, dynamo, tmp_path):
    odd = case.rois[:7].clone()
    odd[1, 0] = -1  # Padding.
    odd[2, 3] = odd[2, 1]  # Empty.
    odd[4, [1, 3]] = odd[4, [3, 1]]  # Inverted.
    others = [(rois, *case.maps) for rois in (odd, case.rois[:5], case.rois[:0])]
    traced = {"input_names": ["rois"], "dynamic_axes": {"rois": {0: "boxes"}}}
    options = {"dynamic_shapes": varying_boxes(case)} if dynamo else traced
    inputs = (case.rois, *case.maps)
    check_onnx(case.ours(), inputs, others, tmp_path / "model.onnx", dynamo=dynamo, **options)


def test_onnx_export_with_given_levels(tmp_path):
    class Pooler(torch.nn.Module):
        def forward(self, rois, levels, *maps):
            return roikit.torch.multi_scale_roi_align(maps, rois, 2, PYRAMID_SCALES, levels=levels)

    _, maps, rois = CASES["multi_scale"]
    first, second = ((rois, torch.arange(len(rois)) % count, *maps) for count in (4, 2))
    check_onnx(Pooler(), first, [second], tmp_path / "model.onnx")
