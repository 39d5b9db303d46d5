"""A model's contents: read from its file, or else found in the cache and read only if something needs them.

This module imports neither the onnx package nor the passes, and `reading` is where it gets them.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..base.locking import LOCK
from ..base.symbols import Scope
from ..errors import ModelError
from ..planning.digests import file_digest, name_of
from ..planning.records import Folder
from ..planning.resources import Resources, locks
from ..planning.stored import StoredPlans
from ..planning.trace import Traced
from .cached import EXTERNAL_DATA, Changes, Fixed, folder_for, interface_name, is_worth_storing, source_name
from .interface import Interface
from .paths import beside

if TYPE_CHECKING:
    from .network import Network
    from .source import Source
    from .state.layout import Variant

_Fact = TypeVar("_Fact")


class Contents:
    """`get_source` is called at most once, and `network` is made of that source unless it is given."""

    def __init__(
        self,
        interface: Interface,
        get_source: Callable[[], Source],
        resources: Resources,
        network: Network | None = None,
        facts: tuple[Folder, Fixed] | None = None,
    ) -> None:
        self.interface, self.resources = interface, resources
        self._get_source, self._network, self._facts = cache(get_source), network, facts

    @classmethod
    def of(cls, network: Network, facts: tuple[Folder, Fixed] | None = None) -> Contents:
        return cls(network.interface, lambda: network.source, network.resources, network, facts)

    @property
    def source(self) -> Source:
        with locks.planning:
            return self._get_source()

    @property
    def is_stored(self) -> bool:
        """Whether the cache has taken the model, so far."""
        return self._facts is not None and source_name(self._facts[1]) in self._facts[0].names()

    def trace(self, given: Sequence[str], variant: Variant | None, signature: Any, scope: Scope) -> Traced:
        """A `Tracer`, for calls that feed the values with these names."""
        if self._network is None:
            self._network = reading().network_of(self.source, self.interface.options, self.resources)
        return self._network.tracer(given, variant)(signature, scope)

    def fact(self, name: str, find: Callable[[Source], _Fact]) -> _Fact:
        """`find(source)`, from the cache if a process has asked before."""
        if self._facts is None:
            return find(self.source)
        folder, name = self._facts[0], name_of("fact", name, self._facts[1])
        if (found := folder.get(name)) is None:
            folder.put(name, found := find(self.source))
        return found


def reading() -> Any:
    with LOCK:  # a child that is forked in the middle of an import could never finish it
        from . import opening

    return opening


def open_model(model: Any, keywords: Mapping[str, Any], changes: Changes) -> Contents:
    """From the cache if possible. `keywords` are those of `load`, unchecked."""
    if isinstance(model, str | os.PathLike):
        with suppress(OSError, ValueError, LookupError):  # reading the file will tell what is wrong with it
            if contents := _from_the_cache(Path(os.fsdecode(model)).absolute(), keywords, changes):
                return contents
    return Contents.of(*reading().read_model(model, keywords, changes))


def _from_the_cache(path: Path, keywords: Mapping[str, Any], changes: Changes) -> Contents | None:
    if not (path.is_file() and is_worth_storing(path.stat().st_size)):  # a pipe can be read only once
        return None
    folder = folder_for([digest := file_digest(path)])
    if folder and (locations := folder.get(EXTERNAL_DATA)):
        folder = folder_for([digest, *(file_digest(beside(path, location)) for location in locations)])
    if folder is None or (fixed := changes.foresee(folder)) is None:
        return None
    interface = folder.get(name) if (name := interface_name(keywords, fixed)) else None
    record = interface and folder.read(source_name(fixed))
    if not (interface and record):
        return None
    get_source = partial(
        _stored_source, folder, partial(folder.load, record, folder.hold(record)), path, fixed
    )
    return Contents(
        interface, get_source, Resources(StoredPlans(folder, interface.options)), None, (folder, fixed)
    )


def _stored_source(folder: Folder, load: Callable[[], Any], path: Path, fixed: Fixed) -> Source:
    with suppress(LookupError, OSError):
        return reading().source_of(*load())
    with suppress(OSError, ValueError):
        if source := reading().read_again(path, folder, fixed):
            return source
    raise ModelError(
        f"{str(path)!r} has changed since it was loaded, and its copy in the cache is damaged; load it again"
    )
