"""Tests use neither the user's stored results nor the user's settings."""

import os
import sys
import tempfile

for name in [
    name for name in os.environ if name.startswith("CPUDISPATCH_") and name != "CPUDISPATCH_CACHE_DIR"
]:
    del os.environ[name]
_folder = tempfile.TemporaryDirectory(prefix="cpudispatch-tests-")
os.environ["CPUDISPATCH_TUNING_FILE"] = os.path.join(_folder.name, "tuning.json")
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(_folder.name, "torch")
os.environ["CPUDISPATCH_PLAN_CACHE_MIB"] = "0"  # tests patch the planner, which no key can see

if sys.platform == "win32":  # these need fork, POSIX signals, resource limits or guard pages
    collect_ignore = [
        "safety",
        "graph/test_passes.py",
        "compile/test_object_cache.py",
        "tuning/test_tuning_store.py",
    ]
