"""The Horizon XJ3 BPU: its graph, the files for its compiler, and its limits."""
