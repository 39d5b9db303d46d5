"""Our Numba families. They use only `cd.kernel` and `simd`, as anybody's kernels do. Start with `gemm.py`."""

from . import depthwise, direct, gemm, im2col, pointwise, winograd  # noqa: F401 - each registers itself
