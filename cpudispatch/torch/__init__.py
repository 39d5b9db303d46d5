"""`torch.compile(model, backend="cpudispatch")`, for inference and for training."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from ..errors import ArgumentError, ArgumentTypeError
from ..graph.options import Options
from . import interpolation, training
from .decompositions import DECOMPOSITIONS
from .partition import Partition
from .reports import Report, new_report, report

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
    Options.checked(**{name: value for name, value in keywords.items() if name != "freeze"})
    tensors = [*example_inputs, *module.parameters()]
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors):
        interpolation.keep_gradient_whole(module)

    def compile_graph(graph: Any, inputs: Sequence[Any], *, is_inference: bool = False) -> Callable[..., Any]:
        weights: set[int] = set()  # in training they change at every step
        facts = torch._guards.TracingContext.get().fw_metadata
        facts.bw_donated_idxs = []  # we never write over a saved tensor, so `retain_graph` is allowed
        if is_inference:
            written = {at for at, info in enumerate(facts.input_info) if info.mutates_data}
            weights = set(facts.static_input_indices) - written
        forward = Partition(graph, weights, keywords, new_report()).module.forward

        def run(*arguments: Any) -> Any:
            # Autograd must not take a result for a view of a temporary, or it forbids changing it in place.
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return forward(*arguments)

        return make_boxed_func(run)

    return aot_autograd(
        fw_compiler=compile_graph,
        inference_compiler=partial(compile_graph, is_inference=True),
        partition_fn=training.split_joint,
        decompositions=DECOMPOSITIONS | training.DECOMPOSITIONS,
    )(module, example_inputs)
