"""ONNX Runtime, with bound buffers, exact integers, and the reorders cut out of its optimised graph."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks.contenders import Settings, Variant
from benchmarks.contenders.onnx_graph import describe, one_node_model
from benchmarks.problems import Node, Operands, aligned_copy
from cpudispatch.problem import GemmNode

VERSION = ort.__version__

ERRORS_ONLY = 3


@cache
def _share_one_pool(threads: int) -> None:
    """Otherwise each session has a pool, and the idle ones spin beside the one that is timed."""
    ort.set_global_thread_pool_sizes(threads, 1)


def _open(model: bytes, save_optimised: Path | None = None) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.use_per_session_threads = False
    options.log_severity_level = ERRORS_ONLY
    options.add_session_config_entry("session.x64quantprecision", "1")
    if save_optimised:
        options.optimized_model_filepath = str(save_optimised)
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _optimised_nodes(model: bytes) -> Iterator[tuple[str, bytes]]:
    """Each node of the chain that ONNX Runtime makes of a convolution, as (operator, a model of its own)."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "optimised.onnx")
        _open(model, path)
        whole = onnx.load(path)
    for node in whole.graph.node:
        constants = [constant for constant in whole.graph.initializer if constant.name in node.input]
        source, result = (describe(name, np.dtype(np.float32)) for name in (node.input[0], node.output[0]))
        graph = onnx.helper.make_graph([node], "part", [source], [result], constants)
        part = onnx.helper.make_model(graph, opset_imports=whole.opset_import, ir_version=whole.ir_version)
        yield node.op_type, part.SerializeToString()


def _run(model: ort.InferenceSession, x: np.ndarray) -> np.ndarray:
    return aligned_copy(model.run(None, {model.get_inputs()[0].name: x})[0])


def session(node: Node, operands: Operands, settings: Settings) -> Iterator[Variant]:
    _share_one_pool(settings.threads)
    model = one_node_model(node, operands)
    chain = [("MatMul", model)] if isinstance(node, GemmNode) else [*_optimised_nodes(model)]
    (position,) = (index for index, (operator, _) in enumerate(chain) if not operator.startswith("Reorder"))

    x = operands.x
    for _, reorder in chain[:position]:
        x = _run(_open(reorder), x)
    kernel = _open(chain[position][1])
    y = _run(kernel, x)

    binding = kernel.io_binding()
    binding.bind_ortvalue_input(kernel.get_inputs()[0].name, ort.OrtValue.ortvalue_from_numpy(x))
    binding.bind_ortvalue_output(kernel.get_outputs()[0].name, ort.OrtValue.ortvalue_from_numpy(y))
    call = partial(kernel.run_with_iobinding, binding)

    def output() -> np.ndarray:
        y.fill(0)
        call()
        result = y
        for _, reorder in chain[position + 1 :]:
            result = _run(_open(reorder), result)
        return result

    yield Variant("MLAS, blocked" if len(chain) > 1 else "MLAS", call, output, x.max)
