"""Models, files and planted faults that both the tests and the benchmarks are run on."""
