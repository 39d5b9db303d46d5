"""The gradients of a convolution in float64, by code of their own, and the error that is allowed."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import ml_dtypes
import numpy as np
from cases import PLAIN_ERROR, WINOGRAD_ERROR, Case

import cpudispatch as cd

NODES = (cd.ConvBackwardDataNode, cd.ConvBackwardWeightsNode)


def gradients(layer, x, w, dy):
    """`(dx, dw)`. Each tap ties every pixel of one side to a pixel of the other, or to padding."""
    x, dy = (a if layer.channels_last else np.moveaxis(a, 1, -1) for a in (x, dy))
    x, dy = (
        a.astype("float64").reshape(*a.shape[:-1], layer.groups, a.shape[-1] // layer.groups) for a in (x, dy)
    )
    slid, fixed = (dy, x) if layer.is_transposed else (x, dy)
    w = w.astype("float64").reshape(layer.groups, len(w) // layer.groups, *w.shape[1:])
    dx, dw = np.zeros(x.shape), np.zeros(w.shape)
    for tap in itertools.product(*map(range, layer.kernel_size)):
        axes = zip(fixed.shape[1:], layer.stride, tap, layer.dilation, layer.padding, strict=False)
        places = [np.arange(n) * stride + t * gap - before for n, stride, t, gap, (before, _) in axes]
        inside = [(at >= 0) & (at < n) for at, n in zip(places, slid.shape[1:], strict=False)]
        there = (slice(None), *np.ix_(*(at[kept] for at, kept in zip(places, inside, strict=True))))
        here = (slice(None), *np.ix_(*map(np.flatnonzero, inside)))
        dw[..., *tap] = (fixed[here][..., None] * slid[there][..., None, :]).sum(tuple(range(layer.rank + 1)))
        if layer.is_transposed:
            dx[here] += np.einsum("...gi,goi->...go", dy[there], w[..., *tap])
        else:
            dx[there] += np.einsum("...go,goi->...gi", dy[here], w[..., *tap])
    dx = dx.reshape(*dx.shape[:-2], layer.in_channels)
    return dx if layer.channels_last else np.moveaxis(dx, -1, 1), dw.reshape(layer.weight_shape)


@dataclass(frozen=True, eq=False)
class BackwardCase:
    node: object
    x: np.ndarray
    w: np.ndarray
    dy: np.ndarray
    is_uneven: bool = False

    @staticmethod
    def random(node, rng):
        shapes = node.input_shape, node.weight_shape, node.forward.output_shape
        return BackwardCase(node, *(rng.standard_normal(shape).astype(node.dtype) for shape in shapes))

    def with_outliers(self, rng):
        """Huge values, NaN and regions of zeros, often on the rim of the image."""
        x, dy = self.x.copy(), self.dy.copy()
        for array in (x, dy):
            if array.size and array.itemsize > 2 and rng.random() < 0.7:
                array[array < rng.choice([-9, 0, 2.5])] = 0
                array *= rng.choice([1, 1, 1e-25 if array is x else 1e-3])
                place = tuple(rng.choice([0, n - 1, rng.integers(n)]) for n in array.shape)
                array[place] = rng.choice([1e4, -1e12, *[np.nan, np.inf] * self._may_be_poisoned(array is x)])
        return replace(self, x=x, dy=dy, is_uneven=True)

    def _may_be_poisoned(self, is_x):
        """The side that stands for the filter meets padding, with a result that may or may not be NaN."""
        return not self._is_weights or is_x != self.node.forward.is_transposed

    @property
    def _is_weights(self):
        return isinstance(self.node, cd.ConvBackwardWeightsNode)

    @property
    def dtype(self):
        return self.node.dtype

    def prepare(self, impl, place=np.asarray):
        x, w, dy = map(place, (self.x, self.w, self.dy))
        primitive, inputs = (impl.prepare(), (x, dy)) if self._is_weights else (impl.prepare(w), (dy,))
        return lambda out=None: primitive(*inputs, out=out)

    def _gradient(self, x, w, dy):
        with np.errstate(all="ignore"):
            return gradients(self.node.forward, x, w, dy)[self._is_weights]

    @cached_property
    def expected(self):
        return self._gradient(self.x, self.w, self.dy)

    @cached_property
    def _sizes(self):
        return [np.nan_to_num(abs(a.astype("float64")), posinf=0) for a in (self.x, self.w, self.dy)]

    @cached_property
    def _magnitude(self):
        return self._gradient(*self._sizes)

    @cached_property
    def _norms(self):
        """Of the window that a weight's terms read, times that of the whole channel which stays put."""
        (x, w, dy), layer = self._sizes, self.node.forward
        fixed, windows = (
            (x, (np.ones(x.shape), w, dy**2)) if layer.is_transposed else (dy, (x**2, w, np.ones(dy.shape)))
        )
        whole = (layer.with_channels_last(fixed) ** 2).sum(tuple(range(layer.rank + 1)))
        return np.sqrt(self._gradient(*windows)) * np.sqrt(whole).reshape(-1, *[1] * (layer.rank + 1))

    def allowed_error(self, impl):
        if not self._is_weights and impl.is_native:  # it is a forward layer, with the bounds of one
            return Case(self.node.adjoint, self.dy, self.w, is_uneven=self.is_uneven).allowed_error(impl)
        epsilon, limits = (
            np.finfo("f8" if self.dtype.itemsize == 8 else "f4").eps,
            ml_dtypes.finfo(self.dtype),
        )
        error = max(PLAIN_ERROR, self.node.depth // 2 * self.is_uneven) * epsilon * self._magnitude
        if impl.type & cd.ImplDescType.winograd:
            error = error + WINOGRAD_ERROR * epsilon * self._norms
        rounding = float(limits.eps) / 2 * (np.nan_to_num(abs(self.expected), posinf=0) + error)
        return (
            error + rounding + float(limits.smallest_subnormal) * (1 + self.node.depth * (limits.bits >= 32))
        )

    check = Case.check
