"""What the documentation draws with the array API."""

from support import ROOT, run_python


def test_the_picture_of_coordinates_is_current():
    drawn = run_python(ROOT / "docs/coordinates.py")
    assert drawn.stdout == (ROOT / "docs/coordinates.svg").read_text(), drawn.stderr
