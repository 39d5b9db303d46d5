"""Models as users bring and call them: files, inputs, shapes, threads, pickles and mistakes."""

import gc
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx_support import Sketch, assert_close, computing, parse, peer

import cpudispatch as cd
from cpudispatch.cli import main
from cpudispatch.onnx import backend, problems

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    name: RANDOM.standard_normal(shape, np.float32) for name, shape in {"w": (16, 3, 3, 3), "b": 16}.items()
}


def small_net(attributes="pads = [1, 1, 1, 1]"):
    text = f"""(float[n, 3, h, v] x) => (float[n, 16, h, v] y, float[n, 16, 1, 1] mean) {{
        c = Conv <{attributes}> (x, w, b)
        y = Relu(c)
        mean = GlobalAveragePool(y)
    }}"""
    return parse(text, **WEIGHTS)


def image(*shape):
    return {"x": RANDOM.standard_normal(shape or (1, 3, 8, 8), np.float32)}


def run_both(proto, feed):
    model = cd.load(proto)
    assert_close(model.run(None, feed), peer(proto).run(None, feed))
    return model


def test_paths_bytes_protos_and_files_load_alike(tmp_path):
    proto, feed, path = small_net(), image(), tmp_path / "modèle 1.onnx"
    content = proto.SerializeToString()
    path.write_bytes(content)
    with path.open("rb") as file:
        for source in (proto, content, bytearray(content), path, str(path), file):
            assert_close(cd.load(source).run(None, feed), peer(proto).run(None, feed))
    assert proto.SerializeToString() == content


def test_inputs_and_outputs_are_described_as_by_onnx_runtime():
    model, session = cd.load(small_net(), providers=["CPUExecutionProvider"]), peer(small_net())
    assert model.get_providers() == session.get_providers()
    for method in ("get_inputs", "get_outputs"):
        ours, theirs = ([(v.name, v.type, v.shape) for v in getattr(m, method)()] for m in (model, session))
        assert ours == theirs


def test_outputs_come_in_the_order_asked_for():
    model, feed = cd.load(small_net()), image()
    assert [y.shape for y in model.run(["mean", "y"], feed)] == [(1, 16, 1, 1), (1, 16, 8, 8)]


def test_outputs_belong_to_the_caller():
    text = """(float[4] x) => (float[4] same, float[4] stored, float[4] a, float[4] b, float[2, 2] square) {
        same = Identity(x)  stored = Identity(w)  a = Relu(x)  b = Identity(a)  square = Reshape(x, s)
    }"""
    model, x = cd.load(parse(text, w=[1.0, 2, 3, 4], s=[2, 2])), np.ones(4, np.float32)
    for _ in range(2):
        outputs = model.run(None, {"x": x})
        assert [float(output.sum()) for output in outputs] == [4, 10, 4, 4, 4]
        for number, output in enumerate(outputs):
            output.fill(-number)
        assert [output.flat[0] for output in outputs] == [0, -1, -2, -3, -4]


def test_any_view_of_an_input_gives_the_same_result():
    model, x = cd.load(small_net()), image(2, 3, 8, 8)["x"]
    misaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for view in (
        np.asfortranarray(x),
        x[..., ::-1].copy()[..., ::-1],
        x.astype(">f4"),
        misaligned,
        x.tolist(),
    ):
        np.testing.assert_array_equal(model.run(None, {"x": view})[0], model.run(None, {"x": x})[0])


def test_an_empty_batch_gives_empty_outputs():
    assert [y.shape for y in cd.load(small_net()).run(None, image(0, 3, 8, 8))] == [
        (0, 16, 8, 8),
        (0, 16, 1, 1),
    ]


@pytest.mark.parametrize(
    ("outputs", "feed", "error", "words"),
    [
        (None, {"image": image()["x"]}, ValueError, "no input 'image'; it needs 'x'"),
        (None, {}, ValueError, "input 'x' is missing"),
        (None, [image()["x"]], TypeError, "input_feed must be a dict"),
        (None, {"x": np.zeros((1, 3, 8, 8))}, TypeError, "'x' must be of type float32, got float64"),
        (None, {"x": None}, TypeError, "'x'"),
        (None, image(3, 8, 8), ValueError, r"must have shape \['n', 3, 'h', 'v'\], got \[3, 8, 8\]"),
        (None, image(1, 4, 8, 8), ValueError, r"got \[1, 4, 8, 8\]"),
        (["z"], image(), ValueError, "no output 'z'"),
        ("y", image(), TypeError, "output_names"),
    ],
)
def test_a_wrong_call_is_named(outputs, feed, error, words):
    with pytest.raises(error, match=words) as caught:
        cd.load(small_net()).run(outputs, feed)
    assert isinstance(caught.value, cd.Error)


def test_an_image_smaller_than_the_kernel_names_the_node_and_spoils_nothing():
    model = cd.load(small_net("group = 1"))
    with pytest.raises(cd.Error, match="node 'c'.*larger than the padded input"):
        model.run(None, image(1, 3, 2, 2))
    assert model.run(None, image())[0].shape == (1, 16, 6, 6)


@pytest.mark.parametrize(
    "attribute",
    [
        "kernel_shape = [5, 5]",
        "group = 0",
        "group = 3",
        "strides = [0, 1]",
        "pads = [1]",
        "dilations = [3000000000, 1]",
    ],
)
def test_attributes_that_contradict_the_weights_are_refused_at_load(attribute):
    with pytest.raises(cd.Error, match=f"node 'c'.*{attribute.split()[0]}"):
        cd.load(small_net(attribute))


def test_every_truncation_of_a_file_is_refused():
    content = small_net().SerializeToString()
    for length in [*range(0, len(content), 37), *range(len(content) - 8, len(content))]:
        with pytest.raises(cd.Error, match="truncated"):
            cd.load(content[:length])


def test_a_damaged_file_runs_or_gets_our_error():
    text = """(float[1, 2, 6, 6] x) => (float y) {
        c = Conv <pads = [1, 1, 1, 1], strides = [1, 1]> (x, w)
        p = MaxPool <kernel_shape = [2, 2]> (c)
        r = Reshape(p, s)
        y = Softmax <axis = 1> (r)
    }"""
    content = parse(text, w=np.ones((1, 2, 1, 1), np.float32), s=[1, -1]).SerializeToString()
    random, refused = np.random.default_rng(0), 0
    for _ in range(400):
        damaged = bytearray(content)
        damaged[random.integers(len(content))] ^= 1 << random.integers(8)
        try:
            cd.load(damaged).run(None, image(1, 2, 6, 6))
        except cd.Error:
            refused += 1
    assert 200 < refused < 400


def test_operators_that_nothing_implements_are_named_at_load():
    proto = parse("(float[n] x) => (float[n] y) { a = Frobnicate(x)  y = com.example.Twiddle(a) }")
    proto.opset_import.add(domain="com.example", version=1)
    with pytest.raises(cd.UnsupportedError, match="'Frobnicate'.*'com.example.Twiddle'"):
        cd.load(proto)


def test_a_tensor_of_terabytes_is_refused_quickly():
    with pytest.raises(cd.Error, match="too large"):
        cd.load(parse('(float[1, 1, 8, 8] x) => (float y) { y = Resize(x, "", s) }', s=[1.0, 1, 1e6, 1e6]))


def test_an_index_out_of_range_is_an_error_and_the_next_call_works():
    model = cd.load(parse("(int64[n] i) => (float[n, 2] y) { y = Gather(t, i) }", t=[[1.0, 2], [3, 4]]))
    for index in (2, -3, 2**62):
        with pytest.raises(cd.Error, match="node 'y'.*outside"):
            model.run(None, {"i": np.array([0, index])})
    assert model.run(None, {"i": np.array([-1, 0])})[0].tolist() == [[3, 4], [1, 2]]


def test_nan_reaches_exactly_its_own_windows():
    text = """(float[1, 1, 4, 4] x) => (y) {
        r = Relu(x)  y = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r)
    }"""
    for position in range(16):
        x = np.ones((1, 1, 4, 4), np.float32)
        x.flat[position] = np.nan
        (y,) = cd.load(parse(text)).run(None, {"x": x})
        assert np.argwhere(np.isnan(y[0, 0])).tolist() == [[position // 8, position % 4 // 2]]


def test_a_mean_of_millions_keeps_its_digits():
    x = RANDOM.random((2_000_000, 3), np.float32) + 1
    for axes, data in (([0], x), ([1], x.T.copy())):
        proto = parse(f"(float[a, b] x) => (float y) {{ y = ReduceMean <axes = {axes}> (x) }}")
        (y,) = cd.load(proto).run(None, {"x": data})
        np.testing.assert_allclose(y.ravel(), x.mean(0, np.float64), rtol=2e-6)


class TestExternalData:
    @pytest.fixture
    def path(self, tmp_path):
        path = tmp_path / "folder" / "model.onnx"
        path.parent.mkdir()
        onnx.save(small_net(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
        return path

    def relocate(self, path, location):
        proto = onnx.load(path, load_external_data=False)
        for tensor in proto.graph.initializer:
            tensor.external_data[0].value = location
        path.write_bytes(proto.SerializeToString())

    def test_is_read_beside_the_model(self, path):
        feed = image()
        assert_close(cd.load(path).run(None, feed), peer(small_net()).run(None, feed))

    def test_is_read_through_the_links_of_a_download_cache(self, path, tmp_path):
        for file in path.parent.iterdir():
            (tmp_path / file.name).symlink_to(file)
        (tmp_path / "snapshot").mkdir()
        for name in ("model.onnx", "weights.bin"):
            (tmp_path / name).rename(tmp_path / "snapshot" / name)
        assert len(cd.load(tmp_path / "snapshot" / "model.onnx").run(None, image())) == 2

    @pytest.mark.parametrize("way", ["relative", "absolute", "link"])
    def test_outside_the_folder_is_refused(self, path, tmp_path, way):
        outside = (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
        if way == "link":
            (path.parent / "weights.bin").symlink_to(outside)
        else:
            self.relocate(path, "../weights.bin" if way == "relative" else str(outside))
        with pytest.raises(cd.Error, match="outside the model's folder"):
            cd.load(path)

    def test_that_is_short_missing_or_unreachable_is_named(self, path):
        with pytest.raises(cd.Error, match="loaded by its path"):
            cd.load(path.read_bytes())
        (path.parent / "weights.bin").write_bytes(b"short")
        with pytest.raises(cd.Error, match="tensor 'w'"):
            cd.load(path)
        (path.parent / "weights.bin").unlink()
        with pytest.raises(cd.Error, match="'weights.bin' is missing"):
            cd.load(path)


def test_other_operators_run_on_the_reference_between_native_ones():
    s = Sketch()
    x = s.node("Conv", s.input(s.normal(1, 3, 6, 6)), WEIGHTS["w"])
    y = s.node("Add", s.node("Sign", s.node("Sinh", x)), x)
    report = s.check(y, s.node("Hardmax", y, axis=1), native=False)
    assert [row.operator for row in report if row.impl == "ref_any"] == ["Sinh", "Sign", "Hardmax"]


def test_shapes_may_depend_on_the_data():
    text = """(float[n] x) => (float y, float total) {
        p = Greater(x, zero)  i = NonZero(p)  g = Gather(x, i)  y = Sqrt(g)  total = ReduceSum(x)
    }"""
    for x in ([1, -1, 4], [-1, 9, -4], [-1, -1, -1]):
        feed = {"x": np.float32(x)}
        model = run_both(parse(text.replace("float y, float total", "y, total"), zero=0.0), feed)
    assert {row.operator: row.impl for row in model.explain()}["Sqrt"].startswith("jit")
    assert {row.operator: row.impl for row in model.profile({"x": np.float32([4])})}["Sqrt"].startswith("jit")


def test_the_end_of_a_detector_is_not_planned_for_each_number_of_boxes():
    text = """(float[50, 4] boxes, float[50] scores) => (corners, best, area) {
        is_likely = Greater(scores, limit)  rows = NonZero(is_likely)  columns = Transpose(rows)
        likely = GatherND(scores, columns)  found = GatherND(boxes, columns)
        count = Shape(likely)  k = Min(count, most)  best, order = TopK(likely, k)
        kept = Gather(found, order)  flipped = Slice(kept, last, first, one, last)
        cells = Reshape(flipped, pairs)  corners = Flatten(cells)  area = Mul(corners, corners)
    }"""
    proto = parse(text, limit=0.0, most=[7], last=[-1], first=[-99], one=[1], pairs=[-1, 2, 2])
    model, session = cd.load(proto), peer(proto)
    for count in (0, 1, 5, 30):
        scores = RANDOM.permutation(count - 0.5 - np.arange(50, dtype=np.float32)).astype(np.float32)
        feed = {"boxes": RANDOM.standard_normal((50, 4), np.float32), "scores": scores}
        outputs = model.run(None, feed)
        assert_close(outputs, session.run(None, feed))
        assert len(outputs[1]) == min(count, 7) and all(y.flags.c_contiguous for y in outputs)


def after_a_choice(s, x):
    """The rows of `x` behind a shape that depends on data."""
    y = s.node("Compress", s.input(x), s.input(np.ones(len(x), bool)), axis=0)
    for _ in range(10):
        y = s.node("Neg", y)
    return y


def test_nodes_behind_a_choice_are_planned():
    s = Sketch()
    model = run_both(s.model(after_a_choice(s, s.normal(10, 100))), s.feed)
    assert [row.impl[:3] for row in model.profile(s.feed) if row.operator == "Neg"] == ["jit"]


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda s, x: s.node("Split", x, [1, 1], axis=1, outputs=2)[0], "cannot split"),
        (lambda s, x: s.node("Tile", x, [2]), "repeats"),
        (lambda s, x: s.node("Concat", x, np.ones((3, 4), np.int64), axis=0), "float32"),
        (lambda s, x: s.node("Reshape", x, [-2, 4]), "cannot reshape"),
        (lambda s, x: s.node("Gather", x, [True]), "int32 or int64"),
        (lambda s, x: s.node("Gather", x, [3]), "outside an axis"),
        (lambda s, x: s.node("Where", x, x, x), "condition"),
    ],
)
def test_a_later_stage_refuses_what_the_first_does(misuse, cause):
    s = Sketch()
    proto = s.model(misuse(s, after_a_choice(s, s.normal(3, 4))))
    with pytest.raises(cd.onnx.ModelError, match=cause):
        cd.load(proto).run(None, s.feed)


def test_a_shape_may_be_an_input():
    model = cd.load(parse("(float[6] x, int64[2] s) => (y) { y = Reshape(x, s) }"))
    for shape in ((2, 3), (3, 2), (2, 3)):
        assert model.run(None, {"x": np.zeros(6, np.float32), "s": np.array(shape)})[0].shape == shape


def test_the_branch_of_an_if_runs_natively():
    text = """(float[1, 3, 8, 8] x, bool flag) => (y) {
        y = If (flag) <then_branch = a () => (r) { t = Conv(x, w)  r = Relu(t) },
                       else_branch = b () => (r) { t = Neg(x)  r = Abs(t) }>
    }"""
    for flag, expected in ((True, "Conv Relu"), (False, "Neg Abs")):
        feed = image() | {"flag": np.array(flag)}
        assert computing(run_both(parse(text, **WEIGHTS), feed).profile(feed)) == [expected]


def test_a_counted_loop_runs_and_stacks_its_results():
    text = """(float[2, 3] x) => (last, all) {
        last, all = Loop (n, "", x) <body = b (int64 i, bool c, float[2, 3] a) => (d, s, t) {
            d = Identity(c)  s = Add(a, x)  t = Neg(s)
        }>
    }"""
    run_both(parse(text, n=4), image(2, 3))


def test_an_initializer_that_is_an_input_may_be_overridden():
    model = cd.load(parse("(float[2] x, float[2] w) => (y) { y = Mul(x, w) }", w=[2.0, 3]))
    x = np.ones(2, np.float32)
    assert [value.name for value in model.get_inputs()] == ["x"]
    assert model.run(None, {"x": x, "w": 5 * x})[0].tolist() == [5, 5]
    assert model.run(None, {"x": x})[0].tolist() == [2, 3]


def test_nodes_out_of_order_are_sorted_and_a_cycle_is_refused():
    run_both(parse("(float[1, 3, 8, 8] x) => (y) { y = Neg(t)  t = Relu(x) }"), image())
    with pytest.raises(cd.Error, match="its own result"):
        cd.load(parse("(float[2] x) => (y) { y = Add(x, t)  t = Relu(y) }"))


def test_old_opsets_keep_their_meaning():
    proto = parse(
        "(float[1, 3, 8, 8] x) => (y) { y = Add <broadcast = 1, axis = 1> (x, b) }", 6, b=[1.0, 2, 3]
    )
    feed = image()
    np.testing.assert_array_equal(
        cd.load(proto).run(None, feed)[0], feed["x"] + np.float32([[[1]], [[2]], [[3]]])
    )
    text = """(float[1, 3, 8, 8] x) => (y) {
        u = Upsample <scales = [1.0, 1.0, 2.0, 1.5], mode = "linear"> (x)
        p = Pad <pads = [0, 0, 1, 1, 0, 0, 1, 1], value = 2.0> (u)
        s = Slice <starts = [1], ends = [9], axes = [2]> (p)
        c = Clip <min = -1.0> (s)
        y = Softmax(c)
    }"""
    run_both(parse(text, 7), feed)
    text = """(float[1, 3, 8, 8] x) => (hard, soft, real) {
        hard = Hardmax(x)  soft = Softmax(w)  real = DequantizeLinear(steps, scale)
    }"""
    run_both(parse(text, 11, w=WEIGHTS["w"], steps=np.uint8([1, 200]), scale=0.5), feed)


@pytest.mark.parametrize("name", ["gemm_blas", "ref_any"])
def test_a_priority_applies_to_every_layer(name):
    model, feed = cd.load(small_net(), priority=[name]), image()
    assert [row.impl for row in model.profile(feed) if row.operator == "Conv"] == [name]
    assert_close(model.run(None, feed), peer(small_net()).run(None, feed))


def test_the_profile_gives_each_nodes_implementation_time_and_speed():
    model = cd.load(small_net())
    report = model.profile(image())
    (row,) = (row for row in report if row.operator == "Conv")
    ((node, count),) = problems(small_net(), {"x": (1, 3, 8, 8)})
    assert (row.impl, row.flops, count) == (cd.select_impl(node).name, node.flops, 1)
    assert row.seconds > 0 and row.gflops > 0
    assert row.impl in str(report) and "Relu" in str(report)
    assert json.loads(json.dumps(report.to_json()))["inputs"] == {"x": [1, 3, 8, 8]}
    assert model.explain().input_shapes == {"x": (1, 3, 224, 224)}


def test_names_from_a_file_cannot_steer_the_terminal():
    proto = small_net()
    proto.graph.node[0].name = "\x1b[2Jred\n"
    assert "\\x1b[2Jred\\n" in str(cd.load(proto).explain())


def test_many_threads_get_the_serial_results():
    feeds = [image(1, 3, 8 + index % 5, 20) for index in range(40)]
    expected = [cd.load(small_net()).run(None, feed) for feed in feeds]
    model = cd.load(small_net())
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda feed: model.run(None, feed), feeds * 10))
    for result, serial in zip(results, expected * 10, strict=True):
        assert_close(result, serial, tolerance=0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_child_forked_while_another_thread_plans_can_plan_and_run():
    model, feed = cd.load(small_net()), image(1, 3, 50, 60)
    expected = peer(small_net()).run(None, feed)
    with ThreadPoolExecutor(1) as pool:
        pool.map(lambda size: model.run(None, image(1, 3, size, 9)), range(8, 60))
        child = multiprocessing.get_context("fork").Process(
            target=lambda: assert_close(model.run(None, feed), expected)
        )
        child.start()
        child.join(60)
        child.kill()
    assert child.exitcode == 0


def test_a_pickle_holds_the_weights_and_selects_again(monkeypatch):
    model, feed = cd.load(small_net()), image()
    expected = model.run(None, feed)
    content = pickle.dumps(model)
    assert len(content) < 2 * small_net().ByteSize() + 1000
    monkeypatch.setenv("CPUDISPATCH_MAX_ISA", "any")
    copy = pickle.loads(content)
    assert_close(copy.run(None, feed), expected)
    (impl,) = (row.impl for row in copy.explain() if row.operator == "Conv")
    assert cd.parse_impl_name(impl) & cd.ImplDescType.any


def test_plans_share_their_weights_and_are_bounded_in_number(monkeypatch):
    monkeypatch.setattr("cpudispatch.planning.resources.MAX_PLANS", 8)
    weights = RANDOM.standard_normal((512, 512, 1, 1), np.float32)
    model = cd.load(
        parse("(float[1, 512, h, v] x) => (y) { c = Conv(x, w)  y = Mul(c, k) }", w=weights, k=2.0)
    )

    def memory_after(sizes):
        for size in sizes:
            model.run(None, {"x": np.zeros((1, 512, 1 + size % 12, 1 + size // 12), np.float32)})
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    memory_after(range(60))
    tracemalloc.start()
    try:
        assert memory_after(range(60)) < 5 * weights.nbytes
    finally:
        tracemalloc.stop()
    assert len(model._resources.plans) == 8


def test_without_onnx_the_install_command_is_named():
    script = "import sys; sys.modules['onnx'] = None; from cpudispatch import *; print('ok'); load('a.onnx')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "ok\n" and "pip install 'cpudispatch[onnx]'" in done.stderr


def test_the_backend_runs_a_single_node():
    (y,) = backend.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [np.float32([-1, 2])])
    assert y.tolist() == [0, 2]
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")


class TestCommand:
    @pytest.fixture(autouse=True)
    def files(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        onnx.save(small_net(), "net.onnx")
        np.save("x.npy", image()["x"])

    def run(self, *arguments):
        with pytest.raises(SystemExit) as stop:
            main(["run", *arguments])
        return stop.value.code

    @pytest.mark.parametrize("given", ["x.npy", "x=x.npy", "--input=x=x.npy"])
    def test_saves_the_outputs(self, given):
        assert self.run("net.onnx", given, "-o", "out.npz") == 0
        with np.load("out.npz") as saved:
            assert_close([saved["y"], saved["mean"]], peer(small_net()).run(None, {"x": np.load("x.npy")}))

    def test_profiles_as_text_and_as_json(self, capsys):
        assert self.run("net.onnx", "--profile") == 0
        assert "GFLOP/s" in capsys.readouterr().out
        assert self.run("net.onnx", "x.npy", "--profile", "--json") == 0
        nodes = json.loads(capsys.readouterr().out)["profile"]["nodes"]
        assert [{"name": "y", "operator": "Relu"}] in [node["fused"] for node in nodes]

    def test_the_verbose_log_stays_out_of_json(self, capsys, monkeypatch):
        monkeypatch.setenv("CPUDISPATCH_VERBOSE", "1")
        assert self.run("net.onnx", "x.npy", "--json") == 0
        out, err = capsys.readouterr()
        assert json.loads(out) and "convolution" in err

    @pytest.mark.parametrize(
        "arguments",
        [
            "x.npy",
            "absent.onnx",
            "net.onnx net.onnx",
            "net.onnx z=x.npy",
            "net.onnx x.npy x.npy",
            "net.onnx -o y.npy",
        ],
    )
    def test_bad_input_is_one_line(self, arguments, capsys):
        assert self.run(*arguments.split()) == 2
        assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.slow
def test_memory_levels_off_over_5000_image_sizes():
    import psutil

    model, process, used = cd.load(small_net()), psutil.Process(), []
    for size in RANDOM.permutation(5000):
        model.run(None, image(1, 3, 8 + size % 70, 8 + size // 70))
        used.append(process.memory_info().rss >> 20)
    print(f"\nresident MiB after 1, 1000 and 5000 sizes: {used[0]}, {used[999]}, {used[-1]}")
    assert used[-1] - used[999] < 16
