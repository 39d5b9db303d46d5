"""The strides, dilations and padding that convolutions and pools read from their attributes."""

from __future__ import annotations

from collections.abc import Sequence

from ...base.arguments import MAX_STEP
from ...base.symbols import most
from .registry import Call

Padding = tuple[tuple[int, int], ...]


def per_axis(call: Call, name: str, count: int, default: int) -> tuple[int, ...]:
    """An attribute with `count` numbers, none below the default."""
    numbers = tuple(call.attribute(name) or [default] * count)
    if len(numbers) != count or not all(default <= number <= MAX_STEP for number in numbers):
        raise ValueError(f"{name} must be {count} numbers from {default} to {MAX_STEP}, got {list(numbers)}")
    return numbers


def spans(kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
    return [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]


def auto_pad(call: Call) -> str:
    mode = call.attribute("auto_pad") or "NOTSET"
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER, got {mode!r}")
    return mode


def explicit_padding(call: Call, rank: int) -> Padding:
    call.dismiss("pads")  # where auto_pad overrules them
    pads = (0,) * 2 * rank if auto_pad(call) == "VALID" else per_axis(call, "pads", 2 * rank, 0)
    return tuple(zip(pads[:rank], pads[rank:], strict=True))


def share_out(total: int, *, extra_at_end: bool) -> tuple[int, int]:
    half = total // 2
    return (half, total - half) if extra_at_end else (total - half, half)


def window_padding(call: Call, sizes: Sequence[int], span: Sequence[int], stride: Sequence[int]) -> Padding:
    mode = auto_pad(call)
    if not mode.startswith("SAME"):
        return explicit_padding(call, len(sizes))
    call.dismiss("pads")
    totals = [
        most(reach - 1 - (size - 1) % step, 0) for size, reach, step in zip(sizes, span, stride, strict=True)
    ]
    return tuple(share_out(total, extra_at_end=mode == "SAME_UPPER") for total in totals)


def rounds_up(call: Call) -> bool:
    return bool(call.attribute("ceil_mode")) and not auto_pad(call).startswith("SAME")


def pool_outputs(call: Call, size: int, span: int, step: int, padding: tuple[int, int]) -> int:
    """The number of windows along one axis."""
    room = size + sum(padding) - span
    outputs = (-(-room // step) if rounds_up(call) else room // step) + 1
    # Rounding up never adds a window that would start in the padding at the end.
    if rounds_up(call) and (outputs - 1) * step >= size + padding[0]:
        outputs -= 1
    if outputs < 1 and not outputs == size == 0:
        raise ValueError(
            f"kernel_shape {call.attribute('kernel_shape')} is larger than a padded axis of {size}"
        )
    return outputs
