"""The native loops of attention. `softmax.py` describes states and lines.

A *matrix* is the query heads that share their keys and values, in one element of the batch. Its *rows* are
all their queries, head after head. Where items are cut has no effect on any bit of a result.
"""

import numpy as np

from ...compile.drivers import Record, address_of, call, ceil_div, fields, helper, pointer, task
from ...runtime.program import resolve
from ..tile.addressing import STRIDES
from ..tile.choice import TILE_BOUNDS
from ..tile.finishing import EPILOGUE, open_epilogue
from .softmax import FLOORS, LIMITS, SUMS, TOP
from .streaming import STREAMS

Box = tuple[int, int, int]
# Of one matrix: how many keys it has, and how many of them its first query would see without that end.
Seen = tuple[int, int]
MAX_VECTORS = TILE_BOUNDS["vectors"][-1]

# An operand. `axes` is a table of extents and strides, for the batch axes from the fastest on. A head serves
# `share` query heads. `copy` moves a block to or from the scratch, at `place`; it is 0 for keys and values
# that are read where they lie. The kernels find their tokens `pitch` apart.
SIDE = fields("start axes axis_count share head token element size copy place pitch")

# Products through int16. `keys` and `values` are a block's left sides in the scratch, with a scale for each
# row; the values are `turned` on their way there. A right side has its row of scales after its pairs.
LEFT = fields("rows pitch scales")
ROUNDING = fields(
    "round_rows round_columns turn turned turned_pitch queries query_bytes weights flags",
    tiles=(np.int64, MAX_VECTORS),
    keys=LEFT,
    values=LEFT,
    score_strides=fields(STRIDES),
    value_strides=fields(STRIDES),
)

ATTENTION = fields(
    "heads group queries keys first_limit limit_step"  # the first query sees so many keys, and each one more
    " window is_shifted rows_per_item row_parts key_parts block itemsize lanes width"
    " states state_bytes sum_lines query_lines scores scores_bytes partial_states"
    " numbers begin sees_any weigh end ahead_step"
    " score add_values score_step value_step",  # for `by_keys`; `streaming.py` describes them
    tiles=(np.int64, MAX_VECTORS),  # for `by_queries`, by their vectors
    q=SIDE,
    k=SIDE,
    v=SIDE,
    mask=SIDE,
    k_scales=SIDE,
    v_scales=SIDE,
    lengths=SIDE,
    sinks=SIDE,
    y=SIDE,
    score_strides=fields(STRIDES),
    value_strides=fields(STRIDES),
    epilogue=EPILOGUE,
    rounding=ROUNDING,
)


@helper
def _origin(args: Record, side: Record, frame: int, matrix: int) -> int:
    index, head = divmod(matrix * args.group, args.heads)
    address, axes = resolve(frame, side.start) + head // side.share * side.head, pointer(side.axes, np.int64)
    for axis in range(side.axis_count):
        index, place = divmod(index, axes[2 * axis])
        address += place * axes[2 * axis + 1]
    return address


@helper
def _row(args: Record, side: Record, origin: int, row: int) -> int:
    head, query = divmod(row, args.queries)
    return origin + head * side.head + query * side.token


@helper
def _ahead(args: Record, side: Record, address: int) -> tuple[int, int]:
    """How a tile prefetches the tokens from here on: where it starts, and its step."""
    is_dense = side.token == side.size * side.element
    return address, args.ahead_step if is_dense or not args.ahead_step else side.token


@helper
def _seen(args: Record, frame: int, matrix: int) -> Seen:
    if not args.lengths.share:
        return args.keys, args.first_limit
    keys = max(0, min(pointer(_origin(args, args.lengths, frame, matrix), np.int64)[0], args.keys))
    return keys, args.first_limit - (args.keys - keys) * args.is_shifted


@helper
def _limit(args: Record, seen: Seen, query: int) -> int:
    """The key after the last that a query sees."""
    return max(0, min(seen[1] + query * args.limit_step, seen[0]))


@helper
def _floor(args: Record, seen: Seen, query: int) -> int:
    """The first key that a query sees."""
    return max(0, min(seen[1] + query - args.window, seen[0])) if args.window else 0


@helper
def _bounds(args: Record, seen: Seen, first: int, rows: int) -> tuple[int, int, int, int]:
    """The lowest and the highest floor among some rows, and then the same of the limits."""
    low = first % args.queries
    high = low + rows - 1
    if high >= args.queries:
        low, high = 0, args.queries - 1
    return (
        _floor(args, seen, low),
        _floor(args, seen, high),
        _limit(args, seen, low),
        _limit(args, seen, high),
    )


@helper
def _stage_scales(args: Record, side: Record, frame: int, box: Box, scratch: int) -> None:
    """`box` has the matrix, the first key and the number of keys."""
    if side.copy:
        source = _origin(args, side, frame, box[0]) + box[1] * side.token
        call(side.copy, source, scratch + side.place, 1, 1, box[2], 0, 0, side.token, 0, 0, args.itemsize)


@helper
def _block_of(args: Record, side: Record, origin: int, front: int, keys: int, scratch: int) -> int:
    """Where the kernels find these keys or values."""
    source, target = origin + front * side.token, scratch + side.place
    if not side.copy:
        return source
    call(
        side.copy,
        source,
        target,
        1,
        keys,
        side.size,
        0,
        side.token,
        side.element,
        0,
        side.pitch,
        args.itemsize,
    )
    return target


@helper
def _turn(
    args: Record, side: Record, start: int, first: int, rows: int, lines: int, count: int, out: bool
) -> None:
    """Copy the first `count` elements of some rows into the lanes of as many lines, or `out` of them."""
    size, pitch, done = args.itemsize, args.width * args.itemsize, 0
    while done < rows:
        head, query = divmod(first + done, args.queries)
        run = min(rows - done, args.queries - query)
        there, here = start + head * side.head + query * side.token, lines + done * size
        if out:
            call(side.copy, here, there, 1, run, count, 0, size, pitch, 0, side.token, side.element)
        elif abs(side.token) > abs(side.element):
            call(side.copy, there, here, 1, run, count, 0, side.token, side.element, 0, size, pitch)
        else:
            call(side.copy, there, here, 1, count, run, 0, side.element, side.token, 0, pitch, size)
        done += run


@helper
def _round_block(args: Record, k: int, v: int, keys: int, scratch: int) -> tuple[int, int]:
    """Whether the keys, and whether the values, are now there in int16."""
    how, turned = args.rounding, scratch + args.rounding.turned
    if not how.round_rows:
        return 0, 0
    places = (scratch + how.keys.rows, scratch + how.keys.scales)
    bad_keys = call(how.round_rows, k, *places, keys, args.q.size, args.k.pitch, how.keys.pitch, 4)
    call(how.turn, v, turned, 1, keys, args.v.size, 0, args.v.pitch, 4, 0, 4, how.turned_pitch)
    places = (scratch + how.values.rows, scratch + how.values.scales)
    bad_values = call(
        how.round_rows, turned, *places, args.v.size, keys, how.turned_pitch, how.values.pitch, 4
    )
    return not bad_keys, not bad_values


@helper
def _rounded_product(
    args: Record,
    epilogue: Record,
    left: Record,
    right: int,
    target: int,
    strides: int,
    box: Box,
    scratch: int,
) -> None:
    """`box` has the rows, the depth and the vectors."""
    words, tile = ceil_div(box[1], 2), pointer(address_of(args.rounding, "tiles"), np.int64)[box[2] - 1]
    epilogue.scale, epilogue.row_scales = right + words * args.width * 4, scratch + left.scales
    call(tile, scratch + left.rows, right, target, scratch, right, 0, strides, box[0], words, 0, 1)


@task(ATTENTION)
def by_queries(args: Record, frame: int, item: int, scratch: int) -> None:
    """Each lane is a query. Then keys and values are the left sides of the products, and need no packing."""
    matrix, part = divmod(item, args.row_parts)
    top = part * args.rows_per_item
    bottom = min(top + args.rows_per_item, args.group * args.queries)
    if top >= bottom:  # parts are counted for the largest of the sizes that a plan serves
        return
    q, k = _origin(args, args.q, frame, matrix), _origin(args, args.k, frame, matrix)
    v, mask = _origin(args, args.v, frame, matrix), _origin(args, args.mask, frame, matrix)
    y = _origin(args, args.y, frame, matrix)
    width, pitch = args.width, args.width * args.itemsize
    sums, queries = SUMS * pitch, (SUMS + args.sum_lines) * pitch
    scores, masks = scratch + args.scores, scratch + args.mask.place
    epilogue = open_epilogue(address_of(args, "epilogue"), frame, scratch)
    score_strides, value_strides = address_of(args, "score_strides"), address_of(args, "value_strides")
    how, has_rounded_queries = args.rounding, pointer(scratch + args.rounding.flags, np.int64)
    seen, scales = _seen(args, frame, matrix), (scratch + args.k_scales.place, scratch + args.v_scales.place)

    for first in range(top, bottom, width):
        panel = (first - top) // width
        rows, state = min(width, bottom - first), scratch + args.states + panel * args.state_bytes
        _turn(args, args.q, q, first, rows, state + queries, args.q.size, False)
        if args.sinks.copy:
            _turn(
                args,
                args.sinks,
                _origin(args, args.sinks, frame, matrix),
                first,
                rows,
                state + TOP * pitch,
                1,
                False,
            )
        call(args.begin, state, args.numbers, rows, args.sum_lines, args.query_lines, args.sinks.copy)
        if how.round_rows:
            pairs = scratch + how.queries + panel * how.query_bytes
            has_rounded_queries[panel] = not call(
                how.round_columns, state + queries, pairs, args.q.size, pitch, pitch
            )
        limits, query = pointer(state + LIMITS * pitch, np.int32), first % args.queries
        floors = pointer(state + FLOORS * pitch, np.int32)
        for lane in range(width):
            limits[lane] = _limit(args, seen, query) if lane < rows else 0
            floors[lane] = _floor(args, seen, query)
            query = query + 1 if query + 1 < args.queries else 0

    start, _, _, back = _bounds(args, seen, top, bottom - top)
    for front in range(start - start % args.block, back, args.block):
        own_k = own_v = has_rounded_keys = has_rounded_values = masked_keys = 0
        for first in range(top, bottom, width):
            rows, panel = min(width, bottom - first), (first - top) // width
            state, vectors = scratch + args.states + panel * args.state_bytes, ceil_div(rows, args.lanes)
            lowest_floor, highest_floor, lowest, highest = _bounds(args, seen, first, rows)
            keys = min(args.block, highest - front)
            if keys <= 0 or front + keys <= lowest_floor:
                continue
            if args.mask.copy:
                if args.mask.token or args.mask.head or keys > masked_keys:  # all queries may share a mask
                    _turn(args, args.mask, mask + front * args.mask.element, first, rows, masks, keys, False)
                    masked_keys = keys
                if args.sees_any and not call(args.sees_any, masks, state, front, keys, vectors):
                    continue
            if not own_k:
                # Values share their scales, so a rounded block must not end where the item's needs do.
                count = min(args.block, (seen[0] if how.round_rows else back) - front)
                _stage_scales(args, args.k_scales, frame, (matrix, front, count), scratch)
                _stage_scales(args, args.v_scales, frame, (matrix, front, count), scratch)
                own_k = _block_of(args, args.k, k, front, count, scratch)
                own_v = _block_of(args, args.v, v, front, count, scratch)
                has_rounded_keys, has_rounded_values = _round_block(args, own_k, own_v, count, scratch)
            tile = pointer(address_of(args, "tiles"), np.int64)[vectors - 1]
            # Each product prefetches: values and the next keys, or at the end results and the next queries.
            soon = _ahead(args, args.v, v + front * args.v.token)
            later = _ahead(args, args.k, k + (front + keys) * args.k.token)
            if first > top and front + keys == highest:
                soon = _ahead(args, args.y, _row(args, args.y, y, top))
                later = _ahead(args, args.q, _row(args, args.q, q, bottom))
            epilogue.residual = 0
            if has_rounded_keys and has_rounded_queries[panel]:
                pairs, strides = (
                    scratch + how.queries + panel * how.query_bytes,
                    address_of(how, "score_strides"),
                )
                _rounded_product(
                    args, epilogue, how.keys, pairs, scores, strides, (keys, args.q.size, vectors), scratch
                )
            else:
                pointers = (own_k, state + queries, scores, scratch, soon[0], 0, score_strides)
                call(tile, *pointers, keys, args.q.size, soon[1], 1)
            is_cut, block = lowest < front + keys or highest_floor > front, (front, keys, vectors)
            call(args.weigh, scores, masks, state, args.numbers, *scales, *block, args.sum_lines, is_cut)
            epilogue.residual = epilogue.target = state + sums
            pairs, used = scratch + how.weights, vectors * args.lanes * args.itemsize
            if has_rounded_values and not call(how.round_columns, scores, pairs, keys, pitch, used):
                box, strides = (args.v.size, keys, vectors), address_of(how, "value_strides")
                _rounded_product(args, epilogue, how.values, pairs, state + sums, strides, box, scratch)
            else:
                pointers = (own_v, scores, state + sums, scratch, later[0], 0, value_strides)
                call(tile, *pointers, args.v.size, keys, later[1], 1)

    for first in range(top, bottom, width):
        rows, state = (
            min(width, bottom - first),
            scratch + args.states + (first - top) // width * args.state_bytes,
        )
        call(args.end, state, args.numbers, ceil_div(rows, args.lanes), args.sum_lines)
        _turn(args, args.y, y, first, rows, state + sums, args.y.size, True)


@task(ATTENTION)
def by_keys(args: Record, frame: int, item: int, scratch: int) -> None:
    """For a few queries, each with a state of its own. Keys and values are read once, as they lie."""
    matrix, part = divmod(item // args.key_parts, args.row_parts)
    top, key_part = part * args.rows_per_item, item % args.key_parts
    rows = min(args.rows_per_item, args.group * args.queries - top)
    if rows <= 0:
        return
    q, k = _origin(args, args.q, frame, matrix), _origin(args, args.k, frame, matrix)
    v, mask = _origin(args, args.v, frame, matrix), _origin(args, args.mask, frame, matrix)
    size, pitch = args.itemsize, args.lanes * args.itemsize
    sums, queries = SUMS * pitch, (SUMS + args.sum_lines) * pitch
    states, scores, masks = scratch + args.states, scratch + args.scores, scratch + args.mask.place
    seen, scales = _seen(args, frame, matrix), (scratch + args.k_scales.place, scratch + args.v_scales.place)
    if args.key_parts > 1:
        states = resolve(frame, args.partial_states) + item * args.rows_per_item * args.state_bytes

    for row in range(rows):
        state, source = states + row * args.state_bytes, _row(args, args.q, q, top + row)
        call(args.q.copy, source, state + queries, 1, 1, args.q.size, 0, 0, args.q.element, 0, 0, size)
        has_sink = args.sinks.copy != 0 and key_part == 0
        if has_sink:
            source = _row(args, args.sinks, _origin(args, args.sinks, frame, matrix), top + row)
            call(args.sinks.copy, source, state + TOP * pitch, 1, 1, args.lanes, 0, 0, 0, 0, 0, size)
        call(args.begin, state, args.numbers, args.lanes, args.sum_lines, args.query_lines, has_sink)
        limits, floors = pointer(state + LIMITS * pitch, np.int32), pointer(state + FLOORS * pitch, np.int32)
        query = (top + row) % args.queries
        limit, floor = _limit(args, seen, query), _floor(args, seen, query)
        for lane in range(args.lanes):
            limits[lane], floors[lane] = limit - lane, floor - lane

    lowest_floor, highest_floor, lowest, highest = _bounds(args, seen, top, rows)
    share = ceil_div(highest - lowest_floor, args.key_parts * args.lanes) * args.lanes
    start = lowest_floor + key_part * share
    back = min(highest, start + share)
    for front in range(start, back, args.block):
        keys = min(args.block, back - front)
        lines, is_seen = ceil_div(keys, args.lanes), not args.sees_any
        for row in range(rows if args.mask.copy else 0):
            source = _row(args, args.mask, mask, top + row) + front * args.mask.element
            target = masks + row * args.scores_bytes
            call(args.mask.copy, source, target, 1, 1, keys, 0, 0, args.mask.element, 0, 0, size)
            is_seen = (
                is_seen or call(args.sees_any, target, states + row * args.state_bytes, front, lines, 1) != 0
            )
        if not is_seen:
            continue

        sizes, part = (rows, keys, args.state_bytes, args.scores_bytes), ceil_div(keys, STREAMS)
        own_k, ahead = _block_of(args, args.k, k, front, keys, scratch), v + front * args.v.token
        pointers = (states + queries, scores, own_k, ahead)
        call(args.score, *pointers, *sizes, args.k.pitch, part * args.v.token, args.score_step)
        _stage_scales(args, args.k_scales, frame, (matrix, front, keys), scratch)
        _stage_scales(args, args.v_scales, frame, (matrix, front, keys), scratch)
        is_cut = lowest < front + lines * args.lanes or highest_floor > front
        for row in range(rows):
            offset, state = row * args.scores_bytes, states + row * args.state_bytes
            call(
                args.weigh,
                scores + offset,
                masks + offset,
                state,
                args.numbers,
                *scales,
                front,
                lines,
                1,
                args.sum_lines,
                is_cut,
            )

        own_v, ahead = _block_of(args, args.v, v, front, keys, scratch), k + (front + keys) * args.k.token
        if front + keys == highest:
            ahead = _origin(args, args.k, frame, matrix + 1) + lowest_floor * args.k.token
        pointers = (states + sums, scores, own_v, ahead)
        call(args.add_values, *pointers, *sizes, args.v.pitch, part * args.k.token, args.value_step)

    if args.key_parts == 1:
        y = _origin(args, args.y, frame, matrix)
        for row in range(rows):
            target = _row(args, args.y, y, top + row)
            call(args.end, states + row * args.state_bytes, target, args.numbers, 1, 0, args.y.size)


@task(ATTENTION)
def merge_parts(args: Record, frame: int, item: int, scratch: int) -> None:
    """Finish the rows of items of `by_keys` that have shared out the keys."""
    matrix, part = divmod(item, args.row_parts)
    top, stride = part * args.rows_per_item, args.rows_per_item * args.state_bytes
    states = resolve(frame, args.partial_states) + item * args.key_parts * stride
    y = _origin(args, args.y, frame, matrix)
    for row in range(min(args.rows_per_item, args.group * args.queries - top)):
        target = _row(args, args.y, y, top + row)
        call(
            args.end,
            states + row * args.state_bytes,
            target,
            args.numbers,
            args.key_parts,
            stride,
            args.y.size,
        )
