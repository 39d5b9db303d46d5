"""Convolution with few outputs in each group, vectorised along the row."""
