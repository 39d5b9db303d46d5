"""A contender in a process of its own, which is suspended except while it answers a request.

Suspension is what keeps one library's spinning threads off the cores while another is timed.
"""

from __future__ import annotations

import importlib
import multiprocessing
import os
import signal
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil

from benchmarks.contenders import CONTENDERS, Builder, Settings
from benchmarks.problems import Node, make_operands, widen_halves
from benchmarks.stopwatch import Stopwatch

THREAD_VARIABLES = ("CPUDISPATCH_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class ContenderError(Exception):
    """A contender is not installed, raised an error, or crashed."""


def _set_environment(settings: Settings) -> None:
    """Libraries read these as they load, and a new process inherits them."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(settings.threads)))
    os.environ["CPUDISPATCH_TUNING"] = "use" if settings.tuned else "off"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # With these glibc keeps freed memory, so a library that allocates its results pays for no page faults.
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**32))
    # These would hold OpenBLAS to another CPU's kernels.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)


class _Service:
    """The requests, as the contender's process answers them."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.contender = CONTENDERS[name]
        self.settings = settings
        self.watches: list[Stopwatch] = []

    def load(self) -> str:
        module = importlib.import_module(f"benchmarks.contenders.{self.contender.module}")
        self.build: Builder = getattr(module, self.contender.function)
        return str(module.VERSION)

    def prepare(self, node: Node) -> list[str]:
        self.watches.clear()
        copies = []
        for _ in range(2 if self.settings.cold else 1):
            operands = make_operands(node)
            if not self.contender.takes_halves:
                operands = widen_halves(operands)
            copies.append(list(self.build(node, operands, self.settings)))
        self.watches = [Stopwatch(*twins) for twins in zip(*copies, strict=True)]
        return [watch.variant.name for watch in self.watches]

    def output(self, variant: int) -> np.ndarray:
        return self.watches[variant].output()

    def burst(self, variant: int) -> float:
        return self.watches[variant].burst()


def _serve(connection: Connection, name: str, settings: Settings) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent ends us
    service = _Service(name, settings)
    while True:
        request, arguments = connection.recv()
        try:
            answer = getattr(service, request)(*arguments)
        except Exception as error:
            answer = ContenderError(f"{type(error).__name__}: {error}")
        connection.send(answer)


class Worker:
    """Starts loading the contender's library at once; `wait_until_loaded` must come before any request."""

    def __init__(self, name: str, settings: Settings) -> None:
        _set_environment(settings)
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, name, settings), daemon=True)
        self._process.start()
        far_end.close()
        self._control = psutil.Process(self._process.pid)
        self._connection.send(("load", ()))

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def wait_until_loaded(self) -> str:
        """Returns the library's version."""
        return str(self._receive())

    def ask(self, request: str, *arguments: object) -> Any:
        """Call a method of `_Service`."""
        if not self.is_alive:
            raise self._crash()
        self._control.resume()
        self._connection.send((request, arguments))
        return self._receive()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _receive(self) -> Any:
        try:
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._crash() from None
        self._control.suspend()
        if isinstance(answer, ContenderError):
            raise answer
        return answer

    def _crash(self) -> ContenderError:
        self._process.join()
        return ContenderError(f"its process ended with status {self._process.exitcode}")
