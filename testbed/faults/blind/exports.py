"""The converters that porters use, each from a float torch model and its example inputs."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .port import Inputs, new_folder


def traced(model: nn.Module, inputs: Inputs) -> Path:
    """ONNX from the TorchScript exporter, for the shapes of the inputs."""
    path = new_folder() / "model.onnx"
    torch.onnx.export(model, inputs, path, dynamo=False, opset_version=17)
    return path


def dynamo(model: nn.Module, inputs: Inputs) -> Path:
    """ONNX from the dynamo exporter, with the first input's second axis free."""
    path = new_folder() / "model.onnx"
    shapes: list[Any] = [None] * len(inputs)
    shapes[0] = {1: torch.export.Dim.DYNAMIC}
    torch.onnx.export(model, inputs, path, dynamo=True, dynamic_shapes=shapes, verbose=False)
    return path


def optimised(model: nn.Module, inputs: Inputs) -> Path:
    import onnxruntime

    path = new_folder() / "optimised.onnx"
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(traced(model, inputs), options)
    return path


def onnx_dynamic_int8(model: nn.Module, inputs: Inputs) -> Path:
    from onnxruntime.quantization import quantize_dynamic

    path = new_folder() / "int8.onnx"
    quantize_dynamic(traced(model, inputs), path, per_channel=True, reduce_range=True)
    return path


def onnx_static_int8(model: nn.Module, inputs: Inputs) -> Path:
    """In QDQ form, calibrated on the inputs."""
    import onnx
    from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_static

    source = traced(model, inputs)
    names = [value.name for value in onnx.load(source).graph.input]
    batches = iter([{name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}])

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    path = source.with_name("qdq.onnx")
    quantize_static(source, path, Reader(), quant_format=QuantFormat.QDQ, per_channel=True, reduce_range=True)
    return path


def onnx_four_bits(model: nn.Module, inputs: Inputs) -> Path:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(traced(model, inputs)), block_size=16, is_symmetric=False)
    quantiser.process()
    path = new_folder() / "int4.onnx"
    onnx.save(quantiser.model.model, path)
    return path


def onnx_float16(model: nn.Module, inputs: Inputs) -> Path:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    path = new_folder() / "float16.onnx"
    onnx.save(convert_float_to_float16(onnx.load(traced(model, inputs)), keep_io_types=True), path)
    return path


def torch_half(model: nn.Module, inputs: Inputs) -> nn.Module:
    return copy.deepcopy(model).half()


def torch_bfloat16(model: nn.Module, inputs: Inputs) -> nn.Module:
    return copy.deepcopy(model).bfloat16()


def torch_dynamic_int8(model: nn.Module, inputs: Inputs) -> nn.Module:
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear, nn.LSTM}, torch.qint8).eval()


def _program(model: nn.Module, inputs: Inputs) -> Any:
    import coremltools as ct

    declared = [ct.TensorType(shape=tensor.shape) for tensor in inputs]
    trace = torch.jit.trace(model, inputs)
    return ct.convert(trace, inputs=declared, minimum_deployment_target=ct.target.iOS17, skip_model_load=True)


def _package(program: Any) -> Path:
    path = new_folder() / "model.mlpackage"
    program.save(str(path))
    return path


def core_ml_float16(model: nn.Module, inputs: Inputs) -> Path:
    return _package(_program(model, inputs))


def core_ml_int8(model: nn.Module, inputs: Inputs) -> Path:
    from coremltools.optimize import coreml

    config = coreml.OptimizationConfig(coreml.OpLinearQuantizerConfig(weight_threshold=256))
    return _package(coreml.linear_quantize_weights(_program(model, inputs), config))


def core_ml_palette(model: nn.Module, inputs: Inputs) -> Path:
    from coremltools.optimize import coreml

    config = coreml.OptimizationConfig(coreml.OpPalettizerConfig(mode="uniform", nbits=6, weight_threshold=256))
    return _package(coreml.palettize_weights(_program(model, inputs), config))
