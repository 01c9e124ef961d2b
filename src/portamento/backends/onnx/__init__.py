"""What the ONNX targets share: building graphs, quantising them, and reading them back."""
