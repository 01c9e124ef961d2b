"""Core ML: build a package, run any program, and hold any program to the Neural Engine's limits."""
