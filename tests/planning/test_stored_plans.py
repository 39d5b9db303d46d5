"""A model that starts from stored plans is the same model, whatever has happened to its file or the cache."""

import gc
import json
import os
import pickle
import subprocess
import sys
import weakref

import numpy as np
import onnx
import pytest
from decoders import decoder
from onnx_support import Sketch, onnxruntime, parse
from shape_steps import CHANNELS, STEPS, with_axes

import cpudispatch as cd
from cpudispatch.cli import main
from cpudispatch.machine.cpu import usable_isas
from cpudispatch.machine.isa import IS_X86_LINUX
from cpudispatch.onnx import ModelError, SessionOptions
from cpudispatch.planning import disk, packs

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links, modes and fork")
f32 = np.float32


def product(seed=0, width=64):
    w = Sketch(seed).normal(width, width)
    return parse(f"(float[n, {width}] x) => (y) {{ a = MatMul(x, w)  y = Tanh(a) }}", w=w)


def rows(count=5, width=64):
    return {"x": Sketch(9).normal(count, width)}


@pytest.fixture
def path(tmp_path):
    onnx.save(product(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def answer(model, feed=None, **options):
    """A new model's result. It has stored all that it will."""
    (y,) = cd.load(model, **options).run(None, feed or rows())
    disk.finish_writing()
    return y


def files(plans):
    return sorted(plans.glob("*/*"))


LATER = """
import pickle, sys, cpudispatch as cd
path, threads, feeds = pickle.load(sys.stdin.buffer)
cd.set_num_threads(threads)
model = cd.load(path)
bits = [model.run(None, feed)[0].tobytes() for feed in feeds]
pickle.dump((bits, "onnx" in sys.modules), sys.stdout.buffer)
"""


def in_a_later_process(path, feeds):
    """The bits, and whether it had to read the graph. Only there would an address in a plan show."""
    given = pickle.dumps((path, cd.get_num_threads(), feeds))
    return pickle.loads(subprocess.check_output([sys.executable, "-c", LATER], input=given))


def test_a_chain_keeps_the_steps_of_its_layers(path, work):
    s = Sketch()
    x = s.input(s.normal(1, 8, 1, 1))
    y = s.node(
        "Conv", s.node("Conv", x, s.normal(96, 8, 1, 1)), s.normal(96, 1, 3, 3), group=96, strides=[2, 2]
    )
    onnx.save(with_axes(s.model(y), 1, 8, "h", 256), path)
    feed, name = {x: s.normal(1, 8, 250, 256)}, f"jit_{usable_isas()[0]}_1x1_dw"
    first = answer(path, feed, priority=name)
    work.clear()
    np.testing.assert_array_equal(answer(path, feed, priority=name), first)
    assert work == []
    assert name in {row.impl for row in cd.load(path, priority=name).explain({x: feed[x].shape})}


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_random_graphs_give_the_same_bits(seed, path, work):
    """On the graphs of the test of buckets, whose code is then in the cache."""
    s = Sketch(seed)
    tensors = [s.input(s.normal(1, CHANNELS, 1, 1))]
    for step in (STEPS[seed], *(s.pick(*STEPS) for _ in range(4))):
        tensors.append(step(s, tensors[-1], s.pick(*tensors)))
    onnx.save(proto := with_axes(s.model(tensors[-1]), "n", CHANNELS, "h", "w"), path)
    shapes = [(s.pick(1, 1, 2, 3, 5), CHANNELS, *s.ints(1, 23, 2)) for _ in range(4)]
    feeds = [{tensors[0]: s.normal(*shape)} for shape in shapes]
    plain, writer = cd.load(proto), cd.load(path)
    expected = [plain.run(None, feed)[0].tobytes() for feed in feeds]
    assert [writer.run(None, feed)[0].tobytes() for feed in feeds[:3]] == expected[:3]
    disk.finish_writing()
    assert in_a_later_process(path, feeds[:3]) == (expected[:3], False)
    work.clear()
    model = cd.load(path)
    assert [model.run(None, feed)[0].tobytes() for feed in feeds[2::-1]] == expected[2::-1]
    assert not work
    assert model.run(None, feeds[3])[0].tobytes() == expected[3]


SHAPES = {
    "reference": "a = MatMul(x, w)  b = Hardmax(a)  y = MatMul(b, w)",
    "branches": """t = ReduceMax <keepdims = 0> (x)  c = Greater(t, two)
        y = If (c) <then_branch = a () => (p) { m = MatMul(x, w)  p = Hardmax(m) },
            else_branch = b () => (q) { q = Neg(x) }>""",
    "stages": """t = ReduceMax <keepdims = 0> (x)  a = Mul(t, two)  k = Cast <to = 7> (a)
        r = Range(zero, k, one)  i = Cast <to = 1> (r)  c = Unsqueeze(i, last)  b = MatMul(x, w)
        m = ReduceMax <axes = [0]> (b)  y = Mul(c, m)""",
    "loop": """y = Loop (one, "", x) <body = b (i, c, v) => (d, r) { d = Identity(c)  r = MatMul(v, w) }>""",
    "constant output": "y = Exp(w)",
}


@pytest.mark.parametrize("name", SHAPES)
def test_models_that_are_more_than_one_program(name, path, work):
    numbers = {"two": f32(2), "zero": 0, "one": 1, "last": [1], "w": Sketch().normal(64, 64)}
    onnx.save(proto := parse(f"(float[n, 64] x) => (y) {{ {SHAPES[name]} }}", **numbers), path)
    feeds = [rows(), {"x": rows()["x"] / 3}, {"x": rows(100)["x"] * 30}]
    expected = [answer(proto, feed) for feed in feeds]
    answer(path, feeds[0])
    work.clear()
    model = cd.load(path)
    np.testing.assert_array_equal(model.run(None, feeds[0])[0], expected[0])
    assert work == (["trace"] if name == "loop" else [])
    # A later stage needs another plan before the first does.
    for feed, y in zip(feeds, expected, strict=True):
        np.testing.assert_array_equal(model.run(None, feed)[0], y)


def test_a_stored_plan_still_finds_a_bad_index(path, work):
    onnx.save(parse("(float[n, 64] x, int64[1] at) => (y) { y = Gather(x, at) }"), path)
    answer(path, rows() | {"at": np.array([0])})
    work.clear()
    with pytest.raises(ModelError, match="outside an axis of length 7"):
        answer(path, rows(7) | {"at": np.array([7])})
    assert not work


@pytest.mark.parametrize(("operator", "mean", "spread"), [("Normal", 2, 3), ("Uniform", 2.5, 12**-0.5)])
def test_noise_is_drawn_anew(operator, mean, spread, path):
    attributes = "mean = 2.0, scale = 3.0" if operator == "Normal" else "low = 2.0, high = 3.0"
    onnx.save(parse(f"(float[n, 64] x) => (y) {{ y = Random{operator}Like <{attributes}> (x) }}"), path)
    first, second = answer(path, rows(2000)), answer(path, rows(2000))
    assert first.dtype == f32 and first.shape == (2000, 64) and (first != second).mean() > 0.99
    assert abs(second.mean() - mean) < 0.03 * spread and abs(second.std() / spread - 1) < 0.03


START = """
import json, sys, numpy as np, cpudispatch as cd
if sys.argv[2] == "patch":
    import onnxruntime
    cd.patch_onnxruntime()
    model = onnxruntime.InferenceSession(sys.argv[1], onnxruntime.SessionOptions())
else:
    model = cd.load(sys.argv[1], precision="high", priority="jit_uni_dw")
y = model.run(None, {"x": np.ones((1, 4, 9, 9), "f4")})[0]
told = [model.get_inputs()[0].shape, model.get_outputs()[0].shape, model.get_modelmeta().graph_name]
heavy = sys.argv[3:]
print(json.dumps([y.shape, told, [name for name in heavy if name in sys.modules]]))
"""


@pytest.mark.parametrize("way", ["load", "patch"])
def test_a_later_process_imports_neither_onnx_nor_passes_nor_families(way, path):
    from cpudispatch.graph.passes import optimise
    from cpudispatch.kernels.family import Family

    text = """(float[1, 4, h, w] x) => (y) {
        a = Conv(x, k)  b = AveragePool <kernel_shape = [2, 2]> (a)  n = RandomNormalLike(b)  c = Add(b, n)
        d = Pad <mode = "reflect"> (c, pads)  y = Resize <mode = "linear"> (d, "", scales)
    }"""
    weights = {"k": Sketch().normal(8, 4, 3, 3), "pads": [0, 0, 1, 1] * 2, "scales": [1, 1, 1.5, 1.5]}
    onnx.save(parse(text, **weights), path)
    heavy = ["onnx", optimise.__module__, Family.__module__, *["llvmlite.binding"] * IS_X86_LINUX]
    command = [sys.executable, "-c", START, str(path), way, *heavy]
    first, second = (json.loads(subprocess.check_output(command)) for _ in range(2))
    assert first[2] == heavy and second == [*first[:2], []]


def test_a_file_that_is_rewritten_with_the_same_size_and_time(path):
    answer(path)
    status = path.stat()
    onnx.save(product(1), path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    np.testing.assert_array_equal(answer(path), answer(product(1)))


def test_external_data_is_part_of_the_key(path, work):
    onnx.save(product(), path, save_as_external_data=True, location="weights")
    expected, data = answer(path), path.with_name("weights")
    work.clear()
    np.testing.assert_array_equal(answer(path), expected)
    assert not work
    status = data.stat()
    data.write_bytes((-np.fromfile(data, f32)).tobytes())
    os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    np.testing.assert_allclose(answer(path), -expected, atol=1e-6)
    data.unlink()
    with pytest.raises(ModelError, match="is missing"):
        cd.load(path)


def test_what_shapes_a_plan_is_part_of_the_key(path, work, monkeypatch, tmp_path):
    def is_planned(**options):
        work.clear()
        y, was_planned = answer(path, **options), bool(work)
        np.testing.assert_array_equal(y, answer(product(), **options))
        return was_planned

    assert is_planned() and not is_planned()
    threads = SessionOptions(cd.get_num_threads() + 1)
    for options in [{"max_isa": "any"}, {"precision": "high"}, {"weight_bits": 8}, {"sess_options": threads}]:
        assert is_planned(**options) and not is_planned(**options)
    assert is_planned(priority="ref_any") and is_planned(priority="ref_any")  # it runs in Python
    variables = {"TUNING": "off", "PRECISION": "medium"} | ({"MAX_ISA": "any"} if usable_isas()[1:] else {})
    for name, value in variables.items():
        with monkeypatch.context() as context:
            context.setenv(f"CPUDISPATCH_{name}", value)
            assert is_planned() and not is_planned()
    cd.set_flush_subnormals(True)
    try:
        assert is_planned()
    finally:
        cd.set_flush_subnormals(False)

    @cd.kernel(cd.GemmNode, dtypes=["float64"])
    def unused(a, b, y):
        y[...] = a @ b

    try:
        assert is_planned()
    finally:
        unused.unregister()
    assert not is_planned()
    monkeypatch.setenv("CPUDISPATCH_TUNING_FILE", str(tmp_path / "tuning.json"))
    cd.tune([node for node, _ in cd.onnx.problems(path, {"x": (5, 64)})], budget=0.01)
    assert is_planned() and not is_planned()
    monkeypatch.setattr("cpudispatch.planning.records.fingerprint", lambda: "another release")
    assert is_planned()


def test_a_keyword_counts_by_its_value_and_not_by_its_text(path):
    class Named:
        def __init__(self, name):
            self.name = name

        def __repr__(self):
            return "a name"

    for name in ("jit_uni_dw", "ref_any"):
        answer(path, priority=[Named(name)])
        assert pickle.dumps(cd.load(path, priority=[Named(name)])).count(name.encode()) == 1


def test_another_cpu_finds_no_plan(path, work, monkeypatch):
    answer(path)
    work.clear()
    monkeypatch.setattr("cpudispatch.planning.stored.cpu_identity", lambda: "another")
    answer(path)
    assert work


def test_a_model_that_outlives_its_settings_stores_nothing_more(path, plans, monkeypatch):
    model = cd.load(path)
    model.run(None, rows())
    before = files(plans)
    monkeypatch.setenv("CPUDISPATCH_TUNING", "off")
    model.run(None, rows(100))
    monkeypatch.delenv("CPUDISPATCH_TUNING")
    model.run(None, rows(1))
    assert files(plans) == before


def test_session_options_that_change_the_model(path, work):
    answer(path, sess_options=onnxruntime.SessionOptions())
    for kind in (SessionOptions, onnxruntime.SessionOptions) * 2:
        (fixed := kind()).add_free_dimension_override_by_name("n", 3)
        assert cd.load(path, fixed).get_outputs()[0].shape == [3, 64]
        assert cd.load(path, kind()).get_outputs()[0].shape == ["n", 64]
    other, zeros = onnxruntime.SessionOptions(), np.zeros((64, 64), f32)
    other.add_initializer("w", value := onnxruntime.OrtValue.ortvalue_from_numpy(zeros))
    assert not answer(path, sess_options=other).any() and answer(path).any() and value
    with pytest.raises(TypeError, match="strict"):
        cd.load(path, strict="yes")


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_the_whole_interface_outlives_the_file_and_the_cache(fate, is_mapped, path, monkeypatch, capsys):
    monkeypatch.setattr(packs, "MIN_MAPPED_BYTES", 1 if is_mapped else 1 << 30)
    plain = cd.load(product())
    answer(path)
    model = cd.load(path)
    model.run(None, rows())
    path.unlink() if fate == "deleted" else onnx.save(product(1), path)
    disk.clear()
    copy = pickle.loads(pickle.dumps(model))
    for feed in (rows(), rows(100), rows(1)):
        np.testing.assert_array_equal(model.run(None, feed), plain.run(None, feed))
        np.testing.assert_array_equal(copy.run(None, feed), plain.run(None, feed))
    assert str(model.explain()) == str(plain.explain()) and model.problems() == plain.problems()
    assert [row.impl for row in model.profile(rows())] == [row.impl for row in plain.profile(rows())]
    assert (model.get_inputs(), model.get_outputs()) == (plain.get_inputs(), plain.get_outputs())


def test_verbose_prints_although_a_plan_is_stored(path, monkeypatch, capsys):
    answer(path)
    monkeypatch.setenv("CPUDISPATCH_VERBOSE", "1")
    answer(path)
    assert ",exec," in capsys.readouterr().out


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGES = [
    lambda content: b"",
    lambda content: content[: len(content) // 2],
    lambda content: bytes(len(content)),
    lambda content: flipped(content, 0),
    lambda content: flipped(content, 25),
    lambda content: flipped(content, len(content) - 9),
]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_costs_only_time(damage, path, plans, work):
    expected, later = answer(path), answer(product(), rows(100))
    for number in range(len(files(plans))):
        file = files(plans)[number]
        file.write_bytes(damage(file.read_bytes()))
        model = cd.load(path)
        np.testing.assert_array_equal(model.run(None, rows())[0], expected)
        np.testing.assert_array_equal(model.run(None, rows(100))[0], later)
        answer(path)
        work.clear()
        np.testing.assert_array_equal(answer(path), expected)
        assert not work
        disk.clear()
        answer(path)


def test_a_damaged_copy_of_a_file_that_is_gone_is_an_error(path, plans):
    answer(path)
    for file in plans.glob("*/*.pack"):
        file.write_bytes(flipped(file.read_bytes(), 999))
    model = cd.load(path)
    onnx.save(product(1), path)
    with pytest.raises(ModelError, match="has changed since it was loaded"):
        model.run(None, rows())


def test_a_plan_whose_code_has_left_the_cache(path, plans, work):
    expected = answer(path)
    (plans.parent / "objects").unlink()
    np.testing.assert_array_equal(answer(path), expected)


@pytest.mark.parametrize("trouble", ["read-only", "full", "a file in the way", "off"])
def test_a_cache_that_cannot_be_written(trouble, path, plans, monkeypatch):
    def fail(self, array):
        yield b"some"
        raise OSError(28 if trouble == "full" else 30, trouble)

    if trouble == "a file in the way":
        plans.touch()
    elif trouble == "off":
        monkeypatch.setenv("CPUDISPATCH_PLAN_CACHE_MIB", "0")
    else:
        write = disk.write
        monkeypatch.setattr(disk, "write", lambda path, pieces: write(path, fail(path, pieces)))
    for _ in range(2):
        np.testing.assert_array_equal(answer(path), answer(product()))
    assert not files(plans)


def test_it_is_private(path, plans, work):
    answer(product().SerializeToString())
    assert not files(plans)
    before = os.umask(0)
    try:
        answer(path)
    finally:
        os.umask(before)
    assert files(plans) and not any(item.stat().st_mode & 0o077 for item in [plans, *plans.rglob("*")])
    plans.chmod(0o777)  # anybody could have put a pickle there
    work.clear()
    answer(path)
    assert work


def test_the_models_that_were_used_longest_ago_go(tmp_path, plans, work, monkeypatch):
    monkeypatch.setenv("CPUDISPATCH_PLAN_CACHE_MIB", "2")
    paths = [tmp_path / f"{number}.onnx" for number in range(8)]
    for number, path in enumerate(paths):
        onnx.save(product(number, 256), path)
        answer(path, rows(5, 256))
        for folder in plans.iterdir():  # a clock may be too coarse to tell them apart
            os.utime(folder, (past := folder.stat().st_mtime - 1, past))
        work.clear()
        answer(paths[0], rows(5, 256))
        assert not work and disk.usage()[1] <= 2 << 20
    assert disk.usage()[0] == 3
    onnx.save(product(0, 1024), paths[1])
    answer(paths[1], rows(5, 1024))
    assert disk.usage()[1] <= 2 << 20


def test_a_model_without_room_for_its_plans_evicts_no_other(path, tmp_path, plans, monkeypatch, capsys):
    monkeypatch.setenv("CPUDISPATCH_PLAN_CACHE_MIB", "1")
    answer(path)
    before = files(plans)
    onnx.save(product(0, 448), large := tmp_path / "large.onnx")
    with pytest.raises(SystemExit) as end:
        sys.exit(main(["cache", "warm", str(large)]))
    assert not end.value.code and files(plans) == before
    assert "Only the code" in capsys.readouterr().err


def test_a_models_idle_plans_make_way_for_its_new_ones(tmp_path, plans, work, monkeypatch):
    monkeypatch.setenv("CPUDISPATCH_PLAN_CACHE_MIB", "1")
    onnx.save(product(0, 352), path := tmp_path / "model.onnx")

    def is_planned(**options):
        work.clear()
        answer(path, rows(5, 352), **options)
        return "plan" in work

    assert is_planned() and not is_planned()
    assert is_planned(weight_bits=8) and is_planned(weight_bits=8)  # the others have just been used
    for file in files(plans):
        os.utime(file, (0, 0))
    assert is_planned(weight_bits=8) and not is_planned(weight_bits=8)
    assert disk.usage()[1] <= 1 << 20


def test_a_folder_of_the_user_that_is_named_plans_keeps_what_it_holds(path, plans, monkeypatch):
    plans.mkdir(0o700)
    (plans / "holiday").mkdir()
    (note := plans / "holiday" / "june.txt").write_bytes(bytes(2 << 20))
    monkeypatch.setenv("CPUDISPATCH_PLAN_CACHE_MIB", "1")
    answer(path)
    assert disk.clear() == 1 and files(plans) == [note]


def test_a_bucket_that_comes_later_shares_the_stored_weights(tmp_path):
    onnx.save(product(0, 256), path := tmp_path / "model.onnx")
    answer(path, rows(5, 256))
    before = disk.usage()[1]
    answer(path, rows(100, 256))
    assert before < disk.usage()[1] < before + 256 * 256 * 4 // 2


def test_a_model_from_the_cache_is_freed_without_the_cycle_collector(path):
    numbers = {"two": f32(2), "zero": 0, "one": 1, "last": [1], "w": Sketch().normal(64, 64)}
    onnx.save(parse(f"(float[n, 64] x) => (y) {{ {SHAPES['stages']} }}", **numbers), path)
    answer(path)
    gc.disable()
    try:
        model = cd.load(path)
        for feed in (rows(), {"x": rows()["x"] * 30}):
            model.run(None, feed)
        watched = list(map(weakref.ref, [model, model._contents, model._resources, *model._resources.plans]))
        del model
        assert not any(part() for part in watched)
    finally:
        gc.enable()


def in_children(count, task):
    children = []
    for number in range(count):
        if not (child := os.fork()):
            try:
                task(number)
                disk.finish_writing()
                os._exit(0)
            finally:
                os._exit(1)
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * count


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_write_and_clear_at_once(path, work):
    counts = (1, 5, 100)
    expected = [answer(product(), rows(count)) for count in counts]

    def task(number):
        for turn in range(number, number + 9):
            np.testing.assert_array_equal(answer(path, rows(counts[turn % 3])), expected[turn % 3])
            if number == 0 and turn < 6:
                disk.clear()

    in_children(4, task)
    work.clear()
    for count, y in zip(counts, expected, strict=True):
        np.testing.assert_array_equal(answer(path, rows(count)), y)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_pack_no_weights_of_their_own(monkeypatch):
    model = cd.load(product(0, 1024))
    pack, packed = cd.Impl.pack, []
    monkeypatch.setattr(cd.Impl, "pack", lambda *a, **k: packed.append(os.getpid()) or pack(*a, **k))

    def task(number):
        model.run(None, rows(7, 1024))
        assert packed == [os.getppid()]

    in_children(2, task)


def test_the_command_warms_shows_and_clears(path, plans, work, capsys):
    def command(*arguments):
        with pytest.raises(SystemExit) as end:
            sys.exit(main(["cache", *arguments, "--json"]))
        assert not end.value.code
        out, err = capsys.readouterr()
        return json.loads(out)["plans"], err

    shown, progress = command("warm", str(path), "--shape", "x=3-70x64")
    assert shown["models"] == 1 and shown["bytes"] > 64 * 64 * 4 and "6 of 6" in progress
    work.clear()
    model = cd.load(path)
    for count in range(3, 71):
        model.run(None, rows(count))
    assert not work and command("show")[0] == shown
    (plans.parent / "objects").unlink()  # or the command would clear the usual cache of code
    assert command("clear")[0] == shown | {"models": 0, "bytes": 0, "removed": 1}


def test_a_model_with_state_starts_from_stored_plans(tmp_path):
    onnx.save(decoder("GroupQueryAttention"), path := tmp_path / "decoder.onnx")
    talk = f"""
import cpudispatch as cd
cd.set_num_threads({cd.get_num_threads()})
chat = cd.load({str(path)!r}).stateful(cache_dtype="int8")
bits = [chat.run(None, dict(input_ids=[ids]), last=True)[0].tobytes() for ids in ([3, 1, 4], [1], [5])]
"""
    exec(talk, here := {})
    disk.finish_writing()
    later = subprocess.check_output(
        [sys.executable, "-c", f"{talk}import sys; print(bits, 'onnx' in sys.modules)"]
    )
    assert later.decode().strip() == f"{here['bits']} False"
