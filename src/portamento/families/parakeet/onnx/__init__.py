"""NeMo's ONNX graphs, for onnx-asr and sherpa-onnx: building them from the tensors, and checking them."""
