"""Attention whose two products go through int16, where the precision permits it.

Keys, queries and each query's weights have scales of their own. The values of a block of keys share one for
each element of a head. A block with anything that would not round takes the float product.
"""

from dataclasses import replace

import numpy as np

from ...compile.drivers import ceil_div
from ...machine.isa import Isa
from ...problem.attention import AttentionNode
from ...runtime.memory import odd_lines
from ..copying import moves
from ..family import Target
from ..tile import cost
from ..tile.addressing import Strided
from ..tile.choice import rounded_arithmetic
from ..tile.dots import Dot
from ..tile.epilogue import Epilogue
from ..tile.generator import Tile, by_rows
from ..tile.rounding import MAX_DEPTH, round_columns, round_rows
from .drivers import MAX_VECTORS
from .families import ByQueries, QueriesPlan, keys_seen
from .record import AttentionRecord, matrices_of

_MARGIN = 1.12  # by which the estimate was too hopeful beside that of floats, on Zen 4
_INT16 = np.dtype(np.int16)


class RoundedByQueries(ByQueries):
    name = "rounded attention"

    def arithmetic(self, node: AttentionNode, plan: QueriesPlan, target: Target) -> str:
        return "int16"

    def decline(self, node: AttentionNode, target: Target) -> str | None:
        if not node.may_round:
            return "needs float32 operands, and precision 'high' or 'medium'"
        if not (0 < node.q_shape[-1] <= MAX_DEPTH and node.v_shape[-1]):
            return f"needs heads of 1 to {MAX_DEPTH} elements"
        return super().decline(node, target)

    def plans(self, node: AttentionNode, target: Target) -> list[QueriesPlan]:
        return [
            replace(plan, panels=8) for plan in super().plans(node, target)
        ]  # they share a block's rounding

    def validate_plan(self, node: AttentionNode, plan: QueriesPlan, target: Target) -> str | None:
        too_long = f"needs blocks of at most {MAX_DEPTH} keys" if plan.block > MAX_DEPTH else None
        return too_long or super().validate_plan(node, plan, target)

    def _dot(self, isa: Isa) -> Dot:
        how = rounded_arithmetic(isa)
        return (
            how.dot if how.lanes == isa.lanes(np.float32) else Dot(False)
        )  # half as wide is as slow as floats

    def _cycles(self, node: AttentionNode, plan: QueriesPlan, target: Target) -> tuple[float, int]:
        costs, lanes, (cycles, items) = (
            target.costs,
            target.isa.lanes(np.float32),
            super()._cycles(node, plan, target),
        )
        size, value_size, keys = node.q_shape[-1], node.v_shape[-1], keys_seen(node, plan.vectors * lanes)
        vectors = ceil_div(node.group * node.queries, lanes)
        scaling = (
            costs.scaling * (1 + value_size / plan.block) + 2 * costs.rounding
        ) * keys + costs.rounding * size
        per_key = (
            cost.rounding(costs, 1, ceil_div(size + value_size, lanes)) + costs.transpose * value_size / lanes
        )
        rounds = ceil_div(vectors, plan.vectors * plan.panels)
        return _MARGIN * (cycles + matrices_of(node) * (vectors * scaling + rounds * keys * per_key)), items

    def _add_rounding(
        self, record: AttentionRecord, plan: QueriesPlan, panels: int, widths: set[int]
    ) -> None:
        args, isa, work, take = record.args, record.isa, record.work, record.scratch.take
        for name in ("k", "v"):
            if args[name]["element"] != work.itemsize:
                record.stage(name)
        how, pitch = rounded_arithmetic(isa), args["width"] * work.itemsize
        size, value_size = int(args["q"]["size"]), int(args["v"]["size"])

        def left(rows: int, depth: int) -> dict[str, int]:
            row = odd_lines(2 * ceil_div(depth, args["lanes"]) * args["lanes"])
            return {"rows": take(rows * row), "pitch": row, "scales": take(4 * rows)}

        def strides(side: dict[str, int]) -> dict[str, int]:
            return {"a_row": side["pitch"], "a_step": 4, "b_step": pitch, "c_row": pitch}

        epilogue = Epilogue(("scale", "row_scale", "residual"), work, work)
        tiles = [
            Tile(plan.rows, n * args["lanes"], Strided, how.dot, epilogue, _INT16, _INT16)
            for n in range(1, MAX_VECTORS + 1)
        ]
        keys, values = left(plan.block, size), left(value_size, plan.block)
        query_bytes, turned_pitch = (ceil_div(size, 2) + 1) * pitch, odd_lines(plan.block * work.itemsize)
        args["rounding"] = {
            "round_rows": round_rows(how.isa, work),
            "round_columns": round_columns(how.isa, work),
            "turn": moves.copier(isa, work, work),
            "turned": take(value_size * turned_pitch),
            "turned_pitch": turned_pitch,
            "queries": take(panels * query_bytes),
            "query_bytes": query_bytes,
            "weights": take((ceil_div(plan.block, 2) + 1) * pitch),
            "flags": take(8 * panels),
            "tiles": [
                by_rows(how.isa, np.int32, tile) if n in widths else 0 for n, tile in enumerate(tiles, 1)
            ],
            "keys": keys,
            "values": values,
            "score_strides": strides(keys),
            "value_strides": strides(values),
        }
