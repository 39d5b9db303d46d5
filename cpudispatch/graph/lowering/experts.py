"""The products of a mixture of experts. Weights are read where they lie, floats too."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...base.symbols import example
from ...compile.drivers import ceil_div
from ...dispatch.impl import Impl
from ...dispatch.ranking import Ranking
from ...kernels.candidates import ranked
from ...kernels.gemm.block_quantized import BlockGemm
from ...kernels.gemm.grouped import in_groups
from ...kernels.gemm.matmul import Gemm
from ...kernels.operands import Operands
from ...problem import GemmNode
from ..experts import ExpertProduct
from ..launches import Bound
from ..linker import Linker
from ..views import View
from .context import Lowering, lowers

_POPULAR = 2  # plans are for an expert that gets so many times an even share of the rows


@dataclass(frozen=True)
class _Grouped:
    """`impl` multiplies all rows by the first expert, on one thread."""

    impl: Impl
    operands: Mapping[str, View]
    choices: View
    experts: int
    threads: int
    seconds: float

    @property
    def views(self) -> list[View]:
        return [*self.operands.values(), self.choices]

    def bind(self, linker: Linker) -> Bound:
        *staging, product = self.impl.steps(Operands(**{n: linker.ref(v) for n, v in self.operands.items()}))
        each = self.operands["weights"].nbytes // self.experts
        product = replace(product, seconds=self.seconds)
        return [*staging, in_groups(product, linker.ref(self.choices), self.experts, each, self.threads)]


@lowers(ExpertProduct)
def _expert_product(lowering: Lowering, op: ExpertProduct) -> View:
    def node(rows: int) -> GemmNode:
        return GemmNode(
            rows,
            op.y.shape[1],
            op.x.shape[1],
            transpose_b=True,
            is_rhs_constant=op.blocks is not None,
            weight_blocks=str(op.blocks) if op.blocks else None,
            precision=lowering.options.precision,
        )

    rows = max(1, example(op.x.shape[0]))
    usual = node(min(ceil_div(rows, op.per_token), ceil_div(_POPULAR * rows, op.experts)))
    target = Ranking(usual, lowering.options.max_isa).targets[0]
    best, *_ = ranked([BlockGemm(), Gemm()], usual, replace(target, threads=1))
    impl, y = Impl(node(op.x.shape[0]), *best), View.allocate(op.y.shape, op.y.dtype)
    x, choices, weights = (lowering.dense(lowering.view(item)) for item in op.inputs)
    workspace = View.allocate((impl.workspace_bytes,), np.dtype(np.uint8))
    operands = {"x": x, "weights": weights, "y": y, "workspace": workspace}
    seconds = best.estimate * rows / usual.m
    lowering.launch(_Grouped(impl, operands, choices, op.experts, target.threads, seconds))
    return y
