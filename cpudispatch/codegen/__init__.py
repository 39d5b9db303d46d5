"""Machine code: the vector layer, the kernels written on it, and their compilation and cache."""
