"""8-bit convolution weights in panels: for each group and each `width` outputs, `[run][pair][output][2]`.

A run is the inputs of one tap, or of several taps that lie end to end in the patch. Depthwise weights have no
pairs: they are `[tap][output]`, across the groups.
"""

import math
from dataclasses import dataclass

import numpy as np

from ...runtime.native import Record, ceil_div, fields, pointer, task
from ...runtime.program import Step, resolve
from ..family import Ref

_BYTES_PER_SECOND = 2e9


@task(fields("source target places count outputs width word panel_bytes"))
def _pack(args: Record, frame: int, item: int, scratch: int) -> None:
    """Scatter the filters of one panel."""
    per_group = ceil_div(args.outputs, args.width)
    first = item % per_group * args.width
    source = resolve(frame, args.source) + (item // per_group * args.outputs + first) * args.count
    panel, places = resolve(frame, args.target) + item * args.panel_bytes, pointer(args.places, np.int64)
    count = args.count
    for column in range(min(args.width, args.outputs - first)):
        weights, target = (
            pointer(source + column * count, np.uint8),
            pointer(panel + column * args.word, np.uint8),
        )
        for i in range(count):
            target[places[i]] = weights[i]


@dataclass(frozen=True)
class BytePanels:
    """A `WeightFormat`. What fills up a pair or a panel has any value, since no stored sum depends on it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    groups: int
    width: int
    word: int  # weights that lie together for one output: 2, or 1 if depthwise
    run_taps: int

    @property
    def outputs(self) -> int:
        """Of one group."""
        return self.shape[0] // self.groups

    @property
    def per_group(self) -> int:
        return ceil_div(self.outputs, self.width)

    @property
    def _run_bytes(self) -> int:
        return ceil_div(self.run_taps * self.shape[1], self.word) * self.word * self.width

    @property
    def panel_bytes(self) -> int:
        return math.prod(self.shape[2:]) // self.run_taps * self._run_bytes

    @property
    def nbytes(self) -> int:
        return self.groups * self.per_group * self.panel_bytes

    def _places(self) -> np.ndarray:
        """Where in a panel each weight of its first filter goes."""
        channel, tap = np.indices((self.shape[1], math.prod(self.shape[2:])), np.int64).reshape(2, -1)
        run, tap = np.divmod(tap, self.run_taps)
        row, part = np.divmod(tap * self.shape[1] + channel, self.word)
        return run * self._run_bytes + row * self.word * self.width + part

    def steps(self, source: Ref, target: Ref) -> list[Step]:
        args = {
            "source": source,
            "target": target,
            "places": self._places(),
            "count": math.prod(self.shape[1:]),
            "outputs": self.outputs,
            "width": self.width,
            "word": self.word,
            "panel_bytes": self.panel_bytes,
        }
        return [Step(_pack, args, self.groups * self.per_group, self.nbytes / _BYTES_PER_SECOND)]

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        group, output = np.indices((self.groups, self.outputs)).reshape(2, -1)
        panel, column = np.divmod(output, self.width)
        starts = (group * self.per_group + panel) * self.panel_bytes + column * self.word
        return packed[np.add.outer(starts, self._places())].view(self.dtype).reshape(self.shape)
