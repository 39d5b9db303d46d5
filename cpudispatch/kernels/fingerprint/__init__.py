"""Hashing memory, to see whether weights have changed."""
