"""Gives `interpolate` its own gradient back. PyTorch would trace scatters, which are many times slower."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.nn.functional import interpolate

_MODES = ("nearest", "linear", "bilinear", "bicubic", "trilinear")


@torch.library.custom_op("cpudispatch::interpolate_backward", mutates_args=())
def interpolate_backward(
    dy: torch.Tensor, shape: Sequence[int], mode: str, aligns: bool, scales: Sequence[float] | None
) -> torch.Tensor:
    """PyTorch's operators, of which most cannot be traced with symbolic sizes."""
    operator = getattr(torch.ops.aten, f"upsample_{mode}{dy.ndim - 2}d_backward")
    dx = operator(dy, dy.shape[2:], shape, *[aligns] * (mode != "nearest"), *scales or ())
    return dx.contiguous(memory_format=suggest_memory_format(dy))


@interpolate_backward.register_fake
def _(dy: Any, shape: Sequence[int], *_: Any) -> Any:
    return torch.empty(shape, dtype=dy.dtype, device=dy.device, memory_format=suggest_memory_format(dy))


class _Interpolate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, arguments: tuple[Any, ...], backward: tuple[Any, ...]) -> Any:
        context.arguments = backward
        return interpolate(x, *arguments)

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:  # type: ignore[override]
        return interpolate_backward(dy, *context.arguments), None, None


def _interpolate(*arguments: Any, **keywords: Any) -> Any:
    (bound := inspect.signature(interpolate).bind(*arguments, **keywords)).apply_defaults()
    x, _, scales, mode, aligns, recomputes, antialias = bound.args
    is_transformed = torch._C._are_functorch_transforms_active()  # as by `torch.func.grad`
    if antialias or mode not in _MODES or not x.requires_grad or is_transformed:
        return interpolate(*bound.args)
    if scales is not None:
        each = scales if isinstance(scales, list | tuple) else [scales] * (x.ndim - 2)
        scales = None if recomputes else list(map(float, each))
    return _Interpolate.apply(x, bound.args[1:], (list(x.shape), mode, bool(aligns), scales))


def keep_gradient_whole(module: Any) -> None:
    """In Dynamo's graph, before the gradients are derived."""
    for each in module.modules():
        if isinstance(each, torch.fx.GraphModule):
            for node in each.graph.find_nodes(op="call_function", target=interpolate):
                with each.graph.inserting_after(node):
                    whole = each.graph.call_function(_interpolate, node.args, node.kwargs)
                node.replace_all_uses_with(whole, propagate_meta=True)
                each.graph.erase_node(node)
            each.recompile()
