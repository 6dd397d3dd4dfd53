"""Lets DCNv4 import with no GPU, or with a card that its table of shared memory lacks.

It looks the card up on import, and never uses what it finds.
"""

from types import SimpleNamespace
from typing import Any
from unittest import mock


def importing() -> Any:
    return mock.patch(
        "torch.cuda.get_device_properties", lambda _: SimpleNamespace(major=8, minor=0)
    )


def serve(module: Any) -> None:
    """Its functions stay as they are."""
