"""The older exporter. It records one run, so it takes what torch.export can't reason about, and knows no guards."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from traceback import walk_stack
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx_ir.passes import common
from torch import Tensor
from torch.nn.utils.rnn import pad_packed_sequence

from portamento.backends.export import Exportable
from portamento.backends.onnx.from_torch.finishing import OPSET, input_shape
from portamento.backends.onnx.from_torch.rewrites import REWRITES
from portamento.backends.torch.export.program import example_of
from portamento.backends.torch.export.rewriting import Rewrites, Rewriting
from portamento.backends.torch.export.tracing import NothingCaught, plain_layers


def _unfold(input: Tensor, dimension: Any = None, size: Any = None, step: Any = None, **others: Any) -> Any:
    if others:  # the function of that name, for images
        return NotImplemented
    axis = dimension % input.ndim
    places = torch.arange((input.shape[axis] - size) // step + 1)[:, None] * step + torch.arange(size)
    return input[(*[slice(None)] * axis, places)].movedim(axis + 1, input.ndim)


def _differences(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    input = torch.cat([part for part in (prepend, input, append) if part is not None], dim)
    before = [slice(None)] * (dim % input.ndim)
    for _ in range(n):
        input = input[(*before, slice(1, None))] - input[(*before, slice(-1))]
    return input


def _unflatten(input: Tensor, dim: int, sizes: Any) -> Tensor:
    """The exporter's own fixes the length of every axis."""
    axis = dim % input.ndim
    return input.reshape(*input.shape[:axis], *sizes, *input.shape[axis + 1 :])


def _projections(query: Tensor, key: Tensor, value: Tensor, w: Tensor, b: Tensor | None = None) -> list[Tensor]:
    """For MultiheadAttention, whose call of `unflatten` no mode sees."""
    biases = [None] * 3 if b is None else b.chunk(3)
    return [F.linear(*parts) for parts in zip((query, key, value), w.chunk(3), biases, strict=True)]


def _unpack(data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: Any) -> Any:
    """The exporter's keeps the input's length and pads with 0. torch's ends with the longest item, unless told."""
    padded, lengths = torch._pad_packed_sequence(data, batch_sizes, False, 0.0, total_length)
    lengths = lengths.int().long()  # the graph holds them as int32, and a cast to their own type is not traced
    callers = (frame for frame, _ in walk_stack(None) if frame.f_code is pad_packed_sequence.__code__)
    if next(callers).f_locals["total_length"] is None:
        padded = padded[: lengths.max()]
    if padding_value:
        beyond = torch.arange(padded.shape[0])[:, None] >= lengths
        padded = padded.masked_fill(beyond.reshape(*beyond.shape, *[1] * (padded.ndim - 2)), padding_value)
    return padded.transpose(0, 1) if batch_first else padded, lengths


_REWRITES: Rewrites = {
    **REWRITES,
    "unfold": _unfold,
    "unflatten": _unflatten,
    "diff": _differences,
    "_pad_packed_sequence": _unpack,
}


@contextmanager
def _rewritten(module: torch.nn.Module) -> Iterator[None]:
    forward = module.forward

    def rewritten(*tensors: torch.Tensor) -> Any:
        with NothingCaught(), Rewriting(_REWRITES), patch.object(F, "_in_projection_packed", _projections):
            return forward(*tensors)

    with patch.dict(vars(module), forward=rewritten):
        yield


@contextmanager
def _uncompiled(module: torch.nn.Module) -> Iterator[None]:
    """The tracer refuses what torch.compile has wrapped."""
    with ExitStack() as undo:
        for layer in module.modules():
            if "_orig_mod" in layer._modules and "forward" in vars(layer) and layer is not module:
                undo.enter_context(patch.dict(vars(layer), forward=layer._orig_mod))
            if layer._compiled_call_impl is not None:
                undo.enter_context(patch.dict(vars(layer), _compiled_call_impl=None))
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
    with plain_layers(), _uncompiled(module), _rewritten(module):
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
            module = torch.jit.trace(module, example, check_trace=False)  # the exporter's own tracer refuses those
        torch.onnx.export(
            module, example, str(path), dynamo=False, opset_version=OPSET, input_names=names, dynamic_axes=free
        )
    model = ir.load(path)
    _restore_inputs(model, exportable, names)
    _infer_outputs(model)
    return model
