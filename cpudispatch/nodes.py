"""The place where the first release's pickles look for the nodes."""

from .problem import ConvNode, ConvTransposeNode, FullyConnectedNode, GemmNode

__all__ = ["ConvNode", "ConvTransposeNode", "FullyConnectedNode", "GemmNode"]
