"""Every library and runtime that Whisper is read from."""

from portamento.families.whisper.ctranslate2.layout import CTranslate2Layout
from portamento.families.whisper.layout import Layout
from portamento.families.whisper.mlx.layout import MLXLayout
from portamento.families.whisper.openai.layout import OpenAILayout
from portamento.families.whisper.transformers.layout import TransformersLayout
from portamento.families.whisper.whisper_cpp.layout import WhisperCppLayout

_LAYOUTS: list[Layout] = [
    WhisperCppLayout(),  # before openai-whisper, whose names it has
    TransformersLayout(),
    CTranslate2Layout(),
    OpenAILayout(),
    MLXLayout(),
]

LAYOUTS = {layout.name: layout for layout in _LAYOUTS}
