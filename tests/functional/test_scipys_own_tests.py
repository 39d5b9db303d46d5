"""SciPy's tests of the functions that we replace, from its installed package, under the patch."""

import subprocess
import sys

import pytest

EXCEPTIONS = {
    "test_gauss03": "it wants the total of a float32 image to 3e-8, and our sums are in float32",
    "test_gaussian_filter_float16": "it wants float16 refused, which we filter",
    "test_fft_nan": "it wants a warning that a NaN spreads, and ours stays in its windows",
}
SUBJECTS = {
    "scipy.ndimage.tests.test_filters": "correl convol gauss uniform sobel prewitt laplace extend axes",
    "scipy.signal.tests.test_signaltools": "onvolve orrelate resample_methods poly",
    "scipy.signal.tests.test_upfirdn": "upfirdn",
}
RUN = "import sys, pytest, cpudispatch; cpudispatch.patch_scipy(); sys.exit(pytest.main(sys.argv[1:]))"


@pytest.mark.slow
@pytest.mark.parametrize("module", SUBJECTS)
def test_under_the_patch(module, tmp_path):
    chosen = f"({' or '.join(SUBJECTS[module].split())}) and not ({' or '.join(EXCEPTIONS)})"
    options = ["--pyargs", module, "-k", chosen, "-m", "not slow and not xslow", "-q", "--tb=line"]
    done = subprocess.run([sys.executable, "-c", RUN, *options], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
