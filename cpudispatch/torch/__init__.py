"""`torch.compile(model, backend="cpudispatch")`, for inference."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from ..errors import ArgumentError, ArgumentTypeError
from ..graph.options import Options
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
        _say_that_gradients_are_eager()
        return module.forward

    def compile_for_inference(graph: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        facts = torch._guards.TracingContext.get().fw_metadata
        written = {at for at, info in enumerate(facts.input_info) if info.mutates_data}
        forward = Partition(
            graph, set(facts.static_input_indices) - written, keywords, new_report()
        ).module.forward

        def run(*arguments: Any) -> Any:
            # Autograd must not take a result for a view of a temporary, or it forbids changing it in place.
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return forward(*arguments)

        return make_boxed_func(run)

    return aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph.forward),  # a graph that turns gradients on itself
        inference_compiler=compile_for_inference,
        decompositions=DECOMPOSITIONS,
    )(module, example_inputs)


@cache
def _say_that_gradients_are_eager() -> None:
    warnings.warn(
        "cpudispatch computes no gradients, so this runs in eager PyTorch; for inference use torch.no_grad()",
        stacklevel=1,
    )
