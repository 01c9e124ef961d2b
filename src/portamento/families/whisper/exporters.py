"""Every library and runtime that Whisper is written for. None imports a framework until it has to."""

from portamento.families.whisper.ctranslate2.write import CTRANSLATE2
from portamento.families.whisper.mlx.write import MLX
from portamento.families.whisper.onnx_export.targets import ONNX, SHERPA_ONNX
from portamento.families.whisper.openai.write import OPENAI_WHISPER
from portamento.families.whisper.transformers.write import TRANSFORMERS
from portamento.families.whisper.whisper_cpp.write import WHISPER_CPP
from portamento.targets.target import Target

EXPORTERS: list[Target] = [
    TRANSFORMERS,
    WHISPER_CPP,
    OPENAI_WHISPER,
    MLX,
    ONNX,
    SHERPA_ONNX,
    CTRANSLATE2,
]
