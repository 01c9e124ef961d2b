"""A package's `model.mlmodel`, through coremltools' protobuf classes."""

import importlib
import importlib.util
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from portamento import extras
from portamento.errors import PortamentoError
from portamento.formats.coreml.blobs import FILE, Blobs, BlobWriter, Packed, unpack
from portamento.formats.coreml.program import (
    ABOUT,
    NARROW_BITS,
    OPSETS,
    Block,
    Input,
    MilOperation,
    Program,
    Variable,
    numpy_type,
)
from portamento.formats.storage import valid_shape
from portamento.tensors import Held, Tensor

_TYPES = {1: "bool", 2: "string", 10: "fp16", 11: "fp32", 12: "fp64", 13: "bf16", 40: "fp8e4m3fn", 41: "fp8e5m2"}
_TYPES |= dict(enumerate(["int8", "int16", "int32", "int64", "int4"], 21))
_TYPES |= dict(enumerate(["uint8", "uint16", "uint32", "uint64", "uint4", "uint2", "uint1", "uint6", "uint3"], 31))
_CODES = {dtype: code for code, dtype in _TYPES.items()}
_FIELDS = {"bool": "bools", "string": "strings", "fp32": "floats", "int32": "ints", "int16": "ints", "uint16": "ints"}
_INLINE = 10  # values; Apple's converter puts larger weights in the blob file


@cache
def protos() -> ModuleType:
    """Importing coremltools itself imports every framework that is installed, so only this part of it is loaded."""
    found = None if "coremltools" in sys.modules else importlib.util.find_spec("coremltools")
    if found is None or not found.submodule_search_locations:
        return extras.require("coremltools", "a Core ML package").proto
    package = sys.modules["_coreml_protos"] = ModuleType("_coreml_protos")
    package.__path__ = [str(Path(found.submodule_search_locations[0], "proto"))]
    importlib.import_module("_coreml_protos.Model_pb2")
    return package


def older_format(path: Path) -> PortamentoError:
    return PortamentoError(
        f"{path} is in Core ML's older neural-network format, and only ML programs can be read",
        'Convert the original model again, with convert_to="mlprogram".',
    )


def _variable(name: str, kind: Any) -> Variable:
    if not kind.HasField("tensorType"):
        return Variable(name, str(kind.WhichOneof("type")).removesuffix("Type"), ())
    shape = tuple(axis.constant.size if axis.HasField("constant") else None for axis in kind.tensorType.dimensions)
    return Variable(name, _TYPES[kind.tensorType.dataType], shape)


def _tensor(value: Any, blobs: Blobs) -> Tensor:
    kind = _variable("", value.type)
    dtype, shape = kind.dtype, valid_shape(kind.shape)
    if value.HasField("blobFileValue"):
        return blobs.tensor(value.blobFileValue.fileName, value.blobFileValue.offset, dtype, shape)
    field = value.immediateValue.tensor.WhichOneof("value")
    stored: Any = getattr(value.immediateValue.tensor, field).values if field else []
    if dtype in NARROW_BITS and field == "bytes":
        codes = unpack(np.frombuffer(stored, np.uint8), NARROW_BITS[dtype], shape, dtype == "int4")
        return Packed(shape, dtype, lambda: codes)
    if field == "bytes":
        return Held(np.frombuffer(stored, numpy_type(dtype)).reshape(shape))
    return Held(np.array(stored, numpy_type(dtype) if field and dtype != "string" else str).reshape(shape))


def _operation(proto: Any, blobs: Blobs) -> MilOperation:
    def is_tensor(value: Any) -> bool:
        return bool(value.type.HasField("tensorType"))

    outputs = tuple(_variable(output.name, output.type) for output in proto.outputs)
    operation = MilOperation(proto.type, {}, outputs, tuple(_block(block, blobs) for block in proto.blocks))
    for key in sorted(proto.inputs):
        bound = proto.inputs[key].arguments
        items = [one.name or _tensor(one.value, blobs) for one in bound if one.name or is_tensor(one.value)]
        operation.arguments[key] = items[0] if len(items) == 1 else tuple(items)
    for key in sorted(proto.attributes) if operation.is_constant else ():
        if key != "name" and is_tensor(proto.attributes[key]):
            operation.arguments[key] = _tensor(proto.attributes[key], blobs)
    return operation


def _block(proto: Any, blobs: Blobs) -> Block:
    operations = [_operation(operation, blobs) for operation in proto.operations]
    return Block(tuple(one.name for one in proto.inputs), operations, tuple(proto.outputs))


def _input(variable: Variable, array: Any) -> Input:
    ranges = [(one.lowerBound, one.upperBound if one.upperBound >= 0 else None) for one in array.shapeRange.sizeRanges]
    choices = sorted(tuple(one.shape) for one in array.enumeratedShapes.shapes)
    return Input(variable, tuple(array.shape or (n or 1 for n in variable.shape)), tuple(ranges), tuple(choices))


def read(path: Path, blobs: Blobs) -> Program:
    model = protos().Model_pb2.Model.FromString(path.read_bytes())
    kind = model.WhichOneof("Type")
    if kind is None:
        raise EOFError
    if kind.startswith("neuralNetwork"):
        raise older_format(path)
    if kind != "mlProgram":
        raise PortamentoError(f"{path} is a Core ML {kind}, not an ML program", "Give the program inside it.")
    name, described = model.description.defaultFunctionName or "main", model.description
    others = sorted(set(model.mlProgram.functions) - {name})
    return replace(
        _function(path, model, name, blobs),
        metadata=dict(sorted(described.metadata.userDefined.items())),
        about={key: text for key in ABOUT if (text := getattr(described.metadata, key))},
        functions={other: _function(path, model, other, blobs) for other in others},
    )


def _function(path: Path, model: Any, name: str, blobs: Blobs) -> Program:
    function, described = model.mlProgram.functions[name], model.description
    block = function.block_specializations[function.opset]
    if function.opset not in OPSETS:
        raise PortamentoError(f"{path} has the unknown operator set {function.opset!r}", "Upgrade Portamento.")
    features = next((one for one in described.functions if one.name == name), described).input
    arrays = {feature.name: feature.type.multiArrayType for feature in features}
    empty = protos().FeatureTypes_pb2.ArrayFeatureType()
    return Program(
        OPSETS[function.opset],
        {one.name: _input(_variable(one.name, one.type), arrays.get(one.name, empty)) for one in function.inputs},
        [_operation(operation, blobs) for operation in block.operations],
        tuple(block.outputs),
    )


def _type_proto(dtype: str, shape: tuple[int | None, ...]) -> dict[str, Any]:
    axes = [{"unknown": {"variadic": False}} if n is None else {"constant": {"size": n}} for n in shape]
    return {"tensorType": {"dataType": _CODES[dtype], "rank": len(shape), "dimensions": axes}}


def _value_proto(tensor: Tensor, blobs: BlobWriter) -> dict[str, Any]:
    dtype = "string" if tensor.dtype.kind == "U" else tensor.dtype.name.replace("float", "fp")
    value = {"type": _type_proto(dtype, tensor.shape)}
    if tensor.size >= _INLINE and dtype in ("fp16", "fp32", "int8"):
        return value | {"blobFileValue": {"fileName": FILE, "offset": blobs.add(tensor, dtype)}}
    stored = tensor.read().ravel().tolist() if dtype in _FIELDS else tensor.read().tobytes()
    return value | {"immediateValue": {"tensor": {_FIELDS.get(dtype, "bytes"): {"values": stored}}}}


def _operation_proto(operation: MilOperation, blobs: BlobWriter) -> dict[str, Any]:
    inputs, attributes = {}, {"name": _value_proto(Held(np.array(operation.name)), blobs)}
    for key, given in operation.arguments.items():
        if isinstance(given, Tensor) and operation.kind in ("const", "constexpr_affine_dequantize"):
            attributes[key] = _value_proto(given, blobs)
        else:
            items = given if isinstance(given, tuple) else (given,)
            bound = [{"name": one} if isinstance(one, str) else {"value": _value_proto(one, blobs)} for one in items]
            inputs[key] = {"arguments": bound}
    outputs = [{"name": one.name, "type": _type_proto(one.dtype, one.shape)} for one in operation.outputs]
    blocks = [_block_proto(block, operation, blobs) for block in operation.blocks]
    return {"type": operation.kind, "inputs": inputs, "outputs": outputs, "attributes": attributes, "blocks": blocks}


def _block_proto(block: Block, owner: MilOperation, blobs: BlobWriter) -> dict[str, Any]:
    """A loop's blocks take what the loop gives. A branch's take nothing."""
    taken = zip(block.inputs, owner.outputs, strict=False)
    return {
        "inputs": [{"name": name, "type": _type_proto(like.dtype, like.shape)} for name, like in taken],
        "outputs": block.outputs,
        "operations": [_operation_proto(one, blobs) for one in block.operations],
    }


def _feature_proto(variable: Variable, given: Input | None = None) -> dict[str, Any]:
    array: dict[str, Any] = {"dataType": {"fp16": "FLOAT16", "fp32": "FLOAT32", "int32": "INT32"}[variable.dtype]}
    if given or None not in variable.shape:
        array["shape"] = given.default if given else variable.shape
    if given and given.ranges:
        array["shapeRange"] = {"sizeRanges": [{"lowerBound": a, "upperBound": b or -1} for a, b in given.ranges]}
    if given and given.choices:
        array["enumeratedShapes"] = {"shapes": [{"shape": shape} for shape in given.choices]}
    return {"name": variable.name, "type": {"multiArrayType": array}}


def serialise(program: Program, blobs: BlobWriter, original: Path | None = None) -> bytes:
    """`original` is the model file that the program was made from, which describes its inputs and outputs."""
    opset = next(name for name, ios in OPSETS.items() if ios == program.ios)
    made = {output.name: output for operation in program.operations for output in operation.outputs}
    inputs = [given.variable for given in program.inputs.values()]
    block = {"outputs": program.outputs, "operations": [_operation_proto(one, blobs) for one in program.operations]}
    function = {
        "inputs": [{"name": one.name, "type": _type_proto(one.dtype, one.shape)} for one in inputs],
        "opset": opset,
        "block_specializations": {opset: block},
    }
    description = {
        "input": [_feature_proto(given.variable, given) for given in program.inputs.values()],
        "output": [_feature_proto(made[name]) for name in program.outputs],
        "metadata": {"userDefined": program.metadata, **program.about},
    }
    model = protos().Model_pb2.Model(
        specificationVersion=int(opset.removeprefix("CoreML")) + 1,
        description=description,
        mlProgram={"version": 1, "functions": {"main": function}},
    )
    if original:
        model.description.CopyFrom(protos().Model_pb2.Model.FromString(original.read_bytes()).description)
    return bytes(model.SerializeToString(deterministic=True))
