"""Whisper as ONNX graphs, built straight from the canonical tensors."""
