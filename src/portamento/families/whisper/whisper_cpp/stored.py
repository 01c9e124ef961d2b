"""The name, shape and type under which whisper.cpp wants each tensor."""

from portamento.families.whisper.config import Config
from portamento.families.whisper.openai.names import openai_shapes
from portamento.formats.ggml.header import TYPES, TensorType
from portamento.formats.ggml.reader import Contents, GgmlCheckpoint
from portamento.model import Model
from portamento.tensors import Shape

LIBRARY = "whisper.cpp"
COLUMNS = ("encoder.conv1.bias", "encoder.conv2.bias")
"""Vectors that are stored with the shape (width, 1)."""


def contents_of(model: Model) -> Contents:
    assert isinstance(model.checkpoint, GgmlCheckpoint)
    return model.checkpoint.contents


def stored_shapes(config: Config) -> dict[str, Shape]:
    shapes = openai_shapes(config.shapes())
    return shapes | dict.fromkeys(COLUMNS, (config.width, 1))


def stored_type(name: str, shape: Shape, matrix_type: TensorType) -> TensorType:
    if len(shape) == 1 or name in COLUMNS or name.endswith("positional_embedding"):
        return TYPES["float32"]
    is_conv = len(shape) == 3
    return TYPES["float16"] if is_conv and matrix_type.name != "float32" else matrix_type
