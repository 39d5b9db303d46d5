"""The commands info, parse, explain, bench, tune and cache."""

import json
import subprocess
import sys

import pytest

import cpudispatch as cd
from cpudispatch.cli import COMMANDS, main
from cpudispatch.cli import tune as tune_command
from cpudispatch.compile import cache
from cpudispatch.problem import Node, networks
from cpudispatch.problem.descriptor import parse_problem

SMALL = "mb1_ic16oc16_ih12oh12kh3ph1"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command. Gives its output, parsed if that is JSON; or its errors, if it should fail."""
    monkeypatch.setenv("CPUDISPATCH_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setenv("CPUDISPATCH_TUNING", "use")

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert exit.value.code == status, err
        return err if status == 2 else json.loads(out) if "--json" in arguments else out

    return run


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "exec"])  # its output is the script's
def test_every_command_takes_json(run, name):
    assert "--json" in run(name, "--help")


def test_parse_does_not_load_the_compiler():
    command = [sys.executable, "-X", "importtime", "-m", "cpudispatch", "parse", "jit_1x1:avx2", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)[0]["name"] == "jit_avx2_1x1"
    assert "llvmlite" not in result.stderr and "numba" not in result.stderr


def test_text_stays_text(run):
    assert "[red]:smile:\\x1b[2J" in run("parse", "[red]:smile:\x1b[2J")


def test_info(run, capsys):
    info = run("info", "--json")
    assert (info["isa"], info["threads"]) == (cd.detect_cpu().isa, cd.get_num_threads())
    cd.show_config()
    assert cd.detect_cpu().hw_id in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("frobnicate", "No such command"),
        ("explain resnet51", "no network (resnet18"),
        ("explain ic3oc3ih2kh5", "larger than the padded input"),
        ("explain missing.onnx", "missing.onnx"),
        ("bench missing.log", "missing.log"),
        (f"explain {SMALL} --max-isa avx9", "avx9"),
        (f"explain {SMALL} --priority quick", "quick"),
        (f"explain {SMALL} --dtype real", "real"),
        (f"explain {SMALL} --activation clip:a:b", "--activation"),
        (f"bench {SMALL} --threads 0", "threads"),
        (f"bench {SMALL} --impl jit_uni_1x1", "cannot run"),
        ("bench mb32768ic64oc64ih256kh1", "memory"),
        (f"tune {SMALL} --budget nan", "budget"),
        (f"tune {SMALL} --zeros 2", "zeros"),
        ("tune", "PROBLEM"),
    ],
)
def test_bad_input_is_one_line(run, arguments, cause):
    (line,) = run(*arguments.split(), status=2).splitlines()
    assert cause in line


def test_explain(run):
    options = [
        "--channels-last",
        "--batch",
        "3",
        "--dtype",
        "float64",
        "--activation",
        "clip:0:6",
        "--strict",
    ]
    node = cd.ConvNode(
        (3, 12, 12, 16), (16, 16, 3, 3), 1, 1, channels_last=True, dtype="f8", activation="relu6", strict=True
    )
    assert run("explain", SMALL, *options).strip() == str(cd.explain(node))
    assert run("explain", "8x4:4x8", "--max-isa", "any", "--json")["ranking"][0]["name"] == "gemm_any"
    assert sum(layer["count"] for layer in run("explain", "resnet18", "--json")) == 20


def test_labels_can_be_given_back():
    nodes = [node for name in networks.NAMES for node, _ in networks.layers(name)]
    nodes += [
        cd.ConvNode((1, 2, 9, 9, 9), (2, 2, 3, 3, 1), 10, [(0, 2)] * 3),
        cd.ConvNode((1, 2, 9), (2, 2, 3), 1, [(0, 2)]),
        cd.ConvTransposeNode((1, 2, 9), (2, 2, 3), 2, [(0, 2)]),
    ]
    assert [parse_problem(node.label) for node in nodes] == nodes


def test_bench_runs_every_implementation_of_a_descriptor(run):
    report = run("bench", SMALL, "--seconds", 0, "--max-isa", "any", "--json")
    impls = cd.rank_impls(parse_problem(SMALL), max_isa="any")
    assert [row["impl"] for row in report["results"]] == [impl.name for impl in impls]
    for row in report["results"]:
        assert row["ok"] and row["share_of_peak"] == row["gflops"] / report["peak_gflops"]["float32"]


def test_bench_believes_no_peak_that_a_kernel_passes(run, monkeypatch):
    arguments = ("bench", "64x64:64x64", "--best", "--seconds", 0)
    monkeypatch.setattr("cpudispatch.cli.bench.measure_peak", lambda *_: 1e3)
    report = run(*arguments, "--json")
    assert (report["peak_gflops"], report["disturbed_peaks"]) == ({}, ["float32"])
    assert report["results"][0]["share_of_peak"] is None and "busy" in run(*arguments)
    assert run(*arguments, "--zeros", 1, "--json")["disturbed_peaks"] == []

    samples = iter([1e3, 1e3, 1e15])  # the load has passed by the third
    monkeypatch.setattr("cpudispatch.cli.bench.measure_peak", lambda *_: next(samples))
    assert run(*arguments, "--json")["peak_gflops"] == {"float32": 1e6}


def test_bench_reports_a_wrong_result(run, monkeypatch):
    reference = Node.reference
    monkeypatch.setattr(Node, "reference", lambda node, **operands: reference(node, **operands) * 1.001)
    assert "WRONG by 1.0e-03" in run("bench", SMALL, "--best", "--seconds", 0, status=1)


def test_a_log_is_a_problem(run, tmp_path):
    log = tmp_path / "app.log"
    log.write_text(3 * "dnnl_verbose,exec,cpu,matmul,gemm:jit,undef,,,,8x16:16x32,0.25\n")
    (row,) = run("bench", log, "--seconds", 0, "--json")["results"]
    assert (row["problem"], row["count"], row["ok"]) == ("8x16:16x32", 3, True)


def test_tune_then_explain(run):
    assert "Speed-up" in run("tune", SMALL, "--budget", 0.1)
    assert run("explain", SMALL, "--json")["ranking"][0]["source"] == "tuned"


def test_tune_reports_what_was_finished_at_ctrl_c(run, monkeypatch):
    real = tune_command.tune_node

    def tune_node(node, *arguments):
        if isinstance(node, cd.GemmNode):
            raise KeyboardInterrupt
        return real(node, *arguments)

    monkeypatch.setattr(tune_command, "tune_node", tune_node)
    (result,) = run("tune", SMALL, "4x4:4x4", "--budget", 0.05, "--json", status=130)["results"]
    assert result["after"]["source"] == "tuned"


def test_tune_refuses_a_file_that_it_could_not_save_to(run, tmp_path):
    (tmp_path / "tuning.json").write_text("{")
    assert "not valid JSON" in run("tune", SMALL, status=2)


def test_cache_clears_only_its_own_files(run, tmp_path, monkeypatch):
    monkeypatch.setenv("CPUDISPATCH_CACHE_DIR", str(tmp_path))
    cache.write("kernel", b"code")
    (tmp_path / "notes.txt").write_text("mine")
    assert run("cache", "--json")["files"] == 1
    assert "Removed 1 " in run("cache", "clear")
    assert run("cache", "--json")["files"] == 0 and (tmp_path / "notes.txt").exists()
