"""Loops, sequences and optionals, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_support import parse, peer

import cpudispatch as cd
from cpudispatch.onnx import rope

X = np.arange(12, dtype=np.float32).reshape(4, 3)
NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "back": -1, "far": -4}
EMPTY = "Optional <type = float[4, 3]> ()"


def counting(inputs, index="int64", condition="bool"):
    return f"""y, z = Loop ({inputs}, x) <body = b ({index} i, {condition} c, float[4, 3] v) => (d, w, j) {{
        d = Less(i, two)  w = Add(v, v)  j = Identity(i)
    }}>"""


def scanning(attributes):
    return f"""first = ReduceSum <keepdims = 0> (x)
        y, z = Scan <num_scan_inputs = 1, {attributes} body = b (s, row) => (t, out) {{
            out = Add(s, row)  t = ReduceMax <keepdims = 0> (out)
        }}> (first, x)"""


def editing(edit):
    return f"s = SplitToSequence(x)  y = {edit}  z = SequenceLength(s)"


CASES = [
    *map(counting, ['"", ""', 'five, ""', 'two, ""', '"", yes', "five, yes", "zero, yes"]),
    counting('five, ""', "int64[1]", "bool[1]"),
    *map(scanning, ["", "scan_input_axes = [-1],", "scan_input_directions = [1], scan_output_axes = [-1],"]),
    scanning("scan_output_directions = [1],"),
    *(editing(f"SequenceInsert(s, x, {at})") for at in ("zero", "four", "back", "far", '""')),
    *(editing(f"SequenceErase(s, {at})") for at in ("zero", "three", "back", "far", '""')),
    *(editing(f"SequenceAt(s, {at})") for at in ("zero", "three", "back", "far")),
    *(editing(f"ConcatFromSequence <axis = {a}, new_axis = {n}> (s)") for a in (0, -1, -2) for n in (0, 1)),
    editing(
        "SequenceMap <body = b (float[1, 3] p, float[4, 3] q) => (float[4, 3] r) {r = Add(p, q)}> (s, x)"
    ),
    editing("SequenceEmpty <dtype = 1> ()"),
    "y = SplitToSequence(x, three)  z = SplitToSequence <axis = -1, keepdims = 0> (x)",
    "y = SplitToSequence(x, parts)  z = SplitToSequence <axis = 1> (x, five)",
    f"o = {EMPTY}  y = OptionalHasElement(o)  z = Identity(o)",
    "o = Optional(x)  y = OptionalHasElement(o)  z = OptionalGetElement(o)",
    "s = SequenceEmpty()  o = Optional(s)  y = OptionalHasElement(o)  z = OptionalGetElement(o)",
    "s = SequenceConstruct(x)  z = Optional(s)  y = OptionalGetElement(s)",
    "y = OptionalHasElement(x)  z = OptionalGetElement(x)",
    f"""t = ReduceMin <keepdims = 0> (x)  c = Cast <to = 9> (t)
        z = If (c) <then_branch = a () => (p) {{ p = Optional(x) }},
            else_branch = b () => (q) {{ q = {EMPTY} }}>
        y = OptionalHasElement(z)""",
    f"""o = {EMPTY}
        y, z = Loop (three, yes, o) <body = b (int64 i, bool c, optional(float[4, 3]) v) => (d, w, had) {{
            d = Identity(c)  had = OptionalHasElement(v)  w = Optional(x)
        }}>""",
]


def model_of(nodes):
    return parse(f"(float[4, 3] x) => (y, z) {{ {nodes} }}", 18, yes=True, parts=[1, 0, 3], **NUMBERS)


def plain(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    return value if value is None else (type(value), list(map(plain, value)))


@pytest.mark.parametrize("nodes", CASES, ids=range(len(CASES)))
def test_results_are_onnx_runtime_s(nodes):
    proto = model_of(nodes)
    assert plain(cd.load(proto).run(None, {"x": X})) == plain(peer(proto).run(None, {"x": X}))


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        (editing("SequenceAt(s, four)"), "position 4 is outside"),
        (editing("SequenceErase(s, four)"), "position 4 is outside"),
        (editing("SequenceInsert(s, x, five)"), "position 5 is outside"),
        (editing("SequenceInsert(s, one)"), "one type"),
        ("s = SequenceEmpty()  y = SequenceErase(s)  z = Neg(x)", "outside a sequence of 0"),
        ("y = SplitToSequence <axis = 1> (x, parts)  z = Neg(x)", "cannot split"),
        (f"o = {EMPTY}  y = OptionalGetElement(o)  z = Neg(x)", "empty"),
    ],
)
def test_a_misuse_is_named(nodes, cause):
    with pytest.raises(cd.onnx.ModelError, match=cause):
        cd.load(model_of(nodes)).run(None, {"x": X})


def test_the_items_of_an_output_belong_to_the_caller():
    y, _ = cd.load(model_of("y = SequenceConstruct(x, x)  z = Neg(x)")).run(None, {"x": X})
    assert not np.shares_memory(*y) and not np.shares_memory(y[0], X)


def test_a_rope_is_edited_like_a_list_and_its_earlier_versions_stay(monkeypatch):
    monkeypatch.setattr(rope, "_CHUNK", 4)
    random, versions = np.random.default_rng(0), [(rope.Rope.of(range(9)), list(range(9)))]
    for turn in range(600):
        ours, items = versions[-1]
        removed = int(bool(items) and random.random() < (0.3 if turn < 200 else 0.7))
        at, added = int(random.integers(len(items) + 1 - removed)), [turn] * (1 - removed)
        versions.append((ours.spliced(at, removed, *added), items[:at] + added + items[at + removed :]))
    for ours, items in versions:
        assert list(ours) == [ours[at] for at in range(len(ours))] == items


def test_a_loop_that_edits_a_sequence_never_goes_through_all_of_it(monkeypatch):
    nodes = """s = SequenceConstruct(x)
        y = Loop (five, yes, s) <body = b (i, c, v) => (d, w) {
            d = Identity(c)  p = SequenceAt(v, back)  q = Neg(p)  a = SequenceInsert(v, q)
            e = SequenceInsert(a, p, zero)  f = SequenceErase(e, one)  w = Identity(f)
        }>  z = SequenceLength(y)"""
    walks, walk = [], rope.Rope.__iter__
    monkeypatch.setattr(rope.Rope, "__iter__", lambda self: walks.append(len(self)) or walk(self))
    assert cd.load(model_of(nodes)).run(None, {"x": X})[1] == 6
    assert walks == [6]
