"""NeMo's archives: a tar, plain or gzipped, of a config, a torch state dict and a tokenizer's files."""
