"""The file that `SessionOptions.enable_profiling` asks for, in Chrome's trace format.

It has an event for loading and one for each run. Nodes have none, since they are fused.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class SessionProfile:
    def __init__(self, prefix: str) -> None:
        self.start_time_ns, self._started = time.time_ns(), time.perf_counter_ns()
        self._path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start_time_ns // 1000 % 10**6:06}.json"
        self._events: list[dict[str, Any]] = []

    @contextmanager
    def event(self, name: str) -> Iterator[None]:
        start = self._microseconds()
        yield
        where = {"cat": "Session", "pid": os.getpid(), "tid": threading.get_native_id()}
        self._events.append(
            where | {"name": name, "ph": "X", "ts": start, "dur": self._microseconds() - start, "args": {}}
        )

    def write(self) -> str:
        """Gives the file's path."""
        import json

        with open(self._path, "w", encoding="utf-8") as file:
            json.dump(self._events, file)
        return self._path

    def _microseconds(self) -> int:
        return (time.perf_counter_ns() - self._started) // 1000
