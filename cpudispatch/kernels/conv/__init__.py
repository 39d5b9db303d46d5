"""The families of convolution, and the blocks that they cut an image into."""
