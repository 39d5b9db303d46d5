"""Attention and recurrences in a graph, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_support import Sketch, computing

f32 = np.float32


def repeated(s, x):
    return s.node("Reshape", s.node("Expand", s.node("Unsqueeze", x, [2]), [2, 2, 3, 7, 8]), [2, 6, 7, 8])


@pytest.mark.parametrize("scaled", ["scores", "both sides", "not at all"])
@pytest.mark.parametrize("masking", ["none", "added", "lowest", "kept", "filled", "guarded"])
@pytest.mark.parametrize("keys", ["plain", "merged", "grouped"])
def test_every_spelling_is_one_operation_and_a_hidden_row_is_as_written(scaled, masking, keys):
    s = Sketch(opset=20)
    q = s.input(s.normal(2, 6, 5, 8))
    k, v = (
        repeated(s, s.input(s.normal(2, 2, 7, 8))) if keys == "grouped" else s.input(s.normal(2, 6, 7, 8))
        for _ in "kv"
    )
    if keys == "merged":
        k = s.node(
            "Reshape", s.node("Transpose", s.node("Reshape", k, [12, 7, 8]), perm=[0, 2, 1]), [2, 6, 8, 7]
        )
    else:
        k = s.node("Transpose", k, perm=[0, 1, 3, 2])
    q, k = (s.node("Mul", x, 0.6) if scaled == "both sides" else x for x in (q, k))
    scores = s.node("MatMul", q, k)
    scores = s.node("Div", scores, 2.8) if scaled == "scores" else scores
    seen = (s.normal(2, 1, 5, 7) > -0.5) & (np.arange(5) != 3)[:, None]
    if masking in ("added", "lowest", "guarded"):
        hidden = np.finfo(f32).min if masking == "lowest" else -np.inf
        scores = s.node("Add", scores, s.input(np.where(seen, 0, hidden).astype(f32)))
    elif masking != "none":
        choices = (scores, -1e9) if masking == "kept" else (-np.inf, scores)
        scores = s.node("Where", s.input(seen if masking == "kept" else ~seen), *choices)
    weights = s.node("Softmax", scores)
    weights = s.node("Where", s.node("IsNaN", weights), 0.0, weights) if masking == "guarded" else weights
    report = s.check(s.node("MatMul", weights, v))
    assert len(computing(report)) == 1 and "Reorder" not in [row.operator for row in report]


def test_scores_that_are_read_elsewhere_stay_as_they_are():
    s = Sketch()
    q, k, v = (s.input(s.normal(2, 8, 8)) for _ in range(3))
    weights = s.node("Softmax", s.node("MatMul", q, k))
    assert computing(s.check(weights, s.node("MatMul", weights, v))) == ["MatMul", "Softmax", "MatMul"]


@pytest.mark.parametrize("form", [("LSTM", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1})], ids=str)
@pytest.mark.parametrize(
    ("direction", "batch", "hidden"), [("forward", 1, 16), ("reverse", 3, 5), ("bidirectional", 9, 37)]
)
def test_a_recurrent_layer_is_native(form, direction, batch, hidden):
    s, (operator, options) = Sketch(), form
    sides, gates, states = 1 + (direction == "bidirectional"), *((4, 2) if operator == "LSTM" else (3, 1))
    inputs = [
        s.input(s.normal(6, batch, 10)),
        *(s.normal(sides, gates * hidden, n) / 4 for n in (10, hidden)),
    ]
    inputs += [s.normal(sides, 2 * gates * hidden), s.input(np.int32([6, 0, 3, 1, 6, 5, 2, 6, 4][:batch]))]
    inputs += [s.input(s.normal(sides, batch, hidden)) for _ in range(states)]
    s.check(
        *s.node(operator, *inputs, outputs=1 + states, direction=direction, hidden_size=hidden, **options)
    )


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bqnc,bnchw->bqnhw", [(2, 3, 4, 5), (2, 4, 5, 3, 2)]),
        ("...ij,jk", [(2, 3, 4, 5), (5, 6)]),
        ("i,j->ji", [(3,), (4,)]),
        ("ab,bc,cd->d", [(2, 3), (3, 4), (4, 5)]),
    ],
)
def test_einsum_is_native(equation, shapes):
    s = Sketch()
    s.check(s.node("Einsum", *(s.input(s.normal(*shape)) for shape in shapes), equation=equation))
