"""pytest-benchmark timings of every implementation that the registry offers for each suite's problems.

A new kernel family appears here without being named. Run with `pytest benchmarks/test_kernels.py -k ...`.
"""

import pytest

import cpudispatch as cd
from benchmarks.suites import SUITES
from cpudispatch import testing

# These two repeat ResNet-50's layers in order to compare ways of calling, not kernels.
NOT_OF_KERNELS = {"calls", "layout"}


def named_nodes():
    for suite in (name for name in SUITES if name not in NOT_OF_KERNELS):
        for layout in ("last", "first"):
            for case in SUITES[suite](layout == "last"):
                name = case.name.replace("×", "x").replace(",", "").replace(" ", "_")
                suffix = f"-{layout}" if isinstance(case.node, cd.ConvNode) else ""
                yield f"{suite}-{name}{suffix}", case.node


@pytest.mark.benchmark(max_time=0.05, min_rounds=3)
@pytest.mark.parametrize(
    ("group", "impl"),
    [
        pytest.param(group, impl, id=f"{group}-{impl.name}")
        for group, node in dict(named_nodes()).items()
        for impl in cd.rank_impls(node)
    ],
)
def test_speed(benchmark, group, impl):
    testing.check(impl)
    benchmark.group = group
    benchmark.extra_info.update(flops=impl.node.flops, plan=str(impl.plan), threads=cd.get_num_threads())
    benchmark(testing.prepared(impl))
