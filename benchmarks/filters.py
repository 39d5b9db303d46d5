"""`cpudispatch.ndimage` beside OpenCV and SciPy, and scikit-image with and without the patch.

    python -m benchmarks.filters --threads 1

The two sides of a ratio take turns in one process, and each one's best time counts.
"""

import argparse
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from timeit import timeit
from typing import Any

import cv2
import numpy as np
import scipy.ndimage
import skimage.filters
import skimage.metrics

import cpudispatch as cd
from benchmarks.numba_families import ratio

Call = Callable[[], Any]
IMAGES = [(1080, 1920), (1000, 1000, 3), (2160, 3840)]
DTYPES = ["uint8", "uint16", "float32"]
BORDER = {"borderType": cv2.BORDER_REFLECT}


def filters_of(x: np.ndarray, axes: tuple[int, ...]) -> Iterator[tuple[str, Callable[[Any], Any], Call]]:
    """The name, the call of a module like `scipy.ndimage`, and OpenCV's call."""

    def of(function: str, *arguments: Any, **keywords: Any) -> Callable[[Any], Any]:
        return lambda module: getattr(module, function)(x, *arguments, **keywords)

    for sigma in (1, 3):
        blur = partial(cv2.GaussianBlur, x, (8 * sigma + 1,) * 2, sigma, **BORDER)
        yield f"Gaussian {sigma}", of("gaussian_filter", sigma, axes=axes), blur
    for size in (5, 31):
        yield (
            f"box {size}",
            of("uniform_filter", size, axes=axes),
            partial(cv2.blur, x, (size, size), **BORDER),
        )
    if x.ndim == len(axes):  # SciPy would smooth across the colours too
        yield "Sobel", of("sobel", output="float32"), partial(cv2.Sobel, x, cv2.CV_32F, 1, 0, **BORDER)
    for size in (3, 7, 15) if len(axes) == 2 else (3,):
        w = np.random.default_rng(0).random((size,) * len(axes), "float32")
        w /= w.sum()
        yield f"dense {size}", of("correlate", w, axes=axes), partial(cv2.filter2D, x, -1, w, **BORDER)


def cases(peers: list[str]) -> Iterator[tuple[str, str, Call, Call]]:
    rng = np.random.default_rng(0)
    for shape, dtype in itertools.product([*IMAGES, (128, 128, 128)], DTYPES):
        x = (rng.random(shape) * (65535 if dtype == "uint16" else 255)).astype(dtype)
        is_volume = shape not in IMAGES
        for name, call, opencv in filters_of(x, (0, 1, 2) if is_volume else (0, 1)):
            ours, label = partial(call, cd.ndimage), f"{name} on {shape}"
            if "opencv" in peers and not is_volume:
                assert np.abs(ours() - opencv().astype("float32")).max() <= 3, (
                    label
                )  # it rounds, SciPy truncates
                yield f"OpenCV, {dtype}", label, opencv, ours
            if "scipy" in peers and x.size < 2.5e6 and name != "dense 15":  # the rest would take minutes
                yield f"SciPy, {dtype}", label, partial(call, scipy.ndimage), ours


def under_the_patch() -> Iterator[tuple[str, float]]:
    a, b = np.random.default_rng(0).random((2, 1080, 1920))
    for name, call in {
        "gaussian": partial(skimage.filters.gaussian, a, 2),
        "unsharp_mask": partial(skimage.filters.unsharp_mask, a, 2),
        "structural_similarity": partial(skimage.metrics.structural_similarity, a, b, data_range=1),
    }.items():
        plain, patched = [], []
        for _ in range(4):
            plain.append(timeit(call, number=1))
            with cd.patch_scipy():
                patched.append(timeit(call, number=1))
        yield name, min(plain) / min(patched)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.05, help="for each ratio")
    parser.add_argument("--peers", nargs="*", default=["opencv", "scipy", "skimage"])
    options = parser.parse_args()
    cd.set_num_threads(options.threads)
    cv2.setNumThreads(options.threads)

    ratios = defaultdict(list)
    for group, name, theirs, ours in cases(options.peers):
        ratios[group].append(ratio(theirs, ours, options.seconds))
        print(f"  {group:18} {name:36} {ratios[group][-1]:.2f}")
    for name, gain in under_the_patch() if "skimage" in options.peers else ():
        ratios["scikit-image"].append(gain)
        print(f"  {'scikit-image':18} {name:36} {gain:.2f}")
    for group, values in ratios.items():
        print(f"{group}: mean {statistics.geometric_mean(values):.2f}, worst {min(values):.2f}")


if __name__ == "__main__":
    main()
