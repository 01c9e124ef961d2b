"""CTranslate2's model.bin, and the vocabulary beside it."""
