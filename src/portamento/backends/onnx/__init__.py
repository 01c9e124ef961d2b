"""ONNX graphs: building and quantising them, running them, and taking their rounding out."""

from portamento import extras


def require_onnx(purpose: str) -> None:
    for package in ("onnx", "onnx_ir", "onnxruntime"):
        extras.require(package, purpose)
