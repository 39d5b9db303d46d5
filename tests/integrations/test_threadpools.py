"""threadpoolctl, and what the package does and does not load."""

import subprocess
import sys
from pathlib import Path

from threadpoolctl import threadpool_info, threadpool_limits

import cpudispatch as cd


def test_the_pool_is_seen_and_limited():
    before, node = cd.get_num_threads(), cd.GemmNode(64, 64, 64)
    (ours,) = (pool for pool in threadpool_info() if pool["user_api"] == "cpudispatch")
    assert (ours["num_threads"], ours["version"]) == (before, cd.__version__)
    with threadpool_limits(3, user_api="cpudispatch"):
        assert cd.get_num_threads() == 3
        with threadpool_limits(1):
            assert cd.select_impl(node).target.threads == 1
        with threadpool_limits(1, user_api="blas"):
            assert cd.get_num_threads() == 3
    assert cd.get_num_threads() == before


def test_a_limit_holds_before_the_first_call_and_subpackages_load_when_used():
    script = """
import sys, threadpoolctl, cpudispatch as cd
with threadpoolctl.threadpool_limits(5, user_api="cpudispatch"):
    assert cd.get_num_threads() == 5
assert not {"numba", "llvmlite", "onnx", "cpudispatch.logs"} & set(sys.modules)
assert callable(cd.logs.read) and cd.onnx.load is cd.load
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_show_config(capsys):
    cd.show_config()
    text = capsys.readouterr().out
    assert all(word in text for word in (cd.detect_cpu().hw_id, cd.__version__, "numba", "threads"))
