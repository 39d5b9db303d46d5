"""A network in our own terms, for one set of input shapes. Nothing here knows a file format.

builder ──> Graph ──> passes ──> lowering ──────────> memory ──> Plan
(shapes)    (ops)     (fuse)     (layouts, kernels)   (arena)    (programs)
"""
