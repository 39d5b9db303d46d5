"""The register tile under every product, dense convolution and attention, and its packed weights."""
