"""Adds the nodes of PyTorch's graph to one of ours. Its symbolic sizes become ours."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import fx

from ..base.dtypes import is_half
from ..base.symbols import Scope, larger, smaller
from ..graph.builder import GraphBuilder
from ..graph.ops import Origin
from ..graph.tensors import Tensor
from .arrays import TYPES
from .gradients import TRAINING
from .halves import computed_type, converted, rounded, widened
from .operators import MOVES, OPERATORS, Call, Declined

# What leaves a node or a call to PyTorch. The builder raises ValueError for shapes that it does not take.
REFUSALS = (Declined, ValueError, ArithmeticError)
# The overloads whose arguments our operators know. Others take names of axes, a type to view as, or `out`.
_OVERLOADS = """
    default Tensor Scalar Tensor_mode Tensor_Scalar self int dim dims dim_IntList start start_step no_stats
""".split()
_CONVERSIONS = ("_to_copy", "convert_element_type", "copy")
# Their results jump, so they must see half-precision values as PyTorch would have rounded them.
_JUMPING = "eq ne lt le gt ge floor ceil topk threshold".split()
# PyTorch traces these with operands of several types, but raises when it runs them.
_ONE_TYPE = """
    mm bmm addmm convolution _scaled_dot_product_flash_attention_for_cpu index_copy index_copy_ _prelu_kernel
""".split()
# By the names of SymPy's classes.
_ON_SIZES: dict[str, Any] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": lambda base, exponent: math.prod([base] * exponent) if exponent > 0 else _decline(),
    "Max": lambda *sizes: reduce(larger, sizes),
    "Min": lambda *sizes: reduce(smaller, sizes),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}


def _decline() -> Any:
    raise Declined


def is_tensor(node: Any) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def tensor_arguments(node: Any) -> list[Any]:
    """The nodes that it reads, but for those that are sizes."""
    return [x for x in node.all_input_nodes if not isinstance(x.meta.get("val"), torch.SymInt)]


def _symbolic_sizes(node: Any) -> list[Any]:
    values = torch.utils._pytree.tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    sizes = [size for value in values for size in getattr(value, "shape", [value])]
    return [size.node for size in sizes if isinstance(size, torch.SymInt)]


def symbols_of(node: Any) -> set[Any]:
    return {symbol for size in _symbolic_sizes(node) for symbol in size.expr.free_symbols}


def size_of(formula: Any, symbols: Mapping[Any, int]) -> int:
    if formula.is_Integer or formula.is_Symbol:
        return int(formula) if formula.is_Integer else symbols[formula]
    operands = (size_of(operand, symbols) for operand in formula.args)
    return _ON_SIZES.get(type(formula).__name__, lambda *_: _decline())(*operands)


def shape_of(like: Any, symbols: Mapping[Any, int]) -> tuple[int, ...]:
    return tuple([n if isinstance(n, int) else size_of(n.node.expr, symbols) for n in like.shape])


def argument_values(node: Any, values: Mapping[Any, Any], symbols: Mapping[Any, int]) -> Any:
    """A node's arguments and keywords, from the values of other nodes and of the symbols."""

    def value(x: Any) -> Any:
        like = x.meta.get("val")
        return size_of(like.node.expr, symbols) if isinstance(like, torch.SymInt) else values[x]

    return fx.node.map_arg((node.args, node.kwargs), value)


class Translation:
    """`symbols` has our size for each of PyTorch's symbols, and `values` our tensor for each node so far."""

    def __init__(self, g: GraphBuilder, symbols: Mapping[Any, int]) -> None:
        self._g, self._symbols, self.values = g, symbols, dict[Any, Any]()

    def add(self, node: Any) -> None:
        if node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        likes: Any = [node.meta["val"]] if is_tensor(node) else node.meta["val"]
        like: Any = next((each for each in likes if each is not None), None)
        self._g.origin = Origin(node.name, str(node.target))
        call = Call(self._g, node.target.overloadpacket.__name__, *self.form(like))
        call, operands = self._for_halves(node, call, TYPES[like.dtype])
        arguments, keywords = argument_values(node, operands, self._symbols)
        shapes = [call.shape, *(self.values[x].shape for x in tensor_arguments(node) if call.name != "cat")]
        if any(length <= 0 for shape in shapes for length in shape):
            raise Declined  # each operator has rules of its own for empty tensors
        used = [0] if is_tensor(node) else [user.args[1] for user in node.users]
        table = TRAINING if call.name in TRAINING and (any(used) or call.name not in OPERATORS) else OPERATORS
        y: Any = table[call.name](call, *arguments, **keywords)
        if call.name in _CONVERSIONS and _type_of(node.args[call.name == "copy"]) != _type_of(node):
            y = converted(self._g, y, _type_of(node))
        results = {at: x and widened(self._g, x) for at, x in enumerate(y if isinstance(y, list) else [y])}
        if any(not (x := results.get(at)) or (x.shape, x.dtype) != self.form(likes[at]) for at in used):
            raise Declined
        self.values[node] = results[0] if is_tensor(node) else results

    def give(self, node: Any, x: Tensor) -> None:
        """An input or a weight, in the type that it has in PyTorch."""
        self.values[node] = widened(self._g, x)

    def result(self, node: Any) -> Tensor:
        """In the type that it has in PyTorch."""
        return converted(self._g, self.values[node], _type_of(node))

    def _for_halves(self, node: Any, call: Call, dtype: np.dtype) -> tuple[Call, dict[Any, Any]]:
        """The call and its operands. What lies in a half type is moved in that type."""
        g, types = self._g, {x: _type_of(x) for x in tensor_arguments(node)}
        operands = {x: self.values[x] for x in types}
        halves = [x for x in types if is_half(types[x])]
        floats = {each for each in types.values() if computed_type(each).kind == "f"}
        if not halves:
            return call, operands
        if call.name in _ONE_TYPE and len(floats) > 1:
            raise Declined
        if "norm" in call.name and any(types[x] != _type_of(node.args[0]) for x in halves):
            raise Declined  # a norm's parameters have its input's type, or float32
        if call.name in MOVES and floats == {dtype}:
            if any(g.unwidened(operands[x]).dtype == dtype for x in halves):
                return call._replace(dtype=dtype), operands | {x: self.result(x) for x in halves}
        elif call.name in _JUMPING or computed_type(dtype).kind != "f":
            limits = node.args[1:2] if call.name != "topk" else ()
            if call.name in _JUMPING and (len(set(types.values())) > 1 or not _holds(floats.pop(), limits)):
                raise Declined
            operands |= {x: rounded(g, operands[x], types[x]) for x in halves}
        elif call.name in _CONVERSIONS:  # a value that is compared must equal its wider copy
            operands |= {x: rounded(g, operands[x], types[x]) for x in halves if _is_compared(x)}
        return call, operands

    def form(self, like: Any) -> tuple[tuple[int, ...], np.dtype]:
        """The shape of one of PyTorch's tensors, and the type in which we compute it."""
        is_plain = (
            isinstance(like, torch.Tensor) and like.layout == torch.strided and like.device.type == "cpu"
        )
        if not is_plain or like.dtype not in TYPES:
            raise Declined
        return shape_of(like, self._symbols), computed_type(TYPES[like.dtype])


def _type_of(node: Any) -> np.dtype:
    return TYPES[node.meta["val"].dtype]


def _is_compared(node: Any) -> bool:
    return any(getattr(user.target, "_opname", None) in _JUMPING for user in node.users)


def _holds(dtype: np.dtype, arguments: Sequence[Any]) -> bool:
    """Whether the numbers among these need no rounding. PyTorch rounds them for some operators only."""
    with np.errstate(over="ignore"):
        return all(
            is_tensor(x) if isinstance(x, fx.Node) else float(np.array(x, float).astype(dtype)) == x
            for x in arguments
        )


def can_translate(node: Any) -> bool:
    """Whether we have this form of the operator. It is tried on the sizes that PyTorch has seen."""
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace not in ("aten", "prims"):
        return False
    name = node.target.overloadpacket.__name__
    if name not in OPERATORS | TRAINING or (node.target.namespace == "prims") != (
        name == "convert_element_type"
    ):
        return False
    if node.target._overloadname not in _OVERLOADS:
        return False
    if not is_tensor(node) and any(user.target is not operator.getitem for user in node.users):
        return False
    hints = {
        s: int(size.shape_env.optimization_hint(s))
        for size in _symbolic_sizes(node)
        for s in size.expr.free_symbols
    }
    translation = Translation(GraphBuilder(), hints)
    try:
        with Scope():
            translation.values |= {
                x: Tensor(*translation.form(x.meta.get("val"))) for x in tensor_arguments(node)
            }
            translation.add(node)
    except (*REFUSALS, TypeError):  # the last is for an argument that our operator does not take
        return False
    return True
