"""`InferenceSession`: a model with the constructor and the remaining methods of ONNX Runtime's class."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import onnx

from ...base.arguments import as_int
from ...base.stopping import stopping_when
from ...errors import ArgumentError, ArgumentTypeError
from ...graph.plan import Targets
from ...graph.report import Report
from ...graph.session import Log
from ...machine.threads import MAX_THREADS, using_threads
from ...problem import Node
from ..model import Model, checked_options
from ..reader import read
from ..source import Source, ValueInfo, one_line
from .binding import IOBinding, from_ort_value, to_ort_value
from .options import CPU, SessionOptions, apply_overrides, provider_names
from .shapes import inferred_outputs
from .trace import Trace

_MEANINGLESS = ("disabled_optimizers", "enable_fallback", "read_config_from_model")


class InferenceSession(Model):
    """ONNX Runtime's class of this name, on our kernels. `load` describes the arguments."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **keywords: Any,
    ) -> None:
        start, inherited = time.perf_counter(), set(vars(self))
        provider_names(providers, provider_options)
        if sess_options is not None and not hasattr(sess_options, "intra_op_num_threads"):
            raise ArgumentTypeError(
                f"sess_options must be a SessionOptions, got {type(sess_options).__name__}"
            )
        self._sess_options = settings = SessionOptions() if sess_options is None else sess_options
        # Libraries that are written for ONNX Runtime read this.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._threads = as_int(max(settings.intra_op_num_threads, 0), "intra_op_num_threads", 0, MAX_THREADS)
        self._trace = Trace(settings.profile_file_prefix) if settings.enable_profiling else None
        self._inferred: list[ValueInfo] | None = None
        keywords = {name: value for name, value in keywords.items() if name not in _MEANINGLESS}

        with using_threads(self._threads):
            options = checked_options(**keywords)
            source = path_or_bytes if isinstance(path_or_bytes, Source) else read(path_or_bytes)
            if sess_options is not None:
                apply_overrides(source, sess_options)
            Model.__init__(self, source, options)
            if source is not path_or_bytes:  # unpickling should be quick
                self._plan_fixed_shapes()
        if self._trace:
            self._trace.add("session_initialization", start)
        self._own_attributes = vars(self).keys() - inherited | {"_own_attributes"}

    def _pickled(self) -> dict[str, Any]:
        """With the class and the attributes that a subclass or the caller has added."""
        added = {name: value for name, value in vars(self).items() if name not in self._own_attributes}
        kind = {} if self._pickled_class() is InferenceSession else {"kind": self._pickled_class()}
        return super()._pickled() | kind | {"threads": self._threads, "added": added}

    def _pickled_class(self) -> type:
        return type(self)

    def get_outputs(self) -> list[ValueInfo]:
        """The outputs, each with `name`, `type` and `shape`. What the file leaves out is inferred."""
        if self._inferred is None:
            self._inferred = inferred_outputs(self._source)
        return copy.deepcopy(self._inferred)

    def get_session_options(self) -> Any:
        """The options that the session was made with. A later change to them has no effect."""
        return self._sess_options

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """The model stays on the CPU."""
        provider_names(providers, provider_options)

    def disable_fallback(self) -> None:
        """ONNX Runtime may fall back from another provider to the CPU. Here there is no other."""

    enable_fallback = disable_fallback

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Return at once. Another thread calls `callback(outputs, user_data, error)`; no error is ""."""
        names, values = self._checked_outputs(output_names), self._inputs.checked(input_feed)

        def report(done: Future[list[Any]]) -> None:
            error = done.exception()
            outputs = [] if error else self._named(names, done.result())
            callback(outputs, user_data, one_line(error) if error else "")

        # A future that is done already would call back in this thread, so the callback is added first.
        future: Future[list[Any]] = Future()
        future.add_done_callback(report)
        _executor(os.getpid()).submit(_fulfil, future, self._compute, values, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        feed = {name: from_ort_value(value) for name, value in input_dict_ort_values.items()}
        return list(map(to_ort_value, InferenceSession.run(self, output_names, feed, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Run on the bound inputs. An output that is bound to memory is written there."""
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            raise ArgumentError("iobinding must come from this session's io_binding()")
        iobinding._run(run_options)

    def end_profiling(self) -> str:
        """Write the profile that `enable_profiling` asked for, and return its path. Without one, ""."""
        path = self._trace.save() if self._trace else ""
        self._trace = None
        return path

    def get_profiling_start_time_ns(self) -> int:
        return self._trace.start_ns if self._trace else 0

    def profile(self, input_feed: Mapping[str, Any], *, repeats: int = 5) -> Report:
        with using_threads(self._threads):
            return super().profile(input_feed, repeats=repeats)

    def explain(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Report:
        with using_threads(self._threads):
            return super().explain(shapes)

    def problems(self, shapes: Mapping[str, Sequence[int]] | None = None) -> list[tuple[Node, int]]:
        with using_threads(self._threads):
            return super().problems(shapes)

    def _compute(self, values: dict[str, Any], run_options: Any, targets: Targets = ()) -> list[Any]:
        trace = self._trace
        if not self._threads and run_options is None and trace is None:
            return self._execute(values, None, targets)
        log, start = Log(is_timed=True) if trace else None, time.perf_counter()
        with using_threads(self._threads), stopping_when(lambda: getattr(run_options, "terminate", False)):
            results = self._execute(values, log, targets)
        if trace and log:
            trace.add("model_run", start, list(log.rows.values()))
        return results


def rebuilt(
    skeleton: bytes,
    weights: dict[str, Any],
    kind: type[InferenceSession] = InferenceSession,
    threads: int = 0,
    added: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> InferenceSession:
    session, source = object.__new__(kind), Source(onnx.ModelProto.FromString(skeleton), weights)
    InferenceSession.__init__(session, source, SessionOptions(threads), **keywords)
    vars(session).update(added or {})
    return session


@cache
def _executor(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(thread_name_prefix="cpudispatch")


def _fulfil(future: Future[Any], function: Callable[..., Any], *arguments: Any) -> None:
    try:
        future.set_result(function(*arguments))
    except Exception as error:
        future.set_exception(error)
