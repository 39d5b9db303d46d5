"""Attention: two products on the one tile, with a softmax between them that never sees a whole row."""
