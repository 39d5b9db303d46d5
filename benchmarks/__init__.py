"""Benchmarks of cpudispatch. README.md in this folder has the commands and the method."""
