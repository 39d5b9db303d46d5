"""What is to be computed: a file for each kind of node, activations, and nodes as text."""

from .nodes import ConvNode, ConvTransposeNode, FullyConnectedNode, GemmNode, Node

__all__ = ["ConvNode", "ConvTransposeNode", "FullyConnectedNode", "GemmNode", "Node"]
