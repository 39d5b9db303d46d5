"""pytest-benchmark timings of every implementation that the registry offers for each suite's problems.

A new kernel family appears here without being named. Run with `pytest benchmarks/test_kernels.py -k ...`.
"""

from functools import lru_cache

import pytest

import cpudispatch as cd
from benchmarks.contenders.ours import bind
from benchmarks.problems import check_output, make_operands, true_answer
from benchmarks.suites import SUITES

# These two repeat ResNet-50's layers in order to compare ways of calling, not kernels.
NOT_OF_KERNELS = {"calls", "layout"}


def every_implementation():
    for suite, cases in SUITES.items():
        if suite in NOT_OF_KERNELS:
            continue
        problems = {}
        for layout in ("last", "first"):
            for case in cases(layout == "last"):
                name = case.name.replace("×", "x").replace(",", "").replace(" ", "_")
                suffix = f"-{layout}" if isinstance(case.node, cd.ConvNode) else ""
                problems[f"{suite}-{name}{suffix}"] = case.node
        for group, node in problems.items():
            for impl in cd.rank_impls(node):
                yield pytest.param(group, node, impl, id=f"{group}-{impl.name}")


@lru_cache(maxsize=1)  # the implementations of one problem run one after another
def operands_and_answer(node):
    operands = make_operands(node)
    return operands, true_answer(node, operands)


@pytest.mark.benchmark(max_time=0.05, min_rounds=3)
@pytest.mark.parametrize(("group", "node", "impl"), list(every_implementation()))
def test_speed(benchmark, group, node, impl):
    operands, answer = operands_and_answer(node)
    variant = bind(impl, node, operands)
    check_output(variant.output(), answer)

    benchmark.group = group
    benchmark.extra_info.update(flops=node.flops, plan=str(impl.plan), threads=cd.get_num_threads())
    benchmark(variant.call)
