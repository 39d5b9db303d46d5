"""The tuner. Where a test needs one plan to be faster than another, it supplies the times itself."""

import itertools
import random
import subprocess
import sys
import types

import numpy as np
import pytest

import cpudispatch as cd
from cpudispatch.dispatch import eviction, search, tuner
from cpudispatch.dispatch.workload import Workload
from cpudispatch.tuning import files

NODE = cd.ConvNode((1, 14, 14, 32), (32, 32, 3, 3), padding=1, channels_last=True)
OTHER = cd.ConvNode((1, 8, 10, 10), (8, 8, 1, 1), constant_weights=False, residual=True)


def signature(impl):
    return impl.name, impl.family.name, impl.plan


@pytest.fixture
def scripted(monkeypatch):
    """Call it with a function from an Impl to seconds. Kernels still run; only they move the clock."""
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    really_time = Workload.time

    def script(seconds_for):
        def time(workload, runner, *, cold):
            really_time(workload, runner, cold=cold)
            clock.now += (seconds := seconds_for(runner.impl))
            return seconds

        monkeypatch.setattr(Workload, "time", time)
        monkeypatch.setattr(search, "time", clock)
        return clock

    return script


def test_a_new_process_uses_the_result():
    best = cd.tune(NODE, budget=0.3)
    assert best.source == "tuned"
    code = f"from cpudispatch import *; set_num_threads({cd.get_num_threads()}); print(select_impl({NODE!r}))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == repr(best)


@pytest.mark.parametrize(("rivals_time", "is_replaced"), [(0.8e-3, True), (0.99e-3, False), (1.2e-3, False)])
def test_only_a_clear_win_replaces_the_default(scripted, tuning_file, rivals_time, is_replaced):
    default = signature(cd.select_impl(NODE))
    scripted(lambda impl: 1e-3 if signature(impl) == default else rivals_time)
    best = cd.tune(NODE, budget=0.2)
    assert (signature(best) != default) == is_replaced
    assert signature(cd.select_impl(NODE)) == signature(best)
    assert len(files.read(tuning_file).entries) == 1


def test_noise_is_seldom_taken_for_a_win():
    rng = random.Random(0)

    def wins(gain):
        trials = (
            [[t * rng.lognormvariate(0, 0.1) for _ in range(40)] for t in (gain, 1)] for _ in range(300)
        )
        return sum(search.is_clear_win(*trial) for trial in trials)

    assert wins(1.0) <= 5
    assert wins(1.2) >= 285


@pytest.mark.parametrize("call", [0.003, 0.05, 0.2, 0.45])
def test_the_budget_holds(scripted, call):
    clock = scripted(lambda impl: call)
    assert cd.tune(NODE, budget=1.5).source == "tuned"
    assert call <= clock.now <= 1.5


def test_a_wrong_candidate_never_wins(scripted, monkeypatch):
    default = signature(cd.select_impl(NODE))
    scripted(lambda impl: 1e-3 if signature(impl) == default else 1e-4)
    spoil(monkeypatch, lambda impl: signature(impl) != default)
    with pytest.warns(RuntimeWarning, match="wrong output"):
        assert signature(cd.tune(NODE, budget=0.1)) == default


def spoil(monkeypatch, is_spoilt):
    right = Workload._call

    def call(workload, runner, operands, *, cold):
        seconds = right(workload, runner, operands, cold=cold)
        workload.out[0, -1, -1, -1] += 0.01 * is_spoilt(runner.impl)
        return seconds

    monkeypatch.setattr(Workload, "_call", call)


@pytest.mark.parametrize("slowdown", [1, 1e9], ids=["quick reference", "slow reference"])
@pytest.mark.parametrize("wrong", ["the default", "all kernels"])
def test_a_wrong_present_choice_is_replaced(scripted, monkeypatch, wrong, slowdown):
    default = signature(cd.select_impl(NODE))
    monkeypatch.setattr(search, "_REFERENCE_SLOWDOWN", slowdown)
    scripted(lambda impl: 1e-4 if signature(impl) == default else 1e-3)

    def is_spoilt(impl):
        if wrong == "the default":
            return signature(impl) == default
        return impl.is_native * (1 + (signature(impl) == default))

    spoil(monkeypatch, is_spoilt)
    with pytest.warns(RuntimeWarning, match="wrong output"):
        best = cd.tune(NODE, budget=0.05)
    assert not is_spoilt(best)
    assert signature(cd.select_impl(NODE)) == signature(best)


def test_it_is_an_error_if_nothing_is_right(monkeypatch):
    spoil(monkeypatch, lambda impl: True)
    with pytest.raises(cd.Error, match="every implementation gave a wrong output"):
        cd.tune(OTHER, budget=5, max_isa="uni")


def test_ctrl_c_keeps_what_is_finished(scripted, tuning_file):
    def seconds(impl):
        if impl.node == OTHER:
            raise KeyboardInterrupt
        return 1e-3

    scripted(seconds)
    with pytest.raises(KeyboardInterrupt):
        cd.tune([NODE, OTHER], budget=0.05)
    assert [cd.select_impl(node).source for node in (NODE, OTHER)] == ["tuned", "estimate"]
    assert len(files.read(tuning_file).entries) == 1


def test_nothing_is_tuned_in_a_call_unless_the_variable_says_so(scripted, tuning_file, monkeypatch):
    calls = itertools.count()
    scripted(lambda impl: next(calls) * 0 + 0.05)
    x, w = np.ones((1, 4, 6), "f4"), np.ones((4, 4, 3), "f4")
    cd.conv(x, w)
    assert not tuning_file.exists()
    monkeypatch.setenv("CPUDISPATCH_TUNING", "tune")
    assert (cd.conv(x, w) == 12).all()
    before = next(calls)
    assert cd.select_impl(cd.ConvNode(x.shape, w.shape, constant_weights=False)).source == "tuned"
    assert next(calls) == before + 1


def test_every_kind_of_node_is_tuned():
    nodes = [
        OTHER,
        cd.ConvNode((1, 8, 9), (8, 1, 3), groups=8, dtype="float64", activation="gelu"),
        cd.GemmNode(9, 20, 33, batch=2),
        cd.GemmNode(9, 20, 33, dtype="uint8", rhs_dtype="int8", is_rhs_constant=True),
        cd.FullyConnectedNode((2, 40), (24, 40), dtype="float16"),
    ]
    best = cd.tune(iter(nodes), budget=0.1)
    assert [(impl.node, impl.source) for impl in best] == [(node, "tuned") for node in nodes]


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        (cd.GemmNode(0, 4, 4), "empty"),
        (cd.GemmNode(4, 4, 4, dtype="bool"), "no compiled kernel"),
        (cd.ConvNode((2**15, 64, 256, 256), (64, 64, 1, 1)), "memory"),
        (cd.ConvNode((1, 512, 64, 64), (512, 512, 3, 3)), "more than the budget"),
    ],
)
def test_a_node_that_cannot_be_measured_keeps_its_choice(node, reason, tuning_file):
    assert reason in tuner.tune_node(node, 1e-5)
    assert cd.tune(node, budget=1e-5).source == "estimate"
    assert not tuning_file.exists()


def test_bad_arguments_are_refused_before_any_work(tuning_file):
    for budget in (0, -1, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="budget"):
            cd.tune(NODE, budget=budget)
    for nodes in ("resnet50", [NODE, 3]):
        with pytest.raises(TypeError, match="node_or_nodes"):
            cd.tune(nodes)
    assert not tuning_file.exists()


@pytest.mark.parametrize("is_x86", {False, eviction.IS_X86})
def test_eviction_leaves_the_data_alone(monkeypatch, is_x86):
    monkeypatch.setattr(eviction, "IS_X86", is_x86)
    array = np.arange(1001)
    eviction.evict(array)
    eviction.evict(array[:0])
    assert array.tolist() == list(range(1001))
