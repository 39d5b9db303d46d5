"""What both forms of attention tell their driver: where the operands lie, and the softmax's kernels."""

import math
from typing import Any

import numpy as np

from ...base.dtypes import sum_dtype
from ...base.strides import dense_strides
from ...base.symbols import upper
from ...compile.drivers import ceil_div
from ...machine.isa import Isa
from ...problem.attention import AttentionNode, heads_of
from ...runtime.memory import odd_lines
from ..copying import moves
from ..extents import table
from ..operands import Operands
from ..tile.addressing import Strided
from ..tile.dots import Dot
from ..tile.epilogue import Epilogue
from ..tile.finishing import Scratch
from ..tile.generator import Tile
from . import softmax

_BYTE = np.dtype(np.uint8)


def work_dtype(node: AttentionNode) -> np.dtype:
    return sum_dtype(node.dtype, node.kv_dtype)


def matrices_of(node: AttentionNode) -> int:
    """How many sets of keys and values there are, each with `group * queries` rows."""
    return node.batch_size * (node.heads // node.group)


class AttentionRecord:
    """Collects the arguments of `drivers.ATTENTION`, and the scratch that they name."""

    def __init__(
        self, node: AttentionNode, isa: Isa, operands: Operands, block: int, width: int, *, along_keys: bool
    ) -> None:
        self.node, self.isa, self.block = node, isa, block
        self.work = work = work_dtype(node)
        self.scratch = Scratch()
        lanes = isa.lanes(work)
        per_line = lanes if along_keys else 1
        sum_lines, query_lines = (ceil_div(int(s[-1]), per_line) for s in (node.v_shape, node.q_shape))
        pitch = width * isa.vector_bytes
        mask = "" if node.mask_shape is None else "boolean" if node.mask_dtype.kind == "b" else "additive"
        scoring = softmax.Scoring(
            width,
            along_keys,
            mask,
            node.softcap is not None,
            node.window is not None,
            "k_scales" in node.operands,
        )
        hidden_row = 0 if node.zero_hidden_rows else math.nan
        self.args: dict[str, Any] = {
            "heads": node.heads,
            "group": node.group,
            "queries": node.queries,
            "keys": node.keys,
            "first_limit": node.causal_offset + 1 if node.causal else node.keys,
            "limit_step": int(node.causal),
            "window": node.window or 0,
            "is_shifted": int(node.key_lengths == "shifted"),
            "block": block,
            "itemsize": work.itemsize,
            "lanes": lanes,
            "width": width * lanes,
            "sum_lines": sum_lines,
            "query_lines": query_lines,
            "state_bytes": (softmax.SUMS + sum_lines + query_lines) * pitch,
            "scores_bytes": (ceil_div(block, per_line) + softmax.CHAINS) * pitch,
            "numbers": softmax.constants(work, node.scale, node.softcap, node.hidden_score, hidden_row),
            "begin": softmax.begin(isa, work, width, along_keys),
            "weigh": softmax.weigh(isa, work, scoring),
            **{name: self._side(operands, name, *node.operands[name][:2]) for name in "qkvy"},
            "mask": {"share": 1},
        }
        self.args["q"]["copy"] = moves.copier(isa, node.dtype, work)
        if node.mask_shape is not None:
            dtype = _BYTE if mask == "boolean" else node.mask_dtype
            self.args["mask"] = self._side(operands, "mask", node.mask_shape, dtype)
            self.args["mask"]["copy"] = moves.copier(isa, dtype, work)
            if node.hidden_score == -math.inf:
                self.args["sees_any"] = softmax.sees_any(isa, work, scoring)
        for name, more in (("lengths", 3), ("sinks", 2), ("k_scales", 0), ("v_scales", 0)):
            if spec := node.operands.get(name):
                self.args[name] = self._side(operands, name, spec.shape, spec.dtype, more)
                self.args[name]["copy"] = 0 if name == "lengths" else moves.copier(isa, spec.dtype, work)
        for name in ("k_scales", "v_scales") if scoring.is_scaled else ():
            self.args[name]["place"] = self.scratch.take((block + softmax.CHAINS * lanes) * work.itemsize)

    def _side(
        self, operands: Operands, name: str, shape: tuple[int, ...], dtype: np.dtype, more: int = 0
    ) -> dict[str, Any]:
        """The operand lacks so many `more` of the last axes of `(..., heads, tokens, size)`."""
        node, strides = self.node, operands.strides.of(name) or dense_strides(shape, dtype.itemsize)
        shape, strides = (*shape, *[1] * more), (*strides, *[0] * more)
        own = [0 if extent == 1 else step for extent, step in zip(shape, strides, strict=True)]
        *batch, head, token, element = [*[0] * (len(node.batch) + 3 - len(own)), *own]
        axes = [axis for axis in zip(node.batch, batch, strict=True) if upper(axis[0]) > 1][::-1]
        return {
            "start": getattr(operands, name),
            "axes": table(axes) if axes else 0,
            "axis_count": len(axes),
            "share": node.heads // heads_of(shape),
            "head": head,
            "token": token,
            "element": element,
            "size": shape[-1] if shape else 1,
            "pitch": token,
        }

    def stage(self, name: str) -> None:
        """Have each block of the keys or the values copied to the scratch, in the type of the sums."""
        side = self.args[name]
        side["pitch"] = odd_lines(int(side["size"]) * self.work.itemsize)
        side["place"] = self.scratch.take(self.block * side["pitch"])
        side["copy"] = moves.copier(self.isa, self.node.kv_dtype, self.work)

    def take(self, *, states: int, blocks: int) -> None:
        """Make room for so many states, and blocks of scores."""
        args = self.args
        args["states"] = self.scratch.take(states * args["state_bytes"])
        args["scores"] = self.scratch.take(blocks * args["scores_bytes"])
        if self.node.mask_shape is not None:
            args["mask"]["place"] = self.scratch.take(blocks * args["scores_bytes"])

    def tile(self, rows: int, columns: int, right_dtype: np.dtype, **details: Any) -> Tile:
        """A tile that stores its sums, or adds them to what is there if that is given as the residual."""
        epilogue = Epilogue(("residual",), self.work, self.work)
        return Tile(
            rows, columns, Strided, Dot(self.isa.has_fma), epilogue, self.work, right_dtype, **details
        )
