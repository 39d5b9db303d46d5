"""Random numbers that the reference cannot draw."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper

from ..operators.registry import Call
from .registry import Function, prepares


@prepares("Multinomial")
def multinomial(call: Call) -> Function:
    """A seed fixes the sequence of a model's calls. The numbers are not those of any other runtime."""
    seed = call.attribute("seed")
    random = np.random.default_rng(None if seed is None else int(np.float32(seed).view(np.uint32)))
    dtype = helper.tensor_dtype_to_np_dtype(call.attribute("dtype", TensorProto.INT32))

    def draw(logits: np.ndarray) -> np.ndarray:
        if logits.ndim != 2:
            raise ValueError(f"the input must have shape (batch, classes), got {logits.shape}")
        totals = np.exp(logits - logits.max(1, keepdims=True), dtype=np.float64).cumsum(1)
        points = random.random((len(logits), call.attribute("sample_size", 1))) * totals[:, -1:]
        classes = [np.searchsorted(*pair, side="right") for pair in zip(totals, points, strict=True)]
        return np.array(classes, dtype).reshape(points.shape)

    return draw
