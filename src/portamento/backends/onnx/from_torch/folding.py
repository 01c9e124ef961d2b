"""Work out what is constant in a graph. Nothing is fused: a runtime does that, and each layer stays to be checked."""

import math

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer

_SMALL = 2**18  # elements


def _size(value: ir.Value | None) -> int:
    if value is None or value.const_value is None:
        return 0
    return int(value.const_value.size)


def _is_worth_folding(node: ir.Node) -> bool:
    """Unless the file would grow by it."""
    shapes = [value.shape for value in node.outputs]
    if not all(shape is not None and shape.is_static() for shape in shapes):
        return False
    made = sum(math.prod(shape.numpy()) for shape in shapes if shape is not None)
    freed = sum(_size(value) for value in node.inputs if value is not None and len(value.consumers()) == 1)
    if node.op_type in ("ConstantOfShape", "Expand", "Tile"):
        return made <= max(freed, 1024)
    return made <= freed + _SMALL


def fold_constants(model: ir.Model) -> None:
    common.InlinePass()(model)
    common.RemoveUnusedNodesPass()(model)
    optimizer.fold_constants(model, onnx_shape_inference=True, output_size_limit=2**40, should_fold=_is_worth_folding)
    common.RemoveUnusedNodesPass()(model)
    common.RemoveUnusedOpsetsPass()(model)
