"""`cpudispatch log`, as a user runs it."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

from cpudispatch.cli import main

SAMPLES = Path(__file__).parent / "samples"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
FALLBACK = SAMPLES / "onednn_3.13_api_ref_fallback.log"


@pytest.fixture
def log(capsys):
    """Runs the command, checks its status, and returns what it printed."""

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["log", *map(str, arguments)])
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "app.log").write_text(text, encoding="utf-8")
        return tmp_path / "app.log"

    return save


@pytest.mark.parametrize("name", EXPECTED)
def test_report(log, name):
    expected, report = EXPECTED[name], json.loads(log(SAMPLES / name, "--json"))
    for table in ("impls", "kinds"):
        assert report[table] == {
            key: pytest.approx(value, abs=1e-5) for key, value in expected[table].items()
        }
    assert sum(entry["count"] for entry in report["isas"].values()) == expected["executed"]
    assert f"{expected['executed']:,}, in {expected['total_ms']:,.3f} ms" in log(SAMPLES / name)


def test_gflops_leave_out_the_first_call(log, saved, line):
    text = "".join(line(kind="matmul", problem="100x100:100x100", ms=ms) for ms in (40, 0.5, 1.5))
    (problem,) = json.loads(log(saved(text), "--json"))["problems"]
    assert (problem["ms"], problem["call_ms"], problem["gflops"]) == (42, 1, 2)


def test_files_are_added_up(log, saved):
    report = json.loads(log(FALLBACK, FALLBACK, saved("nothing here"), "--json"))
    assert report["executed"] == 2 * EXPECTED[FALLBACK.name]["executed"]
    assert [file["has_records"] for file in report["files"]] == [True, True, False]


def test_standard_input():
    command = [sys.executable, "-m", "cpudispatch", "log", "-"]
    output = subprocess.check_output(command, input=gzip.compress(FALLBACK.read_bytes()))
    assert b"1. 266.680 ms: convolution ran on reference code (ref:any)" in output


def test_incomplete_and_gpu_records_are_reported_apart(log, saved, line):
    output = log(saved(line() + line(engine="gpu", impl="ocl:ref:any", ms=7) + line()[:80]))
    assert "Executed on the CPU: 1, in 1.500 ms" in output
    assert "GPU executions: 1, 7.000 ms" in output
    assert "Incomplete records, left out: 1 (line 3)" in output
    assert "No findings" in output


def test_text_from_a_log_stays_text(log, saved, line):
    path = saved(line(impl="ref:[bold]:smile:\x1b]0;title\x07", problem="[/red]\x9b2J"))
    for output in (log(path), log("--compare", FALLBACK, path), log(path, "--replay")):
        assert "ref:[bold]:smile:\\x1b]0;title\\x07" in output and "[/red]" in output
        assert not set(output) & set("\x1b\x07\x9b")


def test_bad_input_is_one_line(log, saved, tmp_path):
    for arguments, cause in [
        ([saved("hello\n")], "ONEDNN_VERBOSE=1"),
        ([tmp_path / "absent.log"], "absent.log"),
        ([tmp_path], tmp_path.name),
        (["--compare", FALLBACK], "two logs"),
        (["--compare", "--replay", FALLBACK, FALLBACK], "cannot be combined"),
    ]:
        (message,) = log(*arguments, status=2).splitlines()
        assert cause in message


def test_a_log_with_nothing_executed_is_valid(log):
    output = log(SAMPLES / "onednn_3.12_torch_dispatch_only.log")
    assert "Nothing was executed" in output and "unsupported format tag" in output


def test_compare(log):
    older = SAMPLES / "onednn_2.6_api_ref_fallback.log"
    assert "jit:avx2 -> brg_conv_fwd:avx2" in log("--compare", older, FALLBACK)
    problems = json.loads(log("--compare", FALLBACK, FALLBACK, "--json"))["problems"]
    assert {(entry["verdict"], entry["changed_impl"]) for entry in problems} == {("same", False)}


def test_replay(log, saved, line):
    huge = "mb200_ic512oc512_ih999oh999kh1sh1dh0ph0_iw999ow999kw1sw1dw0pw0"
    path = saved(
        2 * line(attrs="attr-post-ops:sum+eltwise_relu+binary_mul:f32:2", src="f32:a:blocked:aBcd8b", ms=9)
        + line(kind="matmul", problem="2x4x8:2x8x6", wei="f32::blocked:acb", ms=4)
        + line(problem=huge, ms=3)
        + line(kind="matmul", problem="4x8:8x6", wei="u4::blocked:ba", ms=2)
        + line(prop="backward_data")
    )
    problems = json.loads(log(path, "--replay", "--json"))["replay"]["problems"]
    conv, product, too_large, four_bits, backward = problems
    assert backward["node"].startswith("conv_backward_data ")
    assert conv["node"].endswith("float32 channels_last constant_weights residual relu")
    assert (conv["count"], conv["logged_ms"], conv["post_ops_left_out"]) == (2, 9, ["binary_mul:f32:2"])
    for entry in (conv, product, backward):
        assert entry["ms"] > 0 and entry["impl"] != "ref_any" and not entry["skipped"]
    assert "too large for memory" in too_large["skipped"] and "u4" in four_bits["skipped"]

    output = log(path, "--replay")
    assert f"Skipped convolution {huge}" in output and "another machine" in output


def test_replay_of_changing_weights_and_of_integers(log, saved, line):
    integers = {"src": "u8::blocked:ab", "wei": "s8:a:blocked:ab", "attrs": "attr-post-ops:eltwise_gelu_erf"}
    path = saved(line(aux="constant_weights:0") + line(kind="matmul", problem="4x8:8x6", **integers))
    problems = json.loads(log(path, "--replay", "--json"))["replay"]["problems"]
    assert [entry["skipped"] for entry in problems] == [None, None]
    assert [entry["post_ops_left_out"] for entry in problems] == [[], ["eltwise_gelu_erf"]]


def test_counters_cannot_be_replayed(log):
    assert "Nothing to replay" in log(SAMPLES / "openvino_2021.4_resnet18_pc.txt", "--replay")
