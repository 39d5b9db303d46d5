"""Rounding float weights to a block format."""
