"""What torch's two ONNX exporters need beside them, and what is done to the graphs that they give."""
