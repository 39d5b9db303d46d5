"""What the keys of stored plans need to know of the kernels that a program has registered.

It is kept apart from them, since a start from a stored plan imports no family.
"""

# By the kernel's name: a digest of all that decides when it is chosen and what it computes, which is the same
# in every process. While one of them is None, plans are neither stored nor loaded.
fingerprints: dict[str, str | None] = {}
