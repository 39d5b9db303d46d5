"""From a product and its plan to native steps: which kernels, what lies where, and how the work is cut."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from ...codegen import gemm, gemm_passes, moves
from ...machine.isa import CACHE_LINE, Isa
from ...problem.activation import activation_parts
from ...runtime.memory import aligned, odd_lines
from ...runtime.native import ceil_div
from ...runtime.program import Step
from ..family import Operands, Ref, Target, balanced, is_given
from .driver import AXIS, multiply
from .product import NATIVE, RESHAPED, GemmPlan, Product
from .rules import seconds_on_one_thread
from .weights import Panels, packing, weight_shift

# A thread should get several items, so that one that is held up can be relieved, and an item should be long
# beside the 0.1 µs that claiming it takes.
_ITEMS_PER_THREAD = 4
_MIN_ITEM_SECONDS = 4e-6
_MAX_ITEM_SECONDS = 0.15  # Ctrl-C waits for an item's end, but smaller ones pack their operands more often
_MAX_SHARED_ITEM_SECONDS = 0.012  # so that a slowed core is relieved; 8% faster at 2048³ than one item each
_MAX_PARTIAL_SUMS = 1 << 20  # that wait in the scratch for the next chunk of the depth
_TILES_TO_WIDEN = 4  # down one panel; for fewer, each widens narrow weights as it loads them
_FINISH_BYTES = 128 << 10  # of sums that are finished at a time, while they are still in L2


class Blocks:
    """The step that multiplies. `panels` is how the weights lie if they are packed already."""

    def __init__(
        self, product: Product, plan: GemmPlan, target: Target, panels: Panels | None = None
    ) -> None:
        self.product, self.plan, self.target, self.panels = product, plan, target, panels
        self.isa: Isa = product.kernel_isa(target.isa)
        self.group = product.group(plan.kernel, self.isa)
        self.depth = min(plan.depth_chunk, max(4, ceil_div(product.k, 4) * 4))
        self.seconds = seconds_on_one_thread(product, self.isa)
        self._scratch = 0

    def step(self, operands: Operands, column_sums: Ref = 0, row_sums: Ref = 0) -> Step:
        """The sums along the depth are those that `gemm_passes.finish` asks for; both are dense."""
        product, plan = self.product, self.plan
        args: dict[str, Any] = {
            "a": operands.x,
            "b": operands.weights,
            "y": operands.y,
            "m": product.m,
            "n": product.n,
            "k": product.k,
            "row_chunk": plan.row_chunk,
            "depth_chunk": plan.depth_chunk,
            "panel_width": plan.tile_columns,
            "group": self.group,
            "y_row": product.y.row,
            "y_size": product.y.dtype.itemsize,
            "sum_size": product.sum_dtype.itemsize,
        }
        stored = self._place_results(args, operands, column_sums, row_sums)
        items = self._cut(args, keeps_sums=stored.itemsize != product.y.dtype.itemsize)
        strides = {"c_row": product.y.row}
        if stored.itemsize != product.y.dtype.itemsize:
            rows = args["rows_per_item" if plan.depth_chunk < product.k else "row_chunk"]
            strides["c_row"] = args["sums_row"] = odd_lines(args["columns_per_item"] * stored.itemsize)
            args["sums"] = self._reserve(rows * args["sums_row"])
        a_type, b_type = self._place_left(args, strides), self._place_right(args, strides)
        self._generate(args, strides, a_type, b_type, stored)
        args["strides"] = np.array([strides.get(name, 0) for name in gemm.STRIDES], np.int64)
        self._describe_batch(args)
        return Step(multiply, args, items, self.seconds, self._scratch)

    def _reserve(self, size: int) -> int:
        place, self._scratch = self._scratch, self._scratch + aligned(size)
        return place

    def _kernel_dtype(self, dtype: np.dtype) -> np.dtype:
        """The type in which an operand's elements are multiplied."""
        return {1: self.product.sum_dtype, 2: np.dtype(np.int16), 4: dtype}[self.group]

    def _place_results(
        self, args: dict[str, Any], operands: Operands, column_sums: Ref, row_sums: Ref
    ) -> np.dtype:
        """Give the kernel what it can fuse and `finish` the rest. Returns the type that the kernel stores."""
        product, given = self.product, operands.quantization
        sums, output = product.sum_dtype, product.y.dtype
        is_scaled = is_given(given.scale)
        work = output if is_scaled else sums
        activation, constants = activation_parts(product.activation, work)
        needs_pass = (
            is_scaled or is_given(column_sums) or is_given(row_sums) or activation not in (None, "clip")
        )
        # A 16-bit result is rounded once, so it cannot hold sums that are still to be worked on.
        needs_pass |= output != sums and self.plan.depth_chunk < product.k
        args["bias"] = 0 if is_scaled else operands.bias
        if not needs_pass:
            args |= {"addend": operands.residual, "bounds": constants if activation else 0}
            return output

        what = gemm_passes.Finish(
            sum_dtype=sums,
            output_dtype=output,
            activation=activation,
            has_bias=is_scaled and is_given(operands.bias),
            has_residual=is_given(operands.residual),
            has_scale=is_scaled,
            has_input_scale=is_given(given.input_scale),
            input_dtype=product.a.dtype if is_given(given.input_zero_point) else None,
            has_weight_zero=is_given(given.weight_zero_point),
            weight_shift=weight_shift(product, self.group),
        )
        args["finishing"] = {
            "kernel": gemm_passes.finish(self.isa, work, what),
            "constants": constants,
            "residual": operands.residual,
            "bias": operands.bias,
            "scale": given.scale,
            "weight_zero": given.weight_zero_point,
            "column_sums": column_sums,
            "row_sums": row_sums,
            "input_zero": given.input_zero_point,
            "input_scale": given.input_scale,
        }
        return sums

    def _items_wanted(self, matrices: int) -> int:
        threads = self.target.threads
        if threads == 1:
            return max(1, int(self.seconds / _MAX_ITEM_SECONDS))
        # Parts of one matrix each read or pack a B that is not packed already, so then fewer are better.
        each = _ITEMS_PER_THREAD if self.panels is not None or matrices > threads else 1
        affordable = max(1, int(self.seconds / _MIN_ITEM_SECONDS / threads))
        return max(threads * min(each, affordable), int(self.seconds / _MAX_SHARED_ITEM_SECONDS))

    def _parts(self, matrices: int, wanted: int, *, keeps_sums: bool) -> tuple[int, int]:
        """Into how many parts each matrix is cut, along its rows and along its columns."""
        m, n, plan, threads = self.product.m, self.product.n, self.plan, self.target.threads
        tallest = max(plan.row_chunk, _MAX_PARTIAL_SUMS // plan.column_chunk)
        row_parts, column_parts = ceil_div(m, tallest) if keeps_sums else 1, ceil_div(n, plan.column_chunk)
        while True:
            count = matrices * row_parts * column_parts
            is_even = count % threads == 0 or count >= 8 * threads
            can_cut_rows = row_parts < ceil_div(m, plan.tile_rows)
            can_cut_columns = column_parts < ceil_div(n, plan.tile_columns)
            if (count >= wanted and is_even) or not (can_cut_rows or can_cut_columns):
                return row_parts, column_parts
            # Cut where less is packed or read twice. Whole chunks of rows are free if B is packed already.
            is_free = self.panels is not None and row_parts < ceil_div(m, plan.row_chunk)
            if can_cut_rows and (is_free or m * column_parts > n * row_parts or not can_cut_columns):
                row_parts += 1 + row_parts // 16
            else:
                column_parts += 1 + column_parts // 16

    def _cut(self, args: dict[str, Any], *, keeps_sums: bool) -> int:
        """Cut the work into items, and return how many there are."""
        product, plan = self.product, self.plan
        m, n, width, matrices = product.m, product.n, plan.tile_columns, max(1, prod(product.batch))
        wanted = self._items_wanted(matrices)
        row_parts, column_parts = self._parts(matrices, wanted, keeps_sums=keeps_sums)
        rows = ceil_div(ceil_div(m, row_parts), plan.tile_rows) * plan.tile_rows
        columns = ceil_div(ceil_div(n, column_parts), width) * width
        args["row_chunk"] = balanced(rows, plan.row_chunk, plan.tile_rows)
        row_parts, column_parts = ceil_div(m, rows), ceil_div(n, columns)
        matrices_per_item = max(1, matrices // wanted) if row_parts * column_parts == 1 else 1
        at_once = _FINISH_BYTES // (args["row_chunk"] * product.sum_dtype.itemsize)
        args |= {
            "matrices": matrices,
            "matrices_per_item": matrices_per_item,
            "rows_per_item": rows,
            "columns_per_item": columns,
            "row_parts": row_parts,
            "column_parts": column_parts,
            "columns_per_call": balanced(columns, at_once, width) if "finishing" in args else columns,
        }
        return ceil_div(matrices, matrices_per_item) * row_parts * column_parts

    def _place_left(self, args: dict[str, Any], strides: dict[str, int]) -> np.dtype:
        """Say how the driver and the kernel walk A. Returns the type that the kernel reads."""
        a = self.product.a
        args |= {"a_row": a.row, "a_step": a.column}
        if self.plan.kernel != RESHAPED:
            strides |= {"a_row": a.row, "a_step": a.column}
            return a.dtype
        stored = self._kernel_dtype(a.dtype)
        strides["a_row"] = args["packed_a_row"] = odd_lines(self.depth * stored.itemsize)
        args["packed_a"] = self._reserve(args["row_chunk"] * strides["a_row"])
        args["packed_a_step"] = stored.itemsize
        args["copy_a"] = moves.copy(self.isa, stored, a.dtype, stored)
        return stored

    def _place_right(self, args: dict[str, Any], strides: dict[str, int]) -> np.dtype:
        """Say how the driver and the kernel walk B. Returns the type that the kernel reads."""
        b, width, group = self.product.b, self.plan.tile_columns, self.group
        stored = b.dtype
        if self.panels is not None:
            args |= {"b_panel": self.panels.panel_bytes, "b_step": width * group * stored.itemsize}
        else:
            args |= {"b_panel": width * b.column, "b_step": group * b.row}
        panel_bytes = args["b_panel"]
        if self.plan.kernel == NATIVE:
            strides |= {"b_step": b.row, "b_column": b.column}
        elif self.panels is None:
            stored = b.dtype if group > 1 else self.product.sum_dtype
            panel_bytes = odd_lines(self.depth * width * stored.itemsize)
            flips = weight_shift(self.product, group) != 0
            args["packing"] = packing(self.isa, b, stored, width, group, flips, panel_bytes)
            args["packed_b"] = self._reserve(args["columns_per_item"] // width * panel_bytes)
        strides["b_panel"] = args["kernel_panel"] = panel_bytes
        return stored

    def _generate(
        self,
        args: dict[str, Any],
        strides: dict[str, int],
        a_type: np.dtype,
        b_type: np.dtype,
        stored: np.dtype,
    ) -> None:
        product, plan, width = self.product, self.plan, self.plan.tile_columns
        tile = gemm.Tile(plan.tile_rows, width, a_type, b_type, stored)
        generate = gemm.by_rows
        if plan.kernel != NATIVE:
            # The tiles down a panel share the prefetching of as many bytes as the panel has.
            consumed = gemm.UNROLL * width * self.group * b_type.itemsize
            tiles = ceil_div(min(product.m, args["row_chunk"]), plan.tile_rows)
            strides |= {"ahead": plan.prefetch or strides["b_panel"], "ahead_step": ceil_div(consumed, tiles)}
            lines = ceil_div(strides["ahead_step"], CACHE_LINE)
            if plan.streams > 1:
                lines = ceil_div(consumed // gemm.UNROLL, CACHE_LINE) if plan.prefetch else 0
            tile = replace(
                tile, panel_width=width, group=self.group, prefetch_lines=lines, streams=plan.streams
            )
            wide = self._kernel_dtype(b_type)
            if wide != b_type and tiles >= _TILES_TO_WIDEN and plan.streams == 1:
                tile = replace(tile, wide_dtype=wide)
                args["wide_panel"] = self._reserve(self.depth * width * wide.itemsize)
        elif product.takes_dot_products:
            generate = gemm.by_columns
        if product.n >= width:
            args["kernel"] = generate(self.isa, product.sum_dtype, tile)
        if product.n % width:
            args["tail_kernel"] = generate(
                self.isa, product.sum_dtype, replace(tile, columns=product.n % width)
            )

    def _describe_batch(self, args: dict[str, Any]) -> None:
        product = self.product
        axes = []
        sums = 0 if product.is_rhs_constant else product.n * product.sum_dtype.itemsize
        for axis in reversed(range(len(product.batch))):
            extent = product.batch[axis]
            if extent > 1:
                axes.append(
                    (extent, product.a.batch[axis], product.b.batch[axis], product.y.batch[axis], sums)
                )
            sums *= extent
        args |= {"axes": np.array(axes, AXIS), "axis_count": len(axes)}
