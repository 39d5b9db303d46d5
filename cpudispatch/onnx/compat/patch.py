"""Makes `onnxruntime.InferenceSession` ours.

It replaces the class's `__init__`, not the module's name for the class. So it also reaches modules that
imported that name earlier and subclasses that they defined, and it ends for all of them at once. The new
`__init__` moves its object into a class that has ours just before ONNX Runtime's among its bases.
"""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Mapping
from functools import cache, wraps
from typing import Any

from ...base.stopping import TerminatedError
from ...errors import UnsupportedError
from ...graph.plan import Targets
from ..extra import MissingExtraError
from ..model import checked_options
from ..source import one_line
from .binding import IOBinding
from .options import CPU, provider_names, real_session
from .session import InferenceSession

try:
    import onnxruntime
except ImportError as error:
    raise MissingExtraError(f"there is no ONNX Runtime to patch: {error}") from None

# Every build lists it first, and it takes only operators of its own.
_REMOTE = "AzureExecutionProvider"


class _Session(InferenceSession, onnxruntime.InferenceSession):  # type: ignore[misc]
    """Ours, until it meets something that only ONNX Runtime can do."""

    def _start(self, model: Any, options: Any, providers: Any, keywords: Mapping[str, Any]) -> None:
        self._given_model, self._given_class = model, type(self).__dict__["_replaces"]
        self._model_bytes = model if isinstance(model, bytes) else None
        self._real: Any = None
        self._is_handed_over = False
        InferenceSession.__init__(self, model, options, providers, **keywords)
        self._own_attributes |= {"_given_model", "_given_class", "_model_bytes", "_real", "_is_handed_over"}
        if options is None:
            self._sess_options = onnxruntime.SessionOptions()
        elif options.optimized_model_filepath:  # the caller wants that file, which only it can write
            real_session(model, options, [CPU])

    def _pickled_class(self) -> type:
        return InferenceSession

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        try:
            _check_providers(providers, provider_options, None)
        except UnsupportedError as reason:
            real = real_session(self._given_model, self._sess_options, providers, provider_options)
            _warn(self._given_model, reason)
            self.__class__ = self._given_class
            added = {name: value for name, value in vars(self).items() if name not in self._own_attributes}
            self.__dict__ = added | vars(real)

    def _compute(self, values: dict[str, Any], run_options: Any, targets: Targets = ()) -> list[Any]:
        """Some forms of an operator show only when the shapes are known."""
        reason = None
        if not self._is_handed_over:
            try:
                return super()._compute(values, run_options, targets)
            except (TerminatedError, MemoryError):
                raise
            except Exception as error:
                reason = UnsupportedError(one_line(error))
        self._real = self._real or real_session(self._given_model, self._sess_options, [CPU])
        # If it fails too, the inputs are at fault. The caller gets the error that it knows, and we stay.
        results = self._real.run(self._outputs, values, run_options)
        if reason and not self._is_handed_over:
            self._is_handed_over = True
            _warn(self._given_model, reason)
        return results


@cache
def _with_ours(given: type, ours: type) -> type:
    """A class whose methods are those that `given` adds to ONNX Runtime's class, and then ours."""
    bases = (ours,) if issubclass(ours, given) else (given, ours)
    return type(given)(given.__name__, bases, {"_replaces": given, "__module__": given.__module__})


class _Binding(IOBinding, onnxruntime.IOBinding):  # type: ignore[misc]
    """What `onnxruntime.IOBinding(session)` makes for a session of ours."""


def _check_providers(providers: Any, provider_options: Any, options: Any) -> None:
    first = next((name for name in provider_names(providers, provider_options) if name != _REMOTE), CPU)
    if first != CPU:
        raise UnsupportedError(f"{first} was asked for")
    if not providers and hasattr(options, "has_providers") and options.has_providers():
        raise UnsupportedError("its sess_options bring their own providers")


def _warn(model: Any, reason: Exception) -> None:
    name = repr(os.fspath(model)) if isinstance(model, str | os.PathLike) else "a model"
    warnings.warn(f"cpudispatch leaves {name} to ONNX Runtime: {one_line(reason)}", stacklevel=3)


def patch(keywords: Mapping[str, Any]) -> Patch:
    checked_options(**keywords)  # or else every model would fall back for a misspelt keyword
    start_session = inspect.unwrap(onnxruntime.InferenceSession.__init__)
    start_binding = inspect.unwrap(onnxruntime.IOBinding.__init__)

    @wraps(start_session)
    def new_session(
        self: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **others: Any,
    ) -> None:
        given, attributes = self.__class__, dict(vars(self))
        try:
            _check_providers(providers, provider_options, sess_options)
            self.__class__ = _with_ours(given, _Session)
            self._start(path_or_bytes, sess_options, providers, keywords)
        except Exception as error:
            reason = error.with_traceback(None)
        else:
            return
        self.__class__, self.__dict__ = given, attributes
        # It raises its own error if the arguments are at fault.
        start_session(self, path_or_bytes, sess_options, providers, provider_options, **others)
        _warn(path_or_bytes, reason)

    @wraps(start_binding)
    def new_binding(self: Any, session: Any) -> None:
        if not isinstance(session, InferenceSession):
            return start_binding(self, session)
        self.__class__ = _with_ours(self.__class__, _Binding)
        IOBinding.__init__(self, session)

    return Patch({onnxruntime.InferenceSession: new_session, onnxruntime.IOBinding: new_binding})


class Patch:
    """In force from its making, until `undo` or the end of a `with` block."""

    def __init__(self, initializers: Mapping[Any, Any]) -> None:
        self._before = {owner: owner.__init__ for owner in initializers}
        for owner, function in initializers.items():
            owner.__init__ = function

    def undo(self) -> None:
        """Sessions that were made meanwhile stay ours."""
        while self._before:
            owner, function = self._before.popitem()
            owner.__init__ = function

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
