"""Makes `onnxruntime.InferenceSession` ours.

It replaces the class's `__init__`, not the module's name for the class. So it also reaches modules that
imported that name earlier and subclasses that they defined, and it ends for all of them at once. The new
`__init__` moves its object into a class that has ours just before ONNX Runtime's among its bases.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import cache, partial, wraps
from typing import Any

from ...base.patches import Patch
from ...base.text import one_line
from ..contents import reading
from .fallback import PatchedBinding, PatchedSession, check_providers, onnxruntime, warn
from .options import KEYWORDS, check_names
from .session import InferenceSession


@cache
def _with_ours(given: type, ours: type) -> type:
    """A class whose methods are those that `given` adds to ONNX Runtime's class, and then ours."""
    bases = (ours,) if issubclass(ours, given) else (given, ours)
    return type(given)(given.__name__, bases, {"_replaces": given, "__module__": given.__module__})


def patch(keywords: Mapping[str, Any]) -> Patch:
    if keywords:  # or else every model would fall back for a misspelt one
        reading().checked_options(**keywords)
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
        given, attributes, ours = self.__class__, dict(vars(self)), None
        try:
            check_providers(providers, provider_options, sess_options)
            check_names(others, KEYWORDS, "the keyword")
            self.__class__ = _with_ours(given, PatchedSession)
            self._start(path_or_bytes, sess_options, providers, others, keywords)
            if not (reason := self._why_slow()):
                return
            ours = self.__class__, vars(self)
        except Exception as error:
            reason = one_line(error)
        self.__class__, self.__dict__ = given, attributes
        try:
            start_session(self, path_or_bytes, sess_options, providers, provider_options, **others)
        except Exception:
            if ours is None:  # the arguments are at fault, and the caller gets the error that it knows
                raise
            self.__class__, self.__dict__ = ours
        else:
            warn(path_or_bytes, reason)

    @wraps(start_binding)
    def new_binding(self: Any, session: Any) -> None:
        if not isinstance(session, InferenceSession):
            return start_binding(self, session)
        self.__class__ = _with_ours(self.__class__, PatchedBinding)
        PatchedBinding.__init__(self, session)

    owners = onnxruntime.InferenceSession, onnxruntime.IOBinding
    undo = partial(_install, {owner: owner.__init__ for owner in owners})
    _install(dict(zip(owners, (new_session, new_binding), strict=True)))
    return Patch(undo)


def _install(initializers: Mapping[Any, Any]) -> None:
    for owner, function in initializers.items():
        owner.__init__ = function
