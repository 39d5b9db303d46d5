"""The two functions that the first release's pickles of implementations and primitives name."""

from typing import Any

from ..base.pickles import remake


def select(node: Any, priority: list[str]) -> Any:
    return remake(None, "select_impl", {"node": node, "priority": priority})


def prepare(impl: Any, weights: Any, bias: Any, quantization: dict[str, Any]) -> Any:
    return impl.prepare(weights, bias, **quantization)
