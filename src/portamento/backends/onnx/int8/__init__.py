"""int8 for anyone's graph: find its weights, measure what each way of rounding them costs, and choose."""

from portamento.backends.onnx.int8.search import to_int8

__all__ = ["to_int8"]
