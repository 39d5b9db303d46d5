"""Choosing an implementation for a node, and preparing it to run."""
