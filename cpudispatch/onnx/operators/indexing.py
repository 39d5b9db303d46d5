"""Operators that read or write elements at positions which are data, and those that find such positions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...base.symbols import is_late, smaller
from ...graph import ops
from ...graph.builder import BOOL, INT64, GraphBuilder, Span
from ...graph.choosing import Suppress, best_along, check_elements, positions, sort_keys, take_along
from ...graph.compositions import divided
from ...graph.tensors import Shape, Tensor, is_one, literal
from .registry import FLOAT32, NUMBERS, STORABLE, Call, Declined, check_shape, operator, same_type


def _indices(g: GraphBuilder, call: Call) -> Tensor:
    if call[1].dtype.name not in ("int32", "int64"):
        raise ValueError(f"indices must be int32 or int64, got {call[1].dtype}")
    return g.cast(call[1], INT64)


def _counting(g: GraphBuilder, shape: Shape, axis: int) -> Tensor:
    """The position along one axis, shaped to broadcast against `shape`."""
    if is_one(shape[axis]):
        return literal(0, INT64)
    return g.reshape(g.arange(shape[axis]), (shape[axis], *[1] * (len(shape) - axis - 1)))


def _flat(g: GraphBuilder, lengths: Shape, indices: Sequence[Tensor], given: Sequence[int]) -> Tensor:
    """One index into all of these axes. It is out of range if any of those along the `given` axes is."""
    if len(lengths) == 1:
        return indices[0]
    flat, is_inside = literal(0, INT64), literal(True, BOOL)
    for axis, (length, index) in enumerate(zip(lengths, indices, strict=True)):
        if axis in given:
            index = g.apply("where", g.apply("less", index, 0), g.apply("add", index, length), index)
            is_inside = g.apply(
                "min", is_inside, g.apply("equal", g.apply("clip", index, 0, length - 1), index)
            )
        flat = g.apply("add", g.apply("mul", flat, length), index)
    return g.apply("where", is_inside, flat, math.prod(lengths))


def _element_places(g: GraphBuilder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    check_elements(x, indices, axis)
    along = [indices if other == axis else _counting(g, indices.shape, other) for other in range(x.ndim)]
    return _flat(g, x.shape, along, [axis])


@operator("GatherElements", types=STORABLE)
def gather_elements(g: GraphBuilder, call: Call) -> Tensor:
    return take_along(g, call.x, _indices(g, call), call.axis(0))


def _rows_and_places(g: GraphBuilder, call: Call) -> tuple[Tensor, Tensor]:
    """The data with the axes that the indices span made one, and the places along that."""
    x, indices, batch = call.x, _indices(g, call), call.attribute("batch_dims", 0)
    *outer, count = indices.shape
    if not 0 <= batch <= len(outer) or batch + count > x.ndim:
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    if tuple(outer[:batch]) != x.shape[:batch]:
        raise Declined
    along = [_counting(g, tuple(outer), axis) for axis in range(batch)]
    along += [g.reshape(g.slice(indices, {len(outer): Span(i, 1)}), outer) for i in range(count)]
    lengths = x.shape[: len(along)]
    rows = g.reshape(x, (math.prod(lengths), *x.shape[len(along) :]))
    places = _flat(g, lengths, along, range(batch, len(along)))
    return rows, g.expand(places, tuple(outer))  # which indices of length 0 leave to the batch axes


@operator("GatherND", "com.microsoft.GatherND", types=STORABLE)
def gather_nd(g: GraphBuilder, call: Call) -> Tensor:
    return g.gather(*_rows_and_places(g, call), 0)


def scatter(g: GraphBuilder, x: Tensor, places: Tensor, updates: Tensor) -> Tensor:
    """`x`, after `x[places] = updates`."""
    same_type(x, updates)
    check_shape("updates", updates, *places.shape, *x.shape[1:])
    indices, rows = g.reshape(places, (places.size,)), g.reshape(updates, (places.size, *x.shape[1:]))
    return g.add(ops.Scatter, x.shape, x.dtype, x=x, indices=indices, rows=rows)


@operator("ScatterND", "ScatterElements", "Scatter", types=STORABLE)
def scatter_(g: GraphBuilder, call: Call) -> Tensor:
    x = call.x
    if call.attribute("reduction", "none") != "none":
        raise Declined
    if call.node.operator == "ScatterND":
        rows, places = _rows_and_places(g, call)
    else:
        rows, places = g.reshape(x, (x.size,)), _element_places(g, x, _indices(g, call), call.axis(0))
    return g.reshape(scatter(g, rows, places, call[2]), x.shape)


def _unravelled(g: GraphBuilder, flat: Tensor, shape: Shape) -> list[Tensor]:
    indices = []
    for length in shape[:0:-1]:
        flat, index = divided(g, flat, length)
        indices.append(index)
    return [flat, *indices[::-1]]


@operator("NonZero", types=(*NUMBERS, "bool"))
def non_zero(g: GraphBuilder, call: Call) -> Tensor:
    if call.x.ndim == 0:
        raise Declined
    flat = positions(g, g.cast(call.x, BOOL))
    return g.concat([g.reshape(index, (1, flat.size)) for index in _unravelled(g, flat, call.x.shape)], 0)


@operator("Compress", types=STORABLE)
def compress(g: GraphBuilder, call: Call) -> Tensor:
    x, is_flat = call.x, call.attribute("axis") is None
    x, axis = (g.reshape(x, (x.size,)), 0) if is_flat else (x, call.axis())
    condition = g.reshape(g.cast(call[1], BOOL), (call[1].size,))
    return g.gather(
        x, positions(g, g.slice(condition, {0: Span(0, smaller(condition.size, x.shape[axis]))})), axis
    )


@operator("TopK", types=NUMBERS, settings=(1,))
def top_k(g: GraphBuilder, call: Call) -> list[Tensor]:
    x, axis = call.x, call.axis(-1)
    call.dismiss("sorted")  # without it any order will do
    (count,) = call.sizes(1) or [call.attribute("k")]
    length = x.shape[axis]
    if not (is_late(length) and smaller(count, length) is count) and not 0 <= count <= length:
        raise ValueError(f"k must be from 0 to {length}, got {count}")
    return best_along(g, x, count, axis, largest=call.flag("largest", 1))


@operator("NonMaxSuppression", types=("float32",), settings=(2,))
def non_max_suppression(g: GraphBuilder, call: Call) -> Tensor:
    boxes, scores = call[0], call[1]
    same_type(boxes, scores)
    if scores.ndim != 3:
        raise ValueError(f"scores must have 3 axes, got shape {scores.shape}")
    images, classes, length = scores.shape
    check_shape("boxes", boxes, images, length, 4)
    first, second = (g.slice(boxes, {2: Span(start, 2)}) for start in (0, 2))
    if call.attribute("center_point_box"):
        half = g.apply("mul", second, 0.5)
        first, second = g.apply("sub", first, half), g.apply("add", first, half)
    low, high = g.apply("min", first, second), g.apply("max", first, second)
    sides = g.apply("sub", high, low)
    area = g.apply("mul", *(g.slice(sides, {2: Span(start, 1)}) for start in (0, 1)))

    limit, floor = (item if item and item.size else None for item in map(call.optional, (3, 4)))
    same_type(boxes, limit, floor)
    most = smaller(length, max(min((call.setting(2) or [0])[0], 2**31), 0))
    kept = g.add(
        Suppress,
        (images, classes, most),
        INT64,
        boxes=g.concat([low, high, area], 2),
        keys=sort_keys(g, g.apply("where", g.apply("is_nan", scores), -math.inf, scores)),
        floor=sort_keys(g, g.reshape(floor, ())) if floor else literal(-(2**63), INT64),
        limit=g.reshape(limit, ()) if limit else literal(0, FLOAT32),
    )
    flat = positions(g, g.apply("less_equal", 0, kept))
    columns = [*_unravelled(g, flat, kept.shape)[:2], g.gather(g.reshape(kept, (kept.size,)), flat, 0)]
    return g.concat([g.reshape(column, (flat.size, 1)) for column in columns], 1)


@operator("CumSum", types=NUMBERS, settings=(1,))
def cumulative_sum(g: GraphBuilder, call: Call) -> Tensor:
    x = call.x
    axis = call.like("CumSum", x, axis=call.required_setting(1, "axis")[0]).axis()
    length, is_reversed, is_exclusive = x.shape[axis], call.attribute("reverse"), call.attribute("exclusive")
    if x.is_empty:
        return x
    flip = {axis: Span(length - 1, length, -1)} if is_reversed else {}
    x = g.slice(x, flip)
    if is_exclusive:
        padding = [(int(other == axis), 0) for other in range(x.ndim)]
        x = g.pad(g.slice(x, {axis: Span(0, length - 1)}), padding, literal(0, x.dtype))
    return g.slice(g.add(ops.RunningSum, x.shape, x.dtype, x=x, axis=axis), flip)
