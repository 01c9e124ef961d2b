"""One module a file format: bytes to lazy tensors, and back. No framework is imported here."""
