"""The gradients of a convolution: of its input by forward families, and of its weights on the tile."""
