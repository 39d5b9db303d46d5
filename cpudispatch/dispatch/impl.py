"""An `Impl`: one family, instruction set and plan for one node. It packs weights and lists native steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..base import arrays
from ..base.pickles import remake
from ..errors import ArgumentError, ArgumentTypeError
from ..impl_type import ImplDescType
from ..kernels.candidates import ranked
from ..kernels.family import Family, Plan, Target, WeightFormat
from ..kernels.operands import Operands
from ..kernels.quantizer.weights import quantized
from ..problem import Node
from ..problem.quantized_weights import QuantizedWeights
from ..problem.sizes import example_of
from ..runtime import memory
from ..runtime.program import Program, Step, slot
from . import quantization
from .admission import admit
from .names import portable
from .primitive import Primitive
from .registry import families


@dataclass(frozen=True, eq=False)
class Packed:
    """Constant weights and bias, ready for any plan with this weight format."""

    format: WeightFormat | None
    data: np.ndarray
    bias: np.ndarray | None
    given: Any = None  # the `QuantizedWeights` whose bytes `data` is, or a copy of what cannot be unpacked

    def weights(self) -> Any:
        """The weights exactly as they were given."""
        if self.given is not None:
            return self.given
        return self.data if self.format is None else self.format.unpack(self.data)


@dataclass(frozen=True, repr=False)
class Impl:
    """A way to run a node. Only `type`, `name`, `arithmetic`, `plan`, `source` and `prepare` are public."""

    node: Node
    family: Family
    plan: Plan
    target: Target
    estimate: float  # seconds
    source: str = "estimate"

    @property
    def type(self) -> ImplDescType:
        return self.family.impl_type(self.node, self.target.isa)

    @property
    def name(self) -> str:
        return self.family.impl_name(self.node, self.target.isa)

    @property
    def arithmetic(self) -> str:
        """What the products are computed in: "float32", "int16", "int8" and so on."""
        return self.family.arithmetic(self.node, self.plan, self.target)

    def __repr__(self) -> str:
        return f"<Impl {self.name} ({self.source}): {self.plan}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Neither plan nor code travels: they suit only the CPU and the thread count they were made for."""
        priority = portable([self.name]) if self.source == "priority" else []
        return remake, (None, "select_impl", {"node": self.node, "priority": priority})

    def prepare(
        self,
        weights: Any = None,
        bias: Any = None,
        *,
        input_zero_point: Any = 0,
        weight_zero_point: Any = 0,
        scale: Any = None,
        output_zero_point: Any = 0,
        output_scale: Any = 1,
        residual_zero_point: Any = 0,
        residual_scale: Any = 1,
    ) -> Primitive:
        """Generate the code and pack a copy of the weights. A GEMM of two changing operands takes none.

        `QuantizedWeights` are shared, not copied, and the primitive's `impl` is then for their format.

        The keywords are for 8-bit nodes. With `scale` the result is `scale * sum + bias` in float32.
        `scale` and `weight_zero_point` are a scalar, or one value for each output channel.

        An 8-bit `output_dtype` holds `saturate(round_half_even(y / output_scale) + output_zero_point)` of
        that result y. A residual then has this type too, and stands for
        `(residual - residual_zero_point) * residual_scale`.

        >>> import cpudispatch as cd
        >>> run = cd.select_impl(cd.FullyConnectedNode((1, 2), (1, 2))).prepare([[3, 4]], [5])
        >>> run(np.ones((1, 2), "float32"))
        array([[12.]], dtype=float32)
        """
        node, values = self.node, (input_zero_point, weight_zero_point, scale)
        given = quantization.checked((node.dtype, node.weight_dtype), node.out_channels, values)
        output = output_scale, output_zero_point, residual_scale, residual_zero_point
        impl = self._for_format(weights) if isinstance(weights, QuantizedWeights) else self
        return Primitive.prepare(impl, weights, bias, given | quantization.checked_output(node, output))

    def _for_format(self, weights: QuantizedWeights) -> "Impl":
        """The implementation of this name, or else the best, for the node with such weights."""
        if self.node.blocks == weights.blocks:
            return self
        node = self.node.with_options(weight_blocks=weights.format, constant_weights=True)
        if node.blocks is None:
            raise ArgumentTypeError(f"a {type(node).__name__} takes no quantized weights")
        namesakes = [each for each in families(node) if each.impl_name(node, self.target.isa) == self.name]
        best, *_ = ranked(namesakes, node, self.target) or ranked(families(node), node, self.target)
        return Impl(node, *best, "priority" if self.source == "priority" else "estimate")

    @property
    def is_native(self) -> bool:
        return self.family.is_native

    @cached_property
    def weight_format(self) -> WeightFormat | None:
        return self.family.weight_format(self.node, self.plan, self.target)

    @property
    def workspace_bytes(self) -> int:
        """What `steps` needs at `Operands.workspace`, with room to pack weights that are not constant."""
        return self.workspace_for(packs=not self.node.constant_weights)

    def workspace_for(self, *, packs: bool) -> int:
        own = memory.aligned(self.family.workspace_bytes(self.node, self.plan, self.target))
        weight_format = self.weight_format
        return own + (weight_format.nbytes if packs and weight_format else 0)

    def dense_bias(self, bias: Any, *, is_scaled: bool = False) -> np.ndarray:
        """A checked bias in the type that is summed in, or in float32 if it is added after a scale."""
        shape, dtype, *_ = self.node.operands["bias"]
        return arrays.converted(bias, "bias", shape, np.dtype(np.float32) if is_scaled else dtype)

    def pack(self, weights: Any, bias: Any = None, *, is_scaled: bool = False) -> Packed:
        """Copy constants into this plan's format."""
        own_bias = None if bias is None else self.dense_bias(bias, is_scaled=is_scaled).copy()
        if blocks := self.node.blocks:
            weights = weights if isinstance(weights, QuantizedWeights) else quantized(weights, blocks)
            if weights.shape != self.node.weight_shape:
                raise ArgumentError(f"weights must have shape {self.node.weight_shape}, got {weights.shape}")
            assert weights.blocks == blocks
            return Packed(None, weights.stored, own_bias, weights)
        given = arrays.dense(weights, "weights", self.node.weight_shape, self.node.weight_dtype)
        weight_format = self.weight_format
        if weight_format is None:
            data = memory.empty(given.shape, given.dtype)
            data[...] = given
        else:
            data = memory.empty(weight_format.nbytes)
            Program(weight_format.steps(slot(0), slot(1))).run(given, data)
        return Packed(weight_format, data, own_bias)

    def steps(self, operands: Operands) -> list[Step]:
        """The native work. `operands.weights` is a `Packed`, or the ref of dense weights to pack first."""
        if 0 in self.node.output_shape:
            return []
        if not self.family.is_trusted:
            admit(self)
        packing: list[Step] = []
        if isinstance(packed := vars(operands).get("weights"), Packed):
            operands = operands.replace(
                weights=packed.data, bias=operands.bias if packed.bias is None else packed.bias
            )
        elif weight_format := self.weight_format:
            place = operands.workspace + self.workspace_for(packs=False)
            packing = weight_format.steps(operands.weights, place)
            operands = operands.replace(weights=place)
        return packing + self.family.steps(self.node, self.plan, self.target, operands)

    def in_python(self, weights: np.ndarray | None) -> Callable[[Node, Mapping[str, Any]], None]:
        """What takes the place of `steps` if it is not native: `run(node, arrays)`. `weights` are constant.

        `arrays` has what `Operands.of` takes refs of, and `node` has the sizes of the call.
        """
        compute = self.family.bind(example_of(self.node), self.plan, weights)

        def run(node: Node, arrays: Mapping[str, Any]) -> None:
            rest, results, inputs = dict(arrays), [], []
            for name, (shape, _, access, _) in node.operands.items():
                array = rest.pop(name, None)
                if access == "write":
                    results.append(array)
                else:
                    inputs.append(array.reshape(shape) if access == "read" and array is not None else array)
            compute(node, *results, *inputs, **rest)

        return run
