"""Keeps the arrays of a GPU call alive until its work has run.

DLPack cannot tell a producer that its memory is still in use on our stream. Released when the call
returns, that memory could be handed out again under the queued kernels.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections import deque
from typing import Any, NamedTuple

from ._ffi import ffi
from ._library import check, lib
from ._stream import dlpack_stream

_POLL_SECONDS = 0.001


class _Work(NamedTuple):
    # The device's ordinal and the stream's handle.
    stream: tuple[int, int]
    event: Any
    arrays: Any


_arrivals: queue.SimpleQueue[_Work] = queue.SimpleQueue()
_starting = threading.Lock()
_watcher: threading.Thread | None = None


def hold(arrays: Any, device_id: int, options: Any) -> None:
    """Keep `arrays` until the work that has been queued with these options has run."""
    global _watcher
    event = ffi.new("void **")
    check(lib.roikit_gpu_event_record(device_id, options, event))
    if not event[0]:  # The work went into a graph, whose owner keeps its arrays.
        return
    _arrivals.put(_Work((device_id, dlpack_stream()), event[0], arrays))
    with _starting:
        if _watcher is None:
            thread = threading.Thread(target=_watch, name="roikit-gpu", daemon=True)
            # While Python shuts down no thread starts, and the arrays are kept to the end.
            with contextlib.suppress(RuntimeError):
                thread.start()
                _watcher = thread


def _watch() -> None:
    streams: dict[tuple[int, int], deque[_Work]] = {}
    while True:
        while not (streams and _arrivals.empty()):
            work = _arrivals.get()
            streams.setdefault(work.stream, deque()).append(work)
            del work
        time.sleep(_POLL_SECONDS)
        for stream, queued in list(streams.items()):
            while queued and not lib.roikit_gpu_event_is_pending(queued[0].event):
                lib.roikit_gpu_event_destroy(queued.popleft().event)
            if not queued:
                del streams[stream]
