"""How users name implementations, in `priority=` and `impl=`: by flags, or by a kernel's own name."""

from collections.abc import Sequence
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError
from ..impl_type import ImplDescType, format_impl_name, misspelling, parse_impl_name
from ..kernels.plain.kernel import REGISTERED, Kernel

Name = str | ImplDescType | Kernel
Priority = Name | Sequence[Name] | None

ANY_NUMBA = "numba"  # stands for whichever Numba-JIT'd implementation has the lowest estimate
# With this in front, a kernel's name is skipped where no such kernel is registered, like another device's.
_IF_REGISTERED = "kernel:"


def parse_priority(priority: Priority) -> list[str]:
    """The names in a priority list as implementations spell them, without the entries for other devices."""
    if priority is None:
        return []
    if isinstance(priority, str):
        entries: Sequence[Any] = [entry for entry in priority.split(",") if entry.strip()]
    elif isinstance(priority, int | Kernel):
        entries = [priority]
    elif isinstance(priority, Sequence):
        entries = priority
    else:
        raise ArgumentTypeError(f"priority must be a list of names or flags, or a string, got {priority!r}")
    return [as_name(entry, "priority") for entry in entries if not _is_for_another_device(entry)]


def portable(names: Sequence[str]) -> list[str]:
    """A parsed priority list for a pickle, which may be opened where its kernels are not registered."""
    return [_IF_REGISTERED + name if _kernel(name) else name for name in names]


def _kernel(text: str) -> str | None:
    name = text.strip().removeprefix("cpu:").removeprefix(_IF_REGISTERED)
    return name if f"kernel {name}" in REGISTERED else None


def _is_for_another_device(entry: Any) -> bool:
    # "jit:avx2" is oneDNN's spelling of a name, so a device is a prefix that is no word of any name.
    if not isinstance(entry, str) or ":" not in entry or _kernel(entry):
        return False
    device = entry.partition(":")[0].strip().lower()
    return device != "cpu" and parse_impl_name(device) == ImplDescType.unknown


def as_name(name: Any, argument: str) -> str:
    if not isinstance(name, str | int) and isinstance(getattr(name, "name", None), str):
        name = name.name  # a kernel or an `Impl`
    if isinstance(name, bool) or not isinstance(name, str | int):
        raise ArgumentTypeError(f"{argument} takes implementation names or flags, got {name!r}")
    if isinstance(name, str) and (own := _kernel(name)):
        return own
    if isinstance(name, str) and (hint := misspelling(name)):
        raise ArgumentError(f"{argument} has {name!r}, which names no implementation: {hint}")
    flags = parse_impl_name(name) if isinstance(name, str) else ImplDescType(max(name, 0))
    # "unknown" is a flag's name, so it is allowed, although nothing runs under it.
    is_placeholder = isinstance(name, str) and name.strip().removeprefix("cpu:") == "unknown"
    if flags == ImplDescType.unknown and not is_placeholder:
        raise ArgumentError(
            f"{argument} has {name!r}, which names no implementation and no registered kernel; "
            "see cpudispatch.explain"
        )
    return format_impl_name(flags)
