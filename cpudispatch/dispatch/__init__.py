"""Choosing an implementation for a node, by estimate or by measuring, and preparing it to run."""
