"""`torch.compile(model, backend="cpudispatch")`, for inference and for training."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd

from ..errors import ArgumentError, ArgumentTypeError
from ..graph.options import Options
from . import interpolation, training
from .compiled import CompiledGraph, has_symbolic_floats, in_pytorchs_cache
from .decompositions import DECOMPOSITIONS
from .in_place import write_in_place
from .reports import Report, report

__all__ = ["Report", "backend", "report"]

_OPTIONS = ("priority", "max_isa", "strict", "precision", "weight_bits", "freeze")


def backend(
    module: Any, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """The back end. `torch.compile`'s `options` are the keywords of `cpudispatch.load`; `mode` is ignored.

    One more option, `freeze`, is the caller's promise that the weights stay as they are. It defaults to
    `torch._inductor.config.freezing`. Without it, each call checks them.
    """
    keywords: dict[str, Any] = dict.fromkeys(_OPTIONS) | {"strict": False} | dict(options or {})
    if unknown := keywords.keys() - set(_OPTIONS):
        raise ArgumentError(f"there is no option {min(unknown)!r}; the back end takes {', '.join(_OPTIONS)}")
    if keywords["freeze"] not in (None, False, True):
        raise ArgumentTypeError(f"freeze must be True or False, got {keywords['freeze']!r}")
    checked = Options.checked(**{name: value for name, value in keywords.items() if name != "freeze"})
    tensors = [*example_inputs, *module.parameters()]
    is_training = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors)
    if is_training:
        interpolation.keep_gradient_whole(module)

    def compile_graph(graph: Any, inputs: Sequence[Any], *, is_inference: bool = False) -> CompiledGraph:
        weights: set[int] = set()  # in training they change at every step
        facts = torch._guards.TracingContext.get().fw_metadata
        facts.bw_donated_idxs = []  # we never write over a saved tensor, so `retain_graph` is allowed
        if is_inference:
            written = {at for at, info in enumerate(facts.input_info) if info.mutates_data}
            weights = set(facts.static_input_indices) - written
            write_in_place(graph.graph)
        return CompiledGraph(graph, weights, keywords)

    with (
        nullcontext()
        if is_training or has_symbolic_floats(module)
        else in_pytorchs_cache((checked, keywords["precision"], keywords["freeze"]))
    ):
        return aot_autograd(
            fw_compiler=compile_graph,
            inference_compiler=partial(compile_graph, is_inference=True),
            partition_fn=training.split_joint,
            decompositions=DECOMPOSITIONS | training.DECOMPOSITIONS,
            keep_inference_input_mutations=not is_training,
        )(module, example_inputs)
