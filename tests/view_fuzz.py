"""python tests/view_fuzz.py FIRST_SEED COUNT: views under symbolic bounds, against ONNX Runtime.

A graph lays a tensor out in any order in memory, cuts it at bounds that are formulas in the input's sizes,
and hands the view to a few kinds of reader. It runs at many sizes, so that a plan serves calls unlike the one
that it was made for. The data are small whole numbers, so a misread element is far outside the tolerance.
"""

import itertools
import random
import sys
from collections import Counter
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper
from onnx_support import FATAL_ONLY, Sketch, onnxruntime, peer

import cpudispatch as cd

FAR = 2**62
# The sizes of one graph come from one run of each. Each but the first is a bucket, which can share a plan.
SIZE_RUNS = (range(5), range(5, 9), range(9, 17), range(9, 17), range(17, 33), range(17, 33))


class Value(NamedTuple):
    name: str
    shape: tuple  # None for a size that is not fixed

    @property
    def rank(self):
        return len(self.shape)

    def resized(self, name, axis, length=None):
        return Value(name, (*self.shape[:axis], length, *self.shape[axis + 1 :]))


class Unfit(Exception):
    """A step does not apply to its operand."""


def need(condition):
    if not condition:
        raise Unfit


class Maker:
    def __init__(self, seed):
        self.r, self.sketch = random.Random(seed), Sketch(seed, opset=20)
        self.node, r = self.sketch.node, self.r
        self.has_infinity = False
        self.dims = [r.choice((1, 2, 3, 4, 8, 12, 17)) for _ in range(r.choice((2, 3, 3, 4, 4)))]
        self.free = r.sample(range(len(self.dims)), 2)
        for axis, name in zip(self.free, "nm", strict=True):
            self.dims[axis] = name
        x = self.transpose(Value("x", tuple(n if isinstance(n, int) else None for n in self.dims)))
        for _ in range(r.choice((1, 1, 2))):
            x = self.slice(self.some(PRODUCERS, x))
            for _ in range(r.randrange(3)):
                x = self.some(VIEWS, x)
        self.outputs = [self.some(READERS, x).name for _ in range(3)]

    def some(self, steps, x):
        while True:
            count = len(self.sketch.nodes)
            try:
                return self.r.choice(steps)(self, x)
            except Unfit:
                del self.sketch.nodes[count:]

    def model(self):
        model = self.sketch.model(*dict.fromkeys(self.outputs))
        model.graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, self.dims))
        return model

    def axis(self, x):
        return self.r.randrange(x.rank)

    def weights(self, *shape, dtype=np.float32):
        return self.sketch.random.integers(-2, 3, shape).astype(dtype)

    def bound(self):
        """A small number that depends on a size, and may be 0 or 1 for a bucket's example."""
        r, size = self.r, self.node("Gather", self.node("Shape", "x"), [self.r.choice(self.free)])
        size = self.node("Add", size, [r.randint(-2, 3)])
        kind = r.choice(("Mod", "Mod", "Mod", "Div", "Min"))
        return self.node(kind, size, [r.randint(2, 5) if kind == "Mod" else r.choice((4, 7, 8, 14))])

    # Views

    def slice(self, x):
        r, axis, step = self.r, self.axis(x), self.r.choice((1, 1, 1, 1, 2, -1, -2))
        low = self.bound() if r.random() < 0.7 else [r.randrange(2)]
        high = r.choice((lambda: [r.randint(3, 6)], lambda: [FAR], lambda: self.above(low)))()
        bounds = (low, high) if step > 0 else (high, low)
        return x.resized(self.node("Slice", x.name, *bounds, [axis], [step]), axis)

    def above(self, low):
        return self.node("Add", self.node("Add", self.bound(), low), [self.r.choice((0, 1, 1))])

    def transpose(self, x):
        order = self.r.sample(range(x.rank), x.rank)
        return Value(self.node("Transpose", x.name, perm=order), tuple(x.shape[axis] for axis in order))

    def expand(self, x):
        need(x.rank < 5)
        axis = self.r.randint(0, x.rank)
        sizes = self.node("Concat", self.above([0]), [1] * (x.rank - axis + 1), axis=0)
        sizes = self.node("Slice", sizes, [0], [-1])
        y = self.node("Expand", self.node("Unsqueeze", x.name, [axis]), sizes)
        return Value(y, (*x.shape[:axis], None, *x.shape[axis:]))

    def flatten(self, x):
        return Value(self.node("Flatten", x.name, axis=self.axis(x)), (None, None))

    def same(self, x):
        return x._replace(name=self.node("Identity", x.name))

    # Readers whose results are whole numbers too

    def negate(self, x):
        return x._replace(name=self.node("Neg", x.name))

    def add(self, x):
        other = self.r.choice((self.running_sum, self.flip, self.first))(x)
        return x._replace(name=self.node("Add", *self.r.sample([x.name, other.name], 2)))

    def flip(self, x):
        return x._replace(name=self.node("Slice", x.name, [-1], [-FAR], [self.axis(x)], [-1]))

    def first(self, x):
        axis = self.axis(x)
        return x.resized(self.node("Slice", x.name, [0], [1], [axis]), axis)

    def running_sum(self, x):
        return x._replace(name=self.node("CumSum", x.name, self.axis(x), reverse=self.r.randrange(2)))

    def concat(self, x):
        axis = self.r.choice((1, self.axis(x)))
        parts = [self.r.choice((self.same, self.negate, self.running_sum))(x).name for _ in range(2)]
        return x.resized(self.node("Concat", *parts, axis=axis), axis, x.shape[axis] and 2 * x.shape[axis])

    def pad(self, x):
        axis, mode = self.axis(x), self.r.choice(("constant", "edge"))
        pads = self.node("Concat", self.bound() if mode == "constant" else [1], [1], axis=0)
        return x.resized(self.node("Pad", x.name, self.node("Abs", pads), "", [axis], mode=mode), axis)

    def gather(self, x):
        axis = self.axis(x)
        return x.resized(self.node("Gather", x.name, [0, -1, 0], axis=axis), axis, 3)

    def reduce(self, x):
        axes = self.r.sample(range(x.rank), self.r.randint(1, 2))
        y = self.node(kind := self.r.choice(("ReduceSum", "ReduceMax", "ReduceL1")), x.name, axes)
        self.has_infinity |= kind == "ReduceMax"  # of an empty axis
        return Value(y, tuple(1 if axis in axes else n for axis, n in enumerate(x.shape)))

    def pool(self, x):
        need(3 <= x.rank <= 5)
        finite = self.node("Max", x.name, -99.0)  # ONNX Runtime's pool turns -inf into a number
        y = self.node(
            "MaxPool",
            finite if self.has_infinity else x.name,
            kernel_shape=[3] * (x.rank - 2),
            pads=[1] * 2 * (x.rank - 2),
        )
        return x._replace(name=y)

    def conv(self, x):
        need(3 <= x.rank <= 4 and x.shape[1])
        groups, taps = self.r.choice((1, x.shape[1])), self.r.choice((1, 3))
        weights = self.weights(x.shape[1], x.shape[1] // groups, *[taps] * (x.rank - 2))
        pads = [taps // 2] * 2 * (x.rank - 2)
        kind = self.r.choice(("Conv", "Conv", "ConvTranspose"))
        return x._replace(name=self.node(kind, x.name, weights, group=groups, pads=pads))

    def dense_layer(self, x):
        need(x.shape[-1])
        return x.resized(self.node("MatMul", x.name, self.weights(x.shape[-1], 8)), x.rank - 1, 8)

    # The other readers

    def turned(self, x):
        return self.node("Transpose", x.name, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])

    def product(self, x):
        return x._replace(name=self.node("MatMul", *self.r.sample([x.name, self.turned(x)], 2)))

    def attention(self, x):
        need(x.shape[-1])
        scores = self.node("Mul", self.node("MatMul", x.name, self.turned(x)), 1e-3)
        return x._replace(name=self.node("MatMul", self.node("Softmax", scores), x.name))

    def softmax(self, x):
        return x._replace(name=self.node(self.r.choice(("Softmax", "LogSoftmax")), x.name, axis=self.axis(x)))

    def layer_norm(self, x):
        last = self.node("Shape", x.name, start=-1)
        scale = self.node("Expand", 2.0, last)
        return x._replace(name=self.node("LayerNormalization", x.name, scale, epsilon=1.0))

    def locate(self, x):
        return x._replace(name=self.node("ArgMax", x.name, axis=self.axis(x)))

    def top(self, x):
        return x._replace(name=self.node("TopK", x.name, [1], axis=self.axis(x), outputs=2)[0])

    def non_zero(self, x):
        return x._replace(name=self.node("NonZero", x.name))

    def late(self, x):
        """A size that depends on data."""
        axis = self.axis(x)
        sums = self.node("ReduceSum", x.name, [a for a in range(x.rank) if a != axis], keepdims=0)
        kept = self.node("Compress", x.name, self.node("Greater", sums, 0.0), axis=axis)
        return self.negate(x._replace(name=kept))

    def scatter(self, x):
        axis = self.axis(x)
        updates = self.node("Slice", x.name, [-1], [FAR], [axis])
        places = self.node("Expand", 0, self.node("Shape", updates))
        return x._replace(name=self.node("ScatterElements", x.name, places, updates, axis=axis))

    def as_indices(self, x):
        indices = self.node("Mod", self.node("Cast", x.name, to=TensorProto.INT64), 5)
        indices = self.flip(self.transpose(x._replace(name=indices)))
        return x._replace(name=self.node("Gather", self.weights(5, self.r.choice((1, 3))), indices.name))

    def resize(self, x):
        need(x.rank == 4)
        mode = self.r.choice(("nearest", "linear"))
        return x._replace(name=self.node("Resize", x.name, "", [1.0, 1.0, 2.0, 2.0], mode=mode))

    def look_up(self, x):
        steps = self.slice(x._replace(name=self.node("QuantizeLinear", x.name, 1.0, np.int8(0))))
        y = self.node("Sigmoid", self.node("DequantizeLinear", steps.name, 0.25, np.int8(0)))
        return x._replace(name=self.node("QuantizeLinear", y, 0.0213, np.int8(0)))

    def extremes(self, x):
        return x._replace(name=self.node("DynamicQuantizeLinear", x.name, outputs=3)[1])

    def recurrent(self, x):
        need(x.rank == 3 and x.shape[2])
        weights = (self.weights(1, 9, x.shape[2]) / 64, self.weights(1, 9, 3) / 8)
        padded = self.node("Pad", x.name, [1, 1, 0, 0, 0, 0])  # ONNX Runtime aborts on an empty batch
        return x._replace(name=self.node("GRU", padded, *weights, hidden_size=3))

    def in_python(self, x):
        return x._replace(name=self.node("Sign", x.name))


def steps(names):
    return [getattr(Maker, name) for name in names.split()]


VIEWS = steps("slice transpose transpose expand flatten flip")
PRODUCERS = steps("same negate add running_sum running_sum concat pad gather reduce pool conv dense_layer")
READERS = PRODUCERS + steps(
    """
    negate product attention softmax layer_norm locate top non_zero late scatter as_indices resize look_up
    extremes recurrent in_python
    """
)


def difference(got, want):
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.dtype}{got.shape} for {want.dtype}{want.shape}"
    if np.array_equal(got, want):
        return None
    room = 1e-3 * max(np.abs(want[np.isfinite(want)]).max(initial=0), 1) if want.dtype.kind == "f" else 0
    return None if np.allclose(got, want, 0, room, equal_nan=True) else f"values differ in shape {want.shape}"


def fault_of(seed, counts, most_runs=128):
    """What is wrong with this seed's graph, or None. No two of its runs have the same sizes."""
    maker = Maker(seed)
    proto, r = maker.model(), maker.r
    try:
        theirs = peer(proto)
    except Exception:
        return None
    # Winograd rounds sums of whole numbers, and NonZero would count one that should be 0.
    ours = cd.load(proto, strict=any(node.op_type == "NonZero" for node in proto.graph.node))
    sizes = list(itertools.product(r.choice(SIZE_RUNS), r.choice(SIZE_RUNS)))
    counts["graphs"] += 1
    for n, m in r.sample(sizes, min(len(sizes), most_runs)):
        x = maker.weights(*({"n": n, "m": m}.get(dim, dim) for dim in maker.dims))
        try:
            wanted = theirs.run(None, {"x": x})
        except Exception:  # such as a Gather from an empty axis
            counts["refused by the peer"] += 1
            continue
        try:
            faults = list(map(difference, ours.run(None, {"x": x}), wanted))
        except Exception as error:
            return f"at {x.shape}: {error!r}"
        counts["runs"] += 1
        for output, fault in zip(proto.graph.output, faults, strict=True):
            if fault:
                return f"at {x.shape}, {output.name}: {fault}"
    return None


def main(first, count):
    onnxruntime.set_default_logger_severity(FATAL_ONLY)
    counts = Counter()
    for seed in range(first, first + count):
        if fault := fault_of(seed, counts):
            counts["failures"] += 1
            print(f"seed {seed} {fault}", flush=True)
        if (seed + 1 - first) % 50 == 0 or seed + 1 == first + count:
            print(f"seeds {first} to {seed}: {dict(counts)}", flush=True)
    return int(counts["failures"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3])))
