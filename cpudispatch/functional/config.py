"""What a bug report needs: the CPU, the settings, the versions and the files in use."""

import os
import platform
from importlib import metadata
from typing import Any

from ..base import settings
from ..base.precision import get_precision
from ..base.version import __version__
from ..compile import cache
from ..machine import second_opinion
from ..machine.cpu import cpu_brand, detect_cpu, usable_isas
from ..machine.threads import get_num_threads
from ..tuning import shipped
from ..tuning.store import open_store

_PACKAGES = ("numpy", "numba", "llvmlite", "onnx", "ml_dtypes")


def show_config() -> None:
    """Print the CPU, the settings, the versions and the files in use, as `cpudispatch info` does.

    >>> show_config()  # doctest: +ELLIPSIS
    cpu ...
    """
    print(format_config(describe_config()))


def describe_config() -> dict[str, Any]:
    """The same as plain data."""
    cpu, store = detect_cpu(), open_store(settings.tuning_file())
    table = shipped.table_for(cpu.hw_id)
    files, size = cache.usage()
    ours = {"cpudispatch": __version__, "python": platform.python_version()}
    return {
        "cpu": cpu_brand(),
        "hw_id": cpu.hw_id,
        "isa": cpu.isa,
        "usable_isas": [isa.name for isa in usable_isas()],
        "vnni": usable_isas()[0].has_vnni,
        "features": sorted(cpu.features),
        "cores": cpu.cores,
        "py-cpuinfo": second_opinion.differences(cpu.features, cpu.cores) or "agrees",
        "threads": get_num_threads(),
        "precision": get_precision(),
        "cpu_caches": {"l1_bytes": cpu.l1_bytes, "l2_bytes": cpu.l2_bytes, "l3_bytes": cpu.l3_bytes},
        "system": platform.platform(),
        "versions": ours | {name: _version(name) for name in _PACKAGES},
        "cache": {"folder": str(cache.folder()), "files": files, "bytes": size},
        "tuning": {
            "mode": settings.tuning_mode(),
            "file": str(store.path),
            "entries": len(store),
            "problem": store.problem,
        },
        "table": table and {"hw_id": table.hw_id, "measured": table.measured, "entries": len(table.entries)},
        "variables": {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith("CPUDISPATCH_") or name == "OMP_NUM_THREADS"
        },
    }


def format_config(config: dict[str, Any]) -> str:
    """One line for each item."""
    width = max(map(len, config)) + 2
    return "\n".join(f"{name.replace('_', ' '):{width}}{_text(value)}" for name, value in config.items())


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return (
            ", ".join(f"{name} {_text(item)}" for name, item in value.items() if item is not None) or "none"
        )
    if isinstance(value, list):
        return " ".join(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None:
        return "none"
    return str(value) if str(value).isprintable() else repr(value)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
