"""In ONNX Runtime's place: its class, the patch, `cpudispatch exec`, and other libraries."""

import json
import pickle
import queue
import subprocess
import sys
import threading
import warnings

import numpy as np
import onnx
import pytest
from hub import download
from onnx_support import Sketch, onnxruntime, parse

import cpudispatch as cd
from benchmarks import libraries
from cpudispatch.onnx import InferenceSession
from cpudispatch.planning.plan import Plan

DOUBLE = parse("(float[n, 3] x) => (y) { y = Add(x, x) }").SerializeToString()
X = np.arange(6, dtype=np.float32).reshape(2, 3)


class Named(InferenceSession):
    def __init__(self, model, name):
        super().__init__(model, providers=[("CPUExecutionProvider", {})])
        self.name = name


def test_a_subclass_runs_and_pickles():
    session = pickle.loads(pickle.dumps(Named(DOUBLE, "twice")))
    assert (type(session), session.name, session.get_outputs()[0].shape) == (Named, "twice", ["n", 3])
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], 2 * X)


def test_threads_and_free_dimensions_belong_to_one_session(monkeypatch):
    seen, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda *arguments: seen.append(cd.get_num_threads()) or run(*arguments))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = cd.get_num_threads() + 1, False
    options.add_free_dimension_override_by_name("n", 2)
    own, plain = cd.load(DOUBLE, options), cd.load(DOUBLE)
    for session in (own, plain):
        session.run(None, {"x": X})
    assert seen == [cd.get_num_threads() + 1, cd.get_num_threads()]
    assert (own.get_inputs()[0].shape, own.get_session_options()) == ([2, 3], options)


def test_terminate_ends_an_endless_loop():
    text = """(float x) => (y) {
        y = Loop("", yes, x) <body = b (int64 i, bool c, float a) => (bool d, float e) {
            d = Identity(c)  e = Neg(a)
        }>
    }"""
    options = onnxruntime.RunOptions()
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(cd.Error, match="terminate"):
        cd.load(parse(text, yes=True)).run(None, {"x": np.ones((), np.float32)}, options)


def test_a_bound_output_is_written_in_place_even_over_its_input():
    session, array = cd.load(DOUBLE), X.copy()
    binding = session.io_binding()
    binding.bind_cpu_input("x", array)
    binding.bind_output("y", "cpu", 0, np.float32, array.shape, array.ctypes.data)
    for _ in range(2):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(array, 4 * X)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], 4 * X)


def test_run_async_calls_back():
    answers = queue.Queue()
    cd.load(DOUBLE).run_async(None, {"x": X}, lambda *answer: answers.put(answer), "mine")
    (y,), data, error = answers.get(timeout=60)
    assert (y.tolist(), data, error) == ((2 * X).tolist(), "mine", "")


def test_profiling_writes_a_trace(tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = cd.load(DOUBLE, options)
    session.run(None, {"x": X})
    with open(session.end_profiling(), encoding="utf-8") as file:
        assert {"model_run", "session_initialization"} < {event["name"] for event in json.load(file)}


def test_the_patch_reaches_earlier_subclasses_and_ends_with_its_block():
    class Theirs(onnxruntime.InferenceSession):
        def twice(self, x):
            return self.run(None, {"x": x})[0]

    with cd.patch_onnxruntime(strict=True):
        session = Theirs(DOUBLE, providers=onnxruntime.get_available_providers())
    assert isinstance(session, InferenceSession) and isinstance(session, Theirs)
    np.testing.assert_array_equal(session.twice(X), 2 * X)
    assert not isinstance(Theirs(DOUBLE), InferenceSession)


def test_what_we_cannot_run_goes_to_onnx_runtime_with_one_warning():
    s = Sketch()
    foreign = s.model(s.node("com.microsoft.Inverse", s.input(2 * np.eye(2, dtype=np.float32))))
    for model, providers, feed, cause in (
        (foreign.SerializeToString(), None, s.feed, "Inverse"),
        (DOUBLE, ["CUDAExecutionProvider", "CPUExecutionProvider"], {"x": X}, "CUDA"),
    ):
        with cd.patch_onnxruntime(), warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            session = onnxruntime.InferenceSession(model, providers=providers)
            assert session.run(None, feed)[0].any() and not isinstance(session, InferenceSession)
        (ours,) = [str(item.message) for item in said if "cpudispatch" in str(item.message)]
        assert cause in ours


def test_exec_runs_a_script_under_the_patch(tmp_path):
    onnx.save(onnx.ModelProto.FromString(DOUBLE), tmp_path / "model.onnx")
    script = (
        "import sys, onnxruntime\nprint(onnxruntime.InferenceSession(sys.argv[1]), sys.argv[2:])\nsys.exit(3)"
    )
    (tmp_path / "script.py").write_text(script)
    command = [
        sys.executable,
        "-m",
        "cpudispatch",
        "exec",
        "--precision",
        "high",
        "script.py",
        "model.onnx",
        "--help",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (3, "")
    assert "cpudispatch model" in done.stdout and "['--help']" in done.stdout


@pytest.mark.parametrize("name", ["fastembed", "piper"])
@pytest.mark.filterwarnings("error:cpudispatch leaves")
def test_a_library_gives_its_usual_results(name, monkeypatch):
    pytest.importorskip(name)
    for model in libraries.FILES[name]:
        download(*model)
    expected, runs, run = libraries.TASKS[name]()(0), [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda *arguments: runs.append(1) or run(*arguments))
    with cd.patch_onnxruntime():
        found = libraries.TASKS[name]()(0)
    assert runs and libraries.difference(found, expected) < 1e-3
