"""Where it runs: instruction sets, the CPU and its costs, the topology and memory limits."""
