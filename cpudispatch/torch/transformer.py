"""Decomposes the fused operators of `nn.MultiheadAttention` and `nn.TransformerEncoder`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn import functional

aten = torch.ops.aten
_PADDING_MASK = 1  # the `mask_type` of one that is (batch, keys)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    in_weight: Any,
    in_bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if query.is_nested or not query.numel():
        return NotImplemented
    q, k, v = (
        functional.linear(x, *(each.narrow(0, at * width, width) for each in (in_weight, in_bias)))
        .unflatten(2, (heads, width // heads))
        .transpose(1, 2)
        for at, x in enumerate((query, key, value))
    )
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:  # the fused operator hides a score wherever the mask is not zero
        hidden = mask[:, None, None] if mask.ndim == 2 and mask_type == _PADDING_MASK else mask
        scores = scores.masked_fill(hidden.to(torch.bool), -math.inf)
    shares = scores.softmax(-1)
    y = functional.linear((shares @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, None if not need_weights else shares.mean(1) if average_attn_weights else shares


def _encoder_layer(x: Any, width: int, heads: int, *arguments: Any) -> Any:
    if x.is_nested or not x.numel():
        return NotImplemented
    projections, (uses_gelu, is_norm_first, epsilon) = arguments[:4], arguments[4:7]
    first_norm, second_norm, up, down = (arguments[at : at + 2] for at in range(7, 15, 2))
    mask, mask_type = (*arguments[15:], None, None)[:2]
    activation = functional.gelu if uses_gelu else functional.relu

    def attend(x: Any) -> Any:
        settings: Any = {"mask": mask, "need_weights": False, "mask_type": mask_type}
        return _attention(x, x, x, width, heads, *projections, **settings)[0]

    def feed_forward(x: Any) -> Any:
        return functional.linear(activation(functional.linear(x, *up)), *down)

    for block, norm in ((attend, first_norm), (feed_forward, second_norm)):
        if is_norm_first:
            x = x + block(functional.layer_norm(x, (width,), *norm, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), *norm, epsilon)
    return x


DECOMPOSITIONS = {
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
