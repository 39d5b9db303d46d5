"""What the back end returns for one graph of ATen operators, in a form that PyTorch's own cache can keep.

The cache holds the traced graph, so a later process skips AOTAutograd, and only cuts the graph into parts.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._functorch import config
from torch._inductor.output_code import OutputCode
from torch.fx._graph_pickler import GraphPickler, Options

from ..planning.digests import file_digest, name_of
from .partition import Partition
from .reports import new_report


class CompiledGraph(OutputCode):
    """`weights` are the positions of the inputs that seldom change, and `keywords` the back end's options."""

    def __init__(self, module: Any, weights: Collection[int], keywords: dict[str, Any]) -> None:
        super().__init__()
        self._boxed_call = True  # PyTorch's wrappers look for it in the instance
        self._weights, self._keywords, self._pickled = weights, keywords, b""
        self._adopt(module)

    def _adopt(self, module: Any) -> None:
        self._module = module
        self._forward = Partition(module, self._weights, self._keywords, new_report()).module.forward

    def __call__(self, inputs: list[Any]) -> Any:
        # Autograd must not take a result for a view of a temporary, or it forbids changing it in place.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return self._forward(*inputs)

    def prepare_for_serialization(self) -> None:
        """PyTorch calls this on a copy."""
        self._pickled = GraphPickler.dumps(self._module, Options(None, node_metadata_key_filter="val".__eq__))
        self._module = self._forward = None

    def post_compile(self, example_inputs: Any, *_: Any) -> None:
        """PyTorch calls this on what it finds in its cache."""
        self._adopt(GraphPickler.loads(self._pickled, torch._guards.detect_fake_mode(example_inputs)))
        self._pickled = b""

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        """We have no such kernels."""


def has_symbolic_floats(module: Any) -> bool:
    """Tracing may fix such a float's value. The cache forgets that, and would serve the graph for others."""
    graphs = (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))
    values = (node.meta.get("example_value") for graph in graphs for node in graph.nodes)
    return any(isinstance(value, torch.SymFloat) for value in values)


@contextmanager
def in_pytorchs_cache(options: Any) -> Iterator[None]:
    """Its key knows nothing of back ends, so a tag sets our graphs apart, by our source and options."""
    tag = f"{torch.compiler.config.cache_key_tag} cpudispatch {name_of(_source_digests(), options)}"
    with (
        config.patch(force_autograd_cache=True, bundled_autograd_cache=True),
        torch.compiler.config.patch(cache_key_tag=tag),
    ):
        yield


@cache
def _source_digests() -> list[bytes]:
    return list(map(file_digest, sorted(Path(__file__).parent.glob("*.py"))))
