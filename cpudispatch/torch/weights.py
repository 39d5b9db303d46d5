"""Decides which weights a session packs, and notices when one of those has changed.

A *packed* weight is a constant of the session, which may fold it or keep a copy in another layout. So before
each call it must lie where it did, and have the same fingerprint. A *live* weight is an input of the session
and is read where it lies. That is slower, but a change costs nothing.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch.nn import Parameter

from ..graph.session import Session
from ..kernels.fingerprint.driver import Fingerprinter
from .arrays import as_array, span

# Planning again costs what live weights lose in some tens of calls (ResNet-50: 250 ms, against 12 in a call).
# Changes within this many calls are a streak, and live weights that stay the same so long are packed again.
PATIENCE = 64
# From this change of a streak on, the weights that changed become live; and from this one on, all of them.
LIVE_AFTER, ALL_LIVE_AFTER = 2, 5
# A weight up to this size may be folded into a layer, as BatchNorm's are, and is quick to check.
SMALL_WEIGHT_BYTES = 64 << 10

Place = tuple[int, int]  # the identity of a weight's storage, and its address
Plan = Callable[[Sequence[Any], Sequence[int]], Session]
"""Makes a session from the weights and the positions of the live ones."""


class _Snapshot:
    """What some weights held. `changed` may only be asked while they are in the same places."""

    def __init__(self, weights: Sequence[Any], positions: Sequence[int], is_frozen: bool) -> None:
        self._positions = positions
        regions = [(as_array(weights[at]).ctypes.data, span(weights[at])) for at in positions]
        self._hasher = Fingerprinter(regions) if regions and not is_frozen else None
        self._before: Any = self._hasher.take() if self._hasher else self._versions(weights)

    def _versions(self, weights: Sequence[Any]) -> list[int]:
        """PyTorch's counts of changes in place. They miss many, but cost nothing to read."""
        return [0 if weights[at].is_inference() else weights[at]._version for at in self._positions]

    def changed(self, weights: Sequence[Any]) -> set[int]:
        if self._hasher:
            return {self._positions[number] for number in self._hasher.changed(self._before)}
        rows = zip(self._positions, self._before, self._versions(weights), strict=True)
        return {at for at, before, now in rows if before != now}


class _Binding:
    """The session for one module's weights. It is dropped as soon as the storage of a packed one is."""

    def __init__(
        self, plan: Plan, weights: Sequence[Any], live: set[int], streak: int, is_frozen: bool
    ) -> None:
        self.live, self.streak, self.calls = sorted(live), streak, 0
        self._is_frozen = is_frozen
        packed = [at for at in range(len(weights)) if at not in live]
        self.snapshot = _Snapshot(weights, packed, is_frozen)
        self._of_live: _Snapshot | None = None
        held = self._held = [plan(weights, self.live)]
        self._alarms = [weakref.ref(weights[at].untyped_storage(), lambda _: held.clear()) for at in packed]
        self.move_to(weights)

    @property
    def session(self) -> Session | None:
        return next(iter(self._held), None)

    def move_to(self, weights: Sequence[Any]) -> None:
        self.places, self._of_live = _places(weights), None
        storages = [weight.untyped_storage() for weight in weights]
        self._storages = [(weakref.ref(storage), storage.data_ptr()) for storage in storages]

    def gone(self) -> set[int]:
        """The weights whose memory was freed or moved."""
        storages = ((ref(), address) for ref, address in self._storages)
        return {at for at, (s, address) in enumerate(storages) if s is None or s.data_ptr() != address}

    def settled(self, weights: Sequence[Any]) -> set[int]:
        """The live weights that are as they were when this was last asked."""
        before, self._of_live = self._of_live, _Snapshot(weights, self.live, self._is_frozen)
        return set(self.live) - before.changed(weights) if before else set()


class Sessions:
    """PyTorch calls one compiled graph for all modules of a class, so each one's weights get a session."""

    def __init__(self, is_frozen: bool) -> None:
        self._is_frozen = is_frozen
        self._bindings: dict[tuple[Place, ...], _Binding] = {}
        self._lock = threading.Lock()

    def find(self, weights: Sequence[Any], plan: Plan) -> tuple[Session, Sequence[int]]:
        """A session that is right for the weights as they are now, and the positions of its live ones."""
        places = _places(weights)
        binding = self._bindings.get(places)
        if binding and (session := binding.session) and (binding.calls % PATIENCE or not binding.live):
            if not binding.snapshot.changed(weights):
                binding.calls += 1
                return session, binding.live
        with self._lock:
            binding = self._bindings[places] = self._renewed(weights, places, plan)
            binding.calls += 1
            assert binding.session is not None
            return binding.session, binding.live

    def _renewed(self, weights: Sequence[Any], places: tuple[Place, ...], plan: Plan) -> _Binding:
        old = self._bindings.pop(places, None) or self._predecessor(places) or self._sibling(weights, places)
        if old is None:
            return _Binding(plan, weights, set(), 0, self._is_frozen)
        live, moved = set(old.live), old.gone() | _differing(old.places, places)
        changed = moved - live or old.snapshot.changed(weights)
        if changed:
            streak = old.streak + 1 if old.calls < PATIENCE else 1
            if streak >= LIVE_AFTER:
                live |= changed if streak < ALL_LIVE_AFTER else set(range(len(weights)))
            return _Binding(plan, weights, live, streak, self._is_frozen)
        if moved:
            old.move_to(weights)
        if live and not old.calls % PATIENCE and (settled := old.settled(weights)):
            return _Binding(plan, weights, live - settled, 0, self._is_frozen)
        return old

    def _predecessor(self, places: tuple[Place, ...]) -> _Binding | None:
        """The binding whose weights these replace. All that can never be called again are dropped here."""
        found = None
        for key, binding in list(self._bindings.items()):
            gone, differing = binding.gone(), _differing(key, places)
            # A module that was in use for a while and went as a whole says nothing about the next.
            if gone and differing <= gone and (len(gone) < len(key) or binding.calls <= 2 or binding.live):
                found = found or self._bindings.pop(key)
            if gone - set(binding.live) or len(gone) == len(key) > 0:
                self._bindings.pop(key, None)
        return found

    def _sibling(self, weights: Sequence[Any], places: tuple[Place, ...]) -> _Binding | None:
        """The binding that differs in buffers alone, as after `self.state = f(self.state)`.

        The old state may live on, say in a list of results. Large buffers with no parameter beside them are
        taken for the weights of another module.
        """
        buffers = {at for at, weight in enumerate(weights) if not isinstance(weight, Parameter)}
        if len(buffers) == len(weights):
            buffers = {at for at in buffers if weights[at].nbytes <= SMALL_WEIGHT_BYTES}
        keys = (key for key in self._bindings if _differing(key, places) <= buffers)
        return None if (key := next(keys, None)) is None else self._bindings.pop(key)


def _places(weights: Sequence[Any]) -> tuple[Place, ...]:
    return tuple([(weight.untyped_storage()._cdata, weight.data_ptr()) for weight in weights])


def _differing(before: Sequence[Place], now: Sequence[Place]) -> set[int]:
    return {at for at, (a, b) in enumerate(zip(before, now, strict=True)) if a != b}
