"""From SciPy's passes, each of which stores its result in the output's type, to as few nodes as can be."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..base.dtypes import sum_dtype
from ..dispatch.runner import Runner
from ..dispatch.selection import demand_impl
from ..functional.calls import remember
from ..kernels.filter.family import MAX_CHANNELS
from ..problem.filter import BOX, DENSE, SEPARABLE, FilterNode

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_LEAST_SEPARATED = 12  # taps, below which two passes save nothing


class Pass(NamedTuple):
    """A correlation. `taps` has an axis for each of the array's."""

    taps: np.ndarray
    before: Sequence[int]
    modes: Sequence[str]
    is_box: bool = False  # all taps are 1, and the result is their mean
    skips: bool = False  # whether taps of 0 are left out

    @staticmethod
    def along(rank: int, axis: int, taps: np.ndarray, before: int, mode: str, is_box: bool = False) -> "Pass":
        shape, ahead = [1] * rank, [0] * rank
        shape[axis], ahead[axis] = len(taps), before
        return Pass(taps.reshape(shape), ahead, [mode] * rank, is_box)

    @property
    def axes(self) -> list[int]:
        return [axis for axis, n in enumerate(self.taps.shape) if n > 1]

    @property
    def is_whole(self) -> bool:
        return not self.is_box and bool((self.taps == np.rint(self.taps)).all())


class PreparedPass(NamedTuple):
    runner: Runner
    constants: Sequence[np.ndarray]  # its taps, scales and fills


def stages(
    shape: tuple[int, ...], dtype: np.dtype, result: np.dtype, passes: Sequence[Pass], fill: float
) -> Iterator[PreparedPass]:
    """The first takes an array of `dtype`. Each gives one of `result`."""
    has_fill = fill != 0 and any("constant" in each.modes for each in passes)
    is_free = _commute(dtype, result, passes) and not has_fill
    waiting = sorted(passes, key=lambda each: each.axes) if is_free else list(passes)
    while waiting:
        own, fills, rounds = [waiting.pop(0)], [fill], False
        if waiting and _can_pair(shape, own[0].axes + waiting[0].axes) and own[0].is_box == waiting[0].is_box:
            own, fills, rounds = [*own, waiting.pop(0)], [fill, fill], not is_free
        elif (math.isfinite(fill) or not has_fill) and (factors := _factors(shape, own[0])):
            own, fills = factors, [fill, fill * float(factors[0].taps.sum())]
        yield _stage(shape, dtype, result, own, fills, rounds)
        dtype = result


def _commute(dtype: np.dtype, result: np.dtype, passes: Sequence[Pass]) -> bool:
    """Whether their order, and storing what lies between them, changes no more than the input's rounding."""
    if result.kind == "f":
        return np.can_cast(dtype, result)
    if dtype.kind not in "iu" or result == np.uint64 or not all(each.is_whole for each in passes):
        return False
    # Whole sums wrap around alike at any time, while a float and the integer on their way both hold them.
    largest = 2 ** (8 * dtype.itemsize) * math.prod(float(np.abs(each.taps).sum()) for each in passes)
    return largest < (2**53 if result.itemsize == 8 else 2**31)


def _can_pair(shape: tuple[int, ...], axes: list[int]) -> bool:
    if len(axes) != 2 or axes[0] >= axes[1]:
        return False
    return math.prod(shape[axes[0] + 1 : axes[1]]) == 1 and math.prod(shape[axes[1] + 1 :]) <= MAX_CHANNELS


def _factors(shape: tuple[int, ...], dense: Pass) -> list[Pass]:
    """Two passes, if the taps are their outer product to within rounding, with the same zeros."""
    axes, taps = dense.axes, dense.taps
    if taps.size < _LEAST_SEPARATED or not (
        _can_pair(shape, axes) and np.isfinite(taps).all() and taps.any()
    ):
        return []
    pivot = np.unravel_index(np.abs(taps).argmax(), taps.shape)
    column, row = (taps.take([pivot[axis]], axis) for axis in reversed(axes))
    if dense.is_whole and abs(taps[pivot]) < 2**53:  # so are the factors, which keeps integers exact
        row = row / np.gcd.reduce(row.astype(np.int64), None)
    else:
        row = row / taps[pivot]
    column = column / row.take([pivot[axes[1]]], axes[1])
    # Taps that came as float32 have its rounding.
    with np.errstate(over="ignore"):
        is_single = not dense.is_whole and (taps.astype(_FLOAT32) == taps).all()
    epsilon = np.finfo(_FLOAT32 if is_single else _FLOAT64).eps
    if (np.abs(column * row - taps) > 4 * epsilon * np.abs(taps)).any():
        return []
    return [dense._replace(taps=column), dense._replace(taps=row)]


def _work_type(dtype: np.dtype, result: np.dtype, passes: Sequence[Pass], fill: float) -> np.dtype:
    """float32 where its rounding is far below the result's step, or where it is exact."""
    sizes = np.abs(np.concatenate([each.taps.ravel() for each in passes] + [[fill]]))
    sizes = sizes[(sizes > 0) & np.isfinite(sizes)]
    if (
        sum_dtype(dtype, _FLOAT32) != _FLOAT32
        or result.itemsize > 4
        or not ((1e-30 < sizes) & (sizes < 1e30)).all()
    ):
        return _FLOAT64
    if result.kind == "f":
        return _FLOAT32
    if dtype.kind not in "iu":
        return _FLOAT64
    largest = max(2 ** (8 * dtype.itemsize), abs(fill))
    if passes[0].is_box:  # its sums are exact, and leaning must not take a mean as far as the next one
        is_near = fill % 1 == 0 and largest * max(each.taps.size for each in passes) < 2**21
    elif all(each.is_whole for each in passes) and fill % 1 == 0:
        is_near = largest * math.prod(np.abs(each.taps).sum() for each in passes) < 2**24
    else:
        is_short = all(each.taps.size <= 1024 for each in passes)
        is_near = is_short and largest * math.prod(np.abs(each.taps).sum() for each in passes) < 2**10
    return _FLOAT32 if is_near else _FLOAT64


def _stage(
    shape: tuple[int, ...],
    dtype: np.dtype,
    result: np.dtype,
    own: list[Pass],
    fills: list[float],
    rounds: bool,
) -> PreparedPass:
    first, work = own[0], _work_type(dtype, result, own, fills[0])
    by_axis = {axis: each for each in own for axis in each.axes}
    each_axis = [(axis, by_axis.get(axis, first)) for axis in range(len(shape))]
    node = FilterNode(
        shape,
        [each.taps.shape[axis] for axis, each in each_axis],
        before=[each.before[axis] * (axis in by_axis) for axis, each in each_axis],
        mode=[each.modes[axis] for axis, each in each_axis],
        form=BOX if first.is_box else SEPARABLE if len(own) == 2 else DENSE,
        dtype=dtype,
        weight_dtype=work,
        output_dtype=result,
        rounds=rounds,
        skips=first.skips,
    )
    # Truncation would turn a flat 100 into 99 wherever its sum is rounded down. So sums lean outwards.
    lean = 1 + (2 if first.is_box else 8 if work == _FLOAT32 else 32) * float(np.finfo(work).eps)
    leans = result.kind in "iu"
    scales = [
        (lean if leans and not each.is_whole else 1) / (each.taps.size if each.is_box else 1) for each in own
    ]
    taps = np.empty(0) if first.is_box else np.concatenate([each.taps.ravel() for each in own])
    constants = [np.array(values, work) for values in (taps, scales, fills)]
    return PreparedPass(_runner((node,), ()), constants)


@remember
def _runner(node: FilterNode) -> Runner:
    """New weights of a known shape plan nothing."""
    return Runner(demand_impl(node, None), None)
