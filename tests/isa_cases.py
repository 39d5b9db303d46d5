"""Problems that between them reach every kernel family, with answers that share no code with the package.

As a script it checks the best instruction set that it detects, and prints what ran. That is how emulated
CPUs use it.
"""

import json

import numpy as np
import oracle
from attention_cases import AttentionCase
from backward_cases import BackwardCase
from cases import Case

import cpudispatch as cd
from cpudispatch.machine.cpu import usable_isas

_Q8 = {"dtype": "uint8", "weight_dtype": "int8"}
_BLOCKS = cd.quantize_weights(np.ones((1, 32), "float32")).format

NODES = [
    cd.ConvNode((1, 13, 14, 19), (70, 19, 3, 3), padding=1, channels_last=True, activation="relu"),
    cd.ConvNode((1, 40, 9, 11), (67, 40, 1, 1), residual=True, activation="gelu"),
    cd.ConvNode((2, 9, 19, 21), (21, 1, 3, 5), 1, (2, 3), 2, 21, channels_last=True, residual=True),
    cd.ConvNode((1, 12, 13, 35), (35, 1, 3, 3), padding=1, groups=35, channels_last=True),
    cd.ConvNode((1, 3, 9, 70), (3, 1, 5, 5), padding=2, groups=3),
    cd.ConvNode((1, 9, 70, 3), (3, 1, 3, 3), padding=1, groups=3, padding_mode="reflect", channels_last=True),
    cd.ConvNode((1, 3, 9, 70), (2, 3, 3, 3), padding=1, dtype="float64"),
    cd.ConvNode((1, 9, 9, 16), (24, 16, 3, 3), stride=2, channels_last=True, dtype="float16"),
    cd.ConvNode((1, 9, 9, 18), (37, 18, 3, 3), padding=1, channels_last=True, **_Q8),
    cd.ConvNode((1, 9, 9, 18), (37, 18, 1, 1), channels_last=True, **_Q8),
    cd.ConvNode((1, 9, 9, 35), (35, 1, 3, 3), groups=35, channels_last=True, **_Q8),
    cd.ConvNode((1, 6, 7, 64), (64, 64, 3, 3), stride=2, padding=1, channels_last=True),
    cd.ConvNode((1, 9, 11, 16), (24, 16, 3, 3), padding=8, dilation=8, channels_last=True),
    cd.GemmNode(9, 70, 96, is_rhs_constant=True, transpose_b=True, weight_blocks=_BLOCKS),
    cd.FullyConnectedNode((1, 96), (70, 96), weight_blocks=_BLOCKS),
    cd.ConvTransposeNode((1, 9, 20), (9, 8, 4), stride=2),
    cd.ConvNode((1, 9, 9, 35), (37, 35, 3, 3), channels_last=True, precision="high"),
    cd.ChainNode((1, 7, 9, 35), [((35, 35, 1, 1),), ((35, 1, 3, 3), 1, 1, 1, 35)]),
    cd.ConvBackwardWeightsNode(cd.ConvNode((2, 9, 11, 19), (37, 19, 3, 3), channels_last=True)),
    cd.ConvBackwardWeightsNode(cd.ConvNode((2, 19, 30), (37, 19, 1))),
    cd.ConvBackwardWeightsNode(cd.ConvNode((2, 19, 9, 9), (19, 1, 3, 3), 2, groups=19)),
    cd.GemmNode(20, 70, 37, precision="high"),
    cd.GemmNode(50, 130, 70),
    cd.FilterNode((5, 150), (3, 5), mode="wrap", form="separable", dtype="uint8"),
    cd.GemmNode(50, 130, 70, is_rhs_constant=True, dtype="float64"),
    cd.GemmNode(3, 50, 90, transpose_b=True),
    cd.GemmNode(20, 70, 64, dtype="uint8", rhs_dtype="int8", is_rhs_constant=True),
    cd.FullyConnectedNode((2, 90), (75, 90)),
    cd.AttentionNode(
        (2, 37, 24), (1, 110, 24), (1, 110, 20), mask_shape=(37, 110), causal=True, precision="high"
    ),
]


def _draw(rng, shape, dtype):
    """8-bit values over their whole range, which would show saturation; otherwise small integers."""
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-3, 3)
    return rng.integers(low, high + 1, shape).astype(dtype)


def _answer(node, x, w, residual):
    if isinstance(node, cd.ConvNode):
        return oracle.convolve(node, x, w, None, residual)
    if isinstance(node, cd.ChainNode):
        for layer, own in zip(node.layers, np.split(w, node.starts("weights")[1:-1]), strict=True):
            x = oracle.convolve(layer, x, own.reshape(layer.weight_shape), None, None)
        return x
    x, w = x.astype("float64"), w.astype("float64")
    if isinstance(node, cd.ConvTransposeNode):  # each window overlaps half of the next
        halves = [np.einsum("nix,iot->noxt", x, half).reshape(1, 8, -1) for half in np.split(w, 2, axis=2)]
        return np.pad(halves[0], [(0, 0), (0, 0), (0, 2)]) + np.pad(halves[1], [(0, 0), (0, 0), (2, 0)])
    return np.einsum("mk,kn->mn", x, w.T if getattr(node, "transpose_b", True) else w)


def check(node, isa):
    """Run each family that has code for this node and instruction set. Returns the implementations."""
    rng = np.random.default_rng(0)
    impls = [impl for impl in oracle.every_impl(node) if impl.is_native and impl.target.isa == isa]
    impls = oracle.without_numba(impls)
    if isinstance(node, cd.FilterNode):
        x, taps = _draw(rng, node.input_shape, node.dtype), _draw(rng, 8, node.weight_dtype)
        shifted = (
            a * b * np.roll(x, (1 - i, 2 - j), (0, 1))
            for i, a in enumerate(taps[:3])
            for j, b in enumerate(taps[3:])
        )
        expected, ones = sum(shifted).astype("int32").astype("uint8"), np.ones(2, "float32")
        assert all(np.array_equal(impl.prepare()(x, taps, ones, ones), expected) for impl in impls)
        return impls
    kind = {cd.AttentionNode: AttentionCase, cd.ConvBackwardWeightsNode: BackwardCase}.get(type(node))
    if kind or node.blocks:
        case = (kind or Case).random(node, rng)
        for impl in impls:
            case.check(impl, case.prepare(impl)())
        return impls
    x, w = _draw(rng, node.input_shape, node.dtype), _draw(rng, node.weight_shape, node.weight_dtype)
    residual = _draw(rng, node.output_shape, node.output_dtype) if node.residual else None
    expected = _answer(node, x, w, residual)
    for impl in impls:
        y = impl.prepare(w)(x, residual=residual) if node.constant_weights else impl.prepare()(x, w)
        is_exact = node.is_quantized or not (
            node.activation == "gelu" or node.may_round or "winograd" in impl.name
        )
        tolerance = 0 if is_exact else 1e-3 if y.itemsize == 2 or node.may_round else 1e-4
        oracle.assert_close(y, expected, tolerance, (impl, node))
    return impls


if __name__ == "__main__":
    ran = [impl for node in NODES for impl in check(node, usable_isas()[0])]
    report = {
        "isa": cd.detect_cpu().isa,
        "chosen": [cd.select_impl(node).name for node in NODES],
        "families": sorted({impl.family.name for impl in ran}),
    }
    print(json.dumps(report))
