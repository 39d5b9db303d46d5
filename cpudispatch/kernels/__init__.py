"""Kernel families: what each can run, its plans, their cost, and the steps that carry a plan out."""
