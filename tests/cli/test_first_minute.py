"""What a newcomer sees first: the note while compiling, `cache warm`, and the opening of `explain`."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stdout

import numpy as np
import onnx.parser
import pytest
from samples import run_alone

import cpudispatch as cd
from cpudispatch.cli import main
from cpudispatch.compile import compiler
from cpudispatch.machine.isa import ISAS

MODEL = '<ir_version: 8, opset_import: ["": 17]> g (float[m, n] x) => (y) {s = Softmax(x) y = Tanh(s)}'
LAYER = "mb1_ic16oc24_ih20kh3ph1"


def list_objects(model, is_warming):
    link = compiler._linker.link
    compiler._linker.link = lambda name, code: print(name, file=sys.__stdout__) or link(name, code)
    if is_warming:
        with redirect_stdout(io.StringIO()):
            main(["cache", "warm", LAYER, "40x48:48x56", model, "--shape", "x=7x35"])
    x, w, bias = np.ones((1, 16, 20, 20), "f4"), np.ones((24, 16, 3, 3), "f4"), np.ones(24, "f4")
    cd.conv(x, w, padding=1)
    cd.conv(x, w, bias, padding=1)
    cd.select_impl(cd.ConvNode(x.shape, w.shape, padding=1)).prepare(w, bias)(x)
    cd.matmul(np.ones((40, 48), "f4"), np.ones((48, 56), "f4"))
    cd.load(model).run(None, {"x": np.ones((7, 35), "f4")})


def test_warming_reaches_all_the_code_that_a_program_needs(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), path := str(tmp_path / "model.onnx"))
    warmed, needed = (set(run_alone(list_objects, path, each).split()) for each in (True, False))
    assert needed and needed <= warmed


@pytest.mark.parametrize("arguments", [["warm"], ["clear", LAYER]])
def test_only_warming_takes_problems(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["cache", *arguments])
    assert "PROBLEM" in capsys.readouterr().err


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_is_told_of_compiling(is_terminal, tmp_path, monkeypatch):
    monkeypatch.setenv("CPUDISPATCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    for _ in range(2):  # the second is found in the cache
        compiler.Generator(lambda k: k.arguments(0, 0))(ISAS["uni"], "float32")
    note, _, rest = screen.getvalue().partition("\b")
    assert screen.getvalue().count("compiling") == is_terminal
    assert rest.count("\b \b") == max(len(note) - 1, 0)


def test_the_verbose_log_stays_out_of_json():
    command = [sys.executable, "-m", "cpudispatch", "bench", LAYER, "--best", "--seconds", "0", "--json"]
    result = subprocess.run(
        command, env=os.environ | {"CPUDISPATCH_VERBOSE": "1"}, capture_output=True, text=True
    )
    assert json.loads(result.stdout)["results"][0]["ok"] and "onednn_verbose" in result.stderr


def test_explain_opens_with_the_choice_and_gives_each_reason_once():
    node = cd.ConvNode((1, 8, 9, 9), (8, 8, 3, 3), stride=2)
    explanation = cd.explain(node, priority="gemm_blas")
    first, *rest = str(explanation).splitlines()
    assert first == "mb1_ic8oc8_ih9oh4kh3sh2 runs on gemm_blas (by priority)"
    for name, reason in explanation.refusals.items():
        (line,) = [line for line in rest if line.endswith(f": {reason}")]
        assert name in line.strip().partition(": ")[0].split(", ")
