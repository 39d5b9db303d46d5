"""Winograd's error in float32 beside direct convolution's, as a Markdown table.

python -m benchmarks.accuracy
"""

from dataclasses import replace

import numpy as np

import cpudispatch as cd

LAYERS = [
    ((3, 3), 32),
    ((3, 3), 128),
    ((3, 3), 512),
    ((3, 3), 2048),
    ((5, 5), 128),
    ((7, 7), 128),
    ((1, 7), 512),
]
POINTS = (4, 6, 8)


def errors(kernel: tuple[int, int], channels: int) -> list[str]:
    """For direct convolution and each number of points: the largest error over the largest output."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, channels, 24, 24), np.float32)
    w = rng.standard_normal((32, channels, *kernel), np.float32)
    exact = cd.conv(x.astype(np.float64), w, padding="same", impl="ref_any")
    node = cd.ConvNode(x.shape, w.shape, padding="same")
    winograd = cd.select_impl(node, priority=[f"jit_{cd.detect_cpu().isa}_winograd"])
    plans = {plan.points: plan for plan in winograd.family.plans(node, winograd.target)}
    impls = [cd.select_impl(replace(node, strict=True))]
    impls += [replace(winograd, plan=plans[points]) if points in plans else None for points in POINTS]
    return [
        f"{abs(impl.prepare(w)(x) - exact).max() / abs(exact).max():.1e}" if impl else "" for impl in impls
    ]


def main() -> None:
    print("| Kernel | Input channels | Direct |", " | ".join(f"{points} points" for points in POINTS), "|")
    print("|---" * (3 + len(POINTS)) + "|")
    for kernel, channels in LAYERS:
        print(f"| {kernel[0]}×{kernel[1]} | {channels} |", " | ".join(errors(kernel, channels)), "|")


if __name__ == "__main__":
    main()
