"""The options of a session and of a run: ours, for programs without ONNX Runtime, and the checks of its own.

An option is honoured, or is listed here as one that cannot change a result, or is refused by name.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from ...errors import ArgumentError, ArgumentTypeError, UnsupportedError

CPU = "CPUExecutionProvider"

_LOGGING = {"log_severity_level", "log_verbosity_level", "logid"}
SESSION_ATTRIBUTES = _LOGGING | {
    # Honoured:
    "intra_op_num_threads", "enable_profiling", "profile_file_prefix",
    # Harmless:
    "enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse", "execution_mode", "execution_order",
    "graph_optimization_level", "inter_op_num_threads", "use_deterministic_compute",
    "use_per_session_threads",
}  # fmt: skip
RUN_ATTRIBUTES = _LOGGING | {"terminate", "only_execute_path_to_fetches"}
KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
_CPU_OPTIONS = {"arena_extend_strategy", "device_id", "enable_cpu_mem_arena", "use_arena"}
DYNAMIC_OPTIONS = {"ep.dynamic.workload_type"}

# Config entries can be asked for, but not listed. So a test holds ONNX Runtime's keys against these, and has
# the harmless ones. Each of these has the value that leaves it off, if there is one.
REFUSED_ENTRIES: dict[str, str | None] = {
    # They change the numbers.
    "mlas.enable_gemm_fastmath_arm64_bfloat16": "0",
    "mlas.use_lut_gemm": "0",
    "optimization.enable_cast_chain_elimination": "0",
    "optimization.enable_gelu_approximation": "0",
    "session.enable_dq_matmulnbits_fusion": "0",
    "session.enable_quant_qdq_cleanup": "0",
    "session.set_denormal_as_zero": "0",
    # They change how the model or its inputs are read.
    "session.gqa_value_layout": None,
    "session.load_model_format": "ONNX",
    "session.max_shape_override": None,
    "session.model_external_initializers_file_folder_path": None,
    # They ask for other providers or kernels, or for files that only ONNX Runtime can write.
    "ep.context_enable": "0",
    "session.collect_node_memory_stats_to_file": None,
    "session.compile_only": "0",
    "session.disable_cpu_ep_fallback": "0",
    "session.kernel_dispatch_policy": None,
}


class RefusedOptionError(UnsupportedError):
    """Its argument names the option."""

    def __str__(self) -> str:
        return f"only ONNX Runtime can honour {self.args[0]}"


@dataclass
class SessionOptions:
    """Those of ONNX Runtime's options that mean something here. Its own class is accepted too."""

    intra_op_num_threads: int = 0  # 0 follows `set_num_threads`
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    _sizes: dict[tuple[str, str], int] = field(default_factory=dict, repr=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes["name", name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes["denotation", denotation.lower()] = size


@dataclass
class RunOptions:
    """Set `terminate` from any thread to end the runs that were given this. ONNX Runtime's works too."""

    terminate: bool = False


def provider_names(providers: Any, provider_options: Any) -> list[str]:
    """Each provider is a name, or a name with its options."""
    if providers is None:
        return []
    if isinstance(providers, str):
        providers = [providers]
    if isinstance(providers, Sequence):
        names = [item[0] if isinstance(item, tuple | list) and item else item for item in providers]
    if not isinstance(providers, Sequence) or not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"providers must be a list of names, got {providers!r}")
    if provider_options is not None and len(provider_options) != len(names):
        raise ArgumentError(f"there are {len(names)} providers, but {len(provider_options)} provider_options")
    return names


def check_provider_options(providers: Any, provider_options: Any) -> None:
    """Those of other providers go unused with them."""
    for number, name in enumerate(provider_names(providers, provider_options)):
        item = providers if isinstance(providers, str) else providers[number]
        given = [] if isinstance(item, str) else list(item[1:])
        for options in [*given, provider_options[number]] if provider_options else given:
            if name == CPU:
                check_names(options or (), _CPU_OPTIONS, "the provider option")


def check_names(names: Collection[str], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            raise RefusedOptionError(f"{kind} {name!r}")


def check_attributes(options: Any, known: Collection[str], argument: str) -> None:
    """One that we do not know must have its default."""
    kind: Any = type(options)
    for name in (*_properties(kind), *getattr(options, "__dict__", ())):
        if name not in known and not name.startswith("_"):
            if getattr(options, name) != (getattr(kind(), name) if name in _properties(kind) else None):
                raise RefusedOptionError(f"{argument}.{name}")


@cache
def _properties(kind: type) -> list[str]:
    return [name for name in dir(kind) if name[0] != "_" and isinstance(getattr(kind, name), property)]


def check_session_options(options: Any) -> None:
    if isinstance(options, SessionOptions):
        return check_attributes(options, SESSION_ATTRIBUTES, "sess_options")
    if not hasattr(options, "get_session_config_entry"):
        raise ArgumentTypeError(f"sess_options must be a SessionOptions, got {type(options).__name__}")
    check_attributes(options, {*SESSION_ATTRIBUTES, "optimized_model_filepath"}, "sess_options")
    for key, off in REFUSED_ENTRIES.items():
        try:
            value = options.get_session_config_entry(key)
        except RuntimeError:  # it is not set
            continue
        if value not in (off, ""):
            raise RefusedOptionError(f"the config entry {key!r} of sess_options")


def check_stored_config(keywords: Mapping[str, Any], metadata: Collection[str]) -> None:
    """A model may carry options of its own, which ONNX Runtime reads on request."""
    is_read = keywords.get("read_config_from_model", os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL"))
    if is_read in (1, "1") and "ort_config" in metadata:
        raise RefusedOptionError("read_config_from_model")
