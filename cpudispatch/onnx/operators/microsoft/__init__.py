"""ONNX Runtime's own operators, in the domain com.microsoft, spelt in those of our graph."""

from . import attention, experts, fused, group_query, quantized  # noqa: F401
