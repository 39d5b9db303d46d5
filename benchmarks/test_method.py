"""The comparison can be trusted: its answers are true, its checks bite, and its scores add up."""

from contextlib import nullcontext

import numpy as np
import psutil
import pytest

from benchmarks import models, report, results
from benchmarks.contenders import Settings
from benchmarks.contest import Contest
from benchmarks.problems import Operands, check_output, true_answer
from benchmarks.results import CaseResult, SuiteResult, Timing
from benchmarks.suites import SUITES, Case, Target
from cpudispatch.problem import ConvNode, GemmNode

TARGET = Target("Layers", mean=1.9, worst=1.5)


def run_of(*pairs, missing=None):
    """Cases with the given (our seconds, the fastest peer's seconds); the first is counted twice."""
    cases = []
    for index, (ours, peer) in enumerate(pairs):
        timings = [
            Timing("us", rounds=[ours / 9, ours, ours * 9]) if ours else Timing("us", failure="wrong output"),
            Timing("slow", rounds=[peer * 3]),
            Timing("fast", rounds=[peer]),
        ]
        cases.append(CaseResult(f"case {index}", 100, 1 if index else 2, [TARGET], "us", timings))
    return SuiteResult("suite", "a CPU", Settings(), {"fast": "1.0"}, missing or {}, cases)


def test_the_true_answer_of_a_grouped_strided_dilated_layer():
    node = ConvNode((1, 2, 5), (2, 1, 2), stride=2, padding=1, dilation=2, groups=2)
    x = np.array([[[1, 2, 3, 4, 5], [10, 20, 30, 40, 50]]])
    operands = Operands(x, np.array([[[1, 10]], [[1, -1]]]), np.array([0, 1]))
    assert true_answer(node, operands).tolist() == [[[20, 42, 4], [-19, -19, 41]]]


@pytest.mark.parametrize(
    "output",
    [np.float32([1, 100.01]), np.float32([np.nan, 100]), np.int32([2, 100]), np.float32([[1, 100]])],
)
def test_a_wrong_output_is_refused(output):
    with pytest.raises(ValueError, match="wrong output"):
        check_output(output, np.array([1.0, 100.0]))


def test_scores_are_against_the_fastest_peer():
    (score,) = results.scores([run_of((1, 4), (2, 2))])
    assert (score.mean, score.worst, score.total) == pytest.approx((2, 1, 10 / 4))
    assert score.verdict == "missed: worst"


def test_no_target_is_met_with_a_failure_or_without_a_peer():
    runs = [run_of((1, 4)), run_of((1, 4), (None, 1)), run_of((1, 4), missing={"absent": "not installed"})]
    assert [score.verdict for score in results.scores(runs)] == ["met", "incomplete", "incomplete"]
    assert "**Missing:** absent (not installed)" in report.summary(runs)


def test_results_survive_saving(tmp_path):
    runs = [run_of((1, 4), (None, 1))]
    results.save(runs, tmp_path / "runs.json")
    assert results.load(tmp_path / "runs.json") == runs


@pytest.mark.parametrize("suite", SUITES)
def test_case_names_are_distinct(suite):
    names = [case.name for case in SUITES[suite](True)]
    assert len(set(names)) == len(names) > 0


def test_a_contender_that_has_died_is_started_again():
    case = Case("small", GemmNode(8, 8, 8), ("numpy",), (TARGET,))
    with Contest(Settings(), rounds=2) as contest:
        assert [len(timing.rounds) for timing in contest.run(case).timings] == [2, 2]
        worker = contest._workers["numpy"]
        assert worker._control.status() == psutil.STATUS_STOPPED
        worker.close()
        assert contest.run(case).ratio > 0


@pytest.mark.parametrize(("ours", "passes"), [(0.0105, True), (0.012, False), (np.nan, False)])
def test_a_quantized_model_is_held_to_the_error_of_onnx_runtime(ours, passes):
    truth = np.ones(10)
    outputs = {"cpudispatch": [truth + ours], "onnxruntime": [truth - 0.01], "openvino": [truth + 0.5]}
    with nullcontext() if passes else pytest.raises(ValueError, match="from the float model"):
        assert models.check(outputs, [truth], is_quantized=True)["openvino"] == pytest.approx(0.5)
    with pytest.raises(ValueError, match="differs from onnxruntime"):
        models.check(outputs, [truth], is_quantized=False)
