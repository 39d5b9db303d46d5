"""The outlines and plans that processes have made for one model, on this machine and with these settings."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..base import settings
from ..base.registered import fingerprints
from ..compile.compiler import Code
from ..compile.identity import cpu_identity
from ..machine.cpu import MAX_ISA_VARIABLE
from ..runtime import scheduler, shapes
from ..runtime.pool import pool
from ..tuning.store import open_store
from .digests import name_of
from .guards import Guards
from .records import Folder, unpickled


def environment() -> str | None:
    """A digest of what shapes a plan, beside the package, the model, its options and the thread count.

    None while nothing may be stored: in the mode "tune", or if a registered kernel has no fingerprint.
    """
    mode, kernels = settings.tuning_mode(), dict(fingerprints)
    if mode == "tune" or None in kernels.values():
        return None
    tuned = open_store(settings.tuning_file()).digest() if mode == "use" else None
    machine = cpu_identity(), settings.variable(MAX_ISA_VARIABLE)
    return name_of(machine, mode, tuned, [*kernels.items()], pool.float_mode)


class StoredPlans:
    """Values by a key and by guards. `options` are those of the model, in a form that `name_of` takes."""

    def __init__(self, folder: Folder, options: Any) -> None:
        self._folder, self._options = folder, options
        self._environments: set[str | None] = set()
        self._guards: dict[str, Guards] = {}  # of the records that did not serve, by name

    def follow_settings(self) -> str | None:
        """The environment, or None for good once it has changed.

        A model's plans share traces and packed weights, so later ones would be of neither environment.
        """
        self._environments.add(now := environment())
        return now if len(self._environments) == 1 else None

    def find(self, key: Any, sizes: Sequence[int]) -> tuple[Any, dict[bytes, int]] | None:
        """A value whose guards admit the sizes, and the size of each of its large constants."""
        if (prefix := self._prefix(key)) is None:
            return None
        folder = self._folder
        for name in folder.names():
            if not name.startswith(prefix) or (name in self._guards and not self._guards[name].admits(sizes)):
                continue
            if record := folder.read(name):
                # Code may have left its cache, or a constant its pack.
                with suppress(LookupError, OSError):
                    if not (guards := unpickled(record.label)[1]).admits(sizes):
                        self._guards[name] = guards
                        continue
                    held = folder.hold(record)
                    return folder.load(record, held), {key: item.place.nbytes for key, item in held.items()}
                folder.delete(name)
        return None

    def put(self, key: Any, guards: Guards, value: Any) -> None:
        if prefix := self._prefix(key):
            name = f"{prefix}-{name_of(bytes(guards))[:16]}"
            if name not in self._folder.names():
                self._folder.put(name, value, (_RuntimeCode(), guards))

    def stored_copy(self, array: np.ndarray) -> np.ndarray:
        return self._folder.stored_copy(array)

    def _prefix(self, key: Any) -> str | None:
        now = self.follow_settings()
        return now and name_of(now, self._options, key)


_RUNTIME = (shapes.fill, scheduler.launch, scheduler.serve)


class _RuntimeCode:
    """Unpickling it gives the runtime's own drivers their code, whose keys would take long to work out."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, tuple(driver.code for driver in _RUNTIME)


def _adopt(*codes: Code) -> None:
    for driver, code in zip(_RUNTIME, codes, strict=True):
        driver.adopt(code)
