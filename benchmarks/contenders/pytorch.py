"""PyTorch: the operators with packed weights that its compiler uses, and the plain functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch.nn import functional as nn

from benchmarks.contenders import Settings, Variant
from benchmarks.problems import Node, Operands
from cpudispatch.problem import ConvNode, GemmNode

VERSION = torch.__version__

torch.set_grad_enabled(False)

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _variant(name: str, x: torch.Tensor, call: Callable[[], torch.Tensor], node: Node) -> Variant:
    def output() -> np.ndarray:
        y = call().to_dense().numpy()
        is_1d = isinstance(node, ConvNode) and len(node.stride) == 1
        return y.squeeze(2) if is_1d else y

    return Variant(name, call, output, x.clone)


def _conv_arguments(
    node: ConvNode, operands: Operands
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, list[int], list[int], list[int]]:
    """(x, w, bias, stride, padding, dilation). A signal becomes one row, which can be channels last."""
    x, w = torch.from_numpy(operands.x), torch.from_numpy(operands.w)
    bias = None if operands.bias is None else torch.from_numpy(operands.bias)
    padding = [before for before, _ in node.padding]
    if x.ndim == 3:
        return x.unsqueeze(2), w.unsqueeze(2), bias, [1, *node.stride], [0, *padding], [1, *node.dilation]
    return x, w, bias, list(node.stride), padding, list(node.dilation)


def _packed_conv(node: ConvNode, operands: Operands) -> Iterator[Variant]:
    x, w, bias, stride, padding, dilation = _conv_arguments(node, operands)
    geometry = (padding, stride, dilation, node.groups)
    last = x.contiguous(memory_format=CHANNELS_LAST[x.ndim])

    weights = torch.ops.mkldnn._reorder_convolution_weight(w, *geometry, list(x.shape))
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    call = partial(convolve, last, weights, bias, *geometry, "none", [], "")
    yield _variant("channels last, packed", last, call, node)

    # oneDNN's blocked layout comes only out of another layer, so the input passes through an identity.
    # Few channels stay planar, which is what its kernel for first layers reads.
    blocked = x.to_mkldnn()
    if x.shape[1] > 4:
        identity = torch.eye(x.shape[1]).reshape(x.shape[1], x.shape[1], *[1] * len(stride))
        ones = [1] * len(stride)
        blocked = torch.mkldnn_convolution(
            blocked, identity.to_mkldnn(), None, [0] * len(ones), ones, ones, 1
        )
    nn_ops = torch._C._nn
    reorder = nn_ops.mkldnn_reorder_conv2d_weight if x.ndim == 4 else nn_ops.mkldnn_reorder_conv3d_weight  # type: ignore[attr-defined]
    weights = reorder(w.to_mkldnn(), *geometry)
    call = partial(torch.mkldnn_convolution, blocked, weights, bias, *geometry)
    yield _variant("blocked, packed", blocked, call, node)


def _packed_gemm(node: GemmNode, operands: Operands) -> Iterator[Variant]:
    a, b = torch.from_numpy(operands.x), torch.from_numpy(operands.w)
    rows = b.T.contiguous()
    out = torch.empty(node.m, node.n)
    yield _variant("mm", a, partial(torch.mm, a, b, out=out), node)
    yield _variant("mm, transposed", a, partial(torch.mm, a, rows.T, out=out), node)

    weights = torch.ops.mkldnn._reorder_linear_weight(rows, node.m)
    call = partial(torch.ops.mkldnn._linear_pointwise.default, a, weights, None, "none", [], "")
    yield _variant("oneDNN, packed", a, call, node)

    if torch.backends.mkl.is_available():
        weights = torch.ops.mkl._mkl_reorder_linear_weight(rows, node.m)
        call = partial(torch.ops.mkl._mkl_linear.default, a, weights, rows, None, node.m)
        yield _variant("MKL, packed", a, call, node)


def packed(node: Node, operands: Operands, settings: Settings) -> Iterator[Variant]:
    torch.set_num_threads(settings.threads)
    return _packed_gemm(node, operands) if isinstance(node, GemmNode) else _packed_conv(node, operands)


def functional(node: ConvNode, operands: Operands, settings: Settings) -> Iterator[Variant]:
    """`conv2d` on an input in the node's layout, with weights in the order that suits that layout."""
    torch.set_num_threads(settings.threads)
    x, w, *arguments = _conv_arguments(node, operands)
    if node.channels_last:
        x, w = (tensor.contiguous(memory_format=torch.channels_last) for tensor in (x, w))
    yield _variant("conv2d", x, partial(nn.conv2d, x, w, *arguments, node.groups), node)
