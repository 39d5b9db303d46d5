"""Our Numba families. They use only `cd.kernel` and `simd`, as anybody's kernels do. Start with `gemm.py`."""

from . import complex_gemm, depthwise, direct, gemm, im2col, pointwise, winograd  # noqa: F401 - they register
