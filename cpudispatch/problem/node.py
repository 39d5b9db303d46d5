"""What every kind of node declares: its arguments, its operands, its reference and its text form.

A node is a frozen description of a problem, checked and normalised when it is made. A new kind is a file with
a frozen dataclass that derives from `Node`. Its fields with `init=True` are its constructor's arguments.
"""

from dataclasses import Field, fields, replace
from functools import cache
from math import prod
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from ..base.arguments import Shape, as_bool, as_share, check_elements
from ..base.dtypes import as_dtype, dtype_name, is_8bit, result_dtype, sum_dtype
from ..base.pickles import remake
from ..base.precision import HIGHEST, as_precision
from ..errors import ArgumentError
from .activation import Activation, activate, as_activation, clip_bounds
from .block_format import BlockFormat
from .sums import Sums, requantized

KINDS: dict[str, type["Node"]] = {}


class OperandSpec(NamedTuple):
    """An array that a node reads, or a *result* that it writes, or *state* that it reads and then updates."""

    shape: Shape
    dtype: np.dtype
    access: Literal["read", "write", "update"] = "read"
    is_optional: bool = False


class Node:
    """The problem `activation(sum of products of x and weights + bias + residual)`, unless a kind says more.

    Constructors fill `vars(self)`, which is the fast way into a frozen record.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    kind: ClassVar[str]  # the first word of a key, which tuning files hold
    log_kind: ClassVar[str]  # oneDNN's name of the primitive
    log_propagation: ClassVar[str] = "forward_inference"
    # This kind's names for arguments that the others call something else.
    _ALIASES: ClassVar[dict[str, str]] = {}
    # Arguments that are no fields: a copy with other operands must not keep a type that followed from these.
    _OPTIONAL: ClassVar[tuple[str, ...]] = ()
    # A primitive's last parameters. Beside `out` they are operands that only a node made with this has.
    LAST_PARAMETERS: ClassVar[dict[str, str]] = {"out": "", "residual": "residual=True"}

    input_shape: Shape
    weight_shape: Shape
    output_shape: Shape
    out_channels: int  # how many values a bias or a scale has
    dtype: np.dtype
    weight_dtype: np.dtype
    output_dtype: np.dtype
    activation: Activation
    residual: bool
    strict: bool
    precision: str
    constant_weights: bool
    symmetric: bool = False
    padding_mode: str = "zeros"
    zeros: float | None = None  # the share of the input that is expected to be zero, if that is known
    blocks: BlockFormat | None = None  # of block-quantized weights; the argument is its text
    # Everything that decides the result or the choice of kernel. Nodes are equal when this is.
    _identity: tuple[Any, ...]

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    def _finish(
        self,
        identity: tuple[Any, ...],
        output_shape: Shape,
        *,
        dtype: Any,
        weight_dtype: Any,
        activation: Any,
        constant_weights: Any,
        residual: Any = False,
        strict: Any = False,
        precision: Any = None,
        output_dtype: Any = None,
        weight_blocks: Any = None,
        zeros: Any = None,
    ) -> None:
        """Check and set the arguments that kinds share. `identity` covers those that they do not."""
        alias = self._ALIASES.get
        dtype = as_dtype(dtype, "dtype")
        if weight_dtype is None:
            weight_dtype = dtype
        else:
            weight_dtype = as_dtype(weight_dtype, alias("weight_dtype", "weight_dtype"))
        output_dtype = _output_dtype(dtype, weight_dtype, output_dtype)
        if activation is not None:
            activation = as_activation(activation)
        if activation is not None and output_dtype.kind in "iubc":
            # 8-bit operands may yet be given a scale, which makes the result a float.
            scalable = is_8bit(dtype) and is_8bit(weight_dtype)
            if not scalable and (output_dtype.kind in "bc" or clip_bounds(activation) is None):
                raise ArgumentError(f"activation {activation!r} is not defined for {output_dtype} results")
        shared = {
            "dtype": dtype,
            "weight_dtype": weight_dtype,
            "output_dtype": output_dtype,
            "activation": activation,
            "constant_weights": as_bool(constant_weights, "constant_weights"),
            "residual": as_bool(residual, "residual"),
            "strict": (strict := as_bool(strict, "strict")),
            "precision": as_precision(precision, strict=strict),
            "zeros": None if zeros is None else as_share(zeros, "zeros"),
        }
        if weight_blocks is not None:
            shared["blocks"] = BlockFormat.parse(weight_blocks)
            if not shared["constant_weights"]:
                raise ArgumentError(
                    f"quantized weights need {alias('constant_weights', 'constant_weights')}=True"
                )
            if weight_dtype.kind in "iubc":
                raise ArgumentError(f"quantized weights stand for floats, but the node's are {weight_dtype}")
        check_elements(output_shape, "the output")
        vars(self).update(shared, output_shape=output_shape, _identity=(*identity, *shared.values()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and type(other) is type(self) and other._identity == self._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    # Arguments

    @classmethod
    @cache
    def _argument_names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in fields(cls) if field.init)

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords that make this node, as plain data."""
        values = {name: getattr(self, name) for name in self._argument_names()}
        values |= self._optional_arguments
        return {
            name: dtype_name(value) if isinstance(value, np.dtype) else value
            for name, value in values.items()
        }

    @property
    def _optional_arguments(self) -> dict[str, Any]:
        given: dict[str, Any] = {"weight_blocks": self.weight_blocks} if self.blocks else {}
        given |= {} if self.zeros is None else {"zeros": self.zeros}
        return given | ({"output_dtype": self.output_dtype} if self.is_requantized else {})

    @property
    def weight_blocks(self) -> str | None:
        """The `format` of block-quantized weights."""
        return str(self.blocks) if self.blocks else None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={v!r}' for name, v in self.arguments.items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        return remake, (None, KINDS[self.kind].__name__, self.arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1 pickled every attribute. Only the arguments among them are believed."""
        arguments = {name: state[name] for name in self._argument_names() if name in state}
        type(self).__init__(self, **{"precision": HIGHEST} | arguments)

    @classmethod
    def _own(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Those of the keywords of any kind that this kind has, under its own names."""
        renamed = {cls._ALIASES.get(name, name): value for name, value in options.items()}
        names = (*cls._argument_names(), *cls._OPTIONAL)
        return {name: value for name, value in renamed.items() if name in names}

    def with_options(self, **options: Any) -> Self:
        """A copy with other arguments, under the names of any kind. Those that it lacks are ignored."""
        return replace(self, **self._own(self._optional_arguments | options))

    @property
    def batch_size(self) -> int:
        return self.input_shape[0]

    def with_batch_size(self, size: int) -> Self:
        return self.with_options(input_shape=(size, *self.input_shape[1:]))

    @property
    def typical(self) -> Self:
        """The node under which what is measured for this one is filed, and serves others too."""
        return self if self.zeros is None else self.with_options(zeros=None)

    # Operands

    @property
    def operands(self) -> dict[str, OperandSpec]:
        """All arrays by name. `output_shape` and `output_dtype` are those of the first result.

        `reference` takes the `inputs` in this order. It returns what is `written`: a tuple, if that is more
        than one array. "weights" and "bias" are what `prepare` may take as constants.
        """
        operands = {
            "x": OperandSpec(self.input_shape, self.dtype),
            "weights": OperandSpec(self.weight_shape, self.weight_dtype),
            "bias": OperandSpec(
                (self.out_channels,), sum_dtype(self.dtype, self.weight_dtype), is_optional=True
            ),
        }
        if self.blocks:
            operands["weights"] = OperandSpec(self.blocks.stored_shape(self.weight_shape), np.dtype(np.uint8))
        if self.residual:
            operands["residual"] = OperandSpec(self.output_shape, self.output_dtype)
        return operands | {"y": OperandSpec(self.output_shape, self.output_dtype, "write")}

    @property
    def inputs(self) -> dict[str, OperandSpec]:
        return {name: spec for name, spec in self.operands.items() if spec.access != "write"}

    @property
    def written(self) -> dict[str, OperandSpec]:
        """The results, and then the state."""
        operands = self.operands.items()
        return {
            name: spec for access in ("write", "update") for name, spec in operands if spec.access == access
        }

    @property
    def has_weights(self) -> bool:
        """Whether `prepare` needs weights. Otherwise all inputs come with the call."""
        return "weights" in self.operands

    @property
    def is_quantized(self) -> bool:
        """Whether both operands are 8-bit integers."""
        return is_8bit(self.dtype) and is_8bit(self.weight_dtype)

    @property
    def is_requantized(self) -> bool:
        """Whether the sums of 8-bit operands are rounded to 8 bits again."""
        return self.is_quantized and is_8bit(self.output_dtype)

    @property
    def may_round(self) -> bool:
        """Whether the precision permits rounding the operands. It means nothing to other types."""
        return self.precision != HIGHEST and self.dtype == self.weight_dtype == np.float32

    @property
    def depth(self) -> int:
        """The most products in one sum."""
        raise NotImplementedError

    @property
    def flops(self) -> int:
        """Multiplications plus additions of the direct algorithm."""
        return 2 * prod(self.output_shape) * self.depth

    # The reference

    def reference(
        self,
        x: np.ndarray,
        weights: np.ndarray,
        bias: np.ndarray | None = None,
        residual: np.ndarray | None = None,
        *,
        input_zero_point: Any = 0,
        weight_zero_point: Any = 0,
        scale: Any = None,
        requantization: Any = (1, 0, 1, 0),
        sum_bias: Any = 0,
        bounds: Any = None,
    ) -> np.ndarray:
        """The result in plain NumPy: the implementation of last resort, and the yardstick for the rest.

        It is `activation(scale * (sum + sum_bias) + bias + residual)`. The biases, `scale` and
        `weight_zero_point` are a scalar or one value per output channel. The keywords are for 8-bit nodes.
        With `scale` the result is float32. For a result of 8 bits, see `sums.requantized`.
        """
        if self.blocks:
            weights = self.blocks.dequantize(getattr(weights, "stored", weights), self.weight_shape)
        # float64 holds 8-bit sums exactly, and NumPy multiplies it far faster than any integer type.
        work = np.dtype(np.float64) if self.is_quantized else sum_dtype(self.dtype, self.weight_dtype)
        is_float = scale is not None and not self.is_requantized
        result = np.empty(self.output_shape, np.float32 if is_float else self.output_dtype)
        if self.is_requantized:
            added = None if residual is None else self.with_channels_last(residual)
            for index, total in (
                self._sums(x, weights, work, input_zero_point, weight_zero_point) if result.size else ()
            ):
                steps = bias, None if added is None else added[index], self.activation, requantization
                self.with_channels_last(result)[index] = requantized(
                    total + sum_bias, scale, bounds, *steps, result.dtype
                )
            return result
        if result.dtype.kind in "iu" and self.activation is not None and not clip_bounds(self.activation):
            raise ArgumentError(
                f"activation {self.activation!r} needs a scale, since the result is an integer"
            )
        if not result.size:
            return result
        with np.errstate(all="ignore"):
            for index, total in self._sums(x, weights, work, input_zero_point, weight_zero_point):
                if self.is_quantized:
                    total += sum_bias
                if scale is not None:
                    total *= np.asarray(scale, np.float32)
                if bias is not None:
                    total += np.asarray(bias, work)
                if residual is not None:
                    total += self.with_channels_last(residual)[index].astype(work)
                total = activate(total, self.activation)
                if self.is_quantized and scale is None and not -(2**31) <= total.min() <= total.max() < 2**31:
                    raise ArgumentError("a sum of 8-bit products, bias and residual does not fit in int32")
                self.with_channels_last(result)[index] = total
        return result

    def _sums(
        self, x: np.ndarray, weights: np.ndarray, work: np.dtype, x_zero: Any, weight_zero: Any
    ) -> Sums:
        """The sums of products in the type `work`, of operands less their zero points."""
        raise NotImplementedError

    def with_channels_last(self, output: np.ndarray) -> np.ndarray:
        """A view of an array of the output's shape."""
        return output

    # The text form

    @property
    def descriptor(self) -> str:
        """The sizes, as oneDNN prints them today."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        """A short descriptor for people, which `parse` reads too. It leaves out what is implied."""
        return self.descriptor

    @classmethod
    def parse(cls, text: str, options: dict[str, Any]) -> Self | None:
        """The node for a descriptor and keywords of any kind, or None if the text is another kind's."""
        raise NotImplementedError

    @property
    def key_sizes(self) -> str:
        """The sizes in a key, where none may be lost."""
        return self.descriptor

    @classmethod
    def parse_key_sizes(cls, text: str, options: dict[str, Any]) -> Self | None:
        return cls.parse(text, options)

    @property
    def log_layouts(self) -> tuple[str, str, str]:
        """The order of the axes of input, weights and output in memory, in oneDNN's letters."""
        raise NotImplementedError

    def log_notes(self, impl_name: str) -> list[str]:
        """What a log's auxiliary field says about this kind alone."""
        return []


def _output_dtype(dtype: np.dtype, weight_dtype: np.dtype, wanted: Any) -> np.dtype:
    natural = result_dtype(dtype, weight_dtype)
    wanted = natural if wanted is None else as_dtype(wanted, "output_dtype")
    can_requantize = is_8bit(dtype) and is_8bit(weight_dtype)
    if wanted != natural and not (can_requantize and is_8bit(wanted)):
        choices = f"uint8, int8 or {natural}" if can_requantize else natural
        raise ArgumentError(f"output_dtype must be {choices} for {dtype} times {weight_dtype}, got {wanted}")
    return wanted
