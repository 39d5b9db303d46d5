"""Writes what a release lets users store into a folder: `python make.py FOLDER`, run on that release.

The folders beside this file were made by the commits that they are named after, and never change. The first
has no attention, no quantised weights and no `extras.pickle`.
"""

import json
import pickle
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx.parser

import cpudispatch as cd

Q8 = {"dtype": "uint8", "weight_dtype": "int8"}
NODES = {
    "conv": cd.ConvNode((1, 16, 14, 14), (24, 16, 3, 3), padding=1, activation="relu"),
    "conv_same": cd.ConvNode((2, 9, 8, 5), (7, 5, 2, 3), 2, "same", channels_last=True, strict=True),
    "conv_residual": cd.ConvNode((1, 9, 9, 24), (40, 24, 1, 1), channels_last=True, residual=True),
    "conv_half": cd.ConvNode((1, 6, 30), (9, 6, 5), dtype="float16", activation=("leaky_relu", 0.25)),
    "depthwise": cd.ConvNode((1, 12, 12, 16), (16, 1, 3, 3), padding=1, groups=16, channels_last=True),
    "dilated": cd.ConvNode((1, 12, 12, 16), (16, 1, 3, 3), 1, 2, 2, 16, channels_last=True),
    "conv_8bit": cd.ConvNode((1, 9, 9, 18), (21, 18, 3, 3), padding=1, channels_last=True, **Q8),
    "pointwise_8bit": cd.ConvNode((1, 9, 9, 18), (21, 18, 1, 1), channels_last=True, **Q8),
    "depthwise_8bit": cd.ConvNode((1, 9, 9, 19), (19, 1, 3, 3), groups=19, channels_last=True, **Q8),
    "transposed": cd.ConvTransposeNode((1, 8, 5, 5), (8, 9, 3, 3), stride=2, padding=1, output_padding=1),
    "gemm": cd.GemmNode(20, 35, 24, is_rhs_constant=True, transpose_b=True, activation=("clip", -9, 40)),
    "gemm_changing": cd.GemmNode(20, 35, 24, batch=(2,), transpose_a=True, dtype="float64"),
    "gemm_8bit": cd.GemmNode(20, 35, 24, is_rhs_constant=True, dtype="uint8", rhs_dtype="int8"),
    "fully_connected": cd.FullyConnectedNode((2, 3, 3, 5), (7, 45), channels_last=True),
}
QKV = (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 6)
ATTENTION = {
    "attention": cd.AttentionNode(*QKV),
    "attention_causal": cd.AttentionNode(*QKV, causal=True, causal_offset=2, scale=0.25, softcap=3),
    "attention_masked": cd.AttentionNode(*QKV, mask_shape=(5, 7), hidden_score=-4, zero_hidden_rows=False),
    "attention_added": cd.AttentionNode(*QKV, mask_shape=(4, 1, 7), mask_dtype="float32", precision="high"),
    "attention_half": cd.AttentionNode(*QKV, kv_dtype="float16"),
}
# Of quantised weights: bits, block, accuracy level, and the units of the scales and of the zero points
FORMATS = {
    "4bit": (4, 32, 0, 0.25, 1),
    "4bit_symmetric": (4, 16, 4, 0.25, None),
    "4bit_fine": (4, 64, 0, 0.1, 0.3),
    "8bit": (8, 32, 0, 0.125, 1),
    "8bit_symmetric": (8, 128, 2, 0.01, None),
}
MODEL = """
<ir_version: 8, opset_import: ["": 17], producer_name: "make.py">
net (float[n, 2, 4] x) => (float[n, 2] y)
<float[2, 2, 3] w = {1, 2, 3, -1, 0, 1, 2, -2, 1, 0, 1, -3}, float[4, 2] v = {1, 0, 2, 1, -1, 3, 1, 1}> {
    c = Conv(x, w)
    r = Relu(c)
    f = Flatten(r)
    y = MatMul(f, v)
}
"""
DECODER = """
<ir_version: 10, opset_import: ["": 23]>
net (float[1, 2, n, 32] x) => (float[1, 2, n, 32] y) {
    q = MatMul(x, w)
    y = Attention<is_causal=1>(q, x, x)
}
"""
rng = np.random.default_rng(0)


def quantized_weights(bits, block, accuracy_level, scale, zero_point):
    """The same weights in every release."""
    codes = (np.arange(9 * 70 * bits // 8) * 37 % 256).astype("uint8").reshape(9, -1)
    steps = np.arange(9 * -(-70 // block), dtype="float32").reshape(9, -1) % 5 + 1
    options = {"bits": bits, "block": block, "accuracy_level": accuracy_level}
    return cd.QuantizedWeights((9, 70), codes, scale * steps, zero_point and zero_point * steps, **options)


WEIGHTS = {name: quantized_weights(*arguments) for name, arguments in FORMATS.items()}
QUANTIZED = {
    name: cd.FullyConnectedNode((3, 70), w.shape, weight_blocks=w.format) for name, w in WEIGHTS.items()
}
BIAS = np.arange(9, dtype="float32") * 100
NODES |= ATTENTION | QUANTIZED


def draw(shape, dtype):
    return rng.integers(0, 4, shape).astype(dtype)


def primitive_with_a_call(name, node):
    """A primitive, the arguments and keywords of one call, and that call's result."""
    if name in ATTENTION:
        inputs = [
            draw(shape, dtype) for shape, dtype in zip(QKV, [node.dtype, *[node.kv_dtype] * 2], strict=True)
        ]
        keywords = {"mask": draw(node.mask_shape, node.mask_dtype)} if node.mask_shape else {}
        run = cd.select_impl(node).prepare()
        return run, inputs, keywords, run(*inputs, **keywords)
    if name in QUANTIZED:  # inputs of 0 and 127 lose nothing at any accuracy level
        run, x = cd.select_impl(node).prepare(WEIGHTS[name], BIAS), draw((3, 70), "float32") % 2 * 127
        return run, (x,), {}, run(x)
    x, w = draw(node.input_shape, node.dtype), draw(node.weight_shape, node.weight_dtype)
    keywords = {"residual": draw(node.output_shape, node.output_dtype)} if node.residual else {}
    impl = cd.select_impl(node)
    if not node.constant_weights:
        run = impl.prepare()
        return run, (x, w), keywords, run(x, w)
    outputs = getattr(node, "out_channels", node.output_shape[-1])
    centring = {"input_zero_point": 2, "weight_zero_point": draw(outputs, "int8"), "scale": 0.5}
    run = impl.prepare(w, draw(outputs, "int32"), **(centring if node.dtype == "uint8" else {}))
    return run, (x,), keywords, run(x, **keywords)


def tuning_entries():
    """For each family that runs each node in portable code, an entry with a plan that is not its first.

    A file has one entry for a node and a thread count, so the count tells the families apart.
    """
    from cpudispatch.dispatch.ranking import Ranking
    from cpudispatch.tuning.lookup import key_for

    for node in NODES.values():
        ranking = Ranking(node, "any")
        for threads, (family, target) in enumerate(ranking.runnable(), 1):
            key = key_for(node, target)._replace(hw_id="Example-1-1", threads=threads)
            plan = asdict(family.variants(node, target)[-1])
            name = cd.format_impl_name(family.impl_type(node, target.isa))
            yield key._asdict() | {"impl": name, "family": family.name, "plan": plan}


def extras():
    """Quantised weights with their values, and a model with attention and 4-bit weights with a call."""
    proto = onnx.parser.parse_model(DECODER)
    proto.graph.initializer.append(
        onnx.numpy_helper.from_array(rng.standard_normal((32, 32), "float32") / 8, "w")
    )
    model, feed = cd.load(proto, weight_bits=4), {"x": draw((1, 2, 5, 32), "float32") / 4}
    weights = {name: (w, w.dequantize()) for name, w in WEIGHTS.items()}
    return {"weights": weights, "decoder": (model, feed, model.run(None, feed))}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    model, feed = cd.load(onnx.parser.parse_model(MODEL), strict=True), {"x": draw((3, 2, 4), "float32")}
    impls = {name: cd.select_impl(node) for name, node in NODES.items()}
    contents = {
        "nodes": NODES,
        "impls": impls | {"by_priority": cd.select_impl(NODES["gemm"], priority="gemm_blas")},
        "primitives": {name: primitive_with_a_call(name, node) for name, node in NODES.items()},
        "model": (model, feed, model.run(None, feed)),
        "extras": extras(),
    }
    for name, value in contents.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    lines = ",\n".join(f"    {json.dumps(entry)}" for entry in tuning_entries())
    (folder / "tuning.json").write_text(f'{{\n  "version": 1,\n  "entries": [\n{lines}\n  ]\n}}\n')
