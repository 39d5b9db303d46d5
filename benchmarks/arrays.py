"""Gram matrices and contractions against NumPy, and resampling against SciPy.

    python -m benchmarks.arrays --threads 1

The two sides of a ratio take turns in one process, and each one's best time counts.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import scipy.signal
from threadpoolctl import threadpool_limits

import cpudispatch as cd
from benchmarks.numba_families import ratio

Case = tuple[str, Callable[[], np.ndarray], Callable[[], np.ndarray]]  # its name, the peer's call and ours

CONTRACTIONS = {
    "ij,kj->ik": [(512, 768), (512, 768)],
    "bqhd,bkhd->bhqk": [(4, 128, 12, 64)] * 2,
    "bhqk,bkhd->bqhd": [(4, 12, 128, 128), (4, 128, 12, 64)],
    "abcd,cdef->abef": [(24, 24, 24, 24)] * 2,
    "abcd,be->aecd": [(32, 48, 32, 32), (48, 48)],
    "ij,jk,kl->il": [(64, 500), (500, 500), (500, 300)],
    "bi,ijk,bj->bk": [(256, 48), (48, 48, 64), (256, 48)],
    "bij,bjk->bik": [(2000, 16, 16)] * 2,
}


def normal(*shape: int, dtype: str = "float32") -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def gram_matrices() -> Iterator[Case]:
    for shape in [(100, 100), (500, 500), (1000, 1000), (2000, 128), (200, 5000), (20000, 64)]:
        for name, a in (("a @ a.T", x := normal(*shape)), ("a.T @ a", x.T)):
            if len(a) <= 2000:
                yield f"{name} of {shape}", partial(np.matmul, a, a.T), partial(cd.matmul, a, a.T)


def contractions() -> Iterator[Case]:
    for equation, shapes in CONTRACTIONS.items():
        given = equation, *(normal(*shape) for shape in shapes)
        yield equation, partial(np.einsum, *given, optimize=True), partial(cd.einsum, *given)


def resampling() -> Iterator[Case]:
    calls = [
        *(("resample_poly", normal(441_000), *rates) for rates in [(160, 147), (160, 441), (1, 3), (2, 1)]),
        ("resample_poly", normal(441_000, 2, dtype="float64"), 147, 160),
        ("upfirdn", normal(64), normal(441_000), 1, 8),
        ("upfirdn", normal(31), normal(64, 5000), 3, 2),
    ]
    for name, *given in calls:
        label = f"{name}{tuple(getattr(x, 'shape', x) for x in given)}"
        yield label, *(partial(getattr(module, name), *given) for module in (scipy.signal, cd.signal))


def in_turn(first: Callable[..., np.ndarray], side: int, seconds: float) -> float:
    """The mean time of a round in which `first` and then NumPy multiply."""
    a, rounds, start = normal(side, side), 0, time.perf_counter()
    while (now := time.perf_counter()) < start + seconds:
        first(a, a)
        np.matmul(a, a)
        rounds += 1
    return (now - start) / rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.12, help="for each ratio")
    options = parser.parse_args()
    cd.set_num_threads(options.threads)
    threadpool_limits(options.threads, "blas")

    for suite in (gram_matrices, contractions, resampling):
        ratios, pause = [], 0.1 * (options.threads > 1 and suite is not resampling)
        for name, theirs, ours in suite():
            expected = theirs()
            np.testing.assert_allclose(ours(), expected, 0, 2e-5 * abs(expected).max())
            ratios.append(ratio(theirs, ours, options.seconds, pause))
            print(f"  {name:50} {ratios[-1]:.2f}")
        print(f"{suite.__name__}: mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")
    for side in (128, 256, 512, 1024):
        rounds = [[in_turn(f, side, options.seconds) for f in (np.matmul, cd.matmul)] for _ in range(3)]
        print(
            f"in turn with NumPy, {side}³: {statistics.median(alone / mixed for alone, mixed in rounds):.2f}"
        )


if __name__ == "__main__":
    main()
