"""What the CPUDISPATCH_* environment variables say. An empty variable is unset."""

import os
from pathlib import Path

from ..errors import ArgumentError

TUNING_MODES = ("off", "use", "tune")
PLAN_CACHE_MIB = 4096


def cache_dir() -> Path:
    """The folder for generated code and stored plans. It may not exist yet, and may not be writable."""
    if folder := variable("CPUDISPATCH_CACHE_DIR"):
        return Path(os.path.expanduser(folder))
    import platformdirs

    return platformdirs.user_cache_path("cpudispatch", appauthor=False)


def plan_cache_bytes() -> int:
    """The most that stored plans may take. With 0 they are neither written nor read."""
    size = variable("CPUDISPATCH_PLAN_CACHE_MIB") or str(PLAN_CACHE_MIB)
    if not (size.isdecimal() and len(size) < 16):
        raise ArgumentError(f"CPUDISPATCH_PLAN_CACHE_MIB must be a whole number, or 0 for none, got {size!r}")
    return int(size) << 20


def tuning_file() -> Path:
    """The user's tuning results. They cost time to measure, so they are data, not cache."""
    if file := variable("CPUDISPATCH_TUNING_FILE"):
        return Path(os.path.expanduser(file))
    import platformdirs

    return platformdirs.user_data_path("cpudispatch", appauthor=False) / "tuning.json"


def tuning_mode() -> str:
    """One of "off" (estimates only), "use" (stored results and tables) and "tune" (measure what is new)."""
    mode = variable("CPUDISPATCH_TUNING") or "use"
    if mode.lower() not in TUNING_MODES:
        raise ArgumentError(f"CPUDISPATCH_TUNING must be off, use or tune, got {mode!r}")
    return mode.lower()


def verbose() -> bool:
    """Tell whether each execution should print a line."""
    return variable("CPUDISPATCH_VERBOSE").lower() not in ("", "0", "off", "no", "none", "false")


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()
