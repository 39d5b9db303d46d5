"""Direct, 1×1 and im2col convolution."""
