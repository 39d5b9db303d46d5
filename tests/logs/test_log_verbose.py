"""What we print in verbose mode reads back as the node that ran."""

import io
import os
import subprocess
import sys

import pytest

from cpudispatch import logs
from cpudispatch.dispatch import verbose
from cpudispatch.problem import ConvNode, ConvTransposeNode, FullyConnectedNode, GemmNode

ACTIVATIONS = ["relu", "relu6", "sigmoid", "tanh", "silu", "gelu", "hardswish"]
ACTIVATIONS += [("leaky_relu", 1 / 3), ("clip", -1e-7, 1e20), ("clip", None, 2)]
NODES = [
    *(ConvNode((1, 4, 9, 9), (8, 4, 3, 3), activation=name, residual=True) for name in ACTIVATIONS),
    ConvNode((2, 4, 30), (8, 2, 5), 2, [(4, 0)], 3, 2, strict=True, constant_weights=False),
    ConvNode((2, 4, 1, 30), (8, 4, 1, 5), dtype="float64"),
    ConvNode((2, 30, 4), (8, 4, 5), channels_last=True, dtype="int64"),
    ConvNode((2, 5, 6, 7, 4), (4, 1, 3, 3, 3), 2, "same", groups=4, channels_last=True, dtype="float16"),
    ConvNode((0, 3, 9, 9), (8, 3, 3, 3), dtype="uint8", weight_dtype="float32"),
    ConvTransposeNode((1, 9, 9, 4), (4, 3, 3, 3), 2, 1, groups=2, output_padding=1, channels_last=True),
    FullyConnectedNode((2, 8), (5, 8), dtype="uint8", weight_dtype="int8", constant_weights=False),
    FullyConnectedNode((2, 3, 4, 8), (5, 96), channels_last=True, activation="gelu"),
    GemmNode(4, 6, 8, dtype="complex64"),
    GemmNode(4, 6, 8, is_rhs_constant=True, transpose_b=True, residual=True),
    GemmNode(4, 6, 8, batch=(2, 3), transpose_a=True),
    GemmNode(4, 6, 8, batch=(1,)),
    GemmNode(4, 6, 8, precision="high", activation="relu"),
    GemmNode(4, 6, 8, dtype="uint8", rhs_dtype="int8", output_dtype="int8", precision="medium"),
    GemmNode(4, 6, 8, batch=(2, 3), is_rhs_constant=True),
]


@pytest.mark.parametrize("node", NODES, ids=range(len(NODES)))
def test_round_trip(node, capsys):
    verbose.report(node, "jit_avx2_1x1", "int16", 0.00125)
    (record,) = logs.read(io.StringIO(capsys.readouterr().out))
    assert (record.node, record.impl_name, record.time_ms) == (node, "jit_avx2_1x1", 1.25)


@pytest.mark.parametrize("setting, calls", [("1", 2), ("", 0)])
def test_a_program_logs_each_execution_under_one_header(setting, calls):
    code = (
        "import numpy as np, cpudispatch as cd\n"
        "for _ in range(2): cd.conv(np.ones((1, 2, 5)), np.ones((3, 2, 2)), impl='ref_any')"
    )
    environment = os.environ | {"CPUDISPATCH_VERBOSE": setting}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    node = ConvNode((1, 2, 5), (3, 2, 2), dtype="float64", constant_weights=False)
    assert [(r.node, r.impl_name) for r in logs.read(io.StringIO(output))] == [(node, "ref_any")] * calls
    assert output.count("info,cpudispatch v") == bool(calls)
