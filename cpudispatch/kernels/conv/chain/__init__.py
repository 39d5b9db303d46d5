"""Chains of light layers, which may run a line at a time so that what lies between them stays in cache."""
