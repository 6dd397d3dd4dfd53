"""The header against the record. test_c.py checks the library's symbols against the header."""

import pytest

import abi

HEADER = abi.HEADER.read_text()


def test_nothing_was_removed_or_changed():
    assert abi.compare(HEADER)[0] == [], "programs built against an earlier header would break"


def test_every_addition_is_recorded():
    assert abi.compare(HEADER)[1] == [], "run `make abi`"


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("#define ROIKIT_UNSUPPORTED 3", "#define ROIKIT_UNSUPPORTED 9", "ROIKIT_UNSUPPORTED"),
        ("const char *roikit_isa(void);", "", "roikit_isa"),
        ("int height,", "int width,", "roikit_caffe2_roi_align_forward"),
        ("int32_t roikit_status", "int64_t roikit_status", "type roikit_status"),
        ("void *stream;", "void *early; void *stream;", "roikit_options.stream"),
        ("double spatial_scale;", "int64_t spatial_scale;", "params.spatial_scale"),
        ("} roikit_tensor;", "int64_t late; } roikit_tensor;", "size roikit_tensor"),
    ],
)
def test_a_break_is_seen(old, new, lost):
    assert any(lost in fact for fact in abi.compare(HEADER.replace(old, new, 1))[0])


def test_a_sized_struct_may_grow_but_not_by_padding():
    def grown(field):
        return abi.compare(HEADER.replace("} roikit_options;", field + "} roikit_options;"))

    lost, added = grown("int64_t late;")
    assert lost == abi.compare(HEADER)[0]
    assert any("roikit_options.late" in fact for fact in added)
    with pytest.raises(ValueError, match="padding"):
        grown("int32_t late;")
