"""Graphs far deeper than Python's limit on recursion."""

import pytest
from onnx import TensorProto
from onnx_support import Sketch, assert_close, peer

import cpudispatch as cd

DEPTH = 1100


def check(s, y, shapes):
    """The last axis is symbolic."""
    proto = s.model(y)
    proto.graph.input[0].type.tensor_type.shape.dim[-1].dim_param = "n"
    ours, theirs = cd.load(proto), peer(proto)
    for shape in shapes:
        feed = {"input0": s.normal(*shape)}
        assert_close(ours.run(None, feed), theirs.run(None, feed), 1e-4)


def test_nested_joins():
    s = Sketch()
    x = s.input(s.normal(1, 8, 3))
    y = s.node("Neg", s.node("Transpose", s.node("Transpose", x, perm=[0, 2, 1]), perm=[0, 2, 1]))
    y = s.node("Conv", y, s.normal(8, 8, 1))
    for _ in range(DEPTH):
        y = s.node("Concat", y, x, axis=1)
    check(s, y, [(1, 8, 3)])


def halved_and_padded(s, y):
    return s.node("Pad", s.node("Slice", y, [0], [2**62], [-1], [2]), [0, 0, 1, 0, 0, 4])


def chosen(s, y):
    """Each length depends on data."""
    return s.node("Compress", y, s.node("Less", s.node("ReduceSum", y, [0, 1], keepdims=0), 3.0), axis=2)


def in_two_stages(s, y):
    return s.node("Unique", s.node("Neg", y), axis=2)


LINKS = {
    "arithmetic": (DEPTH, lambda s, y: s.node("Add", y, 0.5)),
    "views": (DEPTH, lambda s, y: s.node("Transpose", y, perm=[1, 0, 2])),
    "reshapes": (DEPTH, lambda s, y: s.node("Reshape", s.node("Reshape", y, [-1]), [2, 2, -1])),
    "sizes": (400, halved_and_padded),
    "late sizes": (400, chosen),
    "stages": (400, in_two_stages),
    "python": (DEPTH, lambda s, y: s.node("Sign", y)),
}


@pytest.mark.parametrize("kind", LINKS)
def test_chains(kind):
    s, (depth, link) = Sketch(), LINKS[kind]
    y = s.input(s.normal(2, 2, 11))
    for _ in range(depth):
        y = link(s, y)
    check(s, y, [(2, 2, 11), (2, 2, 12)])


SIZE_LINKS = {
    "remainders": (DEPTH, lambda s, n: s.node("Mod", s.node("Mul", s.node("Add", n, 3), 5), 1009)),
    "shared": (200, lambda s, n: s.node("Sub", s.node("Add", n, 9), s.node("Div", n, 3))),
    "products": (200, lambda s, n: s.node("Mod", s.node("Mul", n, s.node("Add", n, 1)), 1009)),
    "overflow": (40, lambda s, n: s.node("Mul", n, s.node("Add", n, 2))),
}


@pytest.mark.parametrize("kind", SIZE_LINKS)
@pytest.mark.parametrize("is_late", [False, True])
def test_chains_of_shape_arithmetic(kind, is_late):
    s, (depth, link) = Sketch(), SIZE_LINKS[kind]
    x = s.input(s.normal(11))
    n = s.node("Shape", s.node("NonZero", x) if is_late else x, start=-1)
    for _ in range(depth):
        n = link(s, n)
    y = s.node("ConstantOfShape", s.node("Mod", n, 97))
    check(s, s.node("Concat", s.node("Cast", y, to=TensorProto.INT64), n, axis=0), [(11,), (13,)])
