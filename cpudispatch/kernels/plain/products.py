"""A kernel for one dense product, as a family for every product and fully connected layer."""

import math
from typing import Any

import numpy as np

from ...base.symbols import surely_equal, upper
from ...compile.drivers import Record, address_of, call, ceil_div, fields, pointer, task
from ...compile.numba_code import reraise
from ...problem import FullyConnectedNode, GemmNode
from ...runtime.program import Step, is_new, resolve
from ..copying import moves
from ..extents import table
from ..family import Target
from ..gemm.product import Product
from ..operands import Operands, Strides
from ..tile.finishing import EPILOGUE, Finishing, Scratch, open_epilogue
from .calling import CALL, call_record, run_kernel
from .family import PlainFamily, work_dtype
from .weights import PARTS, KernelWeights, make_part


@task(
    fields(
        "a b y m k block a_row a_column y_row y_column axes axis_count stage a_offset "
        "makes_parts part_offset spare_offset",
        call=CALL,
        parts=PARTS,
        epilogue=EPILOGUE,
    )
)
def _multiply(args: Record, frame: int, item: int, scratch: int) -> None:
    """One block of rows times one chunk of columns. `axes` has each batch axis's extent and three strides."""
    part, block = divmod(item, ceil_div(args.m, args.block))
    matrix, chunk = divmod(part, args.parts.chunks)
    top = block * args.block
    rows, axes = min(args.block, args.m - top), pointer(args.axes, np.int64)
    a, b, at = resolve(frame, args.a) + top * args.a_row, resolve(frame, args.b), top * args.y_row
    for axis in range(4 * args.axis_count - 4, -1, -4):
        matrix, index = divmod(matrix, axes[axis])
        a, b, at = a + index * axes[axis + 1], b + index * axes[axis + 2], at + index * axes[axis + 3]

    size = args.call.itemsize
    if args.stage:
        dense = scratch + args.a_offset
        call(args.stage, a, dense, 1, rows, args.k, 0, args.a_row, args.a_column, 0, args.k * size, size)
        a = dense
    if not args.makes_parts:
        b += chunk * args.parts.part_bytes
    else:
        if is_new(scratch, 0, part):
            make_part(args.parts, frame, b, chunk, scratch + args.part_offset, scratch + args.spare_offset)
        b = scratch + args.part_offset

    epilogue = open_epilogue(address_of(args, "epilogue"), frame, scratch)
    epilogue.column = chunk * args.parts.columns
    at += epilogue.column * args.y_column
    epilogue.target = resolve(frame, args.y) + at
    if epilogue.residual:
        epilogue.residual += at
    x = a, (1, 1, rows), args.k
    run_kernel(args, frame, x, (b, chunk), ((1, 1, rows), args.y_row), epilogue, scratch)


class PlainProduct(PlainFamily):
    nodes = frozenset({"GemmNode", "FullyConnectedNode"})

    def as_seen(self, node: Any) -> GemmNode:
        if isinstance(node, GemmNode):
            return node
        options = {name: getattr(node, name) for name in ("dtype", "activation", "precision")}
        options |= {"rhs_dtype": node.weight_dtype, "is_rhs_constant": node.constant_weights}
        return GemmNode(node.batch, node.out_features, node.in_features, transpose_b=True, **options)

    def sizes(self, node: Any) -> tuple[int, int, int]:
        product = Product.of(node)
        return math.prod(product.batch), product.m, product.n

    def row_elements(self, node: Any) -> int:
        return int(node.depth)

    def depth(self, node: Any) -> tuple[int, ...]:
        return (node.depth,)

    def _weights(self, node: Any, plan: Any, target: Target, views: Strides) -> KernelWeights:
        b, taps = Product.of(node, views).b, 1
        if isinstance(node, FullyConnectedNode) and node.channels_last and node.in_features:
            taps = math.prod(node.input_shape[1:-1])  # the rows take the input's order
        strides = b.row, b.row * taps, b.column, 0
        return self.weights(node, plan, target, 1, node.out_channels, strides, taps)

    def weight_format(self, node: Any, plan: Any, target: Target) -> KernelWeights | None:
        """A right side that changes is packed by the thread that is about to read it."""
        return self._weights(node, plan, target, Strides()) if node.constant_weights else None

    def steps(self, node: Any, plan: Any, target: Target, operands: Operands) -> list[Step]:
        product, dtype, isa = Product.of(node, operands.strides), work_dtype(node), target.isa
        views = Strides() if node.constant_weights else operands.strides
        weights, scratch = self._weights(node, plan, target, views), Scratch()
        block, row_bytes = min(plan.block, upper(product.m)), product.k * dtype.itemsize
        is_plain = weights.has_dense_rows and surely_equal(product.b.row, product.n * dtype.itemsize)
        makes_parts = not node.constant_weights and not (is_plain and weights.packing is None)
        finishing = Finishing.of(node.activation, operands, dtype, node.output_dtype)
        shapes = (block, product.k), (block, weights.columns)
        axes = zip(product.batch, product.a.batch, product.b.batch, product.y.batch, strict=True)
        args = {
            "a": operands.x,
            "b": operands.weights,
            "y": operands.y,
            "m": product.m,
            "k": product.k,
            "block": block,
            "a_row": product.a.row,
            "a_column": product.a.column,
            "y_row": product.y.row,
            "y_column": product.y.column,
            "axes": table([word for axis in axes for word in axis]),
            "axis_count": len(product.batch),
            "makes_parts": makes_parts,
            "parts": weights.record(packs=makes_parts),
            "epilogue": finishing.operands,
            "call": call_record(self, node, plan, isa, shapes, weights, finishing.epilogue, scratch),
        }
        is_dense = product.a.has_dense_rows and (block == 1 or surely_equal(product.a.row, row_bytes))
        if not is_dense or node.dtype != dtype:
            args |= {
                "stage": moves.copier(isa, node.dtype, dtype),
                "a_offset": scratch.take(block * row_bytes),
            }
        if makes_parts:
            args["part_offset"] = scratch.take(weights.part_bytes)
            args["spare_offset"] = scratch.take(weights.spare_bytes)
        items = math.prod(product.batch) * weights.chunks * ceil_div(product.m, block)
        return [Step(_multiply, args, items, self.seconds(node, plan, target), scratch.size, raises=reraise)]
