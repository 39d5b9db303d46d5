"""Generated kernels for everything in a network that is not a convolution or a product."""
