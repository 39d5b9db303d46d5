"""Copying a box of elements between any strides and types."""
