"""The session and the binding that the patch makes: ours, with ONNX Runtime's behind them.

A call that we fail goes to it as it came. So the caller gets its result, or the error that it would raise.
"""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from typing import Any

import numpy as np

from ...base.python_share import python_seconds
from ...base.stopping import TerminatedError
from ...base.text import one_line
from ...errors import ArgumentError, ArgumentTypeError, Error, UnsupportedError
from ...planning.plan import Targets
from ..extra import MissingExtraError
from ..state.layout import Variant
from .binding import IOBinding
from .options import CPU, RefusedOptionError, check_provider_options, provider_names
from .probes import NO_FILES, changed, real_session
from .session import InferenceSession, in_background
from .slowness import Watch

try:
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
except ImportError as error:
    raise MissingExtraError(f"there is no ONNX Runtime to patch: {error}") from None

# Every build lists it first, and it takes only operators of its own.
_REMOTE = "AzureExecutionProvider"
# What its own methods, and some libraries, read of a session.
_INNARDS = {"_sess", "_inputs_meta", "_outputs_meta", "_overridable_initializers", "_model_meta"}


class _TerminatedError(TerminatedError, Fail):  # type: ignore[misc]
    pass


def _or_theirs(name: str) -> Callable[..., Any]:
    """Our method of this name, and where that fails ONNX Runtime's."""
    ours = getattr(InferenceSession, name)

    @wraps(ours)
    def method(self: PatchedSession, *arguments: Any, **keywords: Any) -> Any:
        return self._either(
            lambda: ours(self, *arguments, **keywords),
            lambda real: getattr(real, name)(*arguments, **keywords),
        )

    return method


class PatchedSession(InferenceSession, onnxruntime.InferenceSession):  # type: ignore[misc]
    """Ours, until it meets something that only ONNX Runtime can do."""

    def _start(
        self, model: Any, options: Any, providers: Any, theirs: Mapping[str, Any], ours: Mapping[str, Any]
    ) -> None:
        inherited = set(vars(self))
        self._given_class, self._keywords = type(self).__dict__["_replaces"], theirs
        self._model_bytes = model if isinstance(model, bytes) else None
        self._providers, self._provider_options = self.get_providers(), self.get_provider_options()
        self._real: Any = None
        self._is_handed_over = False
        self._watch: Watch | None = Watch()
        InferenceSession.__init__(self, model, options, providers, **theirs, **ours)
        self._own_attributes = vars(self).keys() - inherited
        if options is None:
            self._sess_options = onnxruntime.SessionOptions()

    def _pickled_class(self) -> type:
        return InferenceSession

    def _original(self) -> str | bytes:
        return self._model_bytes or super()._original()

    def _why_slow(self) -> str:
        operators = self._slow_operators()
        return f"it would run mostly in Python, for {', '.join(operators)}" if operators else ""

    def __getattr__(self, name: str) -> Any:
        if name in _INNARDS:
            return getattr(self._theirs(), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)

    run = _or_theirs("run")
    run_with_ort_values = _or_theirs("run_with_ort_values")
    run_with_ortvaluevector = _or_theirs("run_with_ortvaluevector")
    create_ortvalue_from_shape_and_type = _or_theirs("create_ortvalue_from_shape_and_type")
    get_provider_graph_assignment_info = _or_theirs("get_provider_graph_assignment_info")
    set_ep_dynamic_options = _or_theirs("set_ep_dynamic_options")
    set_tuning_results = _or_theirs("set_tuning_results")

    def run_async(
        self, output_names: Any, input_feed: Any, callback: Any, user_data: Any, run_options: Any = None
    ) -> None:
        feed = dict(input_feed)
        if missing := [i.name for i in self._inputs.required if i.name not in feed and not i.is_optional]:
            raise ArgumentError(f"the inputs {missing} are missing")
        in_background(lambda: PatchedSession.run(self, output_names, feed, run_options), callback, user_data)

    def io_binding(self) -> IOBinding:
        return PatchedBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if not isinstance(iobinding, PatchedBinding) or iobinding._session is not self:
            raise ArgumentError("iobinding must come from this session's io_binding()")
        self._either(lambda: iobinding._run(run_options), lambda real: iobinding._run_on(real, run_options))

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        try:
            check_providers(providers, provider_options, None)
        except Error as reason:
            real = real_session(self._original(), self._sess_options, providers, provider_options)
            warn(self._model_path, one_line(reason))
            added = {name: value for name, value in vars(self).items() if name not in self._own_attributes}
            self.__class__, self.__dict__ = self._given_class, added | vars(real)

    def _theirs(self) -> Any:
        if self._real is None:
            with changed(self._sess_options, **NO_FILES):
                self._real = real_session(self._original(), self._sess_options, [CPU], **self._keywords)
        return self._real

    def _either(self, ours: Callable[[], Any], theirs: Callable[[Any], Any]) -> Any:
        """Some forms of an operator show only when the shapes are known. Then later calls go to it too."""
        reason, is_lasting = "", False
        if not self._is_handed_over:
            try:
                return ours()
            except TerminatedError as error:
                raise _TerminatedError(*error.args) from None
            except MemoryError:
                raise
            except Exception as error:
                reason = one_line(error)
                is_lasting = not isinstance(error, ArgumentError | ArgumentTypeError | RefusedOptionError)
                try:
                    self._theirs()
                except Exception:  # only we can load this model
                    raise (Fail if is_lasting else InvalidArgument)(reason) from error
        start, results = time.perf_counter(), theirs(self._real)
        if self._trace:
            self._trace.add("model_run", start)
        if reason:
            self._is_handed_over |= is_lasting
            warn(self._model_path, reason, "" if is_lasting else "a call of ", stacklevel=4)
        return results

    def _compute(
        self, values: dict[str, Any], run_options: Any, targets: Targets = (), variant: Variant | None = None
    ) -> list[Any]:
        if (watch := self._watch) is None:
            return super()._compute(values, run_options, targets, variant)
        resources = self._resources
        planned, start = resources.planning_seconds, time.perf_counter()
        with python_seconds() as spent:
            results = super()._compute(values, run_options, targets, variant)
        is_warm = resources.planning_seconds == planned
        if is_warm and (is_slow := watch.add(time.perf_counter() - start, spent[0])) is not None:
            self._watch = None
            with suppress(Exception):  # if only we can load this model, slow is better than nothing
                self._is_handed_over |= is_slow and self._theirs() is not None
            if is_slow and self._is_handed_over:
                warn(self._model_path, "it runs mostly in Python")
        return results


def _recorded(name: str, side: int) -> Callable[..., None]:
    """A method that binds an input (side 0) or an output, and notes how, for ONNX Runtime's binding."""
    ours = getattr(IOBinding, name)

    @wraps(ours)
    def method(self: PatchedBinding, *arguments: Any, **keywords: Any) -> None:
        def again(binding: Any) -> None:
            getattr(binding, name)(*arguments, **keywords)

        refusal = ""
        try:
            ours(self, *arguments, **keywords)
        except Error as error:
            if not isinstance(self._session, PatchedSession):
                raise
            refusal = one_line(error)
        if refusal:
            again(self._session._theirs().io_binding())  # type: ignore[attr-defined]
        self._calls[side][arguments[0] if arguments else keywords["name"]] = again, refusal

    return method


def _of_the_last_run(name: str) -> Callable[..., Any]:
    ours = getattr(IOBinding, name)
    return wraps(ours)(lambda self: ours(self) if self._real is None else getattr(self._real, name)())


class PatchedBinding(IOBinding, onnxruntime.IOBinding):  # type: ignore[misc]
    def __init__(self, session: InferenceSession) -> None:
        IOBinding.__init__(self, session)
        # For each name, how it was bound, and why we refused that if we did.
        self._calls: tuple[dict[str, tuple[Callable[[Any], None], str]], ...] = {}, {}
        self._real: Any = None  # ONNX Runtime's binding, if the last run was on that

    bind_cpu_input = _recorded("bind_cpu_input", 0)
    bind_input = _recorded("bind_input", 0)
    bind_ortvalue_input = _recorded("bind_ortvalue_input", 0)
    bind_output = _recorded("bind_output", 1)
    bind_ortvalue_output = _recorded("bind_ortvalue_output", 1)
    get_outputs = _of_the_last_run("get_outputs")
    get_outputs_as_ortvaluevector = _of_the_last_run("get_outputs_as_ortvaluevector")
    copy_outputs_to_cpu = _of_the_last_run("copy_outputs_to_cpu")

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self._calls[0].clear()

    def clear_binding_outputs(self) -> None:
        super().clear_binding_outputs()
        self._calls[1].clear()
        self._real = None

    def _run(self, run_options: Any) -> None:
        self._real = None
        for calls in self._calls:
            for _, refusal in calls.values():
                if refusal:
                    raise ArgumentError(refusal)
        super()._run(run_options)
        if isinstance(self._session, PatchedSession):
            if not all(isinstance(y, np.ndarray) and y.dtype.kind != "O" for y in self._results):
                raise UnsupportedError("only an array of numbers can become an OrtValue")

    def _run_on(self, real: Any, run_options: Any) -> None:
        binding = real.io_binding()
        for calls in self._calls:
            for again, _ in calls.values():
                again(binding)
        real.run_with_iobinding(binding, run_options)
        self._real = binding


def check_providers(providers: Any, provider_options: Any, options: Any) -> None:
    first = next((name for name in provider_names(providers, provider_options) if name != _REMOTE), CPU)
    if first != CPU:
        raise UnsupportedError(f"{first} was asked for")
    if not providers and hasattr(options, "has_providers") and options.has_providers():
        raise UnsupportedError("its sess_options bring their own providers")
    check_provider_options(providers, provider_options)


def warn(model: Any, reason: str, part: str = "", stacklevel: int = 3) -> None:
    name = repr(os.fspath(model)) if isinstance(model, str | os.PathLike) else "a model"
    warnings.warn(f"cpudispatch leaves {part}{name} to ONNX Runtime: {reason}", stacklevel=stacklevel)
