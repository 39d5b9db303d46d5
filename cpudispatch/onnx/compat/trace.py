"""The profile of a session, in the form of ONNX Runtime's: a trace that Perfetto and Chrome open."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from ...graph.report import Row
from .options import CPU

# A forgotten profile must not fill the memory. Later runs are left out.
MAX_EVENTS = 1_000_000


class ProfileTrace:
    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._origin = time.perf_counter()
        self._events: list[dict[str, Any]] = []

    def add(self, name: str, start: float, rows: Sequence[Row] = ()) -> None:
        """Something that began at `start` and ends now. Its nodes are laid end to end."""
        if len(self._events) >= MAX_EVENTS:
            return
        events = [self._event("Session", name, start, time.perf_counter() - start)]
        for row in rows:
            details = {"op_name": row.operator, "provider": CPU, "impl": row.impl}
            events.append(self._event("Node", f"{row.name}_kernel_time", start, row.seconds or 0, **details))
            start += row.seconds or 0
        self._events += events

    def save(self) -> str:
        with open(self._path, "w", encoding="utf-8") as file:
            json.dump(list(self._events), file)
        return self._path

    def _event(
        self, category: str, name: str, start: float, seconds: float, **details: str
    ) -> dict[str, Any]:
        return {
            "cat": category,
            "name": name,
            "ph": "X",
            "pid": os.getpid(),
            "tid": threading.get_native_id(),
            "ts": round((start - self._origin) * 1e6),
            "dur": round(seconds * 1e6),
            "args": details,
        }
