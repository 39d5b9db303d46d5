"""What stands for the inputs of a signature while a graph is built."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.symbols import Size
from .builder import GraphBuilder
from .shape_arithmetic import objects
from .tensors import Tensor, constant


@dataclass(frozen=True, eq=False)
class Opaque:
    """An input that is no array of numbers. A graph can only hand it on."""


def inputs_for(g: GraphBuilder, signature: Sequence[Any], symbols: Sequence[Size]) -> list[Tensor | Opaque]:
    """What stands for the inputs while a graph is built."""

    def decoded(codes: Sequence[int]) -> tuple[Any, ...]:
        return tuple(symbols[~code] if code < 0 else code for code in codes)

    inputs: list[Tensor | Opaque] = []
    for entry in signature:
        if entry is None:
            inputs.append(Opaque())
            continue
        dtype, shape, contents = entry
        if contents is None:
            inputs.append(Tensor(decoded(shape), dtype))
        elif isinstance(contents, bytes):
            inputs.append(constant(np.frombuffer(contents, dtype).reshape(shape)))
        else:
            numbers = [a + b for a, b in zip(decoded(contents[0]), contents[1], strict=True)]
            inputs.append(g.sizes(objects(numbers, shape), dtype))
    return inputs
