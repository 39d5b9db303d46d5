"""What is to be computed: a file for each kind of node, activations, and nodes as text."""

from .attention import AttentionNode
from .chain import ChainNode
from .conv import ConvNode
from .conv_backward import ConvBackward, ConvBackwardDataNode, ConvBackwardWeightsNode
from .conv_transpose import ConvTransposeNode
from .convolution import Convolution
from .filter import FilterNode
from .fully_connected import FullyConnectedNode
from .gemm import GemmNode
from .node import KINDS, Node

__all__ = [
    "KINDS",
    "AttentionNode",
    "ChainNode",
    "ConvBackward",
    "ConvBackwardDataNode",
    "ConvBackwardWeightsNode",
    "ConvNode",
    "ConvTransposeNode",
    "Convolution",
    "FilterNode",
    "FullyConnectedNode",
    "GemmNode",
    "Node",
]
