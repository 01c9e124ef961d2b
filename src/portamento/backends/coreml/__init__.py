"""Core ML: build a package, and hold any program to the Neural Engine's limits."""
