"""`torch.compile(model, backend="cpudispatch")`, for inference."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from ..errors import ArgumentError
from ..graph.options import Options
from .decompositions import DECOMPOSITIONS
from .partition import Partition

__all__ = ["Report", "backend", "report"]

_OPTIONS = ("priority", "max_isa", "strict", "precision", "weight_bits")


@dataclass
class Report:
    """What became of the graphs that were compiled. Operators are counted by their names in ATen."""

    graphs: int = 0
    parts: int = 0  # the runs of our operators, between which PyTorch runs the others
    ours: Counter[str] = field(default_factory=Counter)
    in_pytorch: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        others = ", ".join(f"{count} {name}" for name, count in self.in_pytorch.most_common()) or "nothing"
        counts = f"graphs: {self.graphs}, parts: {self.parts}, our operators: {self.ours.total()}"
        return f"{counts}\nin PyTorch: {others}"


_reports: list[Report] = []


def report(*, clear: bool = False) -> Report:
    """Of all that was compiled in this process, or since the last call with `clear`."""
    total = Report()
    for part in _reports:
        total = Report(*(a + b for a, b in zip(vars(total).values(), vars(part).values(), strict=True)))
    if clear:
        _reports.clear()
    return total


def backend(
    module: Any, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """The back end. `torch.compile`'s `options` are the keywords of `cpudispatch.load`; `mode` is ignored."""
    keywords: dict[str, Any] = dict.fromkeys(_OPTIONS) | {"strict": False} | dict(options or {})
    if unknown := keywords.keys() - set(_OPTIONS):
        raise ArgumentError(f"there is no option {min(unknown)!r}; the back end takes {', '.join(_OPTIONS)}")
    Options.checked(**keywords)
    tensors = [*example_inputs, *module.parameters()]
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors):
        _say_that_gradients_are_eager()
        return module.forward

    def compile_for_inference(graph: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        weights = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        partition = Partition(graph, weights, keywords)
        _reports.append(Report(1, partition.parts, partition.ours, partition.in_pytorch))
        return make_boxed_func(partition.module.forward)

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
