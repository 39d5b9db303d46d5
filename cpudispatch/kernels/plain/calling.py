"""One call of a kernel on the plain form, and the part of the epilogue that it leaves to us."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ...base.symbols import upper
from ...compile.drivers import Record, address_of, call, fields, helper, pointer
from ...compile.numba_parameters import Array, Parameter, Values
from ...machine.isa import Isa
from ...problem.activation import activation_parts
from ...runtime.program import fail_with, has_failed
from ..extents import table
from ..tile.epilogue import Epilogue, finish
from ..tile.finishing import Scratch
from .family import PlainFamily, work_dtype
from .weights import KernelWeights, Shape, columns_of

CALL = fields(
    "kernel finish skipped_axes shapes_offset y_offset scratch_offset scratch_shape itemsize reals "
    "takes_bias zeros takes_clip no_bounds stride dilation groups converts"
)
PADDING = 64  # where a driver puts three words behind the shapes, for a kernel that takes `padding`
_INDEX = np.dtype(np.int64)
Extents = tuple[int, int, int]  # depth, height and width; a matrix has only the last


@helper
def run_kernel(
    args: Record,
    frame: int,
    x: tuple[int, Extents, int],
    w: tuple[int, int],
    y: tuple[Extents, int],
    epilogue: Record,
    scratch: int,
) -> None:
    """`x` is (address, extents, channels), `w` (address, chunk), and `y` (extents, bytes from row to row).

    The result goes to the epilogue's target. The kernel writes there itself if that is dense.
    """
    how, parts, shapes = args.call, args.parts, scratch + args.call.shapes_offset
    if has_failed(frame):
        return
    words, columns = pointer(shapes, np.int64), columns_of(parts, w[1])
    words[0], words[1], words[2], words[3] = x[1][0], x[1][1], x[1][2], x[2]
    words[4], words[5], words[6], words[7] = y[0][0], y[0][1], y[0][2], columns
    rows, row_bytes = y[0][0] * y[0][1] * y[0][2], columns * how.itemsize
    is_in_place = (rows == 1 or row_bytes == y[1]) and not how.converts
    sums = epilogue.target if is_in_place else scratch + how.y_offset

    bias, bounds = how.zeros, how.no_bounds
    if how.takes_bias and epilogue.bias:
        bias, epilogue.bias = epilogue.bias + epilogue.column * how.itemsize, 0
    if how.takes_clip and epilogue.constants and not epilogue.bias and not epilogue.residual:
        bounds, epilogue.constants = epilogue.constants, 0
    w_shape = parts.last_packed_shape if w[1] == parts.chunks - 1 else parts.packed_shape
    skipped = 8 * how.skipped_axes
    arrays = x[0], shapes + skipped, w[0], w_shape, sums, shapes + 32 + skipped, bias, shapes + 56
    others = scratch + how.scratch_offset, how.scratch_shape, bounds, how.stride, how.dilation
    fail_with(
        frame, call(how.kernel, *arrays, *others, address_of(how, "groups"), shapes + PADDING + skipped)
    )

    if not is_in_place or epilogue.bias or epilogue.residual or epilogue.constants:
        epilogue.column *= how.reals
        call(how.finish, sums, epilogue.target, scratch, rows, columns * how.reals, row_bytes, y[1])


def call_record(
    family: PlainFamily,
    node: Any,
    plan: Any,
    isa: Isa,
    shapes: tuple[Shape, Shape],
    weights: KernelWeights,
    epilogue: Epilogue,
    scratch: Scratch,
) -> dict[str, Any]:
    """`CALL`. `shapes` are the largest of `x` and `y`."""
    definition, dtype, constants = family.definition, work_dtype(node), family.constants(plan)
    real, (x, y) = np.empty(0, dtype).real.dtype, shapes
    is_complex, rank = dtype.kind == "c", len(x) - 1
    args: dict[str, Any] = {
        "skipped_axes": 3 - rank,
        "shapes_offset": scratch.take(PADDING + 24),
        "y_offset": scratch.take(math.prod(y) * dtype.itemsize),
        "itemsize": dtype.itemsize,
        "reals": 1 + is_complex,
        "converts": epilogue.output_dtype != dtype,
        # A complex number's parts are finished like two columns.
        "finish": finish(
            isa, real, replace(epilogue, work_dtype=real, output_dtype=real) if is_complex else epilogue
        ),
        "takes_bias": "bias" in definition.parameters,
        "takes_clip": "bounds" in definition.parameters and epilogue.operations[-1] == "clip",
        "no_bounds": activation_parts(("clip", -math.inf, math.inf), real)[1],
    }
    if args["takes_bias"]:
        args["zeros"] = np.zeros(upper(y[-1]), dtype)
    further: dict[str, Parameter] = {
        "bias": Array(6, dtype, 1),
        "bounds": Values(10, real, 2),
        "stride": Values(11, _INDEX, rank),
        "dilation": Values(12, _INDEX, rank),
        "groups": Values(13, _INDEX),
        "padding": Values(14, _INDEX, rank),
        **constants,
    }
    if "scratch" in definition.parameters:
        shape, kind = family.array("scratch", node, isa, x=x, w=weights.plain_shapes[0], y=y, **constants)
        args |= {
            "scratch_offset": scratch.take(math.prod(shape) * kind.itemsize),
            "scratch_shape": table(shape),
        }
        further["scratch"] = Array(8, kind, len(shape), is_written=True)
    w = Array(2, weights.part_dtype, len(weights.shapes[0]))
    plain = Array(0, dtype, rank + 1), w, Array(4, dtype, rank + 1, is_written=True)
    return args | {"kernel": family.code(isa, (*plain, *(further[name] for name in definition.parameters)))}
