"""Pick and run the fastest convolution or matrix product for this CPU.

>>> import numpy as np
>>> import cpudispatch as cd
>>> cd.conv(np.ones((1, 1, 4), "float32"), np.ones((1, 1, 3), "float32"), padding=1)
array([[[2., 3., 3., 2.]]], dtype=float32)
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from . import integrations as _integrations
from .base.locking import LOCK as _LOCK
from .base.precision import get_precision, set_precision
from .base.version import __version__ as __version__
from .errors import Error, UnsupportedError
from .impl_type import ImplDescType, format_impl_name, parse_impl_name
from .machine.threads import get_num_threads, set_num_threads
from .problem import (
    AttentionNode,
    ChainNode,
    ConvBackwardDataNode,
    ConvBackwardWeightsNode,
    ConvNode,
    ConvTransposeNode,
    FilterNode,
    FullyConnectedNode,
    GemmNode,
)

if TYPE_CHECKING:
    from . import logs as logs
    from . import ndimage as ndimage
    from . import onnx as onnx
    from . import signal as signal
    from . import simd as simd
    from . import testing as testing
    from .dispatch.explanation import explain
    from .dispatch.impl import Impl
    from .dispatch.primitive import Primitive
    from .dispatch.selection import rank_impls, select_impl
    from .dispatch.tuner import tune
    from .functional.attention import attention
    from .functional.backward import conv_backward
    from .functional.config import show_config
    from .functional.contractions import einsum, tensordot
    from .functional.convolution import conv, conv_transpose
    from .functional.products import linear, matmul, quantized_matmul
    from .integrations.scipy_patch import patch_scipy
    from .kernels.plain.kernel import Kernel, kernel
    from .kernels.quantizer.weights import quantize_weights
    from .machine.cpu import detect_cpu
    from .onnx import load, patch_onnxruntime
    from .problem.quantized_weights import QuantizedWeights
    from .runtime.pool import get_flush_subnormals, set_flush_subnormals

# These load LLVM or an extra, so they are imported when first used.
_LAZY = {
    "show_config": "functional.config",
    "detect_cpu": "machine.cpu",
    "explain": "dispatch.explanation",
    "Impl": "dispatch.impl",
    "Primitive": "dispatch.primitive",
    "rank_impls": "dispatch.selection",
    "select_impl": "dispatch.selection",
    "attention": "functional.attention",
    "conv": "functional.convolution",
    "conv_backward": "functional.backward",
    "conv_transpose": "functional.convolution",
    "einsum": "functional.contractions",
    "tensordot": "functional.contractions",
    "linear": "functional.products",
    "matmul": "functional.products",
    "quantized_matmul": "functional.products",
    "quantize_weights": "kernels.quantizer.weights",
    "QuantizedWeights": "problem.quantized_weights",
    "kernel": "kernels.plain.kernel",
    "Kernel": "kernels.plain.kernel",
    "load": "onnx",
    "patch_onnxruntime": "onnx",
    "patch_scipy": "integrations.scipy_patch",
    "get_flush_subnormals": "runtime.pool",
    "set_flush_subnormals": "runtime.pool",
    "tune": "dispatch.tuner",
}
_SUBPACKAGES = ("logs", "ndimage", "onnx", "signal", "simd", "testing", "torch")

__all__ = [
    "AttentionNode", "ChainNode", "ConvBackwardDataNode", "ConvBackwardWeightsNode", "ConvNode",
    "ConvTransposeNode", "Error", "FilterNode", "FullyConnectedNode", "GemmNode", "Impl", "ImplDescType",
    "Kernel", "Primitive", "QuantizedWeights", "UnsupportedError", "attention", "conv", "conv_backward",
    "conv_transpose", "detect_cpu", "einsum", "explain", "format_impl_name", "get_flush_subnormals",
    "get_num_threads", "get_precision", "kernel", "linear", "load", "matmul", "parse_impl_name",
    "patch_onnxruntime", "patch_scipy", "quantize_weights", "quantized_matmul", "rank_impls", "select_impl",
    "set_flush_subnormals", "set_num_threads", "set_precision", "show_config", "tensordot", "tune",
]  # fmt: skip


_integrations.connect_threadpoolctl()


def _without_the_extra(*arguments: Any, **options: Any) -> Any:
    """This needs `pip install 'cpudispatch[onnx]'`."""
    return __getattr__("onnx").load(None)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        with _LOCK:
            return importlib.import_module(f".{name}", __name__)
    if _LAZY.get(name) == "onnx" and importlib.util.find_spec("onnx") is None:
        return _without_the_extra  # only a call may fail, not `help` or `import *`
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _LOCK:  # a child that is forked in the middle of an import could never finish it
        value = getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)
    _integrations.connect_numba()
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
