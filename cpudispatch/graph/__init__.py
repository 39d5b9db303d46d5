"""A network in our own terms, and the session that plans and runs one. Nothing here knows a file format.

builder ──> Graph ──> passes ──> lowering ──────────> memory ──> Plan
(shapes)    (ops)     (fuse)     (layouts, kernels)   (arena)    (programs)
└──── once, with symbols ────┘   └──── for each bucket of sizes ─────────┘
"""
