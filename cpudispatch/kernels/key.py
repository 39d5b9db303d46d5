"""What a family supports and what a node requires, in one form, so that a refusal can name the difference."""

from dataclasses import dataclass
from typing import Any

from ..base.dtypes import dtype_name, sum_dtype
from ..base.symbols import upper
from ..machine.isa import Isa
from ..problem import Convolution, Node

ALL_TYPES = frozenset({"float32", "float64", "q8"})

FEATURES = frozenset({"strict", "stride", "dilation", "padding", "groups", "residual", "activation"})
# For a family that reads all padding from a patch, which is filled in any mode.
STAGED_FEATURES = FEATURES | {"padding_mode"}


@dataclass(frozen=True)
class Key:
    """What a family supports, or what a node requires."""

    nodes: frozenset[str]  # names of node classes
    # That sums are in; "q8" for two 8-bit operands, and "blocks" for block-quantized weights.
    types: frozenset[str] = frozenset({"float32", "float64"})
    ranks: frozenset[int] = frozenset({1, 2, 3})
    layouts: frozenset[str] = frozenset({"channels first", "channels last"})
    features: frozenset[str] = FEATURES
    isas: frozenset[str] | None = None  # None is every instruction set

    @staticmethod
    def of(node: Node) -> "Key":
        """What `node` requires."""
        uses = {"strict": node.strict, "residual": node.residual, "activation": node.activation is not None}
        uses["symmetric"] = node.symmetric
        ranks: set[int] = set()
        layouts: set[str] = set()
        if isinstance(node, Convolution):
            ranks = {node.rank}
            layouts = {"channels last" if node.channels_last else "channels first"}
            uses["stride"] = max(node.stride) > 1
            uses["dilation"] = max(node.dilation) > 1
            uses["padding"] = any(upper(side) for sides in node.padding for side in sides)
            uses["padding_mode"] = node.has_borders
            uses["groups"] = node.groups > 1
        summed = dtype_name(sum_dtype(node.dtype, node.weight_dtype))
        return Key(
            nodes=frozenset({type(node).__name__}),
            types=frozenset({"blocks" if node.blocks else "q8" if node.is_quantized else summed}),
            ranks=frozenset(ranks),
            layouts=frozenset(layouts),
            features=frozenset(name for name, is_used in uses.items() if is_used),
        )

    def is_for(self, node: Node) -> bool:
        """Whether it names this kind of node."""
        return type(node).__name__ in self.nodes

    def refusal(self, required: "Key", node: Node, isa: Isa) -> str | None:
        """Why this key does not cover `required`, which is `node`'s; None if it does."""
        if not required.nodes <= self.nodes:
            return f"runs {_either(self.nodes)}, got {_either(required.nodes)}"
        if ("blocks" in self.types) != ("blocks" in required.types):
            return f"{'takes no' if node.blocks else 'needs'} block-quantized weights"
        if not required.types <= self.types:
            wanted = _either(self.types).replace("q8", "8-bit integers")
            return f"computes in {wanted}, got {node.dtype} with {node.weight_dtype} weights"
        if not required.ranks <= self.ranks:
            return f"needs {_either(self.ranks)} spatial axes, got {_either(required.ranks)}"
        if not required.layouts <= self.layouts:
            return f"needs {_either(self.layouts)}"
        if self.isas is not None and isa.name not in self.isas:
            return f"needs {_either(self.isas)}"
        for feature in sorted(required.features - self.features):
            if feature == "strict":
                return "does not add up the plain products, as strict=True demands"
            if feature == "symmetric":
                return "cannot compute one triangle alone"
            if feature == "padding_mode":
                return f"pads only with zeros, got padding_mode {node.padding_mode!r}"
            needed = f"{feature} 1" if feature in ("stride", "dilation", "groups") else f"no {feature}"
            return f"needs {needed}, got {getattr(node, feature)}"
        return None


def _either(choices: frozenset[Any]) -> str:
    return " or ".join(map(str, sorted(choices)))
