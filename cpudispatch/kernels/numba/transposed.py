"""`jit_<isa>_numba` for a transposed convolution: its phases, each on the direct Numba kernel."""

from dataclasses import replace
from typing import Any

from ...impl_type import ImplDescType
from ..conv.decomposed.parts import SubLayer
from ..conv.decomposed.transposed import ConvTranspose
from ..family import Family, Plan, Target
from ..plain.family import work_dtype
from .common import COMPLEX, REAL, lacks_generated_code
from .direct import direct


class NumbaTranspose(ConvTranspose):
    name = "numba transposed"
    flags = ImplDescType.jit | ImplDescType.numba
    key = replace(ConvTranspose.key, types=frozenset(REAL + COMPLEX))
    plan_type = Plan
    gives_weights_back = False

    def is_default(self, node: Any, target: Target) -> bool:
        return lacks_generated_code(node, work_dtype(node))

    def plans(self, node: Any, target: Target) -> list[Any]:
        return [] if self.validate_plan(node, Plan(), target) else [Plan()]

    def families(self, part: SubLayer, plan: Any) -> tuple[Family, ...]:
        return (direct.family,)
