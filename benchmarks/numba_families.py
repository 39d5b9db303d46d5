"""Our Numba families against the generated ones of the same name, and against NumPy on the other types.

    python -m benchmarks.numba_families --threads 1

The two sides of a ratio take turns in one process, and each one's best time counts.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import cpudispatch as cd
from benchmarks.suites import SUITES
from cpudispatch import testing

OTHER_TYPES = ("int16", "int32", "int64", "complex64", "complex128")


def ratio(other: Callable[[], object], ours: Callable[[], object], seconds: float, pause: float = 0) -> float:
    """The other's time over ours. After a `pause`, a pool that spins has gone to sleep."""
    best = [np.inf, np.inf]
    for _ in range(3):
        for side, call in enumerate((other, ours)):
            time.sleep(pause)
            deadline = time.perf_counter() + seconds / 6
            while (start := time.perf_counter()) < deadline:
                call()
                best[side] = min(best[side], time.perf_counter() - start)
    return best[0] / best[1]


def namesakes(suites: list[str]) -> Iterator[tuple[str, str, cd.Impl, cd.Impl]]:
    """A family that only repeats a more specific one, as direct does for 1×1 layers, is left out."""
    for suite in suites:
        for case in SUITES[suite](True):
            impls = {impl.name: impl for impl in cd.rank_impls(case.node)}
            special = [name for name in impls if "_1x1" in name or "_dw" in name]
            for name, impl in impls.items():
                is_best_isa = impl.target.isa.name == cd.detect_cpu().isa
                if name.endswith("_numba") and is_best_isa and (name in special or not special):
                    kind = "GEMM " * isinstance(case.node, cd.GemmNode)
                    yield kind + name, case.name, impls[name.removesuffix("_numba")], impl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each ratio")
    parser.add_argument("--suites", nargs="*", default=["resnet50", "mobilenet_v2", "gemm_f32"])
    parser.add_argument(
        "--sides", nargs="*", type=int, default=[400, 800], help="of the other types' matrices"
    )
    options = parser.parse_args()
    cd.set_num_threads(options.threads)

    ratios = defaultdict(list)
    for family, case, generated, ours in namesakes(options.suites):
        testing.check(ours)
        ratios[family].append(ratio(testing.prepared(generated), testing.prepared(ours), options.seconds))
        print(f"{family:28} {case:42} {ratios[family][-1]:.2f}  {ours.plan}")
    for family, values in {**ratios, "all": sum(ratios.values(), [])}.items() if ratios else ():
        mean = statistics.geometric_mean(values)
        print(f"{family:28} mean {mean:.2f}, worst {min(values):.2f}, of {len(values)}")

    with threadpool_limits(options.threads, "blas"):
        for dtype in OTHER_TYPES:
            for side in options.sides:
                a, b = testing.operands(cd.GemmNode(side, side, side, dtype=dtype))
                assert np.allclose(cd.matmul(a, b), a @ b, rtol=0, atol=1e-3)
                pause = 0.2 * (options.threads > 1 and a.dtype.kind == "c")
                gain = ratio(partial(np.matmul, a, b), partial(cd.matmul, a, b), 3 * options.seconds, pause)
                print(f"{dtype:11} {side}³ against NumPy: {gain:.2f}")


if __name__ == "__main__":
    main()
