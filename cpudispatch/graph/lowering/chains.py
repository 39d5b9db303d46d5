"""Runs of light layers with large tensors between them. The ranking says whether one runs as a chain."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...base.symbols import example
from ...dispatch.impl import Impl
from ...dispatch.ranking import target_for
from ...kernels.conv.chain.family import LAYER_FAMILIES, ByLines, leaves_l2
from ...kernels.family import Target
from ...machine.cpu import usable_isas
from ...problem import ChainNode, Node
from ...problem.chain import MAX_LINKS, link_of
from ..graph import Graph
from ..launches import Dispatch
from ..ops import Conv, Op
from ..options import Options
from ..problems import conv_problem
from ..tensors import Tensor, derived
from ..views import View, channels_last
from ..zeros import expected_zeros
from .context import Lowering, lowers

_ORDER = channels_last(4)
_FAMILY_NAMES = {family.name for family in LAYER_FAMILIES}
_MAX_FIRST_INPUTS = 4  # channels of an image, as a network's first layer gets it
_WEIGHTS_L2_SHARE = 0.25  # all weights are read again for each line


@dataclass(frozen=True, eq=False, kw_only=True)
class Chain(Op):
    x: Tensor
    weights: Tensor
    bias: Tensor
    residual: Tensor | None
    impl: Impl

    @property
    def inputs(self) -> Sequence[Tensor]:
        return list(filter(None, (self.x, self.weights, self.bias, self.residual)))


def chained(graph: Graph, forms: Mapping[Op, int], options: Options) -> tuple[Mapping[Op, int], list[Node]]:
    """The operations with the chains that won in place of their layers, and the chains that lost."""
    replaced: dict[Op, Op | None] = {}
    losers = []
    for run in _runs(graph, target_for(usable_isas(options.max_isa)[0])):
        layers: list[Any] = [
            conv_problem(op, channels_last=True, strict=options.strict, zeros=expected_zeros(graph, op.x))
            for op in run
        ]
        alone = map(options.select, layers)
        if any(impl.source == "priority" or impl.family.name not in _FAMILY_NAMES for impl in alone):
            continue  # a chain would run that layer on another implementation
        own = {"dtype": layers[0].dtype, "residual": layers[-1].residual, "strict": options.strict}
        own["zeros"] = layers[0].zeros
        impl = options.select(ChainNode(layers[0].input_shape, list(map(link_of, layers)), **own))
        if isinstance(impl.family, ByLines):
            replaced |= dict.fromkeys(run[:-1]) | {run[-1]: _chain(run, impl)}
        else:
            losers.append(impl.node)
    if replaced:  # a chain gets a form of its own
        pairs = (
            (replaced.get(op, op), -number if op in replaced else form)
            for number, (op, form) in enumerate(forms.items())
        )
        forms = {op: form for op, form in pairs if op}
    return forms, losers


def _runs(graph: Graph, target: Target) -> Iterator[list[Conv]]:
    taken: set[Op] = set()
    for first in graph.ops(Conv):
        if first in taken or first.residual or not _is_light(first, _MAX_FIRST_INPUTS):
            continue
        run = [first]
        while len(run) < MAX_LINKS and not run[-1].residual and leaves_l2(example(run[-1].y.nbytes), target):
            op = graph.only_user(run[-1].y)
            if not (
                isinstance(op, Conv) and _is_light(op, 0) and op.x is run[-1].y and op.residual is not op.x
            ):
                break
            if sum(layer.weights.nbytes for layer in (*run, op)) > target.l2_bytes * _WEIGHTS_L2_SHARE:
                break
            run.append(op)
        if len(run) > 1:
            taken.update(run)
            yield run


def _is_light(op: Conv, most_inputs: int) -> bool:
    """Whether it is 1×1 or depthwise, or has no more than so many input channels."""
    is_plain = op.x.ndim == 4 and op.output_padding is None and op.has_constant_weights
    is_plain &= op.padding_mode == "zeros"
    if not (is_plain and op.x.dtype == op.weights.dtype == op.y.dtype and op.x.dtype.kind == "f"):
        return False
    outputs, inputs, *kernel = map(int, op.weights.shape)
    return max(kernel) == 1 or (inputs, outputs) == (1, op.groups) or inputs * op.groups <= most_inputs


def _joined(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([part.ravel() for part in parts])


def _chain(run: list[Conv], impl: Impl) -> Chain:
    dtype, last = run[0].x.dtype, run[-1]
    biases = [op.bias or derived(np.zeros, op.weights.shape[:1], dtype, op.weights.shape[0]) for op in run]
    weights, bias = (
        derived(_joined, (sum(part.size for part in parts),), dtype, *parts)
        for parts in ([op.weights for op in run], biases)
    )
    origins = tuple(origin for op in run for origin in op.origins)
    return Chain(
        origins=origins, y=last.y, x=run[0].x, weights=weights, bias=bias, residual=last.residual, impl=impl
    )


@lowers(Chain)
def _lower(lowering: Lowering, op: Chain) -> View:
    y = View.allocate(op.y.shape, op.y.dtype, _ORDER)
    inputs = {
        name: lowering.dense(lowering.view(x), _ORDER)
        for name in ("x", "residual")
        if (x := getattr(op, name))
    }
    views = {name: view.transposed(_ORDER) for name, view in (inputs | {"y": y}).items()}
    lowering.launch(Dispatch(op.impl, views, op.weights, op.bias))
    return y
