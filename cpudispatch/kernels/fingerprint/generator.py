"""The kernel that hashes memory about as fast as it can be read.

The hash is NH, from UMAC (Black et al., 1999): add a random key to the 32-bit words, multiply them in pairs,
and add the products up in 64 bits. Any two messages of one length collide under one key in 2**32. Each part
of the message is hashed with two keys, which makes that one in 2**64.
"""

import numpy as np

from ...compile.compiler import Generator
from ...compile.value import Value
from ...compile.vector import Builder, typed

STREAMS = 4  # parts that are read side by side, since one core draws more from memory that way
KEYS = 2  # the second is the first from its second vector on
DIGEST_WORDS = STREAMS * KEYS
_AHEAD = 2048  # bytes; measured on Zen 5, where the hardware alone is a third slower
_LOW_HALF = 2**32 - 1


@Generator
def hash_bytes(k: Builder) -> None:
    """Hash `size` bytes, a vector or more. The key is two vectors longer than a stream. The type is int32."""
    source, key, digest, size = k.arguments(3, 1)
    wide = typed(k, np.int64).with_lanes(k.lanes // 2)
    width = k.vector_bytes
    length = (size + (STREAMS * width - 1)) // (STREAMS * width) * width

    def products(words: Value) -> Value:
        pairs = k.wrap(k.ir.bitcast(words.raw, wide.vector))
        return (pairs & _LOW_HALF) * (pairs >> 32 & _LOW_HALF)

    sums = [wide.splat(0)] * DIGEST_WORDS
    with k.loop(length, step=width, carry=sums) as at:
        keys = [k.load(key + at + number * width) for number in range(KEYS)]
        for stream in range(STREAMS):
            # What would reach past the end reads the last vector again.
            address = source + k.at_most(length * stream + at, size - width)
            k.prefetch(address + _AHEAD)
            words = k.load(address)
            for number, part in enumerate(keys):
                sums[stream * KEYS + number] += products(words + part)
    for number, total in enumerate(sums):
        wide.store(wide.across(total, lambda a, b: a + b), digest + number * wide.itemsize, 1)
