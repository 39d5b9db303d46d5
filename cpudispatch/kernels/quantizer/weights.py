"""`quantize_weights`, and what it can tell from weights alone about the inputs that they will meet.

An error in a weight matters as much as its input is large. A few features of a trained network are ten times
as large as the others, and their columns of weights stand out too: most are unusually small, and some large.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from ...base import arrays
from ...base.arguments import as_bool
from ...base.dtypes import is_bfloat16
from ...compile.drivers import Record, call, ceil_div, fields, task
from ...errors import ArgumentError, ArgumentTypeError
from ...machine.cpu import usable_isas
from ...problem.block_format import PANEL, BlockFormat
from ...problem.quantized_weights import QuantizedWeights, allocate
from ...runtime.program import Program, Step, resolve, slot
from .generator import ROOM_VECTORS, is_searched, round_panel

_ELEMENTS_AT_ONCE = 1 << 17  # which bounds the temporaries, and keeps them in cache
_SECONDS_PER_WEIGHT = 3e-9
_PRIOR_ROWS = 8  # of ordinary weights, so that no column of a few rows stands out by chance
# These limits were chosen by SmolLM2-135M's divergence.
_MAX_EMPHASIS = 100
_MIN_GAIN, _MAX_GAIN = 1.2, 4


def quantize_weights(
    w: Any, bits: int = 4, block: int = 32, *, zero_points: bool = True, accuracy_level: int = 0
) -> QuantizedWeights:
    """Round `(out, features)` weights to 4 or 8 bits, with a scale for each `block` features of an output.

    Each weight moves by at most half of the step that would just cover its block. Within that, 4-bit scales
    are searched for the least error. Without `zero_points` the steps are a little larger and products a
    little faster. `accuracy_level` is ONNX Runtime's: 4 lets a product round its input to 8 bits, and 2 or 3
    to 16.

    >>> w4 = quantize_weights(np.ones((64, 128), "float32"))
    >>> w4.shape, w4.nbytes
    ((64, 128), 4864)
    """
    zero_type = "uint8" if as_bool(zero_points, "zero_points") else None
    return quantized(w, BlockFormat(bits, block, zero_type, accuracy_level=accuracy_level))


def quantized(w: Any, blocks: BlockFormat, gains: np.ndarray | None = None) -> QuantizedWeights:
    """Floats, rounded to this format. `gains` multiply each feature's weights first."""
    w = arrays.as_array(w, "w")
    if w.ndim != 2:
        raise ArgumentError(f"w must be (out, features), got shape {w.shape}")
    if not (w.dtype.kind in "fiu" or is_bfloat16(w.dtype)):
        raise ArgumentTypeError(f"w must hold real numbers, got {w.dtype}")
    data = allocate(blocks, w.shape)
    if w.size:
        with np.errstate(all="ignore"):
            _fill(data, w, blocks, np.ones(w.shape[1], np.float32) if gains is None else gains)
    return QuantizedWeights.of(blocks, w.shape, data)


def balancing_gains(*matrices: np.ndarray) -> np.ndarray:
    """For weights that share an input: factors that lift each feature's weakest column towards the median.

    The input is to be divided by them. A small column then no longer drowns in its neighbours' steps.
    """
    with np.errstate(all="ignore"):
        gains = np.minimum.reduce([_column_powers(w) for w in matrices]) ** -0.5
        return np.where(gains > _MIN_GAIN, np.minimum(gains, _MAX_GAIN), np.float32(1))


def _rows_at_once(w: np.ndarray) -> int:
    return PANEL * max(1, _ELEMENTS_AT_ONCE // (PANEL * max(1, w.shape[1])))


def _column_powers(w: np.ndarray) -> np.ndarray:
    """Each column's mean square, over the median of those. All rows count alike."""
    totals, step = np.full(w.shape[1], _PRIOR_ROWS, np.float32), _rows_at_once(w)
    for first in range(0, len(w), step):
        rows = w[first : first + step].astype(np.float32, copy=False)
        shares = w.shape[1] / np.einsum("ij,ij->i", rows, rows)
        totals += np.einsum("i,ij,ij->j", np.where(np.isfinite(shares), shares, 0), rows, rows)
    totals[~np.isfinite(totals)] = _PRIOR_ROWS + len(w)
    return totals / np.median(totals) if totals.size else totals


@task(fields("kernel values gains emphasis records failed pitch features length panel_bytes"))
def _round(args: Record, frame: int, item: int, scratch: int) -> None:
    values = resolve(frame, args.values) + item * PANEL * 4
    records = resolve(frame, args.records) + item * args.panel_bytes
    pointers = (values, args.gains, args.emphasis, records, scratch, args.failed)
    call(args.kernel, *pointers, args.pitch, args.features, args.length)


def _fill(data: np.ndarray, w: np.ndarray, blocks: BlockFormat, gains: np.ndarray) -> None:
    isa, features, emphasis = usable_isas()[0], data.shape[1] * blocks.span, np.ones_like(gains)
    if is_searched(blocks):
        powers = _column_powers(w) * gains**2
        emphasis = np.maximum(powers, powers**-2).clip(1, _MAX_EMPHASIS)
    values = np.zeros((features, min(_rows_at_once(w), PANEL * len(data))), np.float32)
    failed, length = np.zeros(1, np.int64), min(blocks.block, features)
    args = {
        "kernel": round_panel(isa, np.float32, replace(blocks, block=blocks.span, accuracy_level=0)),
        "values": slot(0),
        "records": slot(1),
        "gains": np.pad(gains, (0, features - gains.size)),
        "emphasis": np.pad(emphasis, (0, features - gains.size)),
        "failed": failed,
        "pitch": values.strides[0],
        "features": features,
        "length": length,
        "panel_bytes": data.strides[0],
    }

    @cache
    def program(panels: int) -> Program:
        seconds = panels * PANEL * features * _SECONDS_PER_WEIGHT
        return Program([Step(_round, args, panels, seconds, ROOM_VECTORS * length * isa.vector_bytes)])

    for first in range(0, len(w), values.shape[1]):
        rows = w[first : first + values.shape[1]]
        values[: w.shape[1], : len(rows)], values[:, len(rows) :] = rows.T, 0
        program(ceil_div(len(rows), PANEL)).run(values, data[first // PANEL :])
    if failed[0]:
        raise ArgumentError(f"w must be finite, and within the range of {blocks.scale_type}, to be quantized")
