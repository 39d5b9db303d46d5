"""What py-cpuinfo says about the CPU. Dispatch goes by what the system has turned on."""

from functools import cache
from typing import Any

from ..base.locking import LOCK
from .isa import EXTENSIONS, ISAS

# Its names for LLVM's features, where they differ by more than dots and underscores.
_SYNONYMS = {"sse3": "pni", "neon": "asimd", "dotprod": "asimddp"}


@cache
def report() -> dict[str, Any]:
    """This takes about a second, so x86 dispatch never asks."""
    with LOCK:
        import cpuinfo

    return dict(cpuinfo.get_cpu_info())


def differences(features: frozenset[str], cores: int) -> dict[str, Any]:
    """Where it disagrees about the cores, or about the features that can decide a choice."""
    flags = {flag.replace("_", "") for flag in report().get("flags", ())}
    deciding = {feature for isa in ISAS.values() for feature in isa.requires}
    deciding |= {feature for extensions in EXTENSIONS.values() for _, *some in extensions for feature in some}
    claimed = {name for name in deciding if {name.replace(".", ""), _SYNONYMS.get(name)} & flags}
    found = {
        "also reports": sorted(claimed - features),
        "does not report": sorted(deciding & features - claimed),
        "logical cores": report().get("count") if report().get("count") != cores else None,
    }
    return {what: value for what, value in found.items() if value}
