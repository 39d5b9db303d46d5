"""A node's epilogue: which operations it has, what part a kernel can do, and their record in a driver."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...base.dtypes import is_8bit
from ...compile.drivers import Record, fields, helper, pointer, record_at
from ...problem.activation import Activation, activation_parts
from ...runtime.memory import aligned
from ...runtime.program import resolve
from ..operands import Operands, Ref, is_given
from .epilogue import LONG_ACTIVATIONS, OPERANDS, READS, USUAL, Epilogue

EPILOGUE = fields(OPERANDS)
_WORDS = len(OPERANDS.split())
RECORD_BYTES = aligned(EPILOGUE.itemsize)


@helper
def open_epilogue(refs: int, frame: int, place: int) -> Record:
    """A copy of the record at `refs` in scratch, with this call's addresses, for a driver to change."""
    source, target = pointer(refs, np.int64), pointer(place, np.int64)
    for word in range(_WORDS):
        target[word] = resolve(frame, source[word])
    return record_at(place, EPILOGUE)


class Scratch:
    """Hands out the parts of a thread's scratch, which starts with the record of the kernel's epilogue."""

    def __init__(self) -> None:
        self.size = RECORD_BYTES

    def take(self, size: int) -> int:
        """The offset of `size` bytes, aligned to a cache line."""
        offset, self.size = self.size, self.size + aligned(size)
        return offset


class Finishing(NamedTuple):
    """An epilogue, and its operands for an `EPILOGUE` record."""

    epilogue: Epilogue
    operands: dict[str, Any]

    @staticmethod
    def of(
        activation: Activation,
        operands: Operands,
        sum_dtype: np.dtype,
        output_dtype: np.dtype,
        centring: "Centring | None" = None,
    ) -> "Finishing":
        """With a scale the work is float32, and so is an output that does not have 8 bits."""
        given, work = operands.quantization, sum_dtype
        operations: list[str] = []
        refs = {"bias": operands.bias, "residual": operands.residual}
        refs |= {"input_zero": given.input_zero_point, "weight_zero": given.weight_zero_point}
        details: dict[str, Any] = {}
        if centring is not None:
            refs |= {
                "column_sums": centring.column_sums,
                "row_sums": centring.row_sums,
                "depth": centring.depth,
            }
            has_zero = is_given(given.input_zero_point)
            operations += ["input_zero"] * (has_zero or centring.input_shift != 0)
            operations += ["weight_zero"] * is_given(given.weight_zero_point)
            operations += ["weight_shift"] * (centring.weight_shift != 0)
            details = {"weight_shift": centring.weight_shift, "input_shift": centring.input_shift}
            details["input_dtype"] = centring.input_dtype if has_zero else None
        if is_given(given.sum_bias):
            refs["sum_bias"] = given.sum_bias
            operations.append("sum_bias")
        if is_given(given.scale):
            work = np.dtype(np.float32)
            output_dtype = output_dtype if is_8bit(output_dtype) else work
            refs |= {
                "scale": given.scale,
                "input_scale": given.input_scale,
                "requantization": given.requantization,
                "bounds": given.bounds,
            }
            operations += ["scale", *["round"] * is_given(given.bounds)]
        name, constants = activation_parts(activation, work)
        refs["constants"] = constants if name else 0
        last = {"bias": "bias", "residual": "residual", name or "clip": "constants"}
        # Bytes take so many steps that a branch between them spills sums.
        operations += [step for step, ref in last.items() if is_given(refs[ref]) or not is_8bit(output_dtype)]
        return Finishing(Epilogue(tuple(operations), work, output_dtype, **details), refs)

    def split(self, sum_dtype: np.dtype, *, is_cut: bool = False) -> "tuple[Finishing, Finishing | None]":
        """What a kernel does, and what is left to a pass over its results.

        With `is_cut` the kernel adds to its own results, a part of the depth at a time.
        """
        whole = self.epilogue
        operations, work = whole.operations, whole.work_dtype
        if is_cut and not (operations[:-1] == USUAL[:-1] and sum_dtype == whole.output_dtype):
            count, work = 0, sum_dtype
        elif operations[-1] in LONG_ACTIVATIONS:
            count = -1 if work == whole.output_dtype else -2  # the residual has the output's type
        else:
            return self, None
        first, rest = operations[:count], operations[count:]
        padded = (*first, *(name for name in USUAL if name not in first))
        withheld = {operand for name in rest for operand in READS.get(name, ("constants",))}
        operands = {name: ref for name, ref in self.operands.items() if name not in withheld}
        early, late = Epilogue(padded, work, work), Epilogue(rest, whole.work_dtype, whole.output_dtype)
        if first:  # whichever has the first operations centres the sums
            early = replace(whole, operations=padded, output_dtype=work)
        else:
            late = whole
        return Finishing(early, operands), Finishing(late, self.operands)


class Centring(NamedTuple):
    """What brings the zero points into sums of 8-bit values as they are stored."""

    input_dtype: np.dtype
    depth: int
    weight_shift: int
    column_sums: Ref
    row_sums: Ref = 0
    input_shift: int = 0
