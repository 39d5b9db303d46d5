"""The two forms of attention: `brgemm_<isa>` for many queries, and `jit_<isa>` for a few."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from ...base.symbols import example, is_symbolic, least, lower, most, upper
from ...compile.drivers import ceil_div
from ...impl_type import ImplDescType
from ...machine.isa import CACHE_LINE, Isa
from ...problem.attention import AttentionNode
from ...runtime.program import Step
from ..copying import moves
from ..extents import balanced, sample
from ..family import Family, Plan, Target
from ..key import Key
from ..operands import Operands
from ..tile import cost
from ..tile.choice import TILE_BOUNDS, best_tile, register_tiles, validate_tile
from ..tile.dots import Dot
from ..tile.generator import by_rows
from . import drivers, softmax, streaming
from .record import AttentionRecord, matrices_of, work_dtype

_MAX_KEYS = 2**30  # kernels count them in int32
_MAX_SIZE = 1 << 14  # of a head, which bounds the scratch
_WEIGHING = 9  # cycles for a vector of scores: some eighteen operations on two ports
_LINES_AHEAD = 2  # for every few words of a tile; 1 and 4 were up to 10% slower on 128 tokens
_MAX_LINES_AHEAD = 16  # of a token
# Keys with other heads between them crowd into a few cache sets. Enough panels share gathering a block.
_QUERIES_TO_GATHER, _PANELS_TO_GATHER = 256, 8
_ITEMS_PER_THREAD = 6  # so that a thread that is held up, or has the longer causal rows, can be relieved


class _Attention(Family):
    key = Key(frozenset({"AttentionNode"}))

    def decline(self, node: AttentionNode, target: Target) -> str | None:
        if upper(node.keys) > _MAX_KEYS:
            return f"needs at most {_MAX_KEYS} keys"
        if upper(max(node.q_shape[-1], node.v_shape[-1])) > _MAX_SIZE:
            return f"needs heads of at most {_MAX_SIZE} elements"
        if node.mask_dtype.itemsize > work_dtype(node).itemsize:
            return f"needs a mask that {work_dtype(node)} holds, got {node.mask_dtype}"
        return None

    def estimate(self, node: AttentionNode, plan: Any, target: Target) -> float:
        cycles, items = self._cycles(node, plan, target)
        return cost.on_threads(cycles + items * target.costs.item, max(items, 1), 0, target)

    def _cycles(self, node: AttentionNode, plan: Any, target: Target) -> tuple[float, int]:
        """All the work, and into how many items it can be cut."""
        raise NotImplementedError


def keys_seen(node: AttentionNode, rows: int) -> float:
    """How many keys a run of so many rows goes through, on average."""
    own = node.visible_scores / max(node.queries, 1)
    return min(node.keys, own + node.causal * min(rows, node.queries) / 2)


def _kv_bytes(node: AttentionNode) -> int:
    """Of one token in one head."""
    return (node.k_shape[-1] + node.v_shape[-1]) * node.kv_dtype.itemsize


def _lies_apart(side: dict[str, Any]) -> bool:
    return not is_symbolic(side["token"]) and side["token"] > side["size"] * side["element"]


@dataclass(frozen=True)
class QueriesPlan(Plan):
    rows: int  # of the tile: keys in one product, and elements of a value in the other
    vectors: int  # of queries, which make a panel
    block: int  # keys
    panels: int  # that meet a block of keys while it is in cache

    ALLOWED = TILE_BOUNDS | {"block": range(1, 1025), "panels": range(1, 17)}


class ByQueries(_Attention):
    name = "attention"
    flags = ImplDescType.brgemm
    plan_type = QueriesPlan

    def plans(self, node: AttentionNode, target: Target) -> list[QueriesPlan]:
        isa = target.isa
        needed = ceil_div(node.group * node.queries, isa.lanes(work_dtype(node)))
        # Tokens often come in powers of two, which leave no narrow panel if the width is one too.
        rows, vectors = best_tile(isa, target.costs, self._dot(target.isa), 1 << 20, min(needed, 4))
        # Scores take half of L1, beside a panel of queries and the keys that pass.
        block = min(target.l1_bytes // 2 // (vectors * isa.vector_bytes), 256)
        return [QueriesPlan(rows, vectors, max(block // (2 * rows), 1) * 2 * rows, 4)]

    def variants(self, node: AttentionNode, target: Target) -> list[QueriesPlan]:
        (plan,) = self.plans(node, target)
        tiles = register_tiles(target.isa, self._dot(target.isa), 1 << 20)
        return [
            *(
                replace(plan, block=block, panels=panels)
                for block in (48, 96, 192, 384)
                for panels in (1, 4, 8)
            ),
            *(replace(plan, rows=rows, vectors=vectors) for rows, vectors in tiles),
        ]

    def validate_plan(self, node: AttentionNode, plan: QueriesPlan, target: Target) -> str | None:
        return validate_tile(target.isa, plan.rows, plan.vectors)

    def _dot(self, isa: Isa) -> Dot:
        return Dot(isa.has_fma)

    def _add_rounding(
        self, record: AttentionRecord, plan: QueriesPlan, panels: int, widths: set[int]
    ) -> None:
        """For a subclass that multiplies through int16. `widths` are those of the tiles, in vectors."""

    def _cycles(self, node: AttentionNode, plan: QueriesPlan, target: Target) -> tuple[float, int]:
        costs, lanes, dot = target.costs, target.isa.lanes(work_dtype(node)), self._dot(target.isa)
        rows, size, value_size = node.group * node.queries, node.q_shape[-1], node.v_shape[-1]
        vectors, keys = ceil_div(rows, lanes), keys_seen(node, plan.vectors * lanes)
        panels, tile = ceil_div(vectors, plan.vectors), (plan.rows, plan.vectors)
        block = max(1, min(plan.block, node.keys))
        per_block = cost.product(costs, dot, tile, block, vectors, size, 1)
        per_block += cost.product(costs, dot, tile, max(value_size, 1), vectors, block, 1)
        per_block += vectors * block * (_WEIGHING + costs.transpose * (node.mask_shape is not None))
        turning = cost.move(costs, rows * (size + value_size), node.queries, lanes, transposes=True)
        reading = cost.stream(keys * _kv_bytes(node), target) * ceil_div(panels, plan.panels)
        ends = turning + vectors * (size + 2 * value_size) + panels * 8 * costs.call
        each = cost.overlapped(per_block * keys / block, reading) + ends
        return matrices_of(node) * each, matrices_of(node) * panels

    def steps(self, node: AttentionNode, plan: QueriesPlan, target: Target, operands: Operands) -> list[Step]:
        isa, rows, typical = target.isa, node.group * node.queries, sample(node)
        record = AttentionRecord(node, isa, operands, plan.block, plan.vectors, along_keys=False)
        args, work = record.args, record.work
        lanes, width, pitch = args["lanes"], args["width"], args["width"] * work.itemsize
        cycles, items = self._cycles(typical, plan, target)
        affordable = items // (_ITEMS_PER_THREAD * target.threads) if target.threads > 1 else items
        panels = balanced(ceil_div(upper(rows), width), min(_QUERIES_TO_GATHER // width, affordable))
        gathers = panels >= _PANELS_TO_GATHER and all(_lies_apart(args[name]) for name in "kv")
        if not gathers:
            panels = balanced(ceil_div(upper(rows), width), min(plan.panels, affordable))
        record.take(states=panels, blocks=1)
        for name in ("k", "v"):
            if gathers or node.kv_dtype != work:
                record.stage(name)

        # A whole panel's tile, and the last panel's.
        counts = range(ceil_div(lower(rows), lanes), ceil_div(upper(rows), lanes) + 1)[: plan.vectors]
        widths = {(count - 1) % plan.vectors + 1 for count in counts} | {min(plan.vectors, counts[-1])}
        self._add_rounding(record, plan, panels, widths)
        k, v = args["k"], args["v"]
        k_element, v_element = (work.itemsize if "copy" in side else side["element"] for side in (k, v))
        tiles = [
            by_rows(isa, work, record.tile(plan.rows, vectors * lanes, work, prefetch_lines=_LINES_AHEAD))
            if vectors in widths
            else 0
            for vectors in range(1, drivers.MAX_VECTORS + 1)
        ]
        args["y"]["copy"] = moves.copier(isa, work, node.output_dtype)
        args |= {
            "rows_per_item": panels * width,
            "row_parts": ceil_div(rows, panels * width),
            "tiles": tiles,
            "end": softmax.divide(isa, work, plan.vectors),
            "score_strides": {"a_row": k["pitch"], "a_step": k_element, "b_step": pitch, "c_row": pitch},
            "value_strides": {"a_row": v_element, "a_step": v["pitch"], "b_step": pitch, "c_row": pitch},
            "ahead_step": 0 if gathers else _LINES_AHEAD * CACHE_LINE,
        }
        count, seconds = matrices_of(node) * args["row_parts"], target.costs.seconds(cycles)
        return [Step(drivers.by_queries, args, count, seconds, record.scratch.size)]


@dataclass(frozen=True)
class KeysPlan(Plan):
    rows: int  # of both tiles: queries
    block: int  # keys
    parts: int  # of the keys, for threads to share out

    ALLOWED = {"rows": range(1, 5), "block": range(16, 1025, 16), "parts": range(1, 65)}


class ByKeys(_Attention):
    name = "attention_by_keys"
    flags = ImplDescType.jit
    plan_type = KeysPlan

    _MAX_ROWS = 12  # in an item
    _BLOCK_BYTES = 128 << 10  # of keys and values, so that each stream is some pages long
    _MIN_PART_BYTES = 128 << 10  # of keys and values: some 10 µs, beside which merging costs little
    # Matrices are cut until there are so many, whatever the thread count, on which no bit may depend.
    _ITEMS = 32

    def plans(self, node: AttentionNode, target: Target) -> list[KeysPlan]:
        rows = balanced(node.group * node.queries, 4 if target.isa.registers > 16 else 3)
        block = min(max(self._BLOCK_BYTES // max(_kv_bytes(node), 1), 64), 512) // 16 * 16
        return [KeysPlan(rows, block, self._usual_parts(node))]

    def _usual_parts(self, node: AttentionNode) -> int:
        typical = sample(node)
        wanted = ceil_div(self._ITEMS, max(1, matrices_of(typical) * self._row_parts(typical)))
        keys = node.keys if node.window is None else least(node.keys, node.window)
        return most(1, least(wanted, keys * _kv_bytes(typical) // self._MIN_PART_BYTES))

    def _parts(self, node: AttentionNode, plan: KeysPlan) -> int:
        """A plan for a short cache also serves a long one, which needs more parts."""
        is_long = upper(node.keys) > 2 * example(node.keys)
        return most(plan.parts, self._usual_parts(node)) if is_long else plan.parts

    def variants(self, node: AttentionNode, target: Target) -> list[KeysPlan]:
        (plan,) = self.plans(node, target)
        choices = itertools.product({plan.rows, ceil_div(plan.rows, 2)}, (64, 128, 256, 512), {1, plan.parts})
        return [KeysPlan(*choice) for choice in choices]

    def _row_parts(self, node: AttentionNode) -> int:
        return ceil_div(node.group * node.queries, self._rows_per_item(node))

    def _rows_per_item(self, node: AttentionNode) -> int:
        return balanced(upper(node.group * node.queries), self._MAX_ROWS)

    @staticmethod
    def _vectors(plan: KeysPlan, target: Target) -> int:
        """The most in a tile of sums."""
        room = (target.isa.registers - 1 - (not target.isa.has_fma)) // plan.rows - 1
        return 8 if room >= 8 else 4 if room >= 4 else 2

    def _cycles(self, node: AttentionNode, plan: KeysPlan, target: Target) -> tuple[float, int]:
        costs, lanes, dot = target.costs, target.isa.lanes(work_dtype(node)), Dot(target.isa.has_fma)
        rows, parts = self._rows_per_item(node), matrices_of(node) * self._row_parts(node)
        size, value_vectors = node.q_shape[-1], ceil_div(node.v_shape[-1], lanes)
        keys, vectors, block = keys_seen(node, rows), self._vectors(plan, target), plan.block
        # Adding up the lanes of a score takes two shuffles and an addition.
        scoring = ceil_div(size, lanes) * cost.tile_step(costs, dot, plan.rows, streaming.KEYS)
        scoring = scoring / (plan.rows * streaming.KEYS) + 2
        per_block = rows * block * (scoring + _WEIGHING / lanes)
        per_block += cost.product(costs, dot, (plan.rows, vectors), rows, value_vectors, block, 1)
        reading = cost.stream(keys * _kv_bytes(node), target)
        calls = rows * (5 * plan.parts + 3 * math.ceil(keys / block))
        each = cost.overlapped(per_block * keys / block, reading) + calls * costs.call
        return parts * each, parts * plan.parts

    def workspace_bytes(self, node: AttentionNode, plan: KeysPlan, target: Target) -> int:
        """The states of all parts."""
        if (parts := upper(self._parts(node, plan))) == 1:
            return 0
        lanes = target.isa.lanes(work_dtype(node))
        lines = softmax.SUMS + sum(ceil_div(shape[-1], lanes) for shape in (node.q_shape, node.v_shape))
        states = matrices_of(node) * self._row_parts(node) * self._rows_per_item(node) * parts
        return states * lines * target.isa.vector_bytes

    def steps(self, node: AttentionNode, plan: KeysPlan, target: Target, operands: Operands) -> list[Step]:
        isa, rows, parts = target.isa, self._rows_per_item(node), self._parts(node, plan)
        record = AttentionRecord(node, isa, operands, plan.block, 1, along_keys=True)
        args, work = record.args, record.work
        record.take(states=rows, blocks=rows)
        for name in ("k", "v"):
            if args[name]["element"] != node.kv_dtype.itemsize:
                record.stage(name)
        k, v = args["k"], args["v"]
        passes, columns = ceil_div(rows, plan.rows), self._vectors(plan, target) * args["lanes"]
        scoring, score_step = _streaming(node, plan, k, v, int(k["size"]), passes)
        adding, value_step = _streaming(node, plan, v, k, columns, passes)
        args |= {
            "rows_per_item": rows,
            "row_parts": self._row_parts(node),
            "key_parts": parts,
            "partial_states": operands.workspace if upper(parts) > 1 else 0,
            "score": streaming.score(isa, work, scoring),
            "add_values": streaming.add_values(isa, work, adding),
            "score_step": score_step,
            "value_step": value_step,
            "end": softmax.merge(isa, work, node.output_dtype),
        }
        count, costs = matrices_of(node) * args["row_parts"], target.costs
        seconds = costs.seconds(self._cycles(sample(node), plan, target)[0])
        steps = [Step(drivers.by_keys, args, count * parts, seconds, record.scratch.size)]
        if upper(parts) > 1:
            merging = costs.seconds(example(count) * rows * plan.parts * costs.call)
            steps.append(Step(drivers.merge_parts, args, count * least(parts - 1, 1), merging))
        return steps


def _streaming(
    node: AttentionNode, plan: KeysPlan, own: dict[str, Any], ahead: dict[str, Any], columns: int, passes: int
) -> tuple[streaming.Streaming, int]:
    """The kernel that reads one side, and the step that spreads prefetching the other over its passes."""
    size, token_bytes = int(own["size"]), int(ahead["size"]) * node.kv_dtype.itemsize
    passes = 1 if _lies_apart(ahead) else max(passes * ceil_div(size, max(columns, 1)), 1)
    lines = min(ceil_div(token_bytes, passes * CACHE_LINE), _MAX_LINES_AHEAD)
    dtype = work_dtype(node) if "copy" in own else node.kv_dtype
    return streaming.Streaming(plan.rows, size, columns, dtype, lines), ceil_div(ahead["token"], passes)
