"""Export any torch module through its framework's exporters, and keep the first result that is right."""
