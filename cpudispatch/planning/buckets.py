"""Which sizes share a plan. A size's bucket never depends on the calls that came before."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from ..base.symbols import Range, Scope, Size, Valuation, bucket, wide_bucket

# Operations whose results are this small in the mean run in less time than it takes to plan them. So a graph
# of those gets wide buckets.
SMALL_RESULT_BYTES = 512 << 10
# The length of a key-value cache grows with every call. Its first bucket ends at the first of these for which
# no result passes the limit, since a plan's arena has room for the end.
LONG_ENDS = (32768, 8192, 2048, 512)
MAX_LONG_RESULT_BYTES = 64 << 20
_LONG_EXAMPLE = 224


class Buckets:
    """For a computation whose operations give results of `result_bytes`, in the symbols of `scope`.

    It depends on the symbols with these `numbers`. Those among `growing` are lengths of a key-value cache.
    """

    def __init__(
        self, scope: Scope, numbers: Sequence[int], result_bytes: Sequence[int], growing: Collection[int] = ()
    ) -> None:
        self.numbers, self._growing = numbers, growing
        self._examples = [(item, known.example) for item, known in scope.ranges]
        # Layers repeat, and so do their sizes.
        distinct = {size.token if type(size) is Size else size: size for size in result_bytes}
        counts = Counter(size.token if type(size) is Size else size for size in result_bytes)
        self._results = [(size, counts[key]) for key, size in distinct.items()]
        self._found: dict[tuple[int, ...], list[Range]] = {}

    def of(self, sizes: Sequence[int]) -> list[Range]:
        """The bucket of each symbol in `numbers`. Its `value` is that of any of its sizes."""
        key = tuple([(sizes[number] - 1).bit_length() for number in self.numbers])
        if key not in self._found:
            self._found[key] = self._choose({number: sizes[number] for number in self.numbers})
        return self._found[key]

    def _choose(self, sizes: dict[int, int]) -> list[Range]:
        for end in LONG_ENDS if self._growing else ():
            long = {number: Range(2, end, _LONG_EXAMPLE, 2) for number in self._growing}
            others = {number: size for number, size in sizes.items() if number not in long}
            ranges = self._usual(others, dict.fromkeys(long, _LONG_EXAMPLE)) | long
            if max(nbytes for nbytes, _ in self._bytes_at(_ends(ranges))) <= MAX_LONG_RESULT_BYTES:
                if all(sizes[number] <= end for number in long):
                    return [ranges[number] for number in sizes]
                break
        return list(self._usual(sizes, {}).values())

    def _usual(self, sizes: dict[int, int], others: dict[int, int]) -> dict[int, Range]:
        wide = {number: wide_bucket(size) for number, size in sizes.items()}
        excess = sum((n - SMALL_RESULT_BYTES) * count for n, count in self._bytes_at(_ends(wide) | others))
        return wide if excess <= 0 else {number: bucket(size) for number, size in sizes.items()}

    def _bytes_at(self, sizes: dict[int, int]) -> list[tuple[int, int]]:
        value = Valuation((item, sizes.get(i, example)) for i, (item, example) in enumerate(self._examples))
        return [(value(size), count) for size, count in self._results]


def _ends(ranges: dict[int, Range]) -> dict[int, int]:
    return {number: known.upper for number, known in ranges.items()}
