"""Time the three kernel types of a product against each other, around the limits in the selectors' rules.

    python -m benchmarks.gemm_rules avx2 f32 f16 q8

A line has GFLOP/s on one thread for native, reshaped_only_rhs and reshaped. A star marks the rule's choice.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

import cpudispatch as cd
from cpudispatch.kernels.gemm import rules as gemm_rules
from cpudispatch.kernels.gemm.product import KERNEL_TYPES, Product

TYPES = {"f32": ("float32", "float32"), "f16": ("float16", "float16"), "q8": ("uint8", "int8")}

# For each limit: whether the right side is constant, and shapes (m, n, k) on both sides of it.
SWEEPS = {
    "native_rows": (False, [(m, 1024, 768) for m in (1, 2, 4, 8, 16, 32)]),
    "native_size": (False, [(size,) * 3 for size in (8, 16, 32, 64, 96, 128)]),
    "unpacked_rows": (True, [(m, 1024, 768) for m in (1, 2, 4, 12, 48)]),
    "unpacked_columns": (True, [(96, n, 1024) for n in (8, 16, 32, 128, 512, 2048)]),
}
_SMALL_BATCH = 32  # small products are timed as a batch, which hides the cost of a call from Python


def bind(impl: cd.Impl, kernel: str) -> Callable[[], object]:
    node = impl.node
    assert isinstance(node, cd.GemmNode)
    impl = replace(impl, plan=gemm_rules.plan_for(Product.of(node), kernel, impl.target))
    a, b = np.ones(node.input_shape, node.dtype), np.ones(node.weight_shape, node.weight_dtype)
    out = np.empty(node.output_shape, node.output_dtype)
    return partial(impl.prepare(b), a, out) if node.is_rhs_constant else partial(impl.prepare(), a, b, out)


def median_seconds(calls: list[Callable[[], object]], rounds: int = 3) -> list[float]:
    """The calls take turns, so that a drifting machine treats them alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, seconds in zip(calls, times, strict=True):
            call()  # brings its own copy of the weights back into cache
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("isa", help="any, sse42, avx, avx2, avx512 or asimd")
    parser.add_argument("types", nargs="+", choices=TYPES)
    arguments = parser.parse_args()
    cd.set_num_threads(1)
    for name in arguments.types:
        left, right = TYPES[name]
        for limit, (is_constant, shapes) in SWEEPS.items():
            batch = _SMALL_BATCH if limit == "native_size" else ()
            for m, n, k in shapes:
                node = cd.GemmNode(
                    m, n, k, dtype=left, rhs_dtype=right, is_rhs_constant=is_constant, batch=batch
                )
                impl = cd.select_impl(node, max_isa=arguments.isa)
                chosen, _ = gemm_rules.choose(Product.of(node), impl.target.isa)
                times = median_seconds([bind(impl, kernel) for kernel in KERNEL_TYPES])
                pairs = zip(KERNEL_TYPES, times, strict=True)
                cells = [
                    f"{node.flops / s / 1e9:6.1f}{'*' if kernel == chosen else ' '}" for kernel, s in pairs
                ]
                print(f"{impl.name} {name} {limit:16} {f'{m}x{n}x{k}':13}", *cells, flush=True)


if __name__ == "__main__":
    main()
