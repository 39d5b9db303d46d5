"""Nothing of ONNX Runtime's interface is passed over: it is harmless, honoured, refused, or left to it."""

import inspect
import queue
import re
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_support import Sketch, onnxruntime, parse
from onnxruntime.capi import onnxruntime_pybind11_state as native

import cpudispatch as cd
from cpudispatch.onnx import InferenceSession, IOBinding
from cpudispatch.onnx.compat import options as ours
from cpudispatch.onnx.compat import slowness
from cpudispatch.onnx.reference import Reference

OrtValue = onnxruntime.OrtValue
X, W = np.float32([[1, 2, 3]]), np.float32([10, 20, 30])
PROTO = parse("(float[n, 3] x, float s, float[3] w) => (y) { a = Add(x, w)  y = Mul(a, s) }", w=W)
MODEL, FEED = PROTO.SerializeToString(), {"x": X, "s": np.array(2, np.float32)}
Y = 2 * (X + W)

pytestmark = pytest.mark.filterwarnings("error:cpudispatch leaves")

# They steer its memory, threads and exact rewrites, its checks, other providers, or operators that we refuse.
HARMLESS_ENTRIES = re.compile(
    r"""ep\.(cuda|context_|enable_weightless|cpu\.qmoe).*
    | mlas\.(disable_kleidiai|kleidiai\..*|nchwc_.*|qnbit\.force_fp32)
    | optimization\.(constant_folding_max_.*|disable_specified_optimizers|minimal_build_optimizations)
    | session\.(
        allow_released_opsets_only | debug_layout_transformation | dynamic_block_base | force_spinning_stop
        | disable_(aot_function_inlining|double_qdq_remover|model_compile|prepacking|qdq_constant_folding)
        | disable_quant_qdq | enable_(cpu_mem_arena|mem_pattern|profiling|saved_runtime_optimizations)
        | (enable_)?moe.* | execution_mode | external_data_loader\..* | fail_on_suboptimal_compiled_model
        | function_expansion_.* | graph_optimization.* | (inter|intra)_op.* | log_.* | optimized_model_.*
        | layer_assignment_settings | name_based_layer_assignment | node_partition_config_file
        | prepack\.enable_parallel | qdq_matmulnbits_.* | qdqisint8allowed | record_ep_graph_assignment_info
        | resource_cuda_partitioning_settings | save_.* | strict_.* | x64quantprecision
        | use_(deterministic_compute|device_allocator_.*|env_allocators|per_session_threads)
        | use_(external_initializer_file_buffers_directly|ort_model_bytes_.*)
    )""",
    re.VERBOSE,
)


def public(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


def patched(*arguments, **keywords):
    with cd.patch_onnxruntime():
        return onnxruntime.InferenceSession(*arguments, **keywords)


def left(cause):
    return pytest.warns(UserWarning, match=f"cpudispatch leaves .*{cause}")


@pytest.mark.parametrize("kind", [InferenceSession, IOBinding])
def test_we_have_every_method_with_its_parameters(kind):
    theirs = getattr(onnxruntime, kind.__name__)
    for name in public(theirs):
        wanted, found = (list(inspect.signature(getattr(k, name)).parameters) for k in (theirs, kind))
        assert found == wanted, name


def test_every_member_of_the_options_is_accounted_for():
    tested_here = {
        "add_external_initializers", "add_external_initializers_from_files_in_memory", "add_initializer",
        "add_free_dimension_override_by_denotation", "add_free_dimension_override_by_name",
        "add_session_config_entry", "optimized_model_filepath", "set_load_cancellation_flag",
    }  # fmt: skip
    harmless = {
        "get_session_config_entry", "has_providers",
        # `load` stays on the CPU, and the patch asks `has_providers`.
        "add_provider", "add_provider_for_devices", "set_provider_selection_policy",
        "set_provider_selection_policy_delegate",
        # For operators that we refuse.
        "register_custom_ops_library", "set_ep_context_data_read_func", "clear_ep_context_data_read_func",
    }  # fmt: skip
    assert public(onnxruntime.SessionOptions) <= ours.SESSION_ATTRIBUTES | tested_here | harmless
    entries = {
        "add_run_config_entry",
        "get_run_config_entry",
    }  # all of them are about memory or other devices
    assert public(onnxruntime.RunOptions) <= ours.RUN_ATTRIBUTES | entries | {"add_active_adapter"}


def test_every_config_entry_is_harmless_or_refused():
    pattern = rb"\0((?:session|optimization|mlas|ep)\.[a-z0-9_.]{8,}[a-z0-9])(?=\0)"
    keys = {key.decode() for key in re.findall(pattern, Path(native.__file__).read_bytes())}
    assert len(keys) > 20
    assert {key for key in keys if not HARMLESS_ENTRIES.fullmatch(key)} <= ours.REFUSED_ENTRIES.keys()
    for key, off in ours.REFUSED_ENTRIES.items():
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry(key, "1")
        with pytest.raises(cd.UnsupportedError, match=key):
            cd.load(MODEL, options)
        if off:
            options = onnxruntime.SessionOptions()
            options.add_session_config_entry(key, off)
            np.testing.assert_array_equal(cd.load(MODEL, options).run(None, FEED)[0], Y)


def test_what_our_results_describe_has_its_attributes():
    session = cd.load(MODEL)
    assert public(onnxruntime.NodeArg) <= public(session.get_inputs()[0])
    assert public(onnxruntime.ModelMetadata) <= public(session.get_modelmeta())
    real = onnxruntime.InferenceSession(MODEL)
    for name in (
        "get_input_memory_infos",
        "get_output_memory_infos",
        "get_input_epdevices",
        "get_tuning_results",
    ):
        assert list(map(type, getattr(session, name)())) == list(map(type, getattr(real, name)())), name


@pytest.mark.parametrize("load", [cd.load, patched])
def test_ort_values_go_in_and_come_out(load):
    session = load(MODEL)
    made = session.create_ortvalue_from_shape_and_type([1, 3], np.float32, "cpu")
    made.update_inplace(X)
    for x in (made, OrtValue.ortvalue_from_numpy(X), OrtValue.ortvalue_from_numpy_with_onnx_type(X, 1)):
        feed = {"x": x, "s": OrtValue.ortvalue_from_numpy(FEED["s"])}
        (y,) = session.run_with_ort_values(None, feed)
        assert type(y) is OrtValue and y.numpy().tolist() == session.run(None, feed)[0].tolist() == Y.tolist()
    feeds, fetches, binding = native.OrtValueVector(), native.OrtValueVector(), session.io_binding()
    for name, value in feed.items():
        feeds.push_back(value._get_c_value())
        binding.bind_ortvalue_input(name, value)
    cpu = onnxruntime.OrtDevice.make("cpu", 0)._get_c_device()
    session.run_with_ortvaluevector(onnxruntime.RunOptions(), list(feed), feeds, ["y"], fetches, [cpu])
    binding.bind_output(name="y")
    session.run_with_iobinding(binding)
    for vector in (fetches, binding.get_outputs_as_ortvaluevector()):
        np.testing.assert_array_equal(vector[0].numpy(), Y)


def test_an_option_that_we_do_not_know_is_refused_or_left():
    options, run_options = cd.onnx.SessionOptions(), cd.onnx.RunOptions()
    options.enable_mem_pattern = False
    session = cd.load(MODEL, options, [(ours.CPU, {"arena_extend_strategy": "kSameAsRequested"})])
    options.rounding = run_options.rounding = "up"
    for call in (
        lambda: cd.load(MODEL, options),
        lambda: cd.load(MODEL, None, [(ours.CPU, {"rounding": "up"})]),
        lambda: cd.load(MODEL, None, [ours.CPU], [{"rounding": "up"}]),
        lambda: cd.load(MODEL, rounding="up"),
        lambda: session.run(None, FEED, run_options),
        lambda: session.set_ep_dynamic_options({"rounding": "up"}),
    ):
        with pytest.raises(cd.Error, match="rounding"):
            call()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    stored = onnx.ModelProto.FromString(MODEL)
    stored.metadata_props.add(key="ort_config", value="{}")
    for cause, model, keywords in (
        ("gelu", MODEL, {"sess_options": options}),
        ("rounding", MODEL, {"rounding": "up"}),
        ("rounding", MODEL, {"providers": [ours.CPU], "provider_options": [{"rounding": "up"}]}),
        ("read_config", stored.SerializeToString(), {"read_config_from_model": 1}),
    ):
        with left(cause):
            assert not isinstance(patched(model, **keywords), InferenceSession)


def test_a_cancelled_load_fails():
    options = onnxruntime.SessionOptions()
    options.set_load_cancellation_flag(True)
    with pytest.raises(cd.UnsupportedError, match="(?i)cancel"):
        cd.load(MODEL, options)
    with pytest.raises(native.ModelLoadCanceled):
        patched(MODEL, options)


def test_an_adapter_is_refused_or_left_for_just_its_runs(tmp_path):
    content, adapter = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter()
    content.set_parameters({"w": OrtValue.ortvalue_from_numpy(negated := -W)})
    content.export_adapter(str(tmp_path / "a.onnx_adapter"))
    adapter.Load(str(tmp_path / "a.onnx_adapter"))
    options, session = onnxruntime.RunOptions(), patched(MODEL)
    np.testing.assert_array_equal(session.run(None, FEED, options)[0], Y)
    options.add_active_adapter(adapter)
    with pytest.raises(cd.UnsupportedError, match="add_active_adapter"):
        cd.load(MODEL).run(None, FEED, options)
    with left("add_active_adapter"):
        np.testing.assert_array_equal(session.run(None, FEED, options)[0], 2 * (X + negated))
    np.testing.assert_array_equal(session.run(None, FEED)[0], Y)
    assert not session._is_handed_over


@pytest.mark.parametrize("load", [cd.load, patched])
@pytest.mark.parametrize("is_path", [False, True])
@pytest.mark.parametrize("way", ["files", "external", "shared", "none"])
def test_weights_come_from_the_options(way, is_path, load, tmp_path):
    proto, path = parse("(float[N, 3] x) => (y) { y = Add(x, w) }", w=W), tmp_path / "model.onnx"
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    if is_path or way in ("files", "external"):
        onnx.save(proto, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    options, other = onnxruntime.SessionOptions(), W if way == "none" else -W
    value = OrtValue.ortvalue_from_numpy(other)
    options.add_free_dimension_override_by_denotation("DATA_BATCH", 1)
    if way == "files":
        options.add_external_initializers_from_files_in_memory(["w.bin"], [other], [other.nbytes])
    elif way == "external":
        options.add_external_initializers(["w"], [value])
    elif way == "shared":
        options.add_initializer("w", value)
    session = load(path if is_path else proto.SerializeToString(), options)
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X + other)
    assert isinstance(session, InferenceSession) and session.get_inputs()[0].shape == [1, 3]


def test_a_shared_initializer_of_a_subgraph_is_refused():
    text = """(bool c) => (y) { y = If (c) <
        then_branch = a () => (p) <float[3] w = {1, 2, 3}> { p = Neg(w) },
        else_branch = b () => (q) { q = Constant <value_floats = [1.0]> () }> }"""
    options, value = onnxruntime.SessionOptions(), OrtValue.ortvalue_from_numpy(W)
    options.add_initializer("w", value)
    with pytest.raises(cd.UnsupportedError, match="add_initializer for 'w'"):
        cd.load(parse(text), options)


def test_the_optimized_file_is_written_and_an_ort_file_is_named(tmp_path):
    options, path = onnxruntime.SessionOptions(), tmp_path / "model.ort"
    options.optimized_model_filepath, options.log_severity_level = str(path), 4
    cd.load(PROTO, options)
    for model in (path, path.read_bytes(), path.read_bytes() + bytes(5 << 20)):
        with pytest.raises(cd.onnx.ModelError, match=r"own \.ort format"):
            cd.load(model)
        with left(r"\.ort format"):
            np.testing.assert_array_equal(patched(model).run(None, FEED)[0], Y)


@pytest.mark.parametrize(
    ("change", "is_ours"),
    [
        ({"w": None, "unknown": None}, True),
        ({"s": np.float32([2])}, True),
        ({"s": np.float32([[1], [2]])}, False),
    ],
)
def test_feeds_that_it_accepts_work(change, is_ours):
    (expected,) = onnxruntime.InferenceSession(MODEL).run(None, FEED | change)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        (y,) = patched(MODEL).run(None, FEED | change)
    assert (y.tolist(), not said) == (expected.tolist(), is_ours)


def bound(session, name="x", x=X, output="y"):
    binding = session.io_binding()
    binding.bind_cpu_input(name, x)
    binding.bind_cpu_input("s", FEED["s"])
    binding.bind_output(output)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def terminated(session):
    options = onnxruntime.RunOptions()
    options.terminate = True
    session.run(None, FEED, options)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda session: session.run(None, FEED | {"x": X.T}),
        lambda session: session.run(None, FEED | {"x": X.astype(float)}),
        lambda session: session.run(None, FEED | {"z": X}),
        lambda session: session.run(None, FEED | {"s": None}),
        lambda session: session.run(None, {"x": X}),
        lambda session: session.run(["z"], FEED),
        lambda session: session.run_with_ort_values(None, {"x": OrtValue.ortvalue_from_numpy(X)}),
        lambda session: session.run_async(None, {"x": X}, print, None),
        lambda session: bound(session, name="z"),
        lambda session: bound(session, x=X.T),
        lambda session: bound(session, output="z"),
        terminated,
    ],
)
def test_its_exceptions_still_catch_a_wrong_call(mistake, tmp_path):
    with pytest.raises(Exception) as expected:  # noqa: B017
        mistake(onnxruntime.InferenceSession(MODEL))
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    session = patched(path)
    path.unlink()
    with pytest.raises(expected.type):
        mistake(session)
    np.testing.assert_array_equal(bound(session)[0], Y)
    assert not session._is_handed_over


def test_its_exceptions_still_catch_a_wrong_model(tmp_path):
    unknown = parse("(float x) => (y) { y = Frobnicate(x) }").SerializeToString()
    for model, kind in (
        (tmp_path / "none.onnx", native.NoSuchFile),
        (MODEL[:40], native.InvalidProtobuf),
        (unknown, native.InvalidGraph),
        (7, TypeError),
    ):
        with pytest.raises(kind):
            patched(model)


def test_run_async_reports_through_its_callback():
    answers, session = queue.Queue(), patched(MODEL)
    session.run_async(None, FEED | {"x": X.T}, lambda *answer: answers.put(answer), 1)
    assert "INVALID_ARGUMENT" in answers.get(timeout=60)[2]


def test_a_model_that_would_mostly_run_in_python_stays_with_it():
    s = Sketch()
    x = s.input(s.normal(4, 2))
    linear = s.model(s.node("ai.onnx.ml.LinearRegressor", x, coefficients=[1.0, 2.0], intercepts=[0.0]))
    with left("mostly in Python, for ai.onnx.ml.LinearRegressor"):
        assert not isinstance(patched(linear.SerializeToString()), InferenceSession)
    s = Sketch()
    proto = s.model(s.node("Det", s.input(np.eye(2))))
    proto.ir_version = 99  # which it refuses
    session = patched(proto.SerializeToString())
    assert session.run(None, s.feed)[0] == 1
    with pytest.raises(native.InvalidArgument, match="no output 'z'"):
        session.run(["z"], s.feed)


def test_a_model_that_turns_out_to_run_mostly_in_python_goes_to_it(monkeypatch):
    s, run = Sketch(), Reference.run
    monkeypatch.setattr(Reference, "run", lambda *arguments: time.sleep(0.05) or run(*arguments))
    proto = s.model(s.node("Sinh", s.node("Conv", s.input(s.normal(1, 8, 4, 4)), s.normal(8, 8, 3, 3) / 9)))
    session = patched(proto.SerializeToString())
    with left("runs mostly in Python"):
        first, *_, last = [session.run(None, s.feed)[0] for _ in range(6)]
    np.testing.assert_allclose(last, first, atol=1e-4)


def test_one_slow_run_decides_nothing():
    watch = slowness.Watch()
    assert [watch.add(*times) for times in [(9, 9), (0.1, 0), (5, 5), (0.1, 0)]] == [None, None, None, False]
