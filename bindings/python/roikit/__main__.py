"""`python -m roikit`: describe the installation and check one result."""

from __future__ import annotations

import sys

import numpy as np

import roikit
from roikit.compat._hosts import HOSTS


def main() -> None:
    try:
        for key, value in roikit.info().items():
            print(f"{key:8} {value}")
    except ValueError as error:
        sys.exit(f"roikit: {error}")
    # On a plane, the mean of a bin is the value at its centre.
    y, x = np.mgrid[:6, :6].astype(np.float32)
    result = roikit.roi_align((10 * y + x)[None, None], [[0, 1, 1, 3, 3]], 4, aligned=True)[0, 0]
    centres = 0.75 + 0.5 * np.arange(4)
    expected = 10 * centres[:, None] + centres
    if not np.allclose(result, expected):
        sys.exit(f"check    FAILED: expected\n{expected}\ngot\n{result}")
    print("check    ok\n\nroikit.compat.install() serves these modules:\n")
    rows = [(host.module, host.when, host.what) for host in HOSTS if host.what]
    for module, when, what in [("Module", "When it is", "What roikit supplies"), *rows]:
        print(f"{module:35}{when:21}{what}")


if __name__ == "__main__":
    main()
