"""OpenVINO, in float32. Its own counters say what share of a call the kernel took, without the reorders."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import openvino as ov

from benchmarks.contenders import Settings, Variant
from benchmarks.contenders.onnx_graph import one_node_model
from benchmarks.problems import Node, Operands

VERSION = ov.__version__.split("-")[0]

CORE = ov.Core()
NOT_THE_KERNEL = {"Reorder", "Parameter", "Result", "Input", "Output", "Constant"}


def compiled(node: Node, operands: Operands, settings: Settings) -> Iterator[Variant]:
    options = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": settings.threads,
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        "PERF_COUNT": True,
    }
    model = CORE.read_model(one_node_model(node, operands))
    request = CORE.compile_model(model, "CPU", options).create_infer_request()
    request.set_input_tensor(ov.Tensor(operands.x, shared_memory=True))

    def call() -> None:
        request.infer(share_outputs=True)

    def output() -> np.ndarray:
        call()
        return request.get_output_tensor().data

    def kernel_seconds(calls: int) -> float:
        # A counter holds the mean of every call so far.
        counters = [counter for counter in request.profiling_info if counter.node_type not in NOT_THE_KERNEL]
        return calls * sum(counter.real_time.total_seconds() for counter in counters)

    kernel = next(counter for counter in request.profiling_info if "Convolution" in counter.node_type)
    yield Variant(kernel.exec_type, call, output, operands.x.max, kernel_seconds)
