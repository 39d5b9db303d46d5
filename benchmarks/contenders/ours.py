"""cpudispatch, through its public interface."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import cpudispatch as cd
from benchmarks.contenders import Settings, Variant
from benchmarks.problems import Node, Operands, aligned_copy, aligned_empty
from benchmarks.suites import in_layout

VERSION = cd.__version__


def _is_channels_last(node: Node) -> bool:
    return isinstance(node, cd.ConvNode) and node.channels_last


def _input(node: Node, operands: Operands) -> np.ndarray:
    return aligned_copy(np.moveaxis(operands.x, 1, -1)) if _is_channels_last(node) else operands.x


def _variant(name: str, node: Node, x: np.ndarray, call: Callable[[], np.ndarray]) -> Variant:
    def output() -> np.ndarray:
        return np.moveaxis(call(), -1, 1) if _is_channels_last(node) else call()

    return Variant(name, call, output, x.view(np.uint8).max)


def bind(impl: cd.Impl, node: Node, operands: Operands) -> Variant:
    """Prepare `impl`. It writes to an array that is kept, as the peers do wherever they can."""
    x = _input(node, operands)
    out = aligned_empty(node.output_shape, node.output_dtype)
    out.fill(-1)  # reused memory could hold a right answer already
    if isinstance(node, cd.GemmNode) and not node.is_rhs_constant:
        call = partial(impl.prepare(), x, operands.w, out=out)
    else:
        call = partial(impl.prepare(operands.w, operands.bias), x, out=out)
    return _variant(impl.name, node, x, call)


def choose(node: Node, settings: Settings) -> cd.Impl:
    """The first of the ranking, but never NumPy's BLAS, which is a peer here."""
    if settings.tuned:
        cd.tune(node, cold=settings.cold)
    return next(impl for impl in cd.rank_impls(node) if impl.name != "gemm_blas")


def prepared(node: Node, operands: Operands, settings: Settings) -> Iterator[Variant]:
    yield bind(choose(node, settings), node, operands)


def prepared_channels_last(node: cd.ConvNode, operands: Operands, settings: Settings) -> Iterator[Variant]:
    return prepared(in_layout(node, channels_last=True), operands, settings)


def prepared_allocating(node: cd.ConvNode, operands: Operands, settings: Settings) -> Iterator[Variant]:
    """A primitive that makes a new result at each call, as `conv2d` does."""
    impl, x = choose(node, settings), _input(node, operands)
    yield _variant(impl.name, node, x, partial(impl.prepare(operands.w, operands.bias), x))


def one_call(node: cd.ConvNode, operands: Operands, settings: Settings) -> Iterator[Variant]:
    x = _input(node, operands)
    geometry = (node.stride, node.padding, node.dilation, node.groups)
    call = partial(cd.conv, x, operands.w, operands.bias, *geometry, channels_last=node.channels_last)
    yield _variant(choose(node, settings).name, node, x, call)
