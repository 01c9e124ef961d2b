"""The older exporter. It records one run, so it takes what torch.export can't reason about, and knows no guards."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
from onnx_ir.passes import common

from portamento.backends.export import Exportable
from portamento.backends.onnx.from_torch.finishing import OPSET, input_shape
from portamento.backends.onnx.from_torch.rewrites import FOR_TORCHSCRIPT
from portamento.backends.torch.export.program import example_of
from portamento.backends.torch.export.tracing import Rewriting, plain_layers


@contextmanager
def _rewritten(module: torch.nn.Module) -> Iterator[None]:
    forward = module.forward

    def rewritten(*tensors: torch.Tensor) -> Any:
        with Rewriting(FOR_TORCHSCRIPT):
            return forward(*tensors)

    with patch.dict(vars(module), forward=rewritten):
        yield


def _restore_inputs(model: ir.Model, exportable: Exportable, names: list[str]) -> None:
    """The exporter drops those that nothing reads."""
    kept = {value.name: value for value in model.graph.inputs}
    model.graph.inputs.clear()
    for name, (own, values) in zip(names, exportable.inputs.items(), strict=True):
        unused = ir.Value(name=name, type=ir.TensorType(ir.DataType.from_numpy(values.dtype)))
        model.graph.inputs.append(value := kept.get(name, unused))
        value.shape = input_shape(own, exportable)


def _infer_outputs(model: ir.Model) -> None:
    """The exporter gives an output the example's size along an axis that it knows nothing of."""
    ranks = [len(value.shape or ()) for value in model.graph.outputs]
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        for value in node.outputs:
            value.shape = None
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for value, rank in zip(model.graph.outputs, ranks, strict=True):
        if value.shape is None:
            value.shape = ir.Shape([None] * rank)


def traced(exportable: Exportable, folder: Path) -> ir.Model:
    """Over 2 GB, its weights are in files in `folder`."""
    example = example_of(exportable)
    names = [f"input:{name}" for name in exportable.inputs]  # which no weight or value has
    free = {
        name: {axis.places[own]: axis.name for axis in exportable.axes if own in axis.places}
        for name, own in zip(names, exportable.inputs, strict=True)
    }
    module = exportable.module
    path = folder / "traced.onnx"
    with plain_layers(), torch.compiler.set_stance("force_eager"), _rewritten(module):
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
            module = torch.jit.trace(module, example, check_trace=False)  # the exporter's own tracer refuses those
        torch.onnx.export(
            module, example, str(path), dynamo=False, opset_version=OPSET, input_names=names, dynamic_axes=free
        )
    model = ir.load(path)
    _restore_inputs(model, exportable, names)
    _infer_outputs(model)
    return model
