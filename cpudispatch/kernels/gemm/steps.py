"""From a product and its plan to native steps: which kernels, what lies where, and how the work is cut."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from ...base.symbols import example, is_symbolic, least, surely_equal, upper
from ...compile.compiler import Generator
from ...compile.drivers import ceil_div
from ...machine.isa import CACHE_LINE, Isa
from ...runtime.memory import odd_lines
from ...runtime.program import Step
from ..copying import moves
from ..extents import balanced, stretched, table
from ..family import Target
from ..operands import Operands
from ..tile.addressing import Strided
from ..tile.choice import TILES_TO_WIDEN
from ..tile.epilogue import Epilogue, finish
from ..tile.finishing import RECORD_BYTES, Centring, Finishing, Scratch
from ..tile.generator import UNROLL, Tile, by_columns, by_rows
from ..tile.outlier_split import by_split_rows
from ..tile.panels import Panels
from ..tile.walks import InputBlock, Skipping, may_split, splitting
from .driver import multiply
from .product import NATIVE, RESHAPED, GemmPlan, Product
from .rules import seconds_on_one_thread

# A thread should get several items, so that one that is held up can be relieved, and an item should be long
# beside the 0.1 µs that claiming it takes.
_ITEMS_PER_THREAD = 4
_MIN_ITEM_SECONDS = 4e-6
_MAX_ITEM_SECONDS = 0.15  # Ctrl-C waits for an item's end, but smaller ones pack their operands more often
_MAX_SHARED_ITEM_SECONDS = 0.012  # so that a slowed core is relieved; 8% faster at 2048³ than one item each
_MAX_PARTIAL_SUMS = 1 << 20  # that wait in the scratch for the next chunk of the depth
_FINISH_BYTES = 128 << 10  # of sums that are finished at a time, while they are still in L2


def _abreast(plan: GemmPlan, isa: Isa, product: Product) -> int:
    """How many of a plan's streams are whole panels, with sums of their own. Parts of a panel are short."""
    sums = plan.tile_rows * ceil_div(plan.tile_columns, isa.lanes(product.sum_dtype))
    fitting = [
        n for n in range(2, plan.streams + 1) if plan.streams % n == 0 and n * sums <= isa.registers // 2
    ]
    return max(fitting, default=1) if plan.prefetch == 0 and product.is_rhs_constant else 1


class Blocks:
    """The step that multiplies. `panels` is how the weights lie if they are packed already."""

    def __init__(
        self, product: Product, plan: GemmPlan, target: Target, panels: Panels | None = None
    ) -> None:
        self.product, self.target, self.panels = product, target, panels
        self.is_packed = panels is not None
        self.isa = product.kernel_isa(target.isa)
        self.dot = product.dot(plan.kernel, self.isa)
        self.seconds = seconds_on_one_thread(product, target)
        abreast = _abreast(plan, self.isa, product) if panels else 1
        # A chunk that holds all of a symbolic extent's example holds all of its sizes.
        depth = upper(product.k) if plan.depth_chunk >= example(product.k) else plan.depth_chunk
        unit = max(4, self.dot.group)
        self.plan = replace(
            plan,
            tile_columns=abreast * plan.tile_columns,
            streams=plan.streams // abreast,
            depth_chunk=max(1, ceil_div(depth, unit)) * unit,
            row_chunk=balanced(stretched(plan.row_chunk, product.m), 1 << 30, plan.tile_rows),
            column_chunk=max(plan.column_chunk, stretched(plan.column_chunk, product.n)),
        )
        self.is_cut = self.plan.depth_chunk < upper(product.k)
        self.scratch = Scratch()
        self.strides: dict[str, int] = {}
        self.args: dict[str, Any] = {"strides": self.strides}

    def step(self, operands: Operands, centring: Centring | None = None) -> Step:
        product, plan, args = self.product, self.plan, self.args
        args |= {
            "a": operands.x,
            "b": operands.weights,
            "y": operands.y,
            "m": product.m,
            "n": product.n,
            "k": product.k,
            "is_lower": product.is_lower,
            "depth_chunk": plan.depth_chunk,
            "tile_rows": plan.tile_rows,
            "panel_width": plan.tile_columns,
            "group": self.dot.group,
            "y_row": product.y.row,
            "y_size": product.y.dtype.itemsize,
        }
        whole = Finishing.of(product.activation, operands, product.sum_dtype, product.y.dtype, centring)
        early, late = whole.split(product.sum_dtype, is_cut=self.is_cut)
        stored = early.epilogue.output_dtype
        args |= {"early": early.operands, "sum_size": stored.itemsize}
        if late:
            args |= {"late": late.operands, "late_place": self.scratch.take(RECORD_BYTES)}
            args["finish"] = finish(self.isa, stored, late.epilogue)
        keeps_sums = stored.itemsize != product.y.dtype.itemsize
        items = self._cut(keeps_sums=keeps_sums)
        self.strides["c_row"] = product.y.row
        if keeps_sums:
            rows = upper(args["rows_per_item" if self.is_cut else "row_chunk"])
            self.strides["c_row"] = args["sums_row"] = odd_lines(
                upper(args["columns_per_item"]) * stored.itemsize
            )
            args["sums"] = self.scratch.take(rows * args["sums_row"])
        tile = self._tile(early.epilogue, self._place_left(), self._place_right())
        args |= self._kernels(self._generator(), tile)
        if self._splits(tile):
            args["walk"] = splitting(self.isa, product.a.dtype, product.a.dtype, operands)
            args["walk"] |= self._kernels(by_split_rows, tile)
        elif plan.kernel != NATIVE:
            self._skip_zeros(tile, operands)
        self._describe_batch()
        return Step(multiply, args, items, self.seconds, self.scratch.size)

    def _items_wanted(self, matrices: int) -> int:
        threads = self.target.threads
        if threads == 1:
            return max(1, int(self.seconds / _MAX_ITEM_SECONDS))
        # Parts of one matrix each read or pack a B that is not packed already, so then fewer are better.
        each = _ITEMS_PER_THREAD if self.is_packed or matrices > threads else 1
        each *= 2 if self.product.is_lower else 1  # the last rows take twice the mean
        affordable = max(1, int(self.seconds / _MIN_ITEM_SECONDS / threads))
        return max(threads * min(each, affordable), int(self.seconds / _MAX_SHARED_ITEM_SECONDS))

    def parts(self, *, keeps_sums: bool = False) -> tuple[int, int]:
        """Into how many parts each matrix is cut, along its rows and along its columns."""
        plan, threads = self.plan, self.target.threads
        m, n, matrices = example((self.product.m, self.product.n, prod(self.product.batch)))
        wanted, tallest = (
            self._items_wanted(matrices),
            max(plan.row_chunk, _MAX_PARTIAL_SUMS // plan.column_chunk),
        )
        row_parts = ceil_div(upper(self.product.m), tallest) if keeps_sums else 1
        column_parts = ceil_div(upper(self.product.n), plan.column_chunk)
        while True:
            count = matrices * row_parts * column_parts
            is_even = count % threads == 0 or count >= 8 * threads
            can_cut_rows = row_parts < ceil_div(m, plan.tile_rows)
            can_cut_columns = column_parts < ceil_div(n, plan.tile_columns)
            if (count >= wanted and is_even) or not (can_cut_rows or can_cut_columns):
                return row_parts, column_parts
            # Cut where less is packed or read twice. Whole chunks of rows are free if B is packed already.
            is_free = self.is_packed and (row_parts < ceil_div(m, plan.row_chunk) or self.product.is_lower)
            if can_cut_rows and (is_free or m * column_parts > n * row_parts or not can_cut_columns):
                row_parts += 1 + row_parts // 16
            else:
                column_parts += 1 + column_parts // 16

    def _cut(self, *, keeps_sums: bool) -> int:
        """Cut the work into items, and return how many there are."""
        product, plan = self.product, self.plan
        width, matrices = plan.tile_columns, prod(product.batch)
        row_parts, column_parts = self.parts(keeps_sums=keeps_sums)
        rows = ceil_div(product.m, row_parts * plan.tile_rows) * plan.tile_rows
        columns = ceil_div(product.n, column_parts * width) * width
        row_parts = row_parts if is_symbolic(rows) else ceil_div(product.m, rows)
        column_parts = column_parts if is_symbolic(columns) else ceil_div(product.n, columns)
        together = 1
        if row_parts * column_parts == 1:
            together = max(1, example(matrices) // self._items_wanted(example(matrices)))
        row_chunk = min(plan.row_chunk, upper(rows))
        at_once = (
            _FINISH_BYTES // (row_chunk * product.sum_dtype.itemsize) if "late" in self.args else 1 << 30
        )
        self.args |= {
            "matrices": matrices,
            "matrices_per_item": together,
            "rows_per_item": rows,
            "columns_per_item": columns,
            "row_parts": row_parts,
            "column_parts": column_parts,
            "row_chunk": row_chunk,
            "columns_per_call": balanced(upper(columns), at_once, width),
        }
        return ceil_div(matrices, together) * row_parts * column_parts

    def _place_left(self) -> np.dtype:
        """Say how the driver and the kernel walk A. Returns the type that the kernel reads."""
        a, args = self.product.a, self.args
        args |= {"a_row": a.row, "a_step": a.column}
        if self.plan.kernel != RESHAPED:
            self.strides |= {"a_row": a.row, "a_step": a.column}
            return a.dtype
        stored = self.dot.operand_dtype(a.dtype, self.product.sum_dtype)
        self.strides["a_row"] = odd_lines(self.plan.depth_chunk * stored.itemsize)
        args["packed_a"] = self.scratch.take(args["row_chunk"] * self.strides["a_row"])
        args["packed_a_step"] = stored.itemsize
        args["copy_a"] = moves.copier(self.isa, a.dtype, stored)
        return stored

    def _place_right(self) -> np.dtype:
        """Say how the driver and the kernel walk B. Returns the type that the kernel reads."""
        b, width, args, panels = self.product.b, self.plan.tile_columns, self.args, self.panels
        if panels is not None:
            args |= {"b_panel": width // panels.width * panels.panel_bytes, "b_step": panels.row_bytes}
            self.strides["b_panel"] = args["b_panel"]
            return panels.stored_dtype
        args |= {"b_panel": width * b.column, "b_step": self.dot.group * b.row}
        if self.plan.kernel == NATIVE:
            self.strides |= {"b_panel": args["b_panel"], "b_step": b.row, "b_column": b.column}
            return b.dtype
        panels = self.product.panels(self.plan, self.isa)
        self.strides["b_panel"] = pitch = odd_lines(
            self.plan.depth_chunk // self.dot.group * panels.row_bytes
        )
        args["packing"] = panels.packing(pitch)
        args["packed_b"] = self.scratch.take(upper(args["columns_per_item"]) // width * pitch)
        return panels.stored_dtype

    def _tile(self, epilogue: Epilogue, a_type: np.dtype, b_type: np.dtype) -> Tile:
        product, plan, width, args = self.product, self.plan, self.plan.tile_columns, self.args
        tile = Tile(plan.tile_rows, width, Strided, self.dot, epilogue, a_type, b_type)
        if self.panels and self.panels.width < width:
            args["ahead_step"] = self.panels.panel_bytes
            return replace(tile, panel_width=self.panels.width, streams=plan.streams)
        if plan.kernel != NATIVE:
            # The tiles down a panel share the prefetching of as many bytes as the panel has.
            row_bytes = width * self.dot.group * b_type.itemsize
            tiles = ceil_div(
                balanced(example(args["rows_per_item"]), args["row_chunk"], plan.tile_rows), plan.tile_rows
            )
            args["ahead"] = plan.prefetch or self.strides["b_panel"]
            args["ahead_step"] = ceil_div(UNROLL * row_bytes, tiles)
            lines = ceil_div(args["ahead_step"], CACHE_LINE)
            if plan.streams > 1:
                lines = ceil_div(row_bytes, CACHE_LINE) if plan.prefetch else 0
            tile = replace(tile, panel_width=width, prefetch_lines=lines, streams=plan.streams)
            wide = self.dot.operand_dtype(b_type, product.sum_dtype)
            if wide != b_type and tiles >= TILES_TO_WIDEN and plan.streams == 1:
                tile = replace(tile, wide_dtype=wide)
                args["spare"] = self.scratch.take(plan.depth_chunk * width * wide.itemsize)
        return tile

    def _generator(self) -> Generator:
        return by_columns if self.plan.kernel == NATIVE and self.product.takes_dot_products else by_rows

    def _splits(self, tile: Tile) -> bool:
        columns = example(self.args["columns_per_item"])
        is_widened = self.plan.kernel == RESHAPED and tile.wide_dtype is not None
        return (is_widened and self.product.a.has_dense_rows) and all(
            may_split(self.isa, self.dot, tile.weight_dtype, depth, columns)
            for depth in (self.product.k, self.plan.depth_chunk)
        )

    def _skip_zeros(self, tile: Tile, operands: Operands) -> None:
        product, args, panels = (
            self.product,
            self.args,
            self.panels or self.product.panels(self.plan, self.isa),
        )
        # The order of the sums must be the plain tile's, which has a rest if streams differ in length.
        has_even_streams = tile.streams in (1, 2, 4) and surely_equal(product.k % tile.streams, 0)
        if not (has_even_streams and product.a.has_dense_rows and product.may_skip(panels)):
            return
        rows = balanced(example(least(args["rows_per_item"], product.m)), args["row_chunk"])
        columns = example(least(args["columns_per_item"], product.n))
        shape = tile.rows, tile.columns // self.isa.lanes(product.sum_dtype)
        depth = min(self.plan.depth_chunk, example(product.k))
        block = InputBlock(rows, columns // panels.width, depth, shape, tile.columns // panels.width)
        if skipping := Skipping.best(panels, block, self.target):
            args["walk"] = skipping.record(panels, tile, rows, operands)
            args["spare"] = self.scratch.take(skipping.spare_bytes(panels, args["row_chunk"]))
            args["panel_bytes"] = panels.panel_bytes if self.is_packed else self.strides["b_panel"]

    def _kernels(self, generate: Generator, tile: Tile) -> dict[str, Any]:
        n, dtype, kernels = self.product.n, self.product.sum_dtype, {}
        if upper(n) >= tile.columns:
            kernels["kernel"] = generate(self.isa, dtype, tile)
        if is_symbolic(rest := n % tile.columns):
            kernels["tail_kernel"] = generate(self.isa, dtype, replace(tile, is_masked=True))
        elif rest:
            kernels["tail_kernel"] = generate(self.isa, dtype, replace(tile, columns=rest))
        return kernels

    def _describe_batch(self) -> None:
        """The table of `driver.AXIS`."""
        product, axes = self.product, []
        sums = (
            0
            if product.is_rhs_constant or not product.is_quantized
            else product.n * product.sum_dtype.itemsize
        )
        for axis in reversed(range(len(product.batch))):
            extent = product.batch[axis]
            if upper(extent) > 1:
                axes.append(
                    (extent, product.a.batch[axis], product.b.batch[axis], product.y.batch[axis], sums)
                )
            sums *= extent
        self.args |= {"axes": table(axes), "axis_count": len(axes)}
