"""`InferenceSession`: a model with the constructor and the remaining methods of ONNX Runtime's class."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from ...base.arguments import as_int
from ...base.locking import LOCK
from ...base.stopping import stopping_when
from ...base.text import one_line
from ...errors import ArgumentError
from ...graph.report import Log, Report
from ...machine.threads import MAX_THREADS, using_threads
from ...planning.plan import Targets
from ...problem import Node
from ..contents import Contents, open_model, reading
from ..interface import ValueInfo
from ..model import Model
from .binding import IOBinding, check_device, from_ort_value, owning, to_ort_value
from .options import (
    CPU,
    DYNAMIC_OPTIONS,
    KEYWORDS,
    RUN_ATTRIBUTES,
    RefusedOptionError,
    SessionOptions,
    check_attributes,
    check_names,
    check_provider_options,
    check_session_options,
    check_stored_config,
)
from .probes import Overrides, changed, check_adapters, real_session
from .slowness import mostly_python
from .trace import ProfileTrace

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

    from ..source import Source
    from ..state.layout import Variant
    from ..state.pairs import Pairs


class _Pickled(NamedTuple):
    skeleton: bytes
    weights: dict[str, Any]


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
        self._sess_options = settings = SessionOptions() if sess_options is None else sess_options
        check_provider_options(providers, provider_options)
        check_session_options(settings)
        # Libraries that are written for ONNX Runtime read this.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._file_state = _state_of(self._model_path)
        self._threads = as_int(max(settings.intra_op_num_threads, 0), "intra_op_num_threads", 0, MAX_THREADS)
        self._trace = ProfileTrace(settings.profile_file_prefix) if settings.enable_profiling else None
        self._inferred: list[ValueInfo] | None = None
        self._shared: Pairs | None = None

        with using_threads(self._threads):
            ours = {name: keywords[name] for name in keywords.keys() - KEYWORDS}
            if isinstance(path_or_bytes, _Pickled):  # unpickling should be quick
                self._open(Contents.of(reading().unpickled(*path_or_bytes, ours)))
                self._prepare_for_forks()
            else:
                self._open(open_model(path_or_bytes, ours, Overrides(sess_options)))
                check_stored_config(keywords, self._contents.interface.meta["custom_metadata_map"])
                self._prepare()
        if getattr(settings, "optimized_model_filepath", ""):  # only it can write that file
            with changed(settings, enable_profiling=False):
                real_session(
                    self._original(), settings, [CPU], **{k: keywords[k] for k in keywords.keys() & KEYWORDS}
                )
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

    def _original(self) -> str | bytes:
        """The model for ONNX Runtime: its file, unless that has changed or gone since it was read."""
        if self._model_path is not None and _state_of(self._model_path) == self._file_state:
            return self._model_path
        source = self._contents.source
        from onnx import numpy_helper

        model, weights = copy.deepcopy(source.skeleton), source.weights
        model.graph.initializer.extend(
            numpy_helper.from_array(array, name) for name, array in weights.items()
        )
        model.ir_version = max(model.ir_version, 4)  # before that, every initializer had to be an input
        return model.SerializeToString()

    def get_outputs(self) -> list[ValueInfo]:
        """The outputs, each with `name`, `type` and `shape`. What the file leaves out is inferred."""
        if self._inferred is None:
            self._inferred = self._contents.fact("outputs", _inferred_outputs)
        return copy.deepcopy(self._inferred)

    def _shareable(self) -> Pairs:
        """The outputs that may be computed in the memory of an input, with those."""
        if self._shared is None:
            self._shared = self._contents.fact("shareable", _shareable_caches)
        return self._shared

    def _slow_operators(self) -> list[str]:
        return self._contents.fact("in Python", mostly_python)

    def get_session_options(self) -> Any:
        """The options that the session was made with. A later change to them has no effect."""
        return self._sess_options

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """The model stays on the CPU."""
        check_provider_options(providers, provider_options)

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        check_names(options, DYNAMIC_OPTIONS, "the dynamic option")

    def get_tuning_results(self) -> list[Any]:
        """Those of ONNX Runtime's providers, of which the CPU's has none."""
        return []

    def set_tuning_results(self, results: Sequence[Any], *, error_on_invalid: bool = False) -> None:
        if results and error_on_invalid:
            raise ArgumentError("the results are for a provider that this session does not have")

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Only a GPU captures graphs."""

    def get_provider_graph_assignment_info(self) -> Any:
        raise RefusedOptionError("get_provider_graph_assignment_info; explain() tells what runs each node")

    def get_input_memory_infos(self) -> list[Any]:
        return [_memory_info() for _ in self._inputs.required]

    def get_output_memory_infos(self) -> list[Any]:
        return [_memory_info() for _ in self._outputs]

    def get_input_epdevices(self) -> list[Any]:
        from onnxruntime import get_ep_devices

        return [next(device for device in get_ep_devices() if device.ep_name == CPU)] * len(
            self._inputs.required
        )

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: Any = -1,
    ) -> Any:
        from onnxruntime import OrtValue

        check_device(device_type)
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type)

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
        in_background(lambda: self._named(names, self._compute(values, run_options)), callback, user_data)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        feed = {name: from_ort_value(value) for name, value in input_dict_ort_values.items()}
        return list(map(to_ort_value, InferenceSession.run(self, output_names, feed, run_options)))

    def run_with_ortvaluevector(
        self,
        run_options: Any,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Sequence[Any],
    ) -> None:
        """The outputs are added to `fetches`, which must be empty."""
        if len(fetches) or any(device.device_type() != device.cpu() for device in fetch_devices):
            raise RefusedOptionError("fetches that are given, or that lie on another device")
        feed = dict(zip(feed_names, feeds, strict=True))
        for value in InferenceSession.run_with_ort_values(self, fetch_names, feed, run_options):
            fetches.push_back(owning(value)._get_c_value())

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

    def _compute(
        self, values: dict[str, Any], run_options: Any, targets: Targets = (), variant: Variant | None = None
    ) -> list[Any]:
        trace = self._trace
        if not self._threads and run_options is None and trace is None:
            return self._execute(values, None, targets, variant)
        check_attributes(run_options, RUN_ATTRIBUTES, "run_options")
        if hasattr(run_options, "add_active_adapter"):
            check_adapters(run_options)
        log, start = Log(is_timed=True) if trace else None, time.perf_counter()
        with using_threads(self._threads), stopping_when(lambda: getattr(run_options, "terminate", False)):
            results = self._execute(values, log, targets, variant)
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
    session = object.__new__(kind)
    InferenceSession.__init__(session, _Pickled(skeleton, weights), SessionOptions(threads), **keywords)
    vars(session).update(added or {})
    return session


@cache
def _executor(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    with LOCK:
        from concurrent.futures import ThreadPoolExecutor
    return ThreadPoolExecutor(thread_name_prefix="cpudispatch")


def in_background(run: Callable[[], list[Any]], callback: Callable[..., object], user_data: Any) -> None:
    def work() -> None:
        try:
            outputs, failure = run(), ""
        except Exception as error:
            outputs, failure = [], one_line(error)
        callback(outputs, user_data, failure)

    # A future logs what its callbacks raise.
    _executor(os.getpid()).submit(work).add_done_callback(lambda done: done.result())


def _inferred_outputs(source: Source) -> list[ValueInfo]:
    with LOCK:
        from .shapes import inferred_outputs
    return inferred_outputs(source)


def _shareable_caches(source: Source) -> Pairs:
    with LOCK:
        from ..state.sites import shareable_caches
    return shareable_caches(source)


def _state_of(path: str | None) -> tuple[int, ...] | None:
    try:
        status = os.stat(path or "")
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _memory_info() -> Any:
    from onnxruntime import OrtAllocatorType, OrtMemoryInfo, OrtMemType

    return OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, OrtMemType.DEFAULT)
