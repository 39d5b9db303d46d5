"""Makes a forward and a backward graph that suit our parts: few of them, with channels last throughout.

PyTorch derives the gradients and calls the two graphs, so hooks, accumulation and optimisers are its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch._functorch.partitioners import default_partition

from .arrays import memory_order
from .layouts import keep_channels_last
from .operators import Declined
from .partition import given_sizes
from .saving import save_less
from .translation import size_of

aten = torch.ops.aten
_TYPES = (torch.float32, torch.float64)
# Our gradient of attention holds all scores, so it takes at most so many keys for each channel of a head.
_MOST_KEYS = 4


def _dropout(x: Any, p: float, is_training: bool | None) -> Any:
    """The same random numbers, from a mask that does not wait for `x`, and so cuts no part in two."""
    if is_training is False or not (x.dtype in _TYPES and x.is_cpu and 0 < p < 1):
        return NotImplemented
    order = memory_order(torch.empty_like(x))  # in which they are drawn
    drawn = aten.bernoulli.p(
        torch.empty([x.shape[at] for at in order], dtype=torch.bool, device="cpu"), 1 - p
    )
    mask = drawn.permute([order.index(axis) for axis in range(x.ndim)])
    return x * mask * (1 / (1 - p)), mask


def _attention_backward(
    dy: Any, q: Any, k: Any, v: Any, y: Any, _: Any, dropout: float, is_causal: bool, **options: Any
) -> Any:
    """It works the probabilities out again, so the forward pass need not give their sums."""
    if dropout or q.dtype not in _TYPES or q.shape[:2] != k.shape[:2] or k.shape[2] > _MOST_KEYS * k.shape[3]:
        return NotImplemented
    scale = q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]
    scores = q @ k.mT * scale
    if (mask := options.get("attn_mask")) is not None:
        scores = scores + mask
    if is_causal:
        queries, keys = (torch.arange(x.shape[2], device="cpu") for x in (q, k))
        scores = scores.masked_fill(keys > queries[:, None], -math.inf)
    shares = aten._safe_softmax(scores, -1)
    dscores = shares * (dy @ v.mT - (dy * y).sum(-1, keepdim=True)) * scale
    return dscores @ k, dscores.mT @ q, shares.mT @ dy


DECOMPOSITIONS = {
    aten.native_dropout.default: _dropout,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
}


def split_joint(joint: Any, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> tuple[Any, Any]:
    """The forward graph and the backward one."""
    for node in list(joint.graph.nodes):
        if node.target in (aten.alias.default, aten.detach.default):
            node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")
        elif node.target is aten.native_batch_norm_backward.default and not node.args[7]:
            node.args = (*node.args[:5], None, None, *node.args[7:])  # a frozen one's statistics are empty
    save_less(joint.graph)
    joint.graph.eliminate_dead_code()
    graphs = default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    for module in graphs:
        _work_sizes_out(module.graph)
        _make_views_last(module.graph)
    keep_channels_last(graphs[0].graph, graphs[1].graph, num_fwd_outputs)
    for module in graphs:
        module.graph.eliminate_dead_code()
        module.recompile()
    return graphs


def _work_sizes_out(graph: Any) -> None:
    """From the graph's inputs, since asking a tensor for its size would end the part that makes it."""
    given = given_sizes(list(graph.nodes))
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        size = node.meta.get("val")
        if isinstance(size, torch.SymInt) and (symbols := list(size.node.expr.free_symbols)):
            with suppress(KeyError, Declined):
                work_out, inputs = _formula(size.node.expr, symbols), tuple(given[each] for each in symbols)
                work_out(*(each.meta["val"].node.hint for each in inputs))
                node.target, node.args = work_out, inputs


def _formula(expression: Any, symbols: list[Any]) -> Callable[..., int]:
    def size(*values: int) -> int:
        return size_of(expression, dict(zip(symbols, values, strict=True)))

    return size


def _make_views_last(graph: Any) -> None:
    """PyTorch makes the views that a graph returns. At its very end they cut no part in two."""
    for node in graph.nodes:  # in another layout, a view may have to be a copy
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    output, copies = graph.output_node(), dict[Any, Any]()

    def at_the_end(node: Any) -> Any:
        if getattr(node.target, "is_view", False) and node not in copies:
            base = at_the_end(node.args[0])
            with graph.inserting_before(output):
                copies[node] = graph.node_copy(node)
            copies[node].update_arg(0, base)
        return copies.get(node, node)

    output.args = torch.fx.node.map_arg(output.args, at_the_end)
    graph.eliminate_dead_code()
