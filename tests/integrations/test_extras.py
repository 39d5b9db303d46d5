"""Without the optional packages everything else works, and what needs one names the install command."""

import subprocess
import sys
from pathlib import Path

SCRIPT = """
import pydoc, re, sys, pytest
sys.modules.update(dict.fromkeys(["onnx", "ml_dtypes", "threadpoolctl", "torch", "dask"]))
import cpudispatch as cd
from cpudispatch import *

assert "select_impl" in pydoc.render_doc(cd)
assert matmul([[2.0, 3.0]], [[4.0], [5.0]]) == 23
with pytest.raises(cd.Error, match=re.escape("pip install 'cpudispatch[onnx]'")):
    cd.load("model.onnx")
with pytest.raises(ImportError, match=re.escape("pip install 'cpudispatch[onnx]'")):
    import cpudispatch.onnx.backend
with pytest.raises(cd.Error, match=re.escape("pip install 'cpudispatch[bfloat16]'")):
    cd.GemmNode(2, 2, 2, dtype="bfloat16")
"""


def test_without_extras():
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[2], check=True)
