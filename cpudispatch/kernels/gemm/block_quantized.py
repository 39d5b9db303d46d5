"""`gemm_<isa>` for block-quantized weights, which are read where they lie.

To the driver this is a product whose depth counts spans. Its left side is the input as the dot reads it: a
few rows are staged by each item for itself, and many by a step of their own.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar

import numpy as np

from ...base.symbols import example
from ...compile.compiler import Generator
from ...compile.drivers import Record, call, ceil_div, fields, pointer, task
from ...machine.isa import CACHE_LINE, Isa
from ...problem.block_format import PANEL
from ...runtime.memory import odd_lines
from ...runtime.program import Step, resolve
from ..extents import balanced, table
from ..family import Plan, Target
from ..key import Key
from ..operands import Operands
from ..tile import cost, dots
from ..tile.addressing import Strided
from ..tile.block_dots import SPANS_PER_REFINEMENT, BlockDot, Int8Blocks, block_dot
from ..tile.block_inputs import MAX_SPANS, row_bytes, stage_rows
from ..tile.block_tile import by_blocks
from ..tile.epilogue import Epilogue
from ..tile.generator import Tile
from .fully_connected import FullyConnected
from .matmul import Gemm
from .product import RESHAPED_ONLY_RHS, GemmPlan, Matrices, Product
from .steps import Blocks

_FLOAT32 = np.dtype(np.float32)
_STAGED_PER_ITEM = 16 << 10  # inputs
_MAX_SCRATCH_BYTES = 64 << 20  # of a widened panel
_WIDE_DEPTH = 768  # of a panel that is widened to floats
_ITEM_BYTES = 512 << 10  # of weights. Four streams of 6 kB draw 15 GB/s on Zen 3, and four of 50 kB draw 24.
_FREE = 1.05  # a more exact arithmetic is taken if it is estimated at no more than this times the quickest


@dataclass(frozen=True)
class QuantizedPlan(Plan):
    """What inputs are multiplied as, the register tile, and the chunks that stay in cache."""

    arithmetic: str
    decode: str  # weights in the registers of each "tile", or once for all tiles down a "panel"
    tile_rows: int
    tile_columns: int
    row_chunk: int
    depth_chunk: int  # spans; rounded inputs are never cut
    prefetch: int  # bytes ahead in weights that a tile decodes

    ALLOWED: ClassVar[dict[str, range | tuple[Any, ...]]] = {
        "arithmetic": ("float32", "int16", "int8"),
        "decode": ("tile", "panel"),
        "tile_rows": range(1, 9),
        "tile_columns": range(PANEL, 65, PANEL),
        "row_chunk": range(1, 1025),
        "depth_chunk": range(4, MAX_SPANS + 1, 4),
        "prefetch": range(0, 65537, 64),
    }


class BlockGemm(Gemm):
    name = "block_quantized"
    key = Key(frozenset({"GemmNode"}), types=frozenset({"blocks"}))
    plan_type = QuantizedPlan  # type: ignore[assignment]

    def decline(self, node: Any, target: Target) -> str | None:
        if getattr(node, "transpose_a", False):
            return "needs a left side that is not transposed"
        if node.dtype.kind in "iubc" or node.output_dtype.itemsize > 4:
            return f"needs float32, float16 or bfloat16, got {node.dtype} times {node.weight_dtype}"
        return None

    def arithmetic(self, node: Any, plan: Any, target: Target) -> str:
        return str(plan.arithmetic)

    def plans(self, node: Any, target: Target) -> list[Any]:
        choices = [_plan_for(node, dot, target) for dot in _permitted(node, target.isa)]
        seconds = [self.estimate(node, plan, target) for plan in choices]
        return [next(plan for plan, s in zip(choices, seconds, strict=True) if s <= _FREE * min(seconds))]

    def variants(self, node: Any, target: Target) -> list[Any]:
        plans, rows = self.plans(node, target), max(1, _rows(node))
        for dot in _permitted(node, target.isa):
            plan = _plan_for(node, dot, target)
            plans += [plan, replace(plan, row_chunk=max(plan.tile_rows, plan.row_chunk // 2))]
            plans += [replace(plan, decode="tile" if plan.decode == "panel" else "panel")] * (rows > 1)
            for columns in QuantizedPlan.ALLOWED["tile_columns"]:
                heights = {balanced(rows, limit) for limit in (3, 4, 6)}
                plans += [replace(plan, tile_rows=height, tile_columns=columns) for height in sorted(heights)]
            if rows <= plan.tile_rows:
                plans += [replace(plan, prefetch=distance) for distance in (512, 1024, 4096)]
        return [plan for plan in dict.fromkeys(plans) if not self.validate_plan(node, plan, target)]

    def validate_plan(self, node: Any, plan: Any, target: Target) -> str | None:
        if plan.arithmetic not in [dot.arithmetic for dot in _permitted(node, target.isa)]:
            return f"{plan.arithmetic} is not permitted here"
        dot, isa = _dot(node, plan, target)
        if plan.tile_rows * plan.tile_columns // isa.lanes(_FLOAT32) > isa.registers:
            return "the tile does not fit in the registers"
        if (
            plan.decode == "panel"
            and _wide_bytes(dot, _chunk(node, plan), plan.tile_columns) > _MAX_SCRATCH_BYTES
        ):
            return "its chunks are far larger than any cache"
        return None

    def estimate(self, node: Any, plan: Any, target: Target) -> float:
        return _seconds(node, plan, target) / target.threads

    def remarks(self, node: Any, plan: Any, target: Target) -> list[str]:
        permitted = ", ".join(dot.arithmetic for dot in _permitted(node, target.isa))
        return [f"the weights stay {node.weight_blocks}; inputs may be multiplied as {permitted}"]

    def weight_format(self, node: Any, plan: Any, target: Target) -> None:
        return None

    def workspace_bytes(self, node: Any, plan: Any, target: Target) -> int:
        return _rows(node) * _pitch(node, plan, target) if _is_staged_ahead(node, plan) else 0

    def steps(self, node: Any, plan: Any, target: Target, operands: Operands) -> list[Step]:
        product = Product.of(node, operands.strides)
        if not _is_staged_ahead(node, plan):
            return [_Spans(node, product, plan, target).step(operands)]
        dot, isa = _dot(node, plan, target)
        pitch, rows = _pitch(node, plan, target), max(1, _STAGED_PER_ITEM // max(1, node.depth))
        args = {
            "kernel": stage_rows(isa, _FLOAT32, dot, node.dtype, node.depth % dot.blocks.span),
            "source": operands.x,
            "target": operands.workspace,
            "m": product.m,
            "rows": rows,
            "spans": _spans(node),
            "source_row": product.a.row,
            "target_row": pitch,
            "batch": _batch(product),
            "axes": len(product.batch),
        }
        items = prod(product.batch) * ceil_div(product.m, rows)
        seconds = target.costs.seconds(example(_rows(node)) * _staging_cycles(node, dot, isa))
        strides = [pitch * product.m * prod(product.batch[i + 1 :]) for i in range(len(product.batch))]
        staged = replace(product, a=Matrices(_FLOAT32, tuple(strides), pitch, 4))
        multiply = _Spans(node, staged, plan, target).step(operands.replace(x=operands.workspace))
        return [Step(_stage, args, items, seconds), multiply]


class BlockFullyConnected(FullyConnected, BlockGemm):
    name = "block_quantized_fully_connected"
    key = replace(BlockGemm.key, nodes=FullyConnected.key.nodes)
    weight_format = BlockGemm.weight_format


def _rows(node: Any) -> int:
    return prod(node.output_shape[:-1])  # type: ignore[no-any-return]


def _spans(node: Any) -> int:
    return ceil_div(node.depth, node.blocks.span)


def _chunk(node: Any, plan: QuantizedPlan) -> int:
    return min(plan.depth_chunk, _spans(node)) if plan.arithmetic == "float32" else _spans(node)


def _batch(product: Product) -> np.ndarray:
    """For each batch axis, fastest first: its extent, and the input's stride."""
    return table(list(zip(product.batch, product.a.batch, strict=True))[::-1])


def _permitted(node: Any, isa: Isa) -> list[BlockDot]:
    """The dots that the node allows and `isa` has, the most exact first."""
    level, names = node.blocks.accuracy_level, ["float32"]
    if 0 < _spans(node) <= MAX_SPANS:
        names += ["int16"] * (level >= 2 or node.may_round) + ["int8"] * (level == 4)
    found = (block_dot(name, node.blocks, dots.for_integers(isa)) for name in names)
    return [dot for dot in found if dot is not None]


def _dot(node: Any, plan: QuantizedPlan, target: Target) -> tuple[BlockDot, Isa]:
    isa = dots.for_integers(target.isa)  # codes are decoded as integers
    dot = block_dot(plan.arithmetic, node.blocks, isa)
    assert dot is not None
    return dot, isa


def _is_staged_ahead(node: Any, plan: QuantizedPlan) -> bool:
    return bool(node.depth % node.blocks.span) or (plan.decode == "panel" and plan.arithmetic != "float32")


def _pitch(node: Any, plan: QuantizedPlan, target: Target) -> int:
    return odd_lines(row_bytes(_dot(node, plan, target)[0], _spans(node)))


def _wide_bytes(dot: BlockDot, spans: int, columns: int) -> int:
    return spans * dot.wide_vectors * 4 * columns


def _tile(dot: BlockDot, isa: Isa, rows: int, outputs: int) -> tuple[str, int, int]:
    """Where weights are decoded, and the tile's rows and columns. Measured on Ice Lake and Zen 3."""
    lanes, is_float, is_roomy = isa.lanes(_FLOAT32), dot.arithmetic == "float32", isa.registers >= 32
    is_few = rows <= (4 if not is_roomy else 10 if is_float else 6)
    if is_few:  # each 16 outputs are a stream from memory, and three or four of those draw the most
        vectors, sums = 8 if rows == 1 and not is_float else 4 if rows <= 1 + is_roomy else 2, 12
        if not (is_float or is_roomy):  # sums that wait in L1 cost less than a single stream does
            vectors, sums = 3 * PANEL // lanes if rows == 1 else 4, 16
    else:  # an integer dot holds a span's sums beside the tile's, unless those wait in L1
        vectors, sums = (2, 12) if not is_roomy else (4, 24) if is_float else (3, 12)
    columns = balanced(outputs, min(max(PANEL, vectors * lanes), 4 * PANEL), PANEL)
    height = min(6, max(1, sums // (columns // lanes)))
    return "tile" if is_few else "panel", balanced(rows, height) if rows < height**2 else height, columns


def _plan_for(node: Any, dot: BlockDot, target: Target) -> QuantizedPlan:
    rows = max(1, _rows(node))
    decode, height, columns = _tile(dot, dots.for_integers(target.isa), rows, node.out_channels)
    is_one_stream = target.costs.streams == 1 and rows <= 2 and dot.arithmetic != "float32"
    columns, prefetch = (PANEL, 4096) if is_one_stream else (columns, 2048)
    is_cut = dot.arithmetic == "float32" and decode == "panel"
    depth = balanced(_spans(node), _WIDE_DEPTH // dot.blocks.span if is_cut else MAX_SPANS, 4)
    room = min(target.l2_bytes // 2, 512 << 10) // row_bytes(dot, depth)
    decode = "tile" if _wide_bytes(dot, depth, columns) > _MAX_SCRATCH_BYTES else decode
    row_chunk = balanced(rows, min(room, 1008), height)
    return QuantizedPlan(dot.arithmetic, decode, height, columns, row_chunk, depth, prefetch)


def _staging_cycles(node: Any, dot: BlockDot, isa: Isa) -> float:
    """For one row."""
    return float(node.depth / isa.lanes(_FLOAT32) * (1 if dot.arithmetic == "float32" else 6))


def _seconds(node: Any, plan: QuantizedPlan, target: Target) -> float:
    """On one thread: the instructions, or the weights' way from memory, where a model's layers are."""
    dot, isa = _dot(node, plan, target)
    costs, rows, span = target.costs, example(_rows(node)), dot.blocks.span
    # Instructions for one span of one vector of outputs.
    decoding = dot.blocks.packs * (dot.per_pack * (2 if dot.in_lane > 1 else 2.5) - 2 * (dot.in_lane > 1)) + 4
    products = span / costs.rates[dot.name] + 3
    if isinstance(dot, Int8Blocks):
        products *= 1 + 1 / SPANS_PER_REFINEMENT
    decodings = ceil_div(rows, plan.row_chunk if plan.decode == "panel" else plan.tile_rows)
    count = _spans(node) * ceil_div(node.out_channels, isa.lanes(_FLOAT32))
    compute = count * (decodings * decoding + rows * products) / costs.fmas + rows * _staging_cycles(
        node, dot, isa
    )
    memory = prod(node.blocks.stored_shape(node.weight_shape)) / costs.from_memory
    return costs.seconds(cost.overlapped(compute, memory) + costs.matrix)


@task(fields("kernel source target m rows spans source_row target_row batch axes"))
def _stage(args: Record, frame: int, item: int, scratch: int) -> None:
    index, part = divmod(item, ceil_div(args.m, args.rows))
    top = part * args.rows
    source = resolve(frame, args.source) + top * args.source_row
    target = resolve(frame, args.target) + (index * args.m + top) * args.target_row
    batch = pointer(args.batch, np.int64)
    for axis in range(args.axes):
        index, place = divmod(index, batch[2 * axis])
        source += place * batch[2 * axis + 1]
    rows = min(args.rows, args.m - top)
    call(args.kernel, source, target, 1, rows, args.spans, 0, args.source_row, 0, 0, args.target_row, 0)


class _Spans(Blocks):
    """The step that multiplies."""

    def __init__(self, node: Any, product: Product, plan: QuantizedPlan, target: Target) -> None:
        self.node, self.own, spans = node, plan, _spans(node)
        tile = plan.tile_rows, plan.tile_columns
        chunk = max(4, _chunk(node, plan))
        chunks = plan.row_chunk, balanced(product.n, 8192, plan.tile_columns), chunk
        super().__init__(
            replace(product, k=spans), GemmPlan(RESHAPED_ONLY_RHS, *tile, *chunks, plan.prefetch), target
        )
        self.block_dot, self.isa = _dot(node, plan, target)
        self.seconds, self.is_packed = _seconds(node, plan, target), True

    def _items_wanted(self, matrices: int) -> int:
        """Each item begins its streams anew, so it is long, or a thread's only one."""
        wanted, threads = super()._items_wanted(matrices), self.target.threads
        if self.own.decode == "panel":
            return wanted
        stored = prod(self.node.blocks.stored_shape(self.node.weight_shape))
        tiles = matrices * ceil_div(example(self.product.m), self.own.tile_rows)
        return min(wanted, threads * max(1, tiles * stored // (threads * _ITEM_BYTES)))

    def _place_left(self) -> np.dtype:
        a, dot, args = self.product.a, self.block_dot, self.args
        args["a_row"] = self.strides["a_row"] = a.row
        args["a_step"] = dot.input_bytes
        is_in_place = self.own.decode == "tile" and a.dtype == dot.input_dtype
        if not (is_in_place or _is_staged_ahead(self.node, self.own)):
            self.strides["a_row"] = odd_lines(row_bytes(dot, self.plan.depth_chunk))
            args["a_step"] = dot.blocks.span * a.dtype.itemsize
            args["packed_a"] = self.scratch.take(args["row_chunk"] * self.strides["a_row"])
            args["copy_a"] = stage_rows(self.isa, _FLOAT32, dot, a.dtype, 0)
        return dot.input_dtype

    def _place_right(self) -> np.dtype:
        record = self.node.blocks.record.itemsize
        panel = self.product.k * record
        self.strides |= {"b_column": panel, "b_panel": self.plan.tile_columns // PANEL * panel}
        self.args |= {"b_panel": self.strides["b_panel"], "b_step": record, "group": 1}
        return np.dtype(np.uint8)

    def _tile(self, epilogue: Epilogue, a_type: np.dtype, b_type: np.dtype) -> Tile:
        plan, args, dot, width = self.plan, self.args, self.block_dot, self.plan.tile_columns
        rows = balanced(example(args["rows_per_item"]), args["row_chunk"], plan.tile_rows)
        is_wide = self.own.decode == "panel"
        # The tiles down a widened panel share the prefetching of the next one.
        args["ahead"] = self.strides["b_panel"] if is_wide else plan.prefetch
        args["ahead_step"] = ceil_div(args["b_step"], ceil_div(rows, plan.tile_rows) if is_wide else 1)
        lines = ceil_div(args["ahead_step"], CACHE_LINE) if args["ahead"] else 0
        tile = Tile(plan.tile_rows, width, Strided, dot, epilogue, a_type, b_type, width, lines)
        if is_wide:
            tile = replace(tile, wide_dtype=dot.input_dtype)
            args["spare"] = self.scratch.take(_wide_bytes(dot, plan.depth_chunk, width))
        return tile

    def _generator(self) -> Generator:
        return by_blocks
