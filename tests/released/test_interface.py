"""The installed package against the record of its interface."""

import pytest

import interface

RECORDED = interface.RECORD.read_text().splitlines()
FUNCTION = "roikit.f(data, rois, scale=1.0, ratio=0, *, aligned=False, out=None)"
VARIADIC = "roikit.g(data, *numbers, **options)"
SCHEMA = "roikit::f(Tensor input, int[2] size, SymInt[] shape, bool aligned) -> Tensor"
COMMAND = "python -m roikit.compat [-h]"


@pytest.fixture(scope="module")
def current():
    return interface.current()


def test_nothing_was_removed_or_changed(current):
    assert interface.compare(RECORDED, current)[0] == [], "earlier programs would break"


def test_every_addition_is_recorded(current):
    assert interface.compare(RECORDED, current)[1] == [], "run `make abi`"


def test_the_loss_of_any_name_is_seen(current):
    for line in current:
        assert line in interface.compare(RECORDED, [each for each in current if each != line])[0]


@pytest.mark.parametrize(
    ("line", "old", "new"),
    [
        (FUNCTION, ".f(", ".renamed("),
        (FUNCTION, "rois", "boxes"),
        (FUNCTION, "data, rois", "rois, data"),
        (FUNCTION, "rois, ", "rois, /, "),
        (FUNCTION, "rois, ", "rois, inserted=0, "),
        (FUNCTION, "scale=1.0", "scale"),
        (FUNCTION, "ratio=0", "ratio=-1"),
        (FUNCTION, "ratio=0, *", "*, ratio=0"),
        (FUNCTION, "aligned=False", "aligned=True"),
        (FUNCTION, ", out=None", ""),
        (FUNCTION, "out=None", "out=None, required"),
        (VARIADIC, "*numbers", "first=0, *numbers"),
        (VARIADIC, ", **options", ""),
        (SCHEMA, "input", "data"),
        (SCHEMA, "int[2]", "float[]"),
        (SCHEMA, "SymInt[]", "int[]"),
        (SCHEMA, "int[2] size, SymInt[] shape", "SymInt[] shape, int[2] size"),
        (SCHEMA, "bool aligned", "bool aligned, bool required"),
        (SCHEMA, ", bool aligned", ""),
        (SCHEMA, "-> Tensor", "-> Tensor[]"),
        (COMMAND, "-h", "-?"),
    ],
)
def test_a_break_is_seen(line, old, new):
    assert interface.compare([line], [line.replace(old, new)])[0] == [line]


@pytest.mark.parametrize(
    ("line", "old", "new"),
    [
        (FUNCTION, "out=None", "out=None, mode='avg'"),
        (FUNCTION, "ratio=0", "ratio=0, size=(1, 1)"),
        (FUNCTION, "rois", "rois=None"),
        (FUNCTION, "*, aligned=False", "aligned=False, *"),
        (VARIADIC, "**options", "name=None, **options"),
        (SCHEMA, "int[2]", "SymInt[2]"),
        (SCHEMA, "bool aligned", "bool aligned, int[2] stride=[1, 2], *, bool late=False"),
    ],
)
def test_compatible_growth_is_an_addition(line, old, new):
    grown = [line.replace(old, new), "roikit.new(data)"]
    assert interface.compare([line], grown) == ([], grown)
